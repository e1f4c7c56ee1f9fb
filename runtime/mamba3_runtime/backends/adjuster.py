"""Adjusting logits on a GPU, between the model and the kernels that pick a token.

Each slot keeps a copy of the table of the generation that last sampled there. A step uploads only the entries
that have changed, so its host work doesn't grow with the history. A generation that arrives in another slot,
as after parking, or that outgrows its copy, uploads its table once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.launch import aligned, ceil_div
from mamba3_plugins.cuda.queues import Queue, Resource
from mamba3_plugins.sampling import ENTRY, ROW, adjust
from mamba3_runtime.text.adjustment import Adjustment

_LEAST_BYTES = 1 << 14


@dataclass
class _Buffer:
    memory: Resource | None = None
    size: int = 0
    stamp: object = None  # of the table that it holds

    def reserve(self, queue: Queue, size: int) -> int:
        """Its address, with room for `size` bytes. Growing loses the contents."""
        if self.memory is None or size > self.size:
            self.release()
            size = max(_LEAST_BYTES, 1 << (size - 1).bit_length())
            self.memory, self.size = queue.allocate(size), size
        return self.memory.handle

    def release(self) -> None:
        memory, self.memory, self.stamp = self.memory, None, None
        if memory:
            memory.release()


class Adjuster:
    """It takes no device memory, and loads no kernel, until it is first used."""

    def __init__(self, width: int, vocab_size: int) -> None:
        self._width, self._vocab_size = width, vocab_size
        self._tables: dict[int, _Buffer] = {}  # by slot
        self._arguments = _Buffer()

    def run(
        self, queue: Queue, logits: int, slots: Sequence[int], adjustments: Mapping[int, Adjustment]
    ) -> None:
        """Queue the adjustment of these rows of the float32 logits at an address. `slots` has each row's."""
        rows, places, changes, masks, first = [], list[int](), [], list[np.ndarray](), 0
        for row, adjustment in adjustments.items():
            entries, copy = adjustment.table.entries, self._tables.setdefault(slots[row], _Buffer())
            address = copy.reserve(queue, entries.nbytes)
            changed = list(adjustment.table.changes(copy.stamp))
            copy.stamp = None  # until the launch has been queued
            mask = len(masks) if adjustment.reply else -1
            rows.append((address, row, len(entries), first, len(changed), mask, adjustment.options.least_gap))
            places += changed
            changes.append(entries.take(changed).tobytes())
            masks += [adjustment.reply.mask()] if adjustment.reply else []
            first += len(changed)
        arrays = {
            "rows": np.array(rows, ROW),
            "changes": np.frombuffer(b"".join(changes), ENTRY),
            "places": np.array(places, np.int32),
            "masks": self._stack(masks),
        }
        plan = adjust(len(rows), self._width, self._vocab_size)
        with entered(queue.context):
            (device := driver.current()).load(*plan.kernels)
            plan.run(device, queue.stream, logits=logits, **self._upload(queue, arrays))
        for row, adjustment in adjustments.items():
            self._tables[slots[row]].stamp = adjustment.table.stamp()

    def _stack(self, masks: list[np.ndarray]) -> np.ndarray:
        """A tokenizer may have fewer ids than the model, and the rest are barred."""
        stacked = np.zeros((len(masks), 4 * ceil_div(self._vocab_size, 32)), np.uint8)
        for target, mask in zip(stacked, masks, strict=True):
            target[: len(mask)] = mask[: len(target)]
        return stacked

    def _upload(self, queue: Queue, arrays: dict[str, np.ndarray]) -> dict[str, int]:
        """One copy takes all the arrays. Returns their addresses."""
        data = np.empty(sum(aligned(array.nbytes) for array in arrays.values()), np.uint8)
        address, addresses, at = self._arguments.reserve(queue, data.nbytes), {}, 0
        for name, array in arrays.items():
            data[at : at + array.nbytes] = array.reshape(-1).view(np.uint8)
            addresses[name], at = address + at, at + aligned(array.nbytes)
        queue.upload(address, data)
        return addresses

    def close(self) -> None:
        for buffer in (self._arguments, *self._tables.values()):
            buffer.release()

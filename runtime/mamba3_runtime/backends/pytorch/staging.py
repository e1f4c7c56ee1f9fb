"""Getting a batch to the device: a few fixed shapes, one host buffer, and one copy a call."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mamba3_runtime.backends.base import Batch
from mamba3_runtime.text.sampling import GREEDY, Draw

# Calls up to this size are bound by launches, so they are padded to a bucket and replayed.
_BUCKET_TIME = 64
_BUCKET_TOKENS = 1024


class Shape(NamedTuple):
    rows: int
    time: int
    positions: int  # a row


class Arguments(NamedTuple):
    """A call's arguments, as views of one buffer."""

    ids: Any  # int64 (rows, time)
    slots: Any  # int32 (rows,)
    lengths: Any  # int32 (rows,)
    positions: Any  # int64 (rows, count)
    draws: Any  # float64 (rows, 4)


@functools.lru_cache(maxsize=4096)
def bucket(shape: Shape) -> Shape | None:
    """The padded shape that a small call shares with others, or None for a call not worth replaying."""
    step = max(8, _power_of_two(shape.rows) // 8)
    rows = _power_of_two(shape.rows) if shape.rows <= 8 else -(-shape.rows // step) * step
    time = _power_of_two(shape.time)
    if time > _BUCKET_TIME or rows * time > _BUCKET_TOKENS or shape.positions > time:
        return None
    return Shape(rows, time, 1 if shape.positions == 1 else time)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Staging:
    """A host buffer, pinned if there is a GPU, and its twin on the device. Each shape views the two."""

    def __init__(self, device: torch.device, max_tokens: int, idle_slot: int) -> None:
        tokens = max(max_tokens, _BUCKET_TOKENS)
        _, size = _layout(Shape(tokens, 1, 1))
        self.host = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self.device = torch.zeros(size, dtype=torch.uint8, device=device)
        self.idle_slot = idle_slot
        # A kernel writes its chosen tokens straight into host memory, which saves a copy.
        self.tokens = torch.zeros(tokens, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.picked = self.tokens.numpy()


class Stage:
    """The staging buffers, laid out for one shape."""

    def __init__(self, staging: Staging, shape: Shape) -> None:
        fields, size = _layout(shape)

        def views(buffer: torch.Tensor) -> list[torch.Tensor]:
            return [buffer[span].view(dtype).view(sizes) for span, dtype, sizes in fields]

        self.shape = shape
        self._arguments = Arguments(*views(staging.device))
        self._host = Arguments(*(view.numpy() for view in views(staging.host)))
        self._source, self._target = staging.host[:size], staging.device[:size]
        self._bytes = self._source.numpy()
        self._idle_slot = staging.idle_slot

    def load(self, batch: Batch, draws: Sequence[Draw] = ()) -> None:
        """Put `batch` on the host, padded with rows of length 0. The last upload must have finished."""
        host, ids = self._host, batch.inputs["input_ids"]
        (rows, time), count = ids.shape, batch.positions.shape[1]
        if (rows, time, count) != self.shape:
            self.load_idle()
        host.ids[:rows, :time] = ids
        host.slots[:rows] = batch.slots
        host.lengths[:rows] = batch.lengths
        host.positions[:rows, :count] = batch.positions
        if draws and draws.count(GREEDY) == rows:
            host.draws.fill(0)
        elif draws:
            host.draws[:rows].flat = np.fromiter(itertools.chain.from_iterable(draws), np.float64)

    def upload(self) -> Arguments:
        """Start the copy to the device. A recording holds it, which saves a call at each replay."""
        self._target.copy_(self._source, non_blocking=True)
        return self._arguments

    def load_idle(self) -> None:
        """A batch that touches no state, to warm up and capture on."""
        self._bytes.fill(0)  # lengths of 0, valid ids and positions, and greedy draws
        self._host.slots.fill(self._idle_slot)


def _layout(shape: Shape) -> tuple[list[tuple[slice, torch.dtype, tuple[int, ...]]], int]:
    rows, time, count = shape
    fields, end = [], 0
    for dtype, sizes in Arguments(
        ids=(torch.int64, (rows, time)),
        slots=(torch.int32, (rows,)),
        lengths=(torch.int32, (rows,)),
        positions=(torch.int64, (rows, count)),
        draws=(torch.float64, (rows, len(GREEDY))),
    ):
        size = dtype.itemsize * math.prod(sizes)
        fields.append((slice(end, end + size), dtype, sizes))
        end += -(-size // 16) * 16
    return fields, end

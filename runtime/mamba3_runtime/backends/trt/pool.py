"""Every stream's state in device memory, and the two ways in which an engine reaches it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.queues import Queue, Resource, entered
from mamba3_plugins.pools import RingLayout, move_state, pack_state, unpack_state
from mamba3_plugins.scan import forward
from mamba3_plugins.scan.shape import STATE_PARTS
from mamba3_runtime.bundle.manifest import Manifest


class Pool:
    """Each part is an array of slots, of float32."""

    addresses: dict[str, int]  # of the engine's inputs and outputs that concern state

    def __init__(self, shapes: Iterable[tuple[int, ...]], queue: Queue, slots: int) -> None:
        self._queue, self._shapes, self._device = queue, list(shapes), driver.current()
        self._memory: list[Resource] = []
        self._sizes = [4 * math.prod(shape) for shape in self._shapes]  # of one slot
        self._parts = self._allocate_parts(slots)

    def _allocate(self, size: int) -> int:
        self._memory.append(self._queue.allocate(size))
        return self._memory[-1].handle

    def _allocate_parts(self, rows: int) -> list[int]:
        return [self._allocate(rows * size) for size in self._sizes]

    def _upload(self, table: Sequence[Sequence[int]]) -> int:
        array = np.array(table, np.int64)
        address = self._allocate(array.nbytes)
        self._queue.upload(address, array)
        return address

    def _places(self, slot: int) -> list[tuple[int, int]]:
        return [(part + slot * size, size) for part, size in zip(self._parts, self._sizes, strict=True)]

    def move(self, stream: int, slots: int, rows: int, back: bool) -> None:
        """Called before the engine runs and, with `back`, after it."""

    def clear(self, slot: int) -> None:
        for address, size in self._places(slot):
            self._queue.zero(address, size)

    def copy(self, source: int, target: int) -> None:
        for (to, size), (address, _) in zip(self._places(target), self._places(source), strict=True):
            self._queue.copy(to, address, size)

    def read(self, slot: int) -> list[np.ndarray]:
        places = zip(self._places(slot), self._shapes, strict=True)
        return [self._queue.download(address, shape, np.float32) for (address, _), shape in places]

    def write(self, slot: int, state: Sequence[np.ndarray]) -> None:
        for (address, _), array in zip(self._places(slot), state, strict=True):
            self._queue.upload(address, np.ascontiguousarray(array, np.float32))

    def close(self) -> None:
        for memory in self._memory:
            memory.release()


class PluginPool(Pool):
    """For an engine with plugins, which work in the slots: `addresses` has the table that describes them."""

    def __init__(self, manifest: Manifest, queue: Queue, slots: int, state_dtype: str) -> None:
        self._layouts = [RingLayout(layer.shape, state_dtype) for layer in manifest.layers]
        self._rows = [layer.rows for layer in manifest.layers]
        stored = [size for layout in self._layouts for size in layout.parts.values()]
        shapes = zip(manifest.state.values(), stored, strict=True)
        super().__init__(((shape[0], *size) for shape, size in shapes), queue, slots)
        parts = np.reshape(self._parts, (-1, len(STATE_PARTS))).tolist()
        table = [
            [layout.tag, slots * rows, *own]
            for layout, rows, own in zip(self._layouts, self._rows, parts, strict=True)
        ]
        self.addresses = {"pools": self._upload(table)} if table else {}
        self._device.load(*(forward.settle_kernel(layout.shape) for layout in self._layouts))

    def read(self, slot: int) -> list[np.ndarray]:
        addresses = (address for address, _ in self._places(slot))
        with entered(self._queue.context):
            for layout, rows in zip(self._layouts, self._rows, strict=True):
                pool = {"tag": layout.tag, "capacity": rows} | {part: next(addresses) for part in STATE_PARTS}
                forward.settle(layout.shape, rows).run(self._device, self._queue.stream, **pool)
        return unpack_state(self._layouts, super().read(slot))

    def write(self, slot: int, state: Sequence[np.ndarray]) -> None:
        super().write(slot, pack_state(self._layouts, state))


class GatheredPool(Pool):
    """For an engine without plugins, which takes a batch's state in and gives the next state out."""

    def __init__(self, manifest: Manifest, queue: Queue, slots: int, rows: int) -> None:
        super().__init__(manifest.state.values(), queue, slots)
        before, after = self._allocate_parts(rows), self._allocate_parts(rows)
        floats = [size // 4 for size in self._sizes]
        self._table = self._upload(list(zip(self._parts, before, after, floats, strict=True)))
        names = [*manifest.state, *(f"next_{name}" for name in manifest.state)]
        self.addresses = dict(zip(names, before + after, strict=True))
        self._device.load(*move_state(1, 1, False).kernels)

    def move(self, stream: int, slots: int, rows: int, back: bool) -> None:
        move_state(len(self._parts), rows, back).run(self._device, stream, parts=self._table, slots=slots)

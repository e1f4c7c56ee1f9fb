"""A state pool in raw device memory, and the two ways in which an engine reaches it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.queues import Queue, Resource
from mamba3_plugins.pools import Layout, Pool, RingLayout, move_state


class DevicePool(Pool):
    """The plugins update a ring layout in its slots, which the engine's `pools` input describes to them.

    A plain layout is an input and an output of the engine, so `move` gathers and scatters it around each run.
    `names` are the state's graph inputs, and `batch` is the most streams of one run.
    """

    def __init__(
        self, layouts: Sequence[Layout], slots: int, queue: Queue, names: list[str], batch: int
    ) -> None:
        super().__init__(layouts, slots)
        self._queue, self._device = queue, driver.current()
        self._memory: list[Resource] = []
        self._sizes = [4 * math.prod(shape) for shape in self.shapes]  # of one slot
        self._parts = [self._allocate(slots * size) for size in self._sizes]
        self.addresses: dict[str, int] = {}  # of the engine's inputs and outputs that concern state
        in_place, moved = [], []
        tensors = zip(names, self._parts, self._sizes, strict=True)
        for layout in layouts:
            own = [next(tensors) for _ in layout.parts]
            if isinstance(layout, RingLayout):
                in_place.append([layout.tag, slots * layout.rows, *(address for _, address, _ in own)])
                self._device.load(*layout.flush(1).kernels)
                continue
            for name, address, size in own:
                before, after = self._allocate(batch * size), self._allocate(batch * size)
                self.addresses |= {name: before, f"next_{name}": after}
                moved.append([address, before, after, size // 4])
        if in_place:
            self.addresses["pools"] = self._upload_table(in_place)
        self._table = self._upload_table(self.form.table(self._parts))
        self._device.load(*self.form.plan.kernels)
        self._moved = len(moved)
        if moved:
            self._moves = self._upload_table(moved)
            self._device.load(*move_state(1, 1, False).kernels)

    def _allocate(self, size: int) -> int:
        self._memory.append(self._queue.allocate(size))
        return self._memory[-1].handle

    def _upload_table(self, table: list[list[int]]) -> int:
        array = np.array(table, np.int64)
        self._queue.upload(address := self._allocate(array.nbytes), array)
        return address

    def _addresses_of(self, slot: int) -> list[int]:
        return [part + slot * size for part, size in zip(self._parts, self._sizes, strict=True)]

    def move(self, stream: int, slots: int, rows: int, back: bool) -> None:
        """Call before the engine runs and, with `back`, after it. `slots` is the address of the batch's."""
        if self._moved:
            move_state(self._moved, rows, back).run(self._device, stream, parts=self._moves, slots=slots)

    def clear(self, slot: int) -> None:
        for address, size in zip(self._addresses_of(slot), self._sizes, strict=True):
            self._queue.zero(address, size)

    def copy(self, source: int, target: int) -> None:
        for copy in zip(self._addresses_of(target), self._addresses_of(source), self._sizes, strict=True):
            self._queue.copy(*copy)

    def pack(self, slot: int, address: int, back: bool) -> None:
        """Queue a copy of the slot to its packed form at `address` or, if `back`, from it."""
        addresses, stream = iter(self._addresses_of(slot)), self._queue.stream
        for layout in [] if back else self.layouts:
            fields = {"tag": layout.tag, "capacity": layout.rows} | {x: next(addresses) for x in layout.parts}
            if isinstance(layout, RingLayout):
                layout.flush(layout.rows).run(self._device, stream, **fields)
        self.form.plan.run(self._device, stream, parts=self._table, packed=address, slot=slot, back=back)

    def _download(self, slot: int) -> list[np.ndarray]:
        packed = self._queue.allocate(4 * self.form.size)
        self.pack(slot, packed.handle, back=False)
        return self.form.split(self._queue.download(packed.handle, (self.form.size,), np.float32))

    def _upload(self, slot: int, stored: list[np.ndarray]) -> None:
        packed = self._queue.allocate(4 * self.form.size)
        self._queue.upload(packed.handle, self.form.join(stored))
        self.pack(slot, packed.handle, back=True)
        self._queue.synchronize()

    def close(self) -> None:
        for memory in self._memory:
            memory.release()

"""Staging a batch for a GPU: all its arguments in one host buffer, so that one copy uploads them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mamba3_plugins.cuda.arrays import View
from mamba3_plugins.cuda.launch import aligned
from mamba3_runtime.backends.base import Batch
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, Manifest
from mamba3_runtime.text.sampling import GREEDY, Draw


class Stage:
    """The buffer for batches of up to one size. Arguments start at multiples of 256 bytes, for TensorRT.

    Padding rows have length 0 and name `idle_slot`. A new stage holds nothing else, so it touches no state.
    """

    def __init__(self, manifest: Manifest, size: Size, idle_slot: int) -> None:
        rows, time, positions = self.size = size
        self._idle_slot, self._takes_tokens = idle_slot, manifest.kind == LANGUAGE_MODEL
        fields = {spec.name: (spec.dtype, spec.batched(rows, time)) for spec in manifest.inputs}
        fields |= dict.fromkeys(("lengths", "slots"), ("int32", (rows,)))
        if self._takes_tokens:
            fields |= {"positions": ("int64", (rows, positions)), "draws": ("float64", (rows, len(GREEDY)))}
        self.offsets, end = {}, 0
        for name, (dtype, shape) in fields.items():
            self.offsets[name], end = end, end + aligned(np.dtype(dtype).itemsize * math.prod(shape))
        self.data = self._allocate(end)
        self.arrays: dict[str, np.ndarray] = {
            name: np.ndarray(shape, dtype, self.data, self.offsets[name])
            for name, (dtype, shape) in fields.items()
        }
        self.rows: tuple[list[int], list[int]] | None = None  # the slots and lengths that are loaded
        self._clear()

    def _allocate(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def _clear(self) -> None:
        self.data.fill(0)  # lengths of 0, valid ids and positions, and greedy draws
        self.arrays["slots"].fill(self._idle_slot)

    def device_copies(self, batch: Batch, address: int) -> list[tuple[int, int, int]]:
        """The copies (target, source, size) that add a batch's device inputs to the upload at `address`."""
        copies = []
        for name, view in batch.inputs.items():
            if type(view) is View:  # padding rows are fewer than real ones, and repeat them
                target, padding = address + self.offsets[name], self.arrays[name].nbytes - view.nbytes
                copies += [(target, view.address, view.nbytes), (target + view.nbytes, view.address, padding)]
        return [copy for copy in copies if copy[2]]

    def load(self, batch: Batch, size: Size, draws: Sequence[Draw] = ()) -> None:
        """Write a batch of this `size` into the buffer, and pad it. The last upload must have finished."""
        arrays, (rows, time, positions) = self.arrays, size
        if self._takes_tokens and size != self.size:
            self._clear()
        # A language model's stages share their memory. A module's keeps the rows of its last call.
        if self._takes_tokens or self.rows != (batch.slots, batch.lengths):
            self.rows = None
            arrays["slots"][:rows], arrays["lengths"][:rows] = batch.slots, batch.lengths
            if rows < self.size.rows:
                arrays["slots"][rows:], arrays["lengths"][rows:] = self._idle_slot, 0
            self.rows = batch.slots, batch.lengths
        if not self._takes_tokens:
            for name, array in batch.inputs.items():
                if type(array) is View:
                    continue
                arrays[name][:rows] = array
                if size != self.size:  # a module is sure to accept the first row again
                    arrays[name][rows:] = array[0]
            return
        arrays["input_ids"][:rows, :time] = batch.inputs["input_ids"]
        arrays["positions"][:rows, :positions] = batch.positions
        if draws and draws.count(GREEDY) == rows:
            arrays["draws"].fill(0)
        elif draws:
            values = np.fromiter(itertools.chain.from_iterable(draws), np.float64)
            arrays["draws"][:rows] = values.reshape(rows, -1)

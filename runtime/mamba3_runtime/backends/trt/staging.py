"""A batch's arguments in one buffer, so that one copy takes them to the device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mamba3_plugins.cuda.launch import aligned
from mamba3_runtime.backends.base import Batch
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, Manifest
from mamba3_runtime.text.sampling import GREEDY, Draw

NO_SLOT = -1  # of a padding row, whose length is 0


class Stage:
    """The layout for one size. Each argument starts at a multiple of 256 bytes, as TensorRT requires."""

    def __init__(self, manifest: Manifest, size: Size) -> None:
        rows, time, positions = self.size = size
        fields = {spec.name: (spec.dtype, spec.batched(rows, time)) for spec in manifest.inputs}
        fields |= dict.fromkeys(("lengths", "slots"), ("int32", (rows,)))
        self._has_positions = manifest.kind == LANGUAGE_MODEL
        if self._has_positions:
            fields |= {"positions": ("int64", (rows, positions)), "draws": ("float64", (rows, len(GREEDY)))}
        self.offsets, end = {}, 0
        for name, (dtype, shape) in fields.items():
            self.offsets[name], end = end, end + aligned(np.dtype(dtype).itemsize * math.prod(shape))
        self.data = np.zeros(end, np.uint8)
        self._views: dict[str, np.ndarray] = {
            n: np.ndarray(s, dtype, self.data, self.offsets[n]) for n, (dtype, s) in fields.items()
        }
        self._views["slots"].fill(NO_SLOT)  # so a new stage is a batch that touches no state

    def fill(self, batch: Batch, draws: Sequence[Draw]) -> None:
        views, rows = self._views, len(batch.slots)
        for name, array in batch.inputs.items():
            views[name][:rows] = array
        if self._has_positions:
            views["positions"][:rows] = batch.positions
        views["lengths"][:rows], views["lengths"][rows:] = batch.lengths, 0
        views["slots"][:rows], views["slots"][rows:] = batch.slots, NO_SLOT
        if draws:
            views["draws"][:rows] = draws

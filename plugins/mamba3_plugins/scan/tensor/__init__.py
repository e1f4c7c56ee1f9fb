"""The tensor-core kernels: how a layer is cut into tiles, and the memory that follows. See prepared.cuh."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from mamba3_plugins.cuda.launch import Kernel, ceil_div
from mamba3_plugins.scan import sizes
from mamba3_plugins.scan.shape import ITEM_BYTES, LayerShape

MAX_SIZE = 128  # of the head width and of the state size
RANKS = (1, 2, 4)
PREPARE_THREADS = 256
FORWARD = ("summarise", "scan_tensor")
BACKWARD = ("summarise", "replay_tensor", "summarise_reverse", "reverse_tensor")


def _tile(size: int) -> int:
    return next((tile for tile in (16, 32) if size <= tile), 64)


def _whole_kb(size: int) -> int:
    return ceil_div(size, 1024) * 1024


@dataclass(frozen=True)
class Tiling:
    shape: LayerShape
    dtype: str
    parts: int  # the bf16 numbers that a float32 operand is split into: see numbers.cuh

    @property
    def chunk_tokens(self) -> int:
        return 64 // self.shape.rank

    @property
    def tile_p(self) -> int:
        return _tile(self.shape.head_dim)

    @property
    def tile_n(self) -> int:
        return _tile(self.shape.state_size)

    @property
    def slices(self) -> int:
        return ceil_div(self.shape.head_dim, 64)

    @property
    def panels(self) -> int:
        return ceil_div(self.shape.state_size, 64)

    @property
    def rotating(self) -> int:
        """The panels that hold angles."""
        return ceil_div(self.shape.angles or 1, 32)

    @property
    def n_lanes(self) -> int:
        return self.panels * self.tile_n

    @property
    def k_lanes(self) -> int:
        return self.rotating * self.tile_n // 2

    @property
    def d_qk_slice(self) -> int:
        """Elements for a row's dk and dq, or for what `struct Saved` keeps there until they are written."""
        item = ITEM_BYTES[self.dtype]
        dk, dy, ssm = self.n_lanes * item, 2 * self.parts * self.tile_p, 2 * self.parts * self.n_lanes
        before_ssm = max(dy, dk) if self.parts == 3 else dy  # which then fetches S after it has written dk
        return max(2 * dk, before_ssm + ssm) // item

    @property
    def summary_bytes(self) -> int:
        """Of one head."""
        return 4 * self.slices * (self.tile_p * self.n_lanes + 32 * self.panels + 4)

    def prepared_bytes(self, tokens: int) -> dict[str, int]:
        rows = tokens * self.shape.groups * self.shape.rank
        return {
            "prepared": rows * 2 * self.n_lanes * ITEM_BYTES[self.dtype],
            "omega": tokens * self.k_lanes * 4,
        }

    def shared_bytes(self, name: str) -> int:
        """The size of a kernel's `struct Shared`."""

        def panel(rows: int, columns: int) -> int:
            return self.parts * _whole_kb(2 * rows * columns)

        exact, p, n = self.parts == 3, self.tile_p, self.tile_n
        keys, values, state = self.panels * panel(64, n), panel(64, p), self.panels * panel(p, n)
        chunk = keys + _whole_kb(68 * (8 if exact else 4) + 512 * self.rotating)
        if name.startswith("summarise"):
            return chunk + values
        if name == "reverse_tensor":
            mixed = panel(64, 64) if p < 64 else 0
            return chunk + keys + 2 * values + mixed + (1 if exact else 2) * state + self.rotating * 128 * n
        return (
            chunk
            + 1024 * self.shape.out_norm
            + self.slices * (state + values + 4 * max(self.panels * panel(16, n), 64 * p))
        )

    def resident_blocks(self, name: str) -> int:
        """How many blocks a multiprocessor should hold, which caps their registers."""
        if self.parts > 1:
            return 1  # that is, no cap
        width = self.n_lanes + self.tile_p + (32 if name in ("replay_tensor", "reverse_tensor") else 0)
        groups = 4 if width <= 64 else 3 if width <= 96 else 2
        return max(1, groups * 128 // self._threads(name))

    def _threads(self, name: str) -> int:
        return 128 * (self.slices if name in ("scan_tensor", "replay_tensor") else 1)

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        tiles = {"TILE_P": self.tile_p, "TILE_N": self.tile_n, "PANELS": self.panels, "PARTS": self.parts}
        return sizes.constants(self.shape, self.dtype) | tiles | {"SLICES": self.slices}

    def kernel(self, name: str, **constants: int) -> Kernel:
        path, constants = f"scan/tensor/{name}", self.constants | constants
        if name == "prepare":
            return Kernel.of(path, PREPARE_THREADS, **constants)
        constants["RESIDENT_BLOCKS"] = self.resident_blocks(name)
        return Kernel.of(path, self._threads(name), self.shared_bytes(name), **constants)

    def prepare_blocks(self, tokens: int) -> int:
        return ceil_div(tokens * self.shape.groups * self.shape.rank * self.tile_n // 2, PREPARE_THREADS)

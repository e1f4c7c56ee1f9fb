"""What every scan kernel is compiled with, and the memory of the general route and the step."""

from __future__ import annotations

import math
from typing import Any

from mamba3_plugins.cuda.launch import ceil_div, dtype_constant
from mamba3_plugins.scan.shape import LayerShape, Mamba2Shape

GENERAL_THREADS = 256
GENERAL_SHARED_BYTES = 64 * 1024  # all that sm_75 has


def constants(shape: LayerShape, dtype: str) -> dict[str, Any]:
    """What layer.cuh is compiled with."""
    return {
        "DTYPE": dtype_constant(dtype),
        "H": shape.heads,
        "P": shape.head_dim,
        "N": shape.state_size,
        "G": shape.groups,
        "R": shape.rank,
        "K": shape.angles,
        "MIMO": shape.is_mimo,
        "MAMBA2": isinstance(shape, Mamba2Shape),
        "OUT_NORM": shape.out_norm,
        "SOFTPLUS": shape.a_activation == "softplus",
        "A_FLOOR": float(shape.a_floor),
        "NORM_EPS": float(shape.norm_eps),
        "RING": ring_tokens(shape),
        "RING_FLOATS": ring_floats(shape),
    }


def padded(size: int) -> int:
    """To whole warps, and at least one."""
    return ceil_div(size or 1, 32) * 32


def tile_bytes(shape: LayerShape, tokens: int) -> int:
    """Shared memory of the general route: a Tile, and one more (R, P) matrix a token."""
    n, p, k = shape.rank * padded(shape.state_size), shape.rank * padded(shape.head_dim), shape.angles or 1
    return 4 * (tokens * (2 * n + 2 * p + padded(shape.head_dim) + 4 + 2 * k) + n + p + k) + 16


def ring_tokens(shape: LayerShape) -> int:
    """Steps between writes of S. A step moves S / tokens to write it, and half the ring to read that."""
    best = min(math.isqrt(2 * shape.head_dim * shape.state_size // _token_floats(shape)), 8)
    return next((t for t in range(best, 1, -1) if step_bytes(shape, t) <= 48 * 1024), 1)


def ring_floats(shape: LayerShape) -> int:
    """A Ring and its tokens."""
    mimo_x = shape.is_mimo * shape.rank * padded(shape.head_dim)
    return 32 + mimo_x + (ring_tokens(shape) - 1) * _token_floats(shape)


def step_bytes(shape: LayerShape, ring: int) -> int:
    """Shared memory of the step."""
    r, n, p = shape.rank, padded(shape.state_size), padded(shape.head_dim)
    return 4 * ((ring + 1) * (_token_floats(shape) + r * r + 1) + r * (n + 3 * p + 8) + shape.angles + 8)


def _token_floats(shape: LayerShape) -> int:
    return shape.rank * padded(shape.state_size) + padded(shape.head_dim)

"""The routes through the scan: what each admits, and the constants and tile sizes that it compiles with."""

from __future__ import annotations

import math
from typing import Any

from mamba3_plugins.cuda.launch import Target, ceil_div, dtype_constant
from mamba3_plugins.scan.shape import LayerShape, Mamba2Shape

# Best first. The two tensor-core routes are one source with two forms of matrix product.
ROUTES = ("wgmma", "mma", "general")
MIN_ARCH = 75
GENERAL_THREADS = 256
GENERAL_SHARED_BYTES = 64 * 1024  # all that sm_75 has


def refusal(route: str, shape: LayerShape, dtype: str, target: Target) -> str | None:
    """Why `route` does not admit this layer on this device, or None if it does."""
    if route not in ROUTES:
        return f"there is no such route; choose from {', '.join(ROUTES)}"
    if route == "general":
        if target.arch < MIN_ARCH:
            return f"it needs sm_{MIN_ARCH} or later, and this GPU is sm_{target.arch}"
        if max(tile_bytes(shape, 1), step_bytes(shape, 1)) > GENERAL_SHARED_BYTES:
            sizes = f"rank {shape.rank}, head width {shape.head_dim} and state size {shape.state_size}"
            return f"one token at {sizes} does not fit {GENERAL_SHARED_BYTES // 1024} KB of shared memory"
        return None
    if target.arch < 80 or (route == "wgmma" and target.arch != 90):
        return f"it needs {'sm_90' if route == 'wgmma' else 'sm_80 or later'}, and this is sm_{target.arch}"
    if dtype not in ("f16", "bf16"):
        return "it needs f16 or bf16"
    if shape.head_dim != 64 or shape.state_size not in (64, 128) or shape.rank not in (1, 2, 4):
        return "it needs head width 64, state size 64 or 128, and rank 1, 2 or 4"
    return None


def admitted(shape: LayerShape, dtype: str, target: Target) -> list[str]:
    return [route for route in ROUTES if refusal(route, shape, dtype, target) is None]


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


def chunk_tokens(shape: LayerShape) -> int:
    """Tokens in a chunk of the tensor-core routes."""
    return 64 // shape.rank


def chunk_bytes(shape: LayerShape, extra_panels: int = 0) -> int:
    """Shared memory of the tensor-core routes: a Chunk, and further panels."""
    return 8192 * (3 + shape.state_size // 64 + extra_panels) + 2048

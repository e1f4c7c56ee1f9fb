"""Launch lists of the kernels between the scans of a language model."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.scan.shape import ITEM_BYTES

MATVEC_KINDS = ("project", "gate", "logits", "add", "linear")
MATVEC_TOKENS = 8  # the most
THREADS = 256
LANE_BYTES = 256  # of weights that a lane of matvec.cu holds in registers


@functools.lru_cache(maxsize=1024)
def add_norm(dtype: str, rows: int, columns: int, layer_norm: bool, eps: float) -> Plan:
    kernel = Kernel.of("dense/add_norm", THREADS, 64, **constants(dtype, columns, layer_norm, eps))
    return Plan((Launch(kernel, rows, overlap=True),))


@functools.lru_cache(maxsize=1024)
def swiglu(dtype: str, rows: int, columns: int) -> Plan:
    pieces = columns * ITEM_BYTES[dtype] // 16 if columns * ITEM_BYTES[dtype] % 16 == 0 else columns
    kernel = Kernel.of("dense/swiglu", THREADS, **constants(dtype, columns))
    return Plan((Launch(kernel, ceil_div(rows * pieces, THREADS), {"rows": rows}, overlap=True),))


@functools.lru_cache(maxsize=1024)
def matvec(
    kind: str,
    dtype: str,
    rows: int,
    columns: int,
    layer_norm: bool,
    eps: float,
    tokens: int = 1,
    arch: int = 75,
) -> Plan | None:
    """None where rows of the weight are unaligned, or too long for the registers or for shared memory."""
    row_bytes, padded = columns * ITEM_BYTES[dtype], 1 << (tokens - 1).bit_length()
    fitting = 32 * LANE_BYTES // row_bytes
    tiles = 1 if kind in ("add", "linear") else min(fitting, 2)  # these have few rows, to be spread out
    shared_bytes = matvec_shared_bytes(row_bytes, padded, tiles, arch)
    too_long = fitting < (2 if kind == "gate" else 1) or not shared_bytes
    if row_bytes % 16 or too_long or tokens > MATVEC_TOKENS:
        return None
    sizes = constants(dtype, columns, layer_norm, eps) | {"ROW_TILES": tiles, "TOKENS": padded}
    # The head has rows to spare, and short ones would take longer to norm for than to read.
    rounds = 4 if kind == "logits" and row_bytes <= 2048 else 1
    sizes["ROUNDS"] = rounds
    kernel = Kernel.of("dense/matvec", THREADS, shared_bytes, **sizes, KIND=MATVEC_KINDS.index(kind))
    blocks = ceil_div(rows, rounds * (8 if kind == "gate" else 8 * tiles))
    return Plan((Launch(kernel, blocks, {"rows": rows, "tokens": tokens}, overlap=True),))


def matvec_shared_bytes(token_bytes: int, tokens: int, tiles: int, arch: int) -> int:
    """The size of `struct Shared` in tiles.cuh, or 0 if it does not fit."""
    size = tokens * (ceil_div(token_bytes, 128) * 128 + 128 + 256 * tiles)
    return size if size <= 1024 * (64 if arch == 75 else 99) else 0


def constants(dtype: str, columns: int, layer_norm: bool = False, eps: float = 0.0) -> dict:
    """What dense.cuh needs defined."""
    return {"DTYPE": dtype_constant(dtype), "COLUMNS": columns, "LAYER_NORM": layer_norm, "NORM_EPS": eps}

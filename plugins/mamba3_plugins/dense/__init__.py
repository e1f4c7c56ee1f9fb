"""Launch lists of the kernels between the scans of a language model."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.scan.shape import ITEM_BYTES

MATVEC_KINDS = ("project", "gate", "logits", "add")
_THREADS = 256
_LANE_BYTES = 256  # of weights that a lane of matvec.cu holds in registers


@functools.lru_cache(maxsize=1024)
def add_norm(dtype: str, rows: int, columns: int, layer_norm: bool, eps: float) -> Plan:
    kernel = Kernel.of("dense/add_norm", _THREADS, 64, **_constants(dtype, columns, layer_norm, eps))
    return Plan((Launch(kernel, rows, overlap=True),))


@functools.lru_cache(maxsize=1024)
def swiglu(dtype: str, rows: int, columns: int) -> Plan:
    pieces = columns * ITEM_BYTES[dtype] // 16 if columns * ITEM_BYTES[dtype] % 16 == 0 else columns
    kernel = Kernel.of("dense/swiglu", _THREADS, **_constants(dtype, columns))
    return Plan((Launch(kernel, ceil_div(rows * pieces, _THREADS), {"rows": rows}, overlap=True),))


def matvec(kind: str, dtype: str, rows: int, columns: int, layer_norm: bool, eps: float) -> Plan | None:
    """None where rows of the weight are unaligned, or too long for a warp's registers."""
    row_bytes = columns * ITEM_BYTES[dtype]
    fitting = 32 * _LANE_BYTES // row_bytes
    if row_bytes % 16 or fitting < (2 if kind == "gate" else 1):
        return None
    warp_rows = 1 if kind == "add" else min(fitting, 2)  # "add" has few rows, and wants them spread out
    kernel = Kernel.of(
        "dense/matvec",
        _THREADS,
        row_bytes + 64,
        **_constants(dtype, columns, layer_norm, eps),
        KIND=MATVEC_KINDS.index(kind),
        WARP_ROWS=warp_rows,
    )
    block_rows = _THREADS // 32 * (1 if kind == "gate" else warp_rows)
    return Plan((Launch(kernel, ceil_div(rows, block_rows), {"rows": rows}, overlap=True),))


def _constants(dtype: str, columns: int, layer_norm: bool = False, eps: float = 0.0) -> dict:
    return {"DTYPE": dtype_constant(dtype), "COLUMNS": columns, "LAYER_NORM": layer_norm, "NORM_EPS": eps}

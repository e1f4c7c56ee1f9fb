"""Launch lists for quantised weights: see codes.cuh."""

from __future__ import annotations

import functools

from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.quantized import Packing
from mamba3_plugins.scan.shape import ITEM_BYTES

# The most tokens of a "linear" product. Each 8 read the codes again, from the cache. Past this, that moves
# more bytes than writing the weight out in 16 bits for cuBLAS does.
LINEAR_TOKENS = 32
_OWN_RUNS = 4  # of 8 weights, that a thread of dequantize.cu takes


@functools.lru_cache(maxsize=1024)
def dequantize(dtype: str, packing: Packing, rows: int) -> Plan:
    """Writes `rows` quantised rows as `dtype`. They may hold up to 2^34 weights."""
    sizes = {"COLUMNS": packing.columns, "BITS": packing.bits, "BLOCK": packing.block, "OWN": _OWN_RUNS}
    kernel = Kernel.of("dense/dequantize", dense.THREADS, DTYPE=dtype_constant(dtype), **sizes)
    if (runs := rows * ceil_div(packing.columns, 8)) > 2**31:
        raise ValueError(
            f"{rows} rows of {packing.columns} weights are too many for one call: split its batch"
        )
    return Plan((Launch(kernel, ceil_div(runs, _OWN_RUNS * dense.THREADS), {"rows": rows}),))


@functools.lru_cache(maxsize=4096)
def matvec(
    kind: str, dtype: str, packing: Packing, layer_norm: bool, eps: float, tokens: int, arch: int
) -> Plan | None:
    """`dense.matvec` for a quantised weight. None where the tokens are unaligned, or too many or too long."""
    token_bytes = packing.columns * ITEM_BYTES[dtype]
    own = ceil_div(packing.columns * packing.bits, 32 * 128)  # a lane's pieces of a row
    tiles = 4 if 64 * own <= dense.LANE_BYTES and kind != "add" else 2  # "add" has few rows, to be spread out
    spans = ceil_div(16 * tiles * own, dense.LANE_BYTES)
    padded = 1 << (tokens - 1).bit_length()
    if kind == "linear" and tokens > 1:  # one kernel for all, which takes a group of tokens in each block
        padded = 8 if dense.matvec_shared_bytes(token_bytes, 8, tiles, arch) else 4
    shared_bytes = dense.matvec_shared_bytes(token_bytes, padded, tiles, arch)
    if token_bytes % 16 or not shared_bytes or tokens > (LINEAR_TOKENS if kind == "linear" else 8):
        return None
    if packing.tail and (kind == "gate" or token_bytes > 32 * dense.LANE_BYTES):
        return None
    rounds = 4 if kind == "logits" and not packing.tail else 1
    lane_bytes = max(16 * tiles * ceil_div(own, spans), bool(packing.tail) * token_bytes // 32)
    small = lane_bytes <= 128 and dtype != "f32" and arch >= 80 and (padded <= 2 or kind in ("add", "linear"))
    constants = dense.constants(dtype, packing.columns, layer_norm, eps) | {
        "KIND": dense.MATVEC_KINDS.index(kind),
        "ROW_TILES": tiles,
        "TOKENS": padded,
        "ROUNDS": rounds,
        "BITS": packing.bits,
        "BLOCK": packing.block,
        "SPANS": spans,
        "HAS_TAIL": packing.tail > 0,
        "RESIDENT": 3 if small else 2,
    }
    kernel = Kernel.of("dense/matvec", dense.THREADS, shared_bytes, **constants)
    blocks = ceil_div(packing.rows - packing.tail, 8 * tiles * rounds) + ceil_div(packing.tail, 8)
    rows = packing.rows // (2 if kind == "gate" else 1)
    values = {"rows": rows, "tokens": tokens, "tail_rows": packing.tail}
    return Plan((Launch(kernel, blocks * ceil_div(tokens, padded), values, overlap=True),))

"""Launch lists for quantised weights: see codes.cuh."""

from __future__ import annotations

import functools

from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.quantized import Packing
from mamba3_plugins.scan.shape import ITEM_BYTES

# The most tokens of a "linear" product, where matmul.cu is not used. Each 8 move 1 to 1.5 bytes a weight
# through the cache, and writing the weight out for cuBLAS moves about 5, mostly through the slower memory.
LINEAR_TOKENS = 48
_OWN_ROWS = 4  # in which a thread of dequantize.cu takes 8 columns
# A launch that overlaps the one before it piles its blocks onto the multiprocessors that come free first.
# Shared memory that it does not need spreads them: 76 KiB allows two on each of an sm_90, and 114 KiB one.
# By kind, and whether there are at most two tokens.
_RESERVED_KIB = {("project", True): 76, ("gate", True): 76, ("add", True): 76, ("add", False): 114}


@functools.lru_cache(maxsize=1024)
def dequantize(dtype: str, packing: Packing, rows: int, wide: bool = False, overlap: bool = False) -> Plan:
    """Writes `rows` quantised rows as `dtype`, which the scales have, or if `wide` as float32.

    Raises ValueError past 2^30 rows or about 2^35 weights.
    """
    sizes = {"COLUMNS": packing.columns, "BITS": packing.bits, "BLOCK": packing.block, "OWN": _OWN_ROWS}
    sizes["WIDE"] = wide or dtype == "f32"
    kernel = Kernel.of("dense/dequantize", dense.THREADS, DTYPE=dtype_constant(dtype), **sizes)
    if max(rows, threads := ceil_div(rows, _OWN_ROWS) * ceil_div(packing.columns, 8)) > 2**30:
        raise ValueError(
            f"{rows} rows of {packing.columns} weights are too many for one call: split its batch"
        )
    return Plan((Launch(kernel, ceil_div(threads, dense.THREADS), {"rows": rows}, overlap),))


@functools.lru_cache(maxsize=4096)
def matvec(
    kind: str, dtype: str, packing: Packing, layer_norm: bool, eps: float, tokens: int, arch: int
) -> Plan | None:
    """`dense.matvec` for a quantised weight. None where the tokens are unaligned, or too many or too long."""
    token_bytes = packing.columns * ITEM_BYTES[dtype]
    own = ceil_div(packing.columns * packing.bits, 32 * 128)  # a lane's pieces of a row
    # More rows share a block's work on its tokens, but the layers of `spread` have too few rows for that.
    spread = kind == "add" or (kind == "linear" and tokens <= dense.MATVEC_TOKENS)
    tiles = 2 if spread or 64 * own > dense.LANE_BYTES else 4
    spans = ceil_div(16 * tiles * own, dense.LANE_BYTES)
    padded = 1 << (tokens - 1).bit_length()
    if kind == "linear" and tokens > 1:  # each block takes a group of the tokens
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
    if arch == 90:
        shared_bytes = max(shared_bytes, 1024 * _RESERVED_KIB.get((kind, padded <= 2), 0))
    kernel = Kernel.of("dense/matvec", dense.THREADS, shared_bytes, **constants)
    blocks = ceil_div(packing.rows - packing.tail, 8 * tiles * rounds) + ceil_div(packing.tail, 8)
    rows = packing.rows // (2 if kind == "gate" else 1)
    values = {"rows": rows, "tokens": tokens, "tail_rows": packing.tail}
    return Plan((Launch(kernel, blocks * ceil_div(tokens, padded), values, overlap=True),))

"""Launch lists of matmul.cu, which multiplies a batch or a short prompt by a quantised weight."""

from __future__ import annotations

from typing import NamedTuple

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, ceil_div, dtype_constant
from mamba3_plugins.dense import THREADS
from mamba3_plugins.quantized import Packing


class Tiling(NamedTuple):
    """What a block takes: its tokens, the columns of a stage, and KiB of shared memory."""

    tokens: int
    depth: int
    shared_kib: int
    resident: int  # blocks on a multiprocessor
    fill: float  # columns are split until there are about this many blocks for each multiprocessor


ROWS = 64  # of a block
# The fastest on an H200 at the 1.5B size. With fewer tokens matvec.cu is faster, and with more cuBLAS is.
TILINGS = (Tiling(32, 128, 75, 3, 4.5), Tiling(64, 128, 99, 2, 2.25), Tiling(128, 64, 99, 2, 2.25))
MIN_TOKENS, MAX_TOKENS = 17, TILINGS[-1].tokens
_MAX_SPLITS = 8
_SPLIT_COLUMNS = 256  # the least that repay a block's partial sums
_PREFETCHED_BYTES = 24 << 20


def choose(dtype: str, packing: Packing, tokens: int, target: Target) -> tuple[Tiling, int] | None:
    """Tiling and splits. None for float32, without tensor cores, or for unaligned, few or many tokens."""
    if dtype == "f32" or target.arch < 80 or packing.columns % 8 or not MIN_TOKENS <= tokens <= MAX_TOKENS:
        return None
    tiling = next(x for x in TILINGS if tokens <= x.tokens)
    splits = int(target.multiprocessors * tiling.fill) // _tiles(packing, tokens, tiling)
    return tiling, max(min(splits, packing.columns // _SPLIT_COLUMNS, _MAX_SPLITS), 1)


def matmul(dtype: str, packing: Packing, tokens: int, arch: int, tiling: Tiling, splits: int) -> Plan:
    """The product in these tiles, each of which `splits` blocks share by columns."""
    run = 4 if is_aligned(packing) else 1
    constants = {"DTYPE": dtype_constant(dtype), "RUN": run}
    kernel = Kernel.of(
        "dense/matmul",
        2 * ROWS,
        1024 * tiling.shared_kib,
        **constants,
        COLUMNS=packing.columns,
        BITS=packing.bits,
        BLOCK=packing.block,
        HAS_TAIL=packing.tail > 0,
        TOKENS=tiling.tokens,
        DEPTH=tiling.depth,
        RESIDENT=tiling.resident if arch == 90 else 1,
        WGMMA=arch == 90,
    )
    values = {"rows": packing.rows, "tail_rows": packing.tail, "tokens": tokens, "splits": splits}
    values["prefetches"] = int(packing.rows * packing.columns * packing.bits <= 8 * _PREFETCHED_BYTES)
    product = Launch(kernel, _tiles(packing, tokens, tiling) * splits, values, overlap=True)
    if splits == 1:
        return Plan((product,))
    size = tokens * packing.rows
    adder = Kernel.of("dense/sum_splits", THREADS, **constants, MAX_SPLITS=_MAX_SPLITS)
    total = Launch(adder, ceil_div(size, THREADS * run), values, overlap=True)
    return Plan((product, total), {"partial": 4 * splits * size})


def is_aligned(packing: Packing) -> bool:
    """Whether the outputs can be stored four at a time."""
    return packing.rows % 4 == packing.tail % 4 == 0


def _tiles(packing: Packing, tokens: int, tiling: Tiling) -> int:
    bands = ceil_div(packing.rows - packing.tail, ROWS) + ceil_div(packing.tail, ROWS)
    return bands * ceil_div(tokens, tiling.tokens)

"""Launch lists of matmul.cu, which multiplies a batch or a prompt by a quantised weight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, ceil_div, dtype_constant
from mamba3_plugins.dense import MATVEC_TOKENS, THREADS
from mamba3_plugins.quantized import Packing

MIN_TOKENS, MAX_TOKENS = MATVEC_TOKENS + 1, 1024
_COPIERS = 128
_MAX_SPLITS = 8
_SPLIT_COLUMNS = 192  # the least that repay a block's partial sums


class Tiling(NamedTuple):
    """What a block takes: its rows and tokens, the columns of a stage, and KiB of shared memory."""

    rows: int
    tokens: int
    depth: int
    shared_kib: int
    resident: int  # blocks on a multiprocessor
    most_tokens: int  # in a call
    cost: float  # microseconds for 128 columns, in all of a multiprocessor's blocks at once


class Layout(NamedTuple):
    """In the last `split_bands` bands of rows, `splits` blocks share each tile by columns."""

    tiling: Tiling
    splits: int = 1
    split_bands: int = 0


# The costs, here and in `_cost`, are a least-squares fit to an H200's times at the 187M and 1.5B sizes.
_WGMMA_TILINGS = (
    Tiling(64, 32, 128, 113, 2, 32, 0.57),
    Tiling(64, 64, 128, 113, 2, 64, 0.66),
    Tiling(64, 128, 128, 227, 1, MAX_TOKENS, 0.68),
    Tiling(128, 128, 128, 227, 1, MAX_TOKENS, 0.95),
    Tiling(128, 192, 64, 227, 1, MAX_TOKENS, 1.32),
    Tiling(128, 256, 64, 227, 1, MAX_TOKENS, 1.54),
)
# These fit every other GPU. Past 128 tokens, cuBLAS is the safer guess on a GPU that has not been timed.
_MMA_TILINGS = (
    Tiling(64, 32, 128, 99, 1, 32, 0.4),
    Tiling(64, 64, 128, 99, 1, 64, 0.5),
    Tiling(64, 128, 64, 99, 1, 128, 0.7),
)


def tilings(dtype: str, packing: Packing, arch: int) -> tuple[Tiling, ...]:
    """They need 16 bits, tensor cores, aligned rows, and an even number of scales, to read in pairs."""
    scales = (packing.rows - packing.tail) * packing.blocks
    if dtype == "f32" or arch < 80 or packing.columns % 8 or scales % 2:
        return ()
    return _WGMMA_TILINGS if arch == 90 else _MMA_TILINGS


def choose(dtype: str, packing: Packing, tokens: int, target: Target) -> Layout | None:
    """The layout that should be fastest. None unless one should beat dequantising for cuBLAS."""
    if not MIN_TOKENS <= tokens <= MAX_TOKENS:
        return None
    costs = {
        layout: _cost(packing, tokens, target, layout)
        for tiling in tilings(dtype, packing, target.arch)
        if tokens <= tiling.most_tokens
        for layout in _layouts(packing, tokens, target, tiling)
    }
    widened = 4.1 + packing.rows * packing.columns * (114 + 0.33 * tokens) / 1e6 / target.multiprocessors
    return min((layout for layout in costs if costs[layout] < widened), key=costs.__getitem__, default=None)


def _layouts(packing: Packing, tokens: int, target: Target, tiling: Tiling) -> Iterator[Layout]:
    """Columns are split where blocks would be too few: in all bands, or in those past the last full wave."""
    yield Layout(tiling)
    bands, groups = _bands(packing, tiling), ceil_div(tokens, tiling.tokens)
    wave = target.multiprocessors * tiling.resident
    for split_bands in {bands, bands - bands * groups // wave * wave // groups} - {0}:
        most = min(_MAX_SPLITS, packing.columns // _SPLIT_COLUMNS, 2 * wave // (split_bands * groups))
        yield from (Layout(tiling, splits, split_bands) for splits in range(2, most + 1))


def _cost(packing: Packing, tokens: int, target: Target, layout: Layout) -> float:
    """Microseconds, for each wave of blocks and for the partial sums."""
    tiling, splits, split_bands = layout
    groups, depths = ceil_div(tokens, tiling.tokens), ceil_div(packing.columns, tiling.depth)
    start_and_store, cost = tiling.resident * tiling.rows * tiling.tokens / 16_000, 0.4
    for bands, parts in ((_bands(packing, tiling) - split_bands, 1), (split_bands, splits)):
        waves = ceil_div(bands * groups * parts, target.multiprocessors * tiling.resident)
        cost += waves * (start_and_store + ceil_div(depths, parts) * tiling.depth / 128 * tiling.cost)
    if partial_sums := splits * tokens * _split_rows(packing, layout):
        cost += 1.4 + partial_sums * 190 / 1e6 / target.multiprocessors
    return cost


def matmul(dtype: str, packing: Packing, tokens: int, arch: int, layout: Layout) -> Plan:
    """The product, and if any columns are split, the launch that adds their sums."""
    (tiling, splits, split_bands), split_rows = layout, _split_rows(packing, layout)
    constants = {"DTYPE": dtype_constant(dtype), "ALIGNED": is_aligned(packing)}
    kernel = Kernel.of(
        "dense/matmul",
        2 * tiling.rows + _COPIERS,
        1024 * tiling.shared_kib,
        **constants,
        COLUMNS=packing.columns,
        BITS=packing.bits,
        BLOCK=packing.block,
        HAS_TAIL=packing.tail > 0,
        COPIERS=_COPIERS,
        TOKENS=tiling.tokens,
        DEPTH=tiling.depth,
        RESIDENT=tiling.resident,
        WGMMA=arch == 90,
    )
    values = {"rows": packing.rows, "tail_rows": packing.tail, "tokens": tokens, "splits": splits}
    values |= {"whole_rows": packing.rows - split_rows, "split_bands": split_bands}
    blocks = (_bands(packing, tiling) + split_bands * (splits - 1)) * ceil_div(tokens, tiling.tokens)
    product = Launch(kernel, blocks, values, overlap=True)
    if not split_bands:
        return Plan((product,))
    adder = Kernel.of("dense/sum_splits", THREADS, **constants, MAX_SPLITS=_MAX_SPLITS)
    blocks = ceil_div(tokens * split_rows, THREADS * (4 if is_aligned(packing) else 1))
    total = Launch(adder, blocks, values, overlap=True)
    return Plan((product, total), {"partial": 4 * splits * tokens * split_rows})


def is_aligned(packing: Packing) -> bool:
    """Whether the outputs can be stored four at a time."""
    return packing.rows % 4 == packing.tail % 4 == 0


def _bands(packing: Packing, tiling: Tiling) -> int:
    """The tail starts a band of its own."""
    return ceil_div(packing.rows - packing.tail, tiling.rows) + ceil_div(packing.tail, tiling.rows)


def _split_rows(packing: Packing, layout: Layout) -> int:
    rows, coded = layout.tiling.rows, packing.rows - packing.tail
    whole_bands = _bands(packing, layout.tiling) - layout.split_bands
    in_tail = whole_bands - ceil_div(coded, rows)
    return packing.rows - whole_bands * rows if in_tail < 0 else max(packing.tail - in_tail * rows, 0)

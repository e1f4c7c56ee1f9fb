"""The launch list that applies each row's own LoRA adapter to one linear layer: see low_rank.cuh."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.scan.shape import ITEM_BYTES

PADDING = 8  # elements; each row of a factor is padded to a multiple
RANK_STEP = 16
_TOKENS = 8  # of a prompt that share one read of the factors
_SHRINK_THREADS, _SHRINK_RANKS, _EXPAND_THREADS = 256, 4, 64


@functools.lru_cache(maxsize=1024)
def low_rank(dtype: str, rows: int, time: int, inputs: int, outputs: int, ranks: int) -> Plan:
    """`ranks` is a multiple of RANK_STEP. Only the dtype, and whether `time` is 1, choose the kernels."""
    tokens = 1 if time == 1 else _TOKENS
    constants = {"DTYPE": dtype_constant(dtype), "TOKENS": tokens}
    shrink = Kernel.of("dense/shrink", _SHRINK_THREADS, 1024, **constants, RANKS=_SHRINK_RANKS)
    expand = Kernel.of("dense/expand", _EXPAND_THREADS, **constants)
    sizes = {"time": time, "inputs": inputs, "outputs": outputs, "ranks": ranks}
    groups, tiles = rows * ceil_div(time, tokens), ceil_div(outputs * ITEM_BYTES[dtype], 16 * _EXPAND_THREADS)
    launches = (
        Launch(shrink, groups * ranks // _SHRINK_RANKS, sizes, overlap=True),
        Launch(expand, groups * tiles, sizes, overlap=True),
    )
    return Plan(launches, {"low": 4 * rows * time * ranks})

"""Launch lists of the training kernels: the loss, the dense layers' backward pass, and the update."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.scan.shape import ITEM_BYTES

# The order of a norm's sum follows from these two, so they never depend on the device.
NORM_BLOCKS = 1024
NORM_BLOCK_LANES = 1024
_F32 = dtype_constant("f32")


@functools.lru_cache(maxsize=1024)
def measure_norm(longest_span: int) -> Plan:
    blocks = norm_blocks(longest_span)
    fold = Launch(_clip_kernel("fold"), 1, {"partial_count": blocks})
    return Plan((Launch(_clip_kernel("squares"), blocks), fold), {"partials": 8 * blocks})


@functools.lru_cache(maxsize=1024)
def apply_factor(longest_span: int) -> Plan:
    return Plan((Launch(_clip_kernel("apply"), norm_blocks(longest_span)),))


def norm_blocks(longest_span: int) -> int:
    """How many of the grid's blocks hold any element. The others would add zeros."""
    return min(ceil_div(longest_span, NORM_BLOCK_LANES), NORM_BLOCKS)


def _clip_kernel(stage: str) -> Kernel:
    threads, shared_bytes = NORM_BLOCK_LANES // 4, 8 * NORM_BLOCK_LANES
    return Kernel.of(f"training/clip_{stage}", threads, shared_bytes, DTYPE=_F32, BLOCKS=NORM_BLOCKS)


@functools.cache
def update_scale() -> Plan:
    return Plan((Launch(Kernel.of("training/update_scale", 32, DTYPE=_F32), 1),))


@functools.lru_cache(maxsize=1024)
def adamw(count: int) -> Plan:
    schedule, update = (
        Kernel.of("training/adamw_schedule", 32, DTYPE=_F32),
        Kernel.of("training/adamw_update", 256, DTYPE=_F32),
    )
    return Plan((Launch(schedule, 1), Launch(update, ceil_div(count, 4 * update.threads), {"count": count})))


@functools.lru_cache(maxsize=1024)
def cross_entropy(dtype: str, rows: int, columns: int) -> Plan:
    threads = 512 if columns >= 8192 else 64  # a short row would leave most of a large block idle
    kernel = Kernel.of(
        "training/cross_entropy", threads, threads // 4, DTYPE=dtype_constant(dtype), COLUMNS=columns
    )
    return Plan((Launch(kernel, rows),))


@functools.lru_cache(maxsize=1024)
def add_norm_backward(dtype: str, rows: int, columns: int, eps: float) -> Plan:
    """Each of its blocks writes one row of `d_weight`, for the caller to add up."""
    constants = {"DTYPE": dtype_constant(dtype), "COLUMNS": columns, "NORM_EPS": eps}
    blocks = min(ceil_div(rows, 8), 1024)  # eight rows a block keep d_weight a small share of the traffic
    kernel = Kernel.of("dense/add_norm_backward", 256, 128, **constants)
    return Plan((Launch(kernel, blocks, {"rows": rows, "blocks": blocks}),))


@functools.lru_cache(maxsize=1024)
def swiglu_backward(dtype: str, rows: int, columns: int) -> Plan:
    kernel = Kernel.of("dense/swiglu_backward", 256, DTYPE=dtype_constant(dtype), COLUMNS=columns)
    pieces = rows * columns * ITEM_BYTES[dtype] // 16
    return Plan((Launch(kernel, ceil_div(pieces, kernel.threads), {"rows": rows}),))

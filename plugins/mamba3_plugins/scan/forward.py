"""The launch list of the forward scan: the one place that chooses its kernels, grids and workspace.

An engine carries `plan` and `workspace_bound` as traced by tensorrt/symbolic.py. So they may use the batch
and the length only in integer arithmetic, comparisons and `isqrt`.
"""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, aligned, ceil_div, isqrt
from mamba3_plugins.scan import sizes, tensor
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.scan.shape import LayerShape

MAX_TIME = 2**30  # token counts within a row are 32-bit
MIN_SEGMENT_CHUNKS = 4  # a shorter segment does not pay for the extra launch


@functools.cache
def general_kernel(shape: LayerShape, dtype: str) -> Kernel:
    tile = next((t for t in (16, 8, 4, 2) if sizes.tile_bytes(shape, t) <= 48 * 1024), 1)
    return Kernel.of(
        "scan/general/scan_general",
        sizes.GENERAL_THREADS,
        sizes.tile_bytes(shape, tile),
        **sizes.constants(shape, dtype),
        TILE=tile,
        RESIDENT_BLOCKS=1 if _own_floats(shape) > 32 else 2,
    )


def _step_blocks(shape: LayerShape) -> tuple[int, int]:
    """Threads, and blocks a multiprocessor. A step wants many in flight, and two warps for each rank."""
    return (256, 1) if _own_floats(shape) > 32 else (128, 5) if shape.rank <= 2 else (256, 4)


@functools.cache
def step_kernel(shape: LayerShape, dtype: str, early: bool = False) -> Kernel:
    threads, resident = (256, min(2, _step_blocks(shape)[1])) if early else _step_blocks(shape)
    return _ring_kernel("step", shape, dtype, threads, RESIDENT_BLOCKS=resident, EARLY=early)


@functools.lru_cache(maxsize=1024)
def early_step(shape: LayerShape, dtype: str, target: Target, batch: int) -> Plan | None:
    """A quicker step for a small batch, or None for a larger one. `Scan` does not load its kernel.

    It reads the slots, lengths and state before the previous launch has ended. So a launch that overlaps with
    no other must come between it and whatever last wrote those.
    """
    if (pairs := batch * shape.heads) > 2 * target.multiprocessors:
        return None
    values = {"batch": batch, "time": 1, "ahead": pairs + 1}
    return Plan((Launch(step_kernel(shape, dtype, early=True), pairs, values, overlap=True),))


@functools.cache
def flush_kernel(shape: LayerShape) -> Kernel:
    return _ring_kernel("flush", shape, "f32", sizes.GENERAL_THREADS)


def _ring_kernel(name: str, shape: LayerShape, dtype: str, threads: int, **constants: int) -> Kernel:
    shared = sizes.step_bytes(shape, sizes.ring_tokens(shape))
    return Kernel.of(f"scan/step/{name}", threads, shared, **sizes.constants(shape, dtype), **constants)


def _own_floats(shape: LayerShape) -> int:
    """Of the state, in each of the general route's threads. Past 32, only one block fits a multiprocessor."""
    return sizes.padded(shape.head_dim) * sizes.padded(shape.state_size) // sizes.GENERAL_THREADS


@functools.cache
def scan_kernels(route: Route) -> dict[str, Kernel]:
    """The kernels for more than one token, by name."""
    if (tiling := route.tiling) is None:
        return {"scan_general": general_kernel(route.shape, route.dtype)}
    scans = {name: tiling.kernel(name, WGMMA=route.name == "wgmma") for name in tensor.FORWARD}
    return {"prepare": tiling.kernel("prepare"), **scans}


def kernels(route: Route) -> list[Kernel]:
    """Every kernel that a plan of this route can hold, whatever its batch and length."""
    return [step_kernel(route.shape, route.dtype), flush_kernel(route.shape), *scan_kernels(route).values()]


def flush(shape: LayerShape, batch: int) -> Plan:
    """Empties the rows' rings into their S."""
    return Plan((Launch(flush_kernel(shape), batch * shape.heads, {"batch": batch, "time": 1}),))


@functools.lru_cache(maxsize=1024)
def plan(
    route: Route,
    target: Target,
    batch: int,
    time: int,
    packed: bool = False,
    rings: bool = False,
    stateless: bool = False,
) -> Plan:
    """Launches for `batch` rows of up to `time` tokens or, if `packed`, of `time` tokens in all.

    Without `rings`, they are right only for a plain pool. If `stateless` they take no pool: rows start from
    zeros, and their last state is dropped.
    """
    if batch < 0 or not 0 <= time <= MAX_TIME:
        raise ValueError(
            f"batch must not be negative and time must be 0 to {MAX_TIME}, not {batch} and {time}"
        )
    if batch == 0 or time == 0:
        return Plan(())
    shape, tiling, by_name = route.shape, route.tiling, scan_kernels(route)
    values, pairs = {"batch": batch, "time": time, "stateless": stateless}, batch * shape.heads
    if time == 1 and not stateless:
        # A block that ends asks for the state of one that is soon to start. Further ahead crowds the cache.
        ahead = (2 * _step_blocks(shape)[1] + 1) * target.multiprocessors // 2
        return Plan(
            (Launch(step_kernel(shape, route.dtype), pairs, values | {"ahead": ahead}, overlap=True),)
        )
    launches = [Launch(flush_kernel(shape), pairs, values)] if rings else []
    if tiling is None:
        return Plan((*launches, Launch(by_name["scan_general"], pairs, values)))

    tokens = time if packed else batch * time
    values |= segments(tiling, target, batch, time)
    launches.append(Launch(by_name["prepare"], tiling.prepare_blocks(tokens), values))
    scratch, count = tiling.prepared_bytes(tokens), values["segments"]
    if count > 1:
        launches.append(Launch(by_name["summarise"], pairs * tiling.slices * (count - 1), values))
        scratch["summaries"] = pairs * count * tiling.summary_bytes
    return Plan((*launches, Launch(by_name["scan_tensor"], pairs * count, values)), scratch)


def segments(tiling: tensor.Tiling, target: Target, batch: int, time: int) -> dict[str, int]:
    """How to cut rows, so that a small batch fills the device."""
    chunks, groups = ceil_div(time, tiling.chunk_tokens), batch * tiling.shape.heads * tiling.slices
    # Each block folds the summaries before its own, one after another. Small ones cost less.
    worthwhile = max(16, isqrt(chunks * (4 if tiling.summary_bytes < 1 << 14 else 1)))
    wanted = max(1, min(resident_groups(tiling, target) // groups, chunks // MIN_SEGMENT_CHUNKS, worthwhile))
    segment_chunks = ceil_div(chunks, wanted)
    return {
        "segments": ceil_div(chunks, segment_chunks),
        "segment_tokens": segment_chunks * tiling.chunk_tokens,
    }


def workspace_bound(route: Route, target: Target, tokens: int) -> int:
    """Workspace that covers every plan of at most `tokens` tokens in all, padding included."""
    if (tiling := route.tiling) is None:
        return 0
    summaries = resident_groups(tiling, target) // tiling.slices * tiling.summary_bytes
    return sum(map(aligned, [summaries, *tiling.prepared_bytes(tokens).values()]))


def resident_groups(tiling: tensor.Tiling, target: Target) -> int:
    """How many groups of four warps keep the device busy."""
    shared_kb = {80: 164, 87: 164, 90: 228, 100: 228}.get(target.arch, 100)  # of a multiprocessor
    blocks = shared_kb // (tiling.shared_bytes("scan_tensor") // 1024 + 1)
    most = 2 if shared_kb > 100 or tiling.summary_bytes < 1 << 14 else 1
    return target.multiprocessors * min(most * tiling.slices, 2, max(1, blocks) * tiling.slices)

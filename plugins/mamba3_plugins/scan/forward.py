"""The launch list of the forward scan: the one place that chooses its kernels, grids and workspace."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, aligned, ceil_div
from mamba3_plugins.scan import routes
from mamba3_plugins.scan.shape import LayerShape

MAX_TIME = 2**30  # token counts within a row are 32-bit
MAX_SEGMENTS = 16  # each block folds the summaries before its own, so more would cost more than they save
MIN_SEGMENT_CHUNKS = 4  # a shorter segment does not pay for the extra launch
PREPARE_WARPS = 8


@functools.cache
def general_kernel(shape: LayerShape, dtype: str) -> Kernel:
    tile = next((t for t in (16, 8, 4, 2) if routes.tile_bytes(shape, t) <= 48 * 1024), 1)
    return Kernel.of(
        "scan/general/scan_general",
        routes.GENERAL_THREADS,
        routes.tile_bytes(shape, tile),
        **routes.constants(shape, dtype),
        TILE=tile,
        RESIDENT_BLOCKS=1 if _own_floats(shape) > 32 else 2,
    )


def _step_blocks(shape: LayerShape) -> tuple[int, int]:
    """Threads, and blocks a multiprocessor. A step wants many in flight, and two warps for each rank."""
    return (256, 1) if _own_floats(shape) > 32 else (128, 5) if shape.rank <= 2 else (256, 4)


@functools.cache
def step_kernel(shape: LayerShape, dtype: str) -> Kernel:
    threads, resident = _step_blocks(shape)
    return _ring_kernel("step", shape, dtype, threads, RESIDENT_BLOCKS=resident)


@functools.cache
def settle_kernel(shape: LayerShape) -> Kernel:
    return _ring_kernel("settle", shape, "f32", routes.GENERAL_THREADS)


def _ring_kernel(name: str, shape: LayerShape, dtype: str, threads: int, **constants: int) -> Kernel:
    shared = routes.step_bytes(shape, routes.ring_tokens(shape))
    return Kernel.of(f"scan/step/{name}", threads, shared, **routes.constants(shape, dtype), **constants)


def _own_floats(shape: LayerShape) -> int:
    """Of the state, in each of the general route's threads. Past 32, only one block fits a multiprocessor."""
    return routes.padded(shape.head_dim) * routes.padded(shape.state_size) // routes.GENERAL_THREADS


@functools.cache
def tensor_kernels(shape: LayerShape, dtype: str, route: str) -> tuple[Kernel, Kernel, Kernel]:
    constants, wgmma = routes.constants(shape, dtype), route == "wgmma"
    return (
        Kernel.of("scan/tensor/prepare", 32 * PREPARE_WARPS, **constants),
        Kernel.of("scan/tensor/summarise", 128, routes.chunk_bytes(shape), **constants, WGMMA=wgmma),
        Kernel.of(
            "scan/tensor/scan_tensor",
            128,
            routes.chunk_bytes(shape, shape.state_size // 64),
            **constants,
            WGMMA=wgmma,
        ),
    )


def kernels(shape: LayerShape, dtype: str, route: str) -> list[Kernel]:
    """Every kernel that a plan of this route can hold, whatever its batch and length."""
    scans = [general_kernel(shape, dtype)] if route == "general" else tensor_kernels(shape, dtype, route)
    return [step_kernel(shape, dtype), settle_kernel(shape), *scans]


def settle(shape: LayerShape, batch: int) -> Plan:
    """Empties the rows' rings into their S."""
    return Plan((Launch(settle_kernel(shape), batch * shape.heads, {"batch": batch, "time": 1}),))


@functools.lru_cache(maxsize=1024)
def plan(
    shape: LayerShape,
    dtype: str,
    target: Target,
    route: str,
    batch: int,
    time: int,
    packed: bool = False,
    rings: bool = False,
) -> Plan:
    """Launches for `batch` rows of up to `time` tokens or, if `packed`, of `time` tokens in all.

    Without `rings`, they are right only for a plain pool.
    """
    if batch < 0 or not 0 <= time <= MAX_TIME:
        raise ValueError(
            f"batch must not be negative and time must be 0 to {MAX_TIME}, not {batch} and {time}"
        )
    if batch == 0 or time == 0:
        return Plan(())
    sizes, pairs = {"batch": batch, "time": time}, batch * shape.heads
    if time == 1:
        # A block that ends asks for the state of one that is soon to start. Further ahead crowds the cache.
        ahead = (2 * _step_blocks(shape)[1] + 1) * target.multiprocessors // 2
        return Plan((Launch(step_kernel(shape, dtype), pairs, sizes | {"ahead": ahead}, overlap=True),))
    launches = [Launch(settle_kernel(shape), pairs, sizes)] if rings else []
    if route == "general":
        return Plan((*launches, Launch(general_kernel(shape, dtype), pairs, sizes)))

    prepare, summarise, scan = tensor_kernels(shape, dtype, route)
    tokens, chunk = time if packed else batch * time, routes.chunk_tokens(shape)
    chunks = ceil_div(time, chunk)
    wanted = max(1, min(resident_blocks(target) // pairs, chunks // MIN_SEGMENT_CHUNKS, MAX_SEGMENTS))
    segment_chunks = ceil_div(chunks, wanted)
    segments = ceil_div(chunks, segment_chunks)
    sizes |= {"segments": segments, "segment_tokens": segment_chunks * chunk}
    launches.append(Launch(prepare, ceil_div(tokens * shape.groups * shape.rank, PREPARE_WARPS), sizes))
    scratch = prepared_bytes(shape, tokens)
    if segments > 1:
        launches.append(Launch(summarise, pairs * (segments - 1), sizes))
        scratch["summaries"] = pairs * segments * _summary_bytes(shape)
    return Plan((*launches, Launch(scan, pairs * segments, sizes)), scratch)


def workspace_bound(shape: LayerShape, target: Target, route: str, tokens: int) -> int:
    """Workspace that covers every plan of at most `tokens` tokens in all, padding included."""
    if route == "general":
        return 0
    summaries = resident_blocks(target) * _summary_bytes(shape)
    return sum(map(aligned, [summaries, *prepared_bytes(shape, tokens).values()]))


def prepared_bytes(shape: LayerShape, tokens: int) -> dict[str, int]:
    return {
        "prepared": tokens * shape.groups * shape.rank * shape.state_size * 4,
        "omega": tokens * routes.padded(shape.angles) * 4,
    }


def resident_blocks(target: Target) -> int:
    # Registers allow two blocks a multiprocessor. The 99 KB of shared memory of the smaller chips allow one.
    return target.multiprocessors * (2 if target.arch in (80, 87, 90, 100) else 1)


def _summary_bytes(shape: LayerShape) -> int:
    return 4 * (shape.head_dim * shape.state_size + shape.state_size // 2 + 4)

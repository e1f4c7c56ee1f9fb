"""The launch list of the backward scan. gradients/backward.cuh describes its kernels and buffers."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, ceil_div
from mamba3_plugins.scan import forward, sizes
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.scan.shape import ITEM_BYTES, LayerShape

SUMMED_HEADS = 8
NORM_TOKENS, NORM_WARPS = 32, 8  # more tokens a warp would leave too few warps to hide the loads
SLICED_FROM_BYTES = 256 << 20  # of workspace


def _general_bytes(shape: LayerShape, tokens: int) -> int:
    wide, narrow = sizes.padded(shape.state_size), sizes.padded(shape.head_dim)
    return sizes.tile_bytes(shape, tokens) + 8 * tokens * shape.rank * (wide + narrow)


def _general_tile(shape: LayerShape) -> int:
    for tokens in (16, 8, 4, 2, 1):
        if _general_bytes(shape, tokens) <= sizes.GENERAL_SHARED_BYTES:
            return tokens
    raise ValueError(
        f"the backward kernels can't run rank {shape.rank}, head width {shape.head_dim} and state size "
        f"{shape.state_size}: a token does not fit {sizes.GENERAL_SHARED_BYTES >> 10} KB of shared memory"
    )


@functools.cache
def _layout(route: Route) -> dict[str, int]:
    """The constants that give the buffers their shapes."""
    shape, tiling = route.shape, route.tiling
    n_lanes = tiling.n_lanes if tiling else sizes.padded(shape.state_size)
    slices = tiling.slices if tiling else 1
    return {
        "TENSOR": tiling is not None,
        "SLICES": slices,
        "N_LANES": n_lanes,
        "K_LANES": tiling.k_lanes if tiling else sizes.padded(shape.angles),
        "D_QK_SLICE": tiling.d_qk_slice if tiling else 2 * n_lanes,
        "BORDERS": slices * tiling.tile_p // 16 if tiling else 0,
        "SUMMED_HEADS": SUMMED_HEADS,
        "NORM_TOKENS": NORM_TOKENS,
        "NORM_HEADS": 2 if n_lanes * slices * ITEM_BYTES[route.dtype] <= 256 else 1,
    }


@functools.cache
def kernels(route: Route) -> dict[str, Kernel]:
    """Every kernel that a plan of this route can hold, by name."""
    shape, layout = route.shape, _layout(route)
    constants = sizes.constants(shape, route.dtype) | layout
    if tiling := route.tiling:
        scans = {name: forward.scan_kernels(route)[name] for name in ("prepare", "summarise")}
        for name in ("replay_tensor", "summarise_reverse", "reverse_tensor"):
            scans[name.removesuffix("_tensor")] = tiling.kernel(name, **layout, WGMMA=route.name == "wgmma")
    else:
        tile = _general_tile(shape)
        block = sizes.GENERAL_THREADS, _general_bytes(shape, tile)
        scans = {
            name: Kernel.of(f"scan/general/{name}_general", *block, **constants, TILE=tile)
            for name in ("replay", "reverse")
        }
    blocks = {
        "state_grads": (256, 64),
        "dt_grads": (32 * SUMMED_HEADS, 2048 * SUMMED_HEADS),
        "angle_grads": (256, 0),
        "bc_grads": (
            32 * NORM_WARPS,
            8 * layout["NORM_HEADS"] * NORM_WARPS * sizes.padded(layout["N_LANES"]),
        ),
        "parameter_grads": (512, 2048),
    }
    return scans | {
        name: Kernel.of(f"scan/gradients/{name}", *block, **constants) for name, block in blocks.items()
    }


@functools.lru_cache(maxsize=1024)
def plan(
    route: Route, target: Target, batch: int, time: int, packed: bool = False, stateless: bool = False
) -> Plan:
    """Launches for at least one row and one token. They leave the padding of `d_proj` as it was.

    If `stateless`, the rows started from zeros and their last state has no gradient, so no state is passed.
    The device takes only so many rows at once anyway, so a large batch goes in slices that share a workspace.
    """
    shape, tiling = route.shape, route.tiling
    cut = forward.segments(tiling, target, batch, time) if tiling else {"segments": 1}

    def part(rows: int) -> Plan:
        return _slice(route, {"batch": rows, "time": time, "stateless": stateless, **cut}, packed)

    rows = _rows_at_once(route, target)
    rows *= ceil_div(SLICED_FROM_BYTES + 1, part(rows).workspace_bytes) if 0 < rows < batch else 1
    if packed or not 0 < rows < batch:
        return part(batch)
    token_bytes = {"proj": shape.width, "d_proj": shape.width, "d_out": shape.inner}
    row_bytes = {"lengths": 4} | {
        name: time * size * ITEM_BYTES[route.dtype] for name, size in token_bytes.items()
    }
    if not stateless:
        for name, size in shape.state.items():
            row_bytes |= {kind + name: 4 * math.prod(size) for kind in ("", "d_first_", "d_last_")}
        row_bytes |= {"first_k": row_bytes["k"], "first_v": row_bytes["v"]}
    launches = [
        replace(
            launch,
            values={**launch.values, "adds": first > 0},
            shifts={name: first * size for name, size in row_bytes.items()},
        )
        for first in range(0, batch, rows)
        for launch in part(min(rows, batch - first)).launches
    ]
    return Plan(tuple(launches), part(rows).scratch)


def _rows_at_once(route: Route, target: Target) -> int:
    if (tiling := route.tiling) is None:
        return 2 * target.multiprocessors // route.shape.heads
    groups = forward.resident_groups(tiling, target) * max(2, tiling.resident_blocks("reverse_tensor")) // 2
    return groups // (route.shape.heads * tiling.slices)


def _slice(route: Route, values: dict[str, int], packed: bool) -> Plan:
    shape, tiling, layout, by_name = route.shape, route.tiling, _layout(route), kernels(route)
    h, p, n, r, g = shape.heads, shape.head_dim, shape.state_size, shape.rank, shape.groups
    batch, time, segments = values["batch"], values["time"], values["segments"]
    slices, angles = layout["SLICES"], layout["K_LANES"]
    tokens, span = time if packed else batch * time, tiling.chunk_tokens if tiling else time
    spans, norm_blocks = tokens // span + batch, ceil_div(tokens, NORM_TOKENS)
    parameters = sum(map(math.prod, shape.parameters.values()))
    sweep_warps = batch * segments * by_name["reverse"].threads // 32

    blocks = {
        "prepare": tiling.prepare_blocks(tokens) if tiling else 0,
        "summarise": batch * h * slices * (segments - 1),
        "replay": batch * h * segments,
        "summarise_reverse": batch * h * slices * (segments - 1),
        "reverse": batch * h * slices * segments,
        "state_grads": 0 if values["stateless"] else batch * h,
        "dt_grads": spans * ceil_div(h, SUMMED_HEADS),
        "angle_grads": ceil_div(32 * tokens, by_name["angle_grads"].threads),
        "bc_grads": norm_blocks * g * r * 2,
        "parameter_grads": ceil_div(parameters, 32),
    }
    floats = {
        "saved": 0 if tiling else tokens * h * r * sizes.padded(p),
        "saved_theta": (spans if tiling else tokens // _general_tile(shape) + batch) * h * angles,
        "d_theta": tokens * h * slices * angles,
        "d_scalars": tokens * h * slices * 4,
        "borders": spans * h * layout["BORDERS"] * (angles + 1),
        "ends": 0 if values["stateless"] else batch * h * 2 * (angles + 1),
        "bias_sums": norm_blocks * 2 * h * r * n,
        "norm_sums": norm_blocks * g * r * 2 * n,
        "row_sums": sweep_warps * (parameters - 2 * (h * r * n + n + h)),
        "skip_sums": sweep_warps * slices * h,
        "span_sums": spans * h,
    }
    scratch = {name: 4 * count for name, count in floats.items() if count}
    rows = (tokens + (batch * span if tiling else 0)) * r
    scratch["d_qk"] = rows * h * slices * layout["D_QK_SLICE"] * ITEM_BYTES[route.dtype]
    if tiling:
        scratch |= tiling.prepared_bytes(tokens)
        scratch["summaries"] = batch * h * segments * tiling.summary_bytes if segments > 1 else 0
    return Plan(
        tuple(Launch(by_name[name], count, values) for name, count in blocks.items() if count), scratch
    )

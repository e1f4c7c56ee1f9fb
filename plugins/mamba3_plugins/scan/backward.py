"""The launch list of the backward scan. backward.cuh describes its kernels and buffers."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, ceil_div
from mamba3_plugins.scan import forward, routes
from mamba3_plugins.scan.shape import ITEM_BYTES, LayerShape

SUMMED_HEADS = 8
NORM_TOKENS, NORM_WARPS = 32, 8  # more tokens a warp would leave too few warps to hide the loads
SLICED_FROM_BYTES = 256 << 20  # of workspace


def _general_bytes(shape: LayerShape, tokens: int) -> int:
    wide, narrow = routes.padded(shape.state_size), routes.padded(shape.head_dim)
    return routes.tile_bytes(shape, tokens) + 8 * tokens * shape.rank * (wide + narrow)


def _general_tile(shape: LayerShape) -> int:
    for tokens in (16, 8, 4, 2, 1):
        if _general_bytes(shape, tokens) <= routes.GENERAL_SHARED_BYTES:
            return tokens
    raise ValueError(
        f"the backward kernels can't run rank {shape.rank}, head width {shape.head_dim} and state size "
        f"{shape.state_size}: a token does not fit {routes.GENERAL_SHARED_BYTES >> 10} KB of shared memory"
    )


@functools.cache
def kernels(shape: LayerShape, dtype: str, route: str) -> dict[str, Kernel]:
    constants = routes.constants(shape, dtype) | {
        "TENSOR": route != "general",
        "SUMMED_HEADS": SUMMED_HEADS,
        "NORM_TOKENS": NORM_TOKENS,
        "NORM_HEADS": 2 if shape.state_size <= 128 else 1,
    }
    if route == "general":
        tile = _general_tile(shape)
        walks = {
            name: Kernel.of(
                f"scan/general/{name}_general",
                routes.GENERAL_THREADS,
                _general_bytes(shape, tile),
                **constants,
                TILE=tile,
            )
            for name in ("replay", "reverse")
        }
    else:
        panels, wgmma = shape.state_size // 64, route == "wgmma"
        reverse_bytes = routes.chunk_bytes(shape, 2 * panels + 1 + routes.padded(shape.angles) // 32)
        walks = {
            "prepare": forward.tensor_kernels(shape, dtype, route)[0],
            "replay": Kernel.of(
                "scan/tensor/replay_tensor", 128, routes.chunk_bytes(shape, panels), **constants, WGMMA=wgmma
            ),
            "reverse": Kernel.of("scan/tensor/reverse_tensor", 128, reverse_bytes, **constants, WGMMA=wgmma),
        }
    blocks = {
        "state_grads": (256, 64),
        "dt_grads": (32 * SUMMED_HEADS, 2048 * SUMMED_HEADS),
        "angle_grads": (256, 0),
        "bc_grads": (
            32 * NORM_WARPS,
            8 * constants["NORM_HEADS"] * NORM_WARPS * routes.padded(shape.state_size),
        ),
        "parameter_grads": (512, 2048),
    }
    return walks | {
        name: Kernel.of(f"scan/gradients/{name}", *sizes, **constants) for name, sizes in blocks.items()
    }


@functools.lru_cache(maxsize=1024)
def plan(
    shape: LayerShape, dtype: str, target: Target, route: str, batch: int, time: int, packed: bool = False
) -> Plan:
    """Launches for at least one row and one token. They leave the padding of `d_proj` as it was.

    The device takes only so many rows at once anyway, so a large batch goes in slices that share a workspace.
    """
    whole, rows = (
        _slice(shape, dtype, route, batch, time, packed),
        forward.resident_blocks(target) // shape.heads,
    )
    if packed or not 0 < rows < batch or whole.workspace_bytes < SLICED_FROM_BYTES:
        return whole
    token_bytes = {"proj": shape.width, "d_proj": shape.width, "d_out": shape.inner}
    row_bytes = {"lengths": 4} | {name: time * size * ITEM_BYTES[dtype] for name, size in token_bytes.items()}
    for part, size in shape.state.items():
        row_bytes |= {kind + part: 4 * math.prod(size) for kind in ("", "d_first_", "d_last_")}
    row_bytes |= {"first_k": row_bytes["k"], "first_v": row_bytes["v"]}
    launches = [
        replace(
            launch,
            values={**launch.values, "adds": first > 0},
            shifts={name: first * size for name, size in row_bytes.items()},
        )
        for first in range(0, batch, rows)
        for launch in _slice(shape, dtype, route, min(rows, batch - first), time, False).launches
    ]
    return Plan(tuple(launches), _slice(shape, dtype, route, rows, time, False).scratch)


def _slice(shape: LayerShape, dtype: str, route: str, batch: int, time: int, packed: bool) -> Plan:
    h, p, n, r, g = shape.heads, shape.head_dim, shape.state_size, shape.rank, shape.groups
    tokens, angles, tensor = (
        time if packed else batch * time,
        routes.padded(shape.angles),
        route != "general",
    )
    span = routes.chunk_tokens(shape) if tensor else time
    spans, norm_blocks = tokens // span + batch, ceil_div(tokens, NORM_TOKENS)
    parameters = sum(map(math.prod, shape.parameters.values()))
    by_name, sizes = kernels(shape, dtype, route), {"batch": batch, "time": time}

    def by_block(name: str, blocks: int) -> Launch:
        return Launch(by_name[name], blocks, sizes)

    def by_warp(name: str, warps: int) -> Launch:
        return by_block(name, ceil_div(32 * warps, by_name[name].threads))

    launches = [by_warp("prepare", tokens * g * r)] if tensor else []
    launches += [by_block(name, batch * h) for name in ("replay", "reverse", "state_grads")]
    launches += [
        by_block("dt_grads", spans * ceil_div(h, SUMMED_HEADS)),
        by_warp("angle_grads", tokens),
        by_block("bc_grads", norm_blocks * g * r * 2),
    ]
    launches.append(by_block("parameter_grads", ceil_div(parameters, 32)))

    floats = {
        "saved_theta": (spans if tensor else tokens // _general_tile(shape) + batch) * h * angles,
        "d_theta": tokens * h * angles,
        "d_scalars": tokens * h * 4,
        "borders": spans * h * 4 * (angles + 1) if tensor else 0,
        "ends": batch * h * 2 * (angles + 1),
        "bias_sums": norm_blocks * 2 * h * r * n,
        "norm_sums": norm_blocks * g * r * 2 * n,
        "row_sums": batch * by_name["replay"].threads // 32 * (parameters - 2 * h * r * n - 2 * n),
        "span_sums": spans * h,
    }
    if not tensor:
        floats["saved"] = tokens * h * r * routes.padded(p)
    scratch = {name: 4 * count for name, count in floats.items()}
    scratch["d_qk"] = (tokens + tensor * batch * span) * h * 2 * r * routes.padded(n) * ITEM_BYTES[dtype]
    return Plan(tuple(launches), scratch | (forward.prepared_bytes(shape, tokens) if tensor else {}))

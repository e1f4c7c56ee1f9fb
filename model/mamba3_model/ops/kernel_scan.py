"""The scan on the kernels, as a differentiable function from one state to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba3_model.ops import gpu
from mamba3_model.ops.reference import LayerState
from mamba3_plugins.scan.loader import Scan
from mamba3_plugins.scan.shape import STATE_PARTS, LayerShape

_NO_STATE = (None,) * len(STATE_PARTS)


def kernel_scan(
    scan: Scan,
    proj: Tensor,
    params: Mapping[str, Tensor],
    state: LayerState | None = None,
    lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, LayerState]:
    if proj.shape[-1] != scan.shape.width:
        raise ValueError(f"in_proj gave {proj.shape[-1]} features, and the layer needs {scan.shape.width}")
    flat = gpu.flatten_parameters(params, scan.shape)
    if flat.device != proj.device:
        raise ValueError(f"the layer's parameters are on {flat.device} and its input is on {proj.device}")
    rows = (x if x is None else x.to(proj.device, torch.int32).contiguous() for x in (lengths, cu_seqlens))
    out, *after = _KernelScan.apply(scan, gpu.readable(proj), flat, *rows, *(state or _NO_STATE))
    return out, LayerState(*after)


class _KernelScan(torch.autograd.Function):
    """Keeps only its inputs: the backward pass runs the scan again."""

    @staticmethod
    def forward(
        ctx: Any,
        scan: Scan,
        proj: Tensor,
        params: Tensor,
        lengths: Tensor | None,
        starts: Tensor | None,
        *state: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(proj, params, lengths, starts, *state)
        ctx.scan, ctx.rows = scan, len(proj) if starts is None else len(starts) - 1
        pool = _copies(state, scan.shape, ctx.rows, proj)
        out = gpu.empty((*proj.shape[:2], scan.shape.inner), proj.dtype, proj)
        plan = scan.forward(ctx.rows, proj.shape[1], starts is not None)
        gpu.run(
            scan.device,
            plan,
            proj=proj,
            params=params,
            out=out,
            lengths=lengths,
            starts=starts,
            capacity=ctx.rows,
            **pool,
        )
        return out, *pool.values()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, *d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        proj, params, lengths, starts, *state = ctx.saved_tensors
        scan, shape, rows = ctx.scan, ctx.scan.shape, ctx.rows
        d_proj, d_params = (
            gpu.empty(proj.shape, proj.dtype, proj),
            gpu.empty(params.shape, params.dtype, proj),
        )
        if rows and proj.shape[1]:
            gpu.device_of(proj)  # autograd's thread may have no CUDA context yet
            d_first = _empties(shape, rows, proj)
            given = {f"d_last_{part}": value for part, value in zip(STATE_PARTS, d_last, strict=True)}
            given |= {"first_k": state[2], "first_v": state[3]}
            zeros = params.new_zeros(max(part.numel() for part in d_first.values()))
            gpu.run(
                scan.device,
                scan.backward(rows, proj.shape[1], starts is not None),
                proj=proj,
                params=params,
                lengths=lengths,
                starts=starts,
                capacity=rows,
                **_copies(state, shape, rows, proj),
                d_out=proj.new_zeros(*proj.shape[:2], shape.inner) if d_out is None else gpu.readable(d_out),
                d_proj=d_proj if lengths is None else d_proj.zero_(),
                d_params=d_params,
                **{name: zeros if x is None else gpu.readable(x.float()) for name, x in given.items()},
                **{f"d_first_{part}": value for part, value in d_first.items()},
            )
        else:
            d_first = _copies(d_last, shape, rows, proj)
            d_params.zero_()
        return None, d_proj, d_params, None, None, *(_NO_STATE if state[0] is None else d_first.values())


def _empties(shape: LayerShape, rows: int, like: Tensor) -> dict[str, Tensor]:
    return {name: gpu.empty((rows, *size), torch.float32, like) for name, size in shape.state.items()}


def _copies(parts: Sequence[Tensor | None], shape: LayerShape, rows: int, like: Tensor) -> dict[str, Tensor]:
    """Fresh float32 tensors in the layout of a pool, zero where a part is None."""
    pool, zeroed = _empties(shape, rows, like), []
    for copy, part in zip(pool.values(), parts, strict=True):
        zeroed.append(copy) if part is None else copy.copy_(part)
    if zeroed:
        torch._foreach_zero_(zeroed)
    return pool

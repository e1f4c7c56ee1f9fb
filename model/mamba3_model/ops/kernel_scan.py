"""The scan's forward and backward passes on the kernels.

`params` is the vector of `flatten_parameters`, and an empty `state` stands for zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mamba3_model.ops import gpu, reference_scan
from mamba3_plugins.scan.loader import Scan
from mamba3_plugins.scan.shape import STATE_PARTS, LayerShape


def forward(
    scan: Scan,
    proj: Tensor,
    params: Tensor,
    state: Sequence[Tensor],
    lengths: Tensor | None,
    cu_seqlens: Tensor | None,
    keep_state: bool = True,
) -> tuple[Tensor, ...]:
    """The output and, unless neither `state` nor `keep_state` is given, the parts of the next state."""
    rows, inputs = _inputs(proj, params, lengths, cu_seqlens)
    pool = _pool(scan.shape, rows, proj, state) if state or keep_state else {}
    out = gpu.empty((*proj.shape[:2], scan.shape.inner), proj.dtype, proj)
    gpu.run(
        scan.device,
        scan.forward(rows, proj.shape[1], cu_seqlens is not None, stateless=not pool),
        **inputs,
        **pool,
        out=out,
    )
    return out, *pool.values()


def backward(
    scan: Scan,
    grads: Sequence[Tensor | None],
    proj: Tensor,
    params: Tensor,
    state: Sequence[Tensor],
    lengths: Tensor | None,
    cu_seqlens: Tensor | None,
) -> list[Tensor]:
    """The gradients of `proj`, `params` and each part of `state`, from those of `forward`'s results."""
    shape, (d_out, *d_last) = scan.shape, grads
    rows, inputs = _inputs(proj, params, lengths, cu_seqlens)
    d_proj, d_params = gpu.empty(proj.shape, proj.dtype, proj), gpu.empty(params.shape, params.dtype, proj)
    if not proj.numel():
        return [d_proj, d_params.zero_(), *_pool(shape, rows, proj, d_last).values()][: 2 + len(state)]
    # The usual case in training: the rows start from zeros, and the loss does not use their last state.
    stateless, d_first = not state and all(x is None for x in d_last), {}
    if not stateless:
        d_first = _empty_pool(shape, rows, proj)
        given = {f"d_last_{part}": value for part, value in zip(STATE_PARTS, d_last, strict=True)}
        first = dict(zip(STATE_PARTS, state, strict=False))
        given |= {"first_k": first.get("k"), "first_v": first.get("v")}
        zeros = params.new_zeros(max(part.numel() for part in d_first.values()))
        inputs |= {name: zeros if x is None else gpu.readable(x.float()) for name, x in given.items()}
        inputs |= _pool(shape, rows, proj, state) | {f"d_first_{part}": x for part, x in d_first.items()}
    gpu.run(
        scan.device,
        scan.backward(rows, proj.shape[1], cu_seqlens is not None, stateless),
        **inputs,
        d_out=proj.new_zeros(*proj.shape[:2], shape.inner) if d_out is None else gpu.readable(d_out),
        d_proj=d_proj if lengths is None else d_proj.zero_(),
        d_params=d_params,
    )
    return [d_proj, d_params, *d_first.values()][: 2 + len(state)]


class KernelScan(torch.autograd.Function):
    """The two passes for eager mode, where a registered operator's dispatch would cost more than they do.

    `tensors` are the small parameters and then the state. The backward pass runs the scan again from them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        scan: Scan,
        keep_state: bool,
        lengths: Tensor | None,
        starts: Tensor | None,
        proj: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        count = len(scan.shape.parameters)
        ctx.scan, ctx.count, ctx.params = scan, count, gpu.concatenate(tensors[:count])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(proj, lengths, starts, *tensors)
        return forward(scan, proj, ctx.params, tensors[count:], lengths, starts, keep_state)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        proj, lengths, starts, *tensors = ctx.saved_tensors
        scan, rows = ctx.scan, (lengths, starts)
        grads += (None,) * (1 + len(STATE_PARTS) - len(grads))  # for a state that was not kept
        if torch.is_grad_enabled():  # create_graph=True, and the backward kernels have no derivative
            return (
                None,
                None,
                None,
                None,
                *reference_scan.backward(scan.shape, grads, [proj, *tensors], *rows),
            )
        gpu.device_of(proj)  # autograd's thread may have no CUDA context yet
        d_proj, d_params, *d_state = backward(scan, grads, proj, ctx.params, tensors[ctx.count :], *rows)
        return None, None, None, None, d_proj, *gpu.split_parameters(d_params, scan.shape), *d_state


def _inputs(
    proj: Tensor, params: Tensor, lengths: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[int, dict[str, Any]]:
    """The number of sequences, and the kernel arguments that both passes take."""
    rows = proj.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    inputs = {"proj": gpu.readable(proj), "params": params, "capacity": rows}
    for name, x in (("lengths", lengths), ("starts", cu_seqlens)):
        inputs[name] = x if x is None else x.to(proj.device, torch.int32).contiguous()
    return rows, inputs


def _empty_pool(shape: LayerShape, rows: int, like: Tensor) -> dict[str, Tensor]:
    return {name: gpu.empty((rows, *size), torch.float32, like) for name, size in shape.state.items()}


def _pool(shape: LayerShape, rows: int, like: Tensor, parts: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """A float32 copy of a state for the kernels to update in place, with zeros for the missing parts."""
    pool, missing = _empty_pool(shape, rows, like), []
    for copy, part in zip(pool.values(), parts or [None] * len(pool), strict=True):
        missing.append(copy) if part is None else copy.copy_(part)
    if missing:
        torch._foreach_zero_(missing)  # documented, despite its name: one launch for all
    return pool

"""The scan, which is everything between `in_proj` and `out_proj`, and its operator `torch.ops.mamba3.scan`.

Compilers and exporters see the operator. Eager calls skip the dispatcher and go straight to the same code:
on a GPU that saves the host's time, and on a CPU autograd then need not run the reference twice.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mamba3_model.ops import gpu, kernel_scan, reference_scan
from mamba3_model.ops.checks import check_scan
from mamba3_model.ops.onnx_export import refuse_plain_onnx_export
from mamba3_model.ops.reference import LayerState
from mamba3_plugins.scan.shape import LayerShape, Mamba2Shape

# An empty `state` stands for zeros. The arguments after `mamba2` are the fields of LayerShape.
_SETTINGS = {field.name: field.type for field in dataclasses.fields(LayerShape)}
_INPUTS = "Tensor proj, Tensor[] params, Tensor[] state, Tensor? lengths, Tensor? cu_seqlens, bool mamba2, "
_INPUTS += ", ".join(f"{kind} {name}" for name, kind in _SETTINGS.items())
_TAGS = (torch.Tag.pt2_compliant_tag,)
torch.library.define("mamba3::scan", f"({_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", tags=_TAGS)
torch.library.define("mamba3::scan_backward", f"(Tensor?[] grads, {_INPUTS}) -> Tensor[]", tags=_TAGS)


def scan(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: Sequence[Tensor] | None = None,
    lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    keep_state: bool = True,
) -> tuple[Tensor, Any]:
    """Map (batch, time, width) to (batch, time, inner) and the next state. `state` is left as it was.

    Rows are whole, padded (`lengths`), or packed into a batch of 1 (`cu_seqlens`) with a state row each.
    Without `keep_state` the next state may be None, which for short rows saves most of the kernels' traffic.
    """
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if torch.compiler.is_dynamo_compiling() and proj.requires_grad and shape.width % 8:
        proj = _unpadded(proj)
    if traced or (proj.is_cuda and type(proj) is not Tensor):  # it may hold no data
        return scan_operator(proj, params, shape, state, lengths, cu_seqlens)
    ordered = [params[name] for name in shape.parameters]
    check_scan(shape, proj, ordered, state, lengths, cu_seqlens)
    if kernels := gpu.scan_for(proj, shape):
        call = kernels, keep_state, lengths, cu_seqlens
        out, *after = kernel_scan.KernelScan.apply(*call, proj, *ordered, *state or ())
    else:
        out, *after = reference_scan.forward(shape, proj, ordered, state, lengths, cu_seqlens)
    return out, LayerState(*after) if after else None


def scan_operator(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: Sequence[Tensor] | None = None,
    lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, LayerState]:
    """`scan` as one call of the operator."""
    if torch.jit.is_tracing():  # the TorchScript exporter never calls the fake form
        refuse_plain_onnx_export()
    tensors = proj, [params[name] for name in shape.parameters], list(state or ()), lengths, cu_seqlens
    settings = [getattr(shape, name) for name in _SETTINGS]
    out, *after = torch.ops.mamba3.scan(*tensors, isinstance(shape, Mamba2Shape), *settings)
    return out, LayerState(*after)


@torch.library.custom_op("mamba3::unpadded", mutates_args=())
def _unpadded(x: Tensor) -> Tensor:
    """A contiguous copy that a compiler can't leave out, for the backward pass to keep in place of `x`.

    Inductor may pad a product of unaligned width. torch 2.11 then fixes its strides to the first length seen.
    """
    return x.clone(memory_format=torch.contiguous_format)


_unpadded.register_fake(lambda x: x.new_empty(x.shape))
_unpadded.register_autograd(lambda ctx, grad: grad)


def _shape(mamba2: bool, *settings: Any) -> LayerShape:
    return (Mamba2Shape if mamba2 else LayerShape)(*settings)


def _forward(proj: Tensor, params: list[Tensor], state: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    (lengths, cu_seqlens), shape = rest[:2], _shape(*rest[2:])
    check_scan(shape, proj, params, state or None, lengths, cu_seqlens)
    if kernels := gpu.scan_for(proj, shape):
        return kernel_scan.forward(kernels, proj, gpu.concatenate(params), state, lengths, cu_seqlens)
    return tuple(map(_own_memory, reference_scan.forward(shape, proj, params, state, lengths, cu_seqlens)))


def _backward(grads: list[Any], proj: Tensor, params: list[Tensor], state: Any, *rest: Any) -> list[Tensor]:
    """The gradients of `proj`, of all of `params` as one vector, and of each part of `state`."""
    rows, shape = rest[:2], _shape(*rest[2:])
    if kernels := gpu.scan_for(proj, shape):
        return kernel_scan.backward(kernels, grads, proj, gpu.concatenate(params), state, *rows)
    dtype = torch.promote_types(proj.dtype, torch.float32)
    with torch.no_grad():
        d_proj, *found = reference_scan.backward(shape, grads, [proj, *params, *state], *rows)
    d_params = torch.cat([x.flatten() for x in found[: len(params)]])
    return [_own_memory(d_proj), *(_own_memory(x.to(dtype)) for x in (d_params, *found[len(params) :]))]


def _own_memory(x: Tensor) -> Tensor:
    """An operator's results must not alias its inputs, and must have the strides that its fake form gives."""
    return x.clone(memory_format=torch.contiguous_format)


def _fake_forward(proj: Tensor, params: Any, state: Any, lengths: Any, cu_seqlens: Any, *rest: Any) -> Any:
    refuse_plain_onnx_export()
    shape, dtype = _shape(*rest), torch.promote_types(proj.dtype, torch.float32)
    rows = proj.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    after = (proj.new_empty((rows, *size), dtype=dtype) for size in shape.state.values())
    return proj.new_empty((*proj.shape[:2], shape.inner)), *after


def _fake_backward(grads: Any, proj: Tensor, params: Any, state: Any, *_: Any) -> list[Tensor]:
    dtype = torch.promote_types(proj.dtype, torch.float32)
    sizes = (sum(x.numel() for x in params),), *(x.shape for x in state)
    return [proj.new_empty(proj.shape), *(proj.new_empty(size, dtype=dtype) for size in sizes)]


def _save_inputs(ctx: Any, inputs: tuple, output: Any) -> None:
    proj, params, state, lengths, cu_seqlens, *ctx.settings = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(proj, lengths, cu_seqlens, *params, *state)


def _gradients(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    (proj, lengths, cu_seqlens, *tensors), shape = ctx.saved_tensors, _shape(*ctx.settings)
    count = len(shape.parameters)
    if torch.is_grad_enabled():  # create_graph=True, and the backward operator has no derivative
        d_proj, *found = reference_scan.backward(shape, grads, [proj, *tensors], lengths, cu_seqlens)
    else:
        inputs = proj, tensors[:count], tensors[count:], lengths, cu_seqlens
        d_proj, d_params, *d_state = torch.ops.mamba3.scan_backward(list(grads), *inputs, *ctx.settings)
        found = gpu.split_parameters(d_params, shape) + d_state
    return d_proj, found[:count], found[count:], None, None, *[None] * len(ctx.settings)


torch.library.impl("mamba3::scan", "default", _forward)
torch.library.impl("mamba3::scan_backward", "default", _backward)
torch.library.register_fake("mamba3::scan", _fake_forward)
torch.library.register_fake("mamba3::scan_backward", _fake_backward)
torch.library.register_autograd("mamba3::scan", _gradients, setup_context=_save_inputs)

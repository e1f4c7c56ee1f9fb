"""The language model's steps for training on a GPU, with the work between its matrix products fused.

Nothing that the backward pass can recompute for free is kept: not the norms' outputs, not the gate's, and not
the 16-bit copies of float32 or quantised weights.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from mamba3_finetune.device import compute_dtype, try_launch
from mamba3_finetune.optim.gradients import gradient_slot
from mamba3_model.layers.blocks import Residual, Steps
from mamba3_model.layers.norms import RMSNorm
from mamba3_model.layers.quantized import QuantizedLinear, QuantizedWeight
from mamba3_model.ops import gpu, quantized
from mamba3_model.torch_internals import is_plain
from mamba3_plugins import dense, training

_MAX_WIDTH = 8192  # a wider row does not fit a thread block's registers
Weight = Tensor | QuantizedWeight


class TrainingSteps(Steps):
    """Each step calls its modules instead if they have code that must run: an adapter, a hook, a subclass."""

    def inlines(self, module: nn.Module, cls: type[nn.Module]) -> bool:
        return is_plain(module, cls)

    def norm_linear(self, residual: Residual, norm: Any, linear: Any, dtype: Any) -> tuple[Tensor, Tensor]:
        width = residual.base.shape[-1]
        if width % 4 or width > _MAX_WIDTH or not (is_plain(norm, RMSNorm) and _fusable(linear)):
            return super().norm_linear(residual, norm, linear, dtype)
        return _NormLinear.apply(
            *residual, norm.weight, linear.weight, compute_dtype(linear.weight), norm.eps
        )

    def linear_add(self, base: Tensor, x: Tensor, linear: Any) -> Residual:
        if not _fusable(linear):
            return super().linear_add(base, x, linear)
        return Residual(base, _Linear.apply(x.to(compute_dtype(linear.weight)), linear.weight, False))

    def gated_linear_add(self, base: Tensor, hidden: Tensor, linear: Any) -> Residual:
        if not _fusable(linear):
            return super().gated_linear_add(base, hidden, linear)
        hidden = gpu.readable(hidden.to(compute_dtype(linear.weight)))
        return Residual(base, _Linear.apply(hidden, linear.weight, True))


def is_product(linear: Any) -> bool:
    """Whether all that this module does is to multiply by its weight, which is ordinary or quantised."""
    ordinary = is_plain(linear, nn.Linear) and type(linear.weight) in (nn.Parameter, Tensor)
    return (ordinary or is_plain(linear, QuantizedLinear)) and linear.bias is None


def _fusable(linear: Any) -> bool:
    if not is_product(linear):
        return False
    return (
        gpu.device_of(linear.weight.codes if type(linear) is QuantizedLinear else linear.weight) is not None
    )


def _save(ctx: Any, weight: Weight, *tensors: Tensor) -> None:
    """A quantised weight is no tensor, and has no gradient."""
    if isinstance(weight, QuantizedWeight):
        ctx.quantized = (weight,)
        ctx.save_for_backward(*tensors)
    else:
        ctx.quantized, ctx.slot = (), gradient_slot(weight)
        ctx.save_for_backward(*tensors, weight)


def _product(x: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return quantized.product(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return x @ weight.to(x.dtype).T


def _input_gradient(d_out: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return quantized.input_gradient(d_out.flatten(0, -2), weight).unflatten(0, d_out.shape[:-1])
    return d_out @ weight.to(d_out.dtype)


class _NormLinear(torch.autograd.Function):
    """residual + branch, and the linear layer of its RMS norm."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        branch: Tensor | None,
        gain: Tensor,
        weight: Weight,
        dtype: torch.dtype,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        residual = gpu.readable(residual)
        total = residual.clone() if branch is None else gpu.empty(residual.shape, torch.float32, residual)
        rows, width = total.shape[:-1].numel(), total.shape[-1]
        normed = gpu.empty(total.shape, dtype, total)
        try_launch(
            dense.add_norm(gpu.DTYPES[dtype], rows, width, False, eps),
            total,
            before=residual,
            input=None if branch is None else gpu.readable(branch.to(dtype)),
            residual=total,
            out=normed,
            norm_weight=gpu.readable(gain.float()),
        )
        ctx.eps = eps
        _save(ctx, weight, total, gain)
        return total, _product(normed, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, d_out: Tensor) -> tuple[Tensor | None, ...]:
        total, gain, weight = ctx.saved_tensors + ctx.quantized
        d_out, dtype = d_out.flatten(0, -2), d_out.dtype
        normed = _input_gradient(d_out, weight)
        plan = training.add_norm_backward(gpu.DTYPES[dtype], len(normed), len(gain), ctx.eps)
        d_residual = gpu.empty(total.shape, torch.float32, total)
        d_branch = gpu.empty(total.shape, dtype, total) if ctx.needs_input_grad[1] else None
        d_gain = gpu.empty((plan.launches[0].blocks, len(gain)), torch.float32, total)
        try_launch(
            plan,
            total,
            sum=total,
            d_sum=gpu.readable(d_total),
            weight=gpu.readable(gain.float()),
            normed=normed,
            d_residual=d_residual,
            d_input=d_branch,
            d_weight=d_gain,
        )
        d_weight = gpu.matmul_f32(d_out.T, normed, ctx.slot.take()) if ctx.needs_input_grad[3] else None
        return d_residual, d_branch, d_gain.sum(0), d_weight, None, None


class _Linear(torch.autograd.Function):
    """The linear layer of `x` or, if `gated`, of value * SiLU(gate), which are the halves of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, gated: bool) -> Tensor:
        ctx.gated, operand = gated, x
        _save(ctx, weight, x)
        if gated:
            operand = gpu.empty((*x.shape[:-1], weight.shape[1]), x.dtype, x)
            plan = dense.swiglu(gpu.DTYPES[x.dtype], x.shape[:-1].numel(), weight.shape[1])
            try_launch(plan, x, input=x, out=operand)
        return _product(operand, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors + ctx.quantized
        d_x, operand = _input_gradient(d_out, weight), x.flatten(0, -2)
        if ctx.gated:  # the kernel replaces the operand's gradient with the operand
            operand, d_x = d_x.flatten(0, -2), gpu.empty(x.shape, x.dtype, x)
            plan = training.swiglu_backward(gpu.DTYPES[x.dtype], *operand.shape)
            try_launch(plan, x, input=x, d_input=d_x, out=operand)
        if not ctx.needs_input_grad[1]:
            return d_x, None, None
        return d_x, gpu.matmul_f32(d_out.flatten(0, -2).T, operand, ctx.slot.take()), None

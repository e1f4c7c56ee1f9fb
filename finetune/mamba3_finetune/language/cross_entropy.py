"""A linear head and its cross-entropy, a few rows at a time, so that the logits never exist all at once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mamba3_finetune.device import compute_dtype, try_launch
from mamba3_model.layers.quantized import QuantizedWeight
from mamba3_model.ops import gpu, quantized
from mamba3_plugins import training

MAX_LOGITS = {"cuda": 1 << 27, "cpu": 1 << 24}  # a GPU needs about 1,000 rows to keep its tensor cores busy
_GAIN = 2.0**14  # on the logits' gradient, which lies within [-1, 1]: keeps small ones above f16's floor


def head_loss(hidden: Tensor, weight: Tensor | QuantizedWeight, labels: Tensor) -> Tensor:
    """The summed loss of (tokens, width) against (vocabulary, width). Negative labels are ignored."""
    dtype = compute_dtype(weight)
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach() if isinstance(weight, Tensor) else weight
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLoss.apply(hidden, weight, labels.long().contiguous(), dtype)


class _HeadLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that the logits need not be computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any, labels: Tensor, dtype: torch.dtype) -> Tensor:
        hidden_trained, head_trained = ctx.needs_input_grad[:2]
        d_hidden = hidden.new_empty(hidden.shape, dtype=torch.float32) if hidden_trained else None
        d_weight = None
        is_float = isinstance(weight, Tensor)
        hidden, weight = hidden.to(dtype), weight.to(dtype) if is_float else weight
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        count = 1 << (max(MAX_LOGITS[hidden.device.type] // weight.shape[0], 16).bit_length() - 1)
        if head_trained and hidden.is_cuda:  # each chunk of rows costs a pass over the head's gradient
            count = max(count, 2 * weight.shape[1])  # so a chunk may be as large as that gradient
        if not is_float:  # leave room for a widened piece of the head
            count //= 2
        for first in range(0, len(hidden), count):
            rows = slice(first, first + count)
            logits = hidden[rows] @ weight.T if is_float else quantized.product(hidden[rows], weight)
            _softmax_loss(logits, labels[rows], losses[rows], _GAIN if any(ctx.needs_input_grad) else 0)
            if d_hidden is not None and is_float:
                d_hidden[rows] = gpu.matmul_f32(logits, weight)
            elif d_hidden is not None:
                d_hidden[rows] = quantized.input_gradient(logits, weight, wide=True)
            if head_trained and d_weight is None:
                d_weight = gpu.matmul_f32(logits.T, hidden[rows])
            elif d_weight is not None:
                d_weight += gpu.matmul_f32(logits.T, hidden[rows])
            del logits
        ctx.save_for_backward(d_hidden, d_weight)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this loss has no second derivative; use F.cross_entropy on the logits")
        # In place, since the head's gradient may take a gigabyte. Autograd then refuses a second backward.
        return *(None if x is None else x.mul_(grad / _GAIN) for x in ctx.saved_tensors), None, None


def _softmax_loss(logits: Tensor, labels: Tensor, losses: Tensor, gain: float) -> None:
    """Fill `losses` and, unless `gain` is 0, replace the logits with `gain` times their gradient."""
    plan = training.cross_entropy(gpu.DTYPES[logits.dtype], *logits.shape)
    if try_launch(plan, logits, logits=logits, labels=labels, losses=losses, gain=gain):
        return
    live, chosen = labels >= 0, labels.clamp(min=0)[:, None]
    logs = logits.float().log_softmax(-1)
    losses.copy_(-logs.gather(1, chosen)[:, 0].where(live, 0))
    if gain:
        gradient = logs.exp_().scatter_add_(1, chosen, logs.new_full(chosen.shape, -1))
        logits.copy_(gradient.mul_(gain).masked_fill_(~live[:, None], 0))

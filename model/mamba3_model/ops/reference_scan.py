"""The scan's forward and backward passes on the reference, with the operator's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mamba3_model.ops.reference import scan_chunked, scan_packed
from mamba3_plugins.scan.shape import LayerShape, Mamba2Shape


def forward(
    shape: LayerShape, proj: Tensor, params: Sequence[Tensor], state: Any, lengths: Any, cu_seqlens: Any
) -> tuple[Tensor, ...]:
    """The output and the parts of the next state."""
    if isinstance(shape, Mamba2Shape):
        raise ValueError("for a CPU or for create_graph=True, call mamba2_scan with form='chunked'")
    form, rows = (scan_chunked, lengths) if cu_seqlens is None else (scan_packed, cu_seqlens)
    out, after = form(proj, dict(zip(shape.parameters, params, strict=True)), shape, state or None, rows)
    return out, *after


def backward(shape: LayerShape, grads: Sequence[Any], tensors: Sequence[Tensor], *rows: Any) -> Any:
    """The gradients of `tensors`: proj, the parameters and the state. Differentiable in grad mode."""
    create_graph, end = torch.is_grad_enabled(), 1 + len(shape.parameters)
    # Inside an operator autograd is switched off below grad mode. Leaving inference mode switches it on.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(tensors[0].device.type, enabled=False),
    ):
        # Copies, so that these are partial derivatives even where the state came from the same parameters.
        inputs = [(x if create_graph else x.detach()).clone().requires_grad_() for x in tensors]
        results = forward(shape, inputs[0], inputs[1:end], inputs[end:], *rows)
        terms = ((x * grad).sum() for x, grad in zip(results, grads, strict=True) if grad is not None)
        loss = sum(terms, inputs[0][:0].sum())  # which has a graph even if there are no terms
        return torch.autograd.grad(loss, inputs, create_graph=create_graph, materialize_grads=True)

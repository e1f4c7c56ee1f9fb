"""One flat float32 buffer that holds every gradient of a module."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mamba3_plugins.cuda.launch import aligned


class GradientSlot:
    """A weight's part of the buffer. Computing a step's first gradient there saves a zeroing and an add."""

    def __init__(self) -> None:
        self.view: Tensor | None = None

    def take(self) -> Tensor | None:
        """A tensor that nothing else refers to, so that autograd keeps it as the gradient."""
        view, self.view = self.view, None
        return None if view is None else view.detach()


_slots = WeakIdKeyDictionary()


def gradient_slot(weight: Tensor) -> GradientSlot:
    """From the next step on, `FlatGradients` fills this weight's slot before the first backward pass."""
    return _slots.setdefault(weight, GradientSlot())


class FlatGradients:
    """Each parameter starts on a multiple of 256 bytes, and the gaps hold zeros."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]]) -> None:
        self.parameters = {name: p for name, p in named if p.requires_grad}
        if not self.parameters:
            raise ValueError("there is nothing to train: no parameter has requires_grad set")
        device = next(iter(self.parameters.values())).device
        self.starts, size = {}, 0
        for name, p in self.parameters.items():
            if p.dtype != torch.float32:
                raise ValueError(f"{name} is {p.dtype}; keep trained weights in float32 and use autocast")
            if p.device != device:
                raise ValueError(f"{name} is on {p.device} and other weights on {device}; use one device")
            self.starts[name], size = size, size + aligned(4 * p.numel()) // 4
        self.buffer = torch.zeros(size, dtype=torch.float32, device=device)
        self.views = self.split(self.buffer)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of a buffer with this layout."""
        return {
            n: flat.narrow(0, self.starts[n], p.numel()).view(p.shape) for n, p in self.parameters.items()
        }

    @contextmanager
    def accumulating(self, first: bool) -> Iterator[None]:
        """Wraps a backward pass, whose gradients are added to the buffer or, if `first`, replace it."""
        slots, start = [], 0
        for name, p in self.parameters.items():
            p.grad = self.views[name]
            if first and (slot := _slots.get(p)):
                p.grad, slot.view = None, self.views[name]
                slots.append(slot)
                self.buffer[start : self.starts[name]].zero_()
                start = self.starts[name] + p.numel()
        if first:
            self.buffer[start:].zero_()
        try:
            yield
        finally:
            for slot in slots:
                slot.view = None
        if slots:
            self.collect()

    @torch.no_grad()
    def collect(self) -> None:
        """Move in the gradients that autograd put elsewhere, as it does after `zero_grad()`."""
        for name, p in self.parameters.items():
            view = self.views[name]
            if p.grad is None:
                view.zero_()
            elif p.grad is not view:
                if p.grad.is_sparse or (p.dtype, p.device) != (view.dtype, view.device):
                    raise ValueError(f"the gradient of {name} must be dense, float32 and on {view.device}")
                p.grad = view if p.grad.data_ptr() == view.data_ptr() else view.copy_(p.grad)

    def not_finite(self) -> list[str]:
        """The parameters whose gradients hold NaN or infinity. Waits for the device."""
        return [name for name, view in self.views.items() if not view.isfinite().all()]

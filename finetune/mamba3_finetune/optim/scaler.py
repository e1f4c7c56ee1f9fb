"""Dynamic loss scaling for f16, with its state on the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mamba3_finetune.device import choose_precision, try_launch
from mamba3_finetune.limits import check_number, check_whole
from mamba3_finetune.optim.gradients import FlatGradients
from mamba3_plugins import training

FORMAT_VERSION = 1
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)  # they read found_inf


class LossScaler:
    """Keeps f16 gradients in range. A `GradientClipper` unscales them, and finds overflows.

    For "bf16" and "f32" the scale is always 1, but a step with non-finite gradients is still skipped.
    The scale is multiplied by `backoff_factor` on an overflow, and by `growth_factor` after `growth_interval`
    steps without one. `check` raises RuntimeError once `patience` steps in a row overflow at `min_scale`.
    """

    def __init__(
        self,
        precision: str = "f16",
        *,
        initial_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
        patience: int = 10,
    ) -> None:
        check_number("min_scale", min_scale, 2.0**-64, 2.0**64, "[]")
        check_number("max_scale", max_scale, min_scale, 2.0**64, "[]")
        check_number("initial_scale", initial_scale, min_scale, max_scale, "[]")
        check_number("growth_factor", growth_factor, 1)
        check_number("backoff_factor", backoff_factor, 0, 1, "()")
        check_whole("growth_interval", growth_interval, 1)
        check_whole("patience", patience, 1)
        self.enabled = choose_precision(precision, torch.device("cpu")) == "f16"
        if not self.enabled:
            initial_scale = min_scale = max_scale = 1.0
        # The scale is a float32, and must be able to equal its bounds.
        self._lowest, self._highest = float(np.float32(min_scale)), float(np.float32(max_scale))
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._patience = patience
        self._scale = torch.tensor(initial_scale, dtype=torch.float32)
        self._streaks = torch.zeros(2, dtype=torch.int64)  # finite steps in a row; overflows at the floor
        self._overflow: Tensor | None = None
        self._gradients: FlatGradients | None = None

    @property
    def value(self) -> float:
        """The present scale. Waits for the device."""
        return self._scale.item()

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self._scale_on(loss.device) if self.enabled else loss

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Step unless the gradients overflowed, then update the scale.

        An optimizer made with `fused=True` skips on the device. For any other, this waits and calls `check`.
        """
        overflow = self._pending_overflow()
        self._check_unscaled(optimizer)
        if isinstance(optimizer, _FUSABLE) and optimizer.defaults.get("fused"):
            vars(optimizer).update(grad_scale=None, found_inf=overflow)
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
            self.update()
            return
        if not overflow.item():
            optimizer.step()
        self.update()
        self.check()

    def update(self) -> None:
        """Update the scale, in a loop that steps its optimizer by other means than `step`."""
        overflow, self._overflow = self._pending_overflow(), None
        if try_launch(
            training.update_scale(),
            overflow,
            overflow=overflow,
            scale=self._scale,
            streaks=self._streaks,
            growth=self._growth,
            backoff=self._backoff,
            interval=self._interval,
            lowest=self._lowest,
            highest=self._highest,
        ):
            return
        scale, (clean, stuck) = self.value, self._streaks.tolist()
        if overflow.item():
            self._set(scale * self._backoff, 0, stuck + 1 if scale <= self._lowest else 0)
        elif clean + 1 >= self._interval:
            self._set(scale * self._growth, 0, 0)
        else:
            self._set(scale, clean + 1, 0)

    def check(self) -> None:
        """Raise if no scale is low enough. Waits for the device; call it before the gradients are zeroed."""
        if (stuck := int(self._streaks[1])) < self._patience:
            return
        names = self._gradients.not_finite() if self._gradients else []
        culprit = f", first in the gradient of {names[0]} ({len(names)} tensors in all)" if names else ""
        floor = f" at the lowest loss scale, {self._lowest:g}" if self.enabled else ""
        raise RuntimeError(
            f"training stopped: {stuck} steps in a row met NaN or infinity{floor}{culprit}; "
            f"check the data, or lower the learning rate{', or train in bf16' if self.enabled else ''}"
        )

    def state_dict(self) -> dict[str, Any]:
        clean, stuck = self._streaks.tolist()
        return {"format_version": FORMAT_VERSION, "scale": self.value, "clean": clean, "stuck": stuck}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`, with the scale clamped to this scaler's bounds."""
        if (version := state.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"the loss scaler's state has format_version {version!r}, and this release reads version "
                f"{FORMAT_VERSION}; give what LossScaler.state_dict() returned, or upgrade mamba3-runtime"
            )
        check_number("the saved scale", state.get("scale"), 0, ends="()")
        for key in ("clean", "stuck"):
            check_whole(f"the saved count {key!r}", state.get(key), 0)
        self._set(state["scale"], state["clean"], state["stuck"])

    def _set(self, scale: float, clean: int, stuck: int) -> None:
        self._scale.fill_(min(max(scale, self._lowest), self._highest))
        self._streaks.copy_(torch.tensor([clean, stuck]))

    def _scale_on(self, device: torch.device) -> Tensor:
        self._scale, self._streaks = self._scale.to(device), self._streaks.to(device)
        return self._scale

    def _begin_unscaling(self, gradients: FlatGradients, overflow: Tensor) -> Tensor:
        """The scale, for a clipper that is about to set `overflow` if `gradients` are not finite."""
        if self._overflow is not None:
            raise RuntimeError("the gradients are unscaled already; call scaler.step(optimizer) next")
        self._gradients, self._overflow = gradients, overflow
        return self._scale_on(overflow.device)

    def _check_unscaled(self, optimizer: torch.optim.Optimizer) -> None:
        if self.enabled and self._gradients:
            known = set(map(id, self._gradients.parameters.values()))
            for p in (p for group in optimizer.param_groups for p in group["params"]):
                if p.grad is not None and id(p) not in known:
                    raise ValueError(
                        f"the optimizer has a parameter of shape {tuple(p.shape)} that the clipper does not, "
                        "so its gradient is still scaled; make the clipper anew, from all that is trained"
                    )

    def _pending_overflow(self) -> Tensor:
        if self._overflow is None:
            raise RuntimeError("the gradients are still scaled; call clipper.clip(scaler) after backward()")
        return self._overflow

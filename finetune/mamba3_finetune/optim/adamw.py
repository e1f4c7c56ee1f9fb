"""AdamW over flat float32 master weights. Its schedule and the skipping of overflows run on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mamba3_finetune.device import try_launch
from mamba3_finetune.limits import MAX_FACTOR, check_number, check_whole
from mamba3_finetune.optim.gradients import FlatGradients
from mamba3_plugins import training

_CPU_BLOCK = 1 << 18  # weights at a time on a CPU, so that temporaries stay in the cache


@dataclass(frozen=True)
class Schedule:
    """The rate rises to `lr` over `warmup` updates, then falls towards `final_lr_ratio * lr` at `steps`.

    `decay` is "cosine", "linear" or "constant". Raises ValueError for a value out of range.
    """

    steps: int
    lr: float = 1e-4
    warmup: int | None = None  # by default a tenth of the steps, and at most 100
    decay: str = "cosine"
    final_lr_ratio: float = 0.1

    def __post_init__(self) -> None:
        check_whole("steps", self.steps, 1)
        check_number("lr", self.lr, 0, MAX_FACTOR, "(]")
        if self.warmup is None:
            object.__setattr__(self, "warmup", min(self.steps // 10, 100))
        check_whole("warmup", self.warmup, 0)
        check_number("final_lr_ratio", self.final_lr_ratio, 0, 1, "[]")
        if self.decay not in ("cosine", "linear", "constant"):
            raise ValueError(f"decay must be cosine, linear or constant, not {self.decay!r}")

    @property
    def _final_lr(self) -> float:
        return self.lr if self.decay == "constant" else self.lr * self.final_lr_ratio

    def rate(self, done: int) -> float:
        """The learning rate of the update that follows `done` others."""
        warmup = self.warmup or 0
        if done < warmup:
            return self.lr * (done + 1) / warmup
        progress = (done - warmup) / (self.steps - warmup) if done < self.steps else 1
        left = (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else 1 - progress
        return self._final_lr + (self.lr - self._final_lr) * left


def decays(name: str, parameter: nn.Parameter) -> bool:
    """Whether weight decay applies: not to dt_bias, D, norms or biases, though some have several axes."""
    owner, _, leaf = name.lower().rpartition(".")
    exempt = (
        "bias" in leaf or "norm" in owner.rpartition(".")[2] or getattr(parameter, "_no_weight_decay", False)
    )
    return parameter.ndim > 1 and not exempt


class AdamW:
    """Makes the parameters views of one buffer. Those that decay must come first in `gradients`."""

    def __init__(
        self,
        gradients: FlatGradients,
        schedule: Schedule,
        weight_decay: float,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        check_number("weight_decay", weight_decay, 0, MAX_FACTOR)
        check_number("eps", eps, 1e-30, MAX_FACTOR)
        for beta in betas:
            check_number("each of betas", beta, 0, 1)
        self.gradients, self.schedule = gradients, schedule
        self.weight_decay, (self.beta1, self.beta2), self.eps = weight_decay, betas, eps
        self.weights = torch.zeros_like(gradients.buffer)
        self.views = gradients.split(self.weights)
        for name, parameter in gradients.parameters.items():
            parameter.data = self.views[name].copy_(parameter.detach())
        self.mean, self.variance = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.updates = self.weights.new_zeros((), dtype=torch.int64)
        self.rates = self.weights.new_zeros(3, dtype=torch.float64)
        exempt = (gradients.starts[name] for name, p in gradients.parameters.items() if not decays(name, p))
        self.decayed = next(exempt, len(self.weights))

    def check_attached(self, module: nn.Module) -> None:
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if changed := trained.keys() ^ self.views.keys():
            raise RuntimeError(
                f"{min(changed)} was added, frozen or unfrozen after its trainer was made; make a new trainer"
            )
        for name, parameter in trained.items():
            if parameter.data_ptr() != self.views[name].data_ptr():
                raise RuntimeError(f"{name} was moved or cast after its trainer was made; make a new trainer")

    def step(self, factor: Tensor, overflow: Tensor) -> None:
        """Update with `factor` times the gradients, unless `overflow` is set."""
        schedule = self.schedule
        if not try_launch(
            training.adamw(len(self.weights)),
            self.weights,
            overflow=overflow,
            factor=factor,
            gradients=self.gradients.buffer,
            weights=self.weights,
            mean=self.mean,
            variance=self.variance,
            decayed=self.decayed,
            updates=self.updates,
            rates=self.rates,
            lr=schedule.lr,
            final_lr=schedule._final_lr,
            warmup=schedule.warmup,
            steps=schedule.steps,
            cosine=schedule.decay == "cosine",
            beta1=self.beta1,
            beta2=self.beta2,
            eps=self.eps,
            weight_decay=self.weight_decay,
        ) and not bool(overflow):
            self._step_on_host(factor)

    def _step_on_host(self, factor: Tensor) -> None:
        done = int(self.updates)
        self.updates += 1
        rate = self.schedule.rate(done)
        step, correction = rate / (1 - self.beta1 ** (done + 1)), (1 - self.beta2 ** (done + 1)) ** -0.5
        self.weights[: self.decayed] *= 1 - rate * self.weight_decay
        buffers = self.gradients.buffer, self.weights, self.mean, self.variance
        for gradients, weights, mean, variance in zip(*(x.split(_CPU_BLOCK) for x in buffers), strict=True):
            g = gradients * factor
            mean.lerp_(g, 1 - self.beta1)
            variance.lerp_(g.square_(), 1 - self.beta2)
            weights.addcdiv_(mean, variance.sqrt().mul_(correction).add_(self.eps), value=-step)

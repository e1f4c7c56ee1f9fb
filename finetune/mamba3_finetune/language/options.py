"""The options of a language model's run, checked before anything is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mamba3_finetune.limits import MAX_FACTOR, check_number, check_whole
from mamba3_finetune.optim.adamw import Schedule
from mamba3_model.checkpoint.quantizer import check_mode

MAX_LENGTH = 1 << 20
MAX_BATCH_SIZE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/finetune.md describes each. None means a default that depends on the others or on the device."""

    steps: int | None = None
    epochs: float | None = None
    lr: float | None = None
    warmup: int | None = None
    decay: str = "cosine"
    final_lr_ratio: float = 0.1
    weight_decay: float = 0.01
    max_norm: float = 1.0
    dt_max_norm: float | None = None
    seed: int = 0
    precision: str | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    quantize: str | None = None
    batch_size: int = 4
    accumulate: int = 1
    length: int = 512
    context: int | None = None
    pack: bool = True
    held_out: float = 0.05
    eval_every: int = 100
    save_every: int = 500
    checkpointing: bool | None = None
    cuda_graph: bool | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        for name in ("batch_size", "accumulate"):
            check_whole(name, getattr(self, name), 1, MAX_BATCH_SIZE)
        check_mode(self.quantize)
        check_whole("length", self.length, 1, MAX_LENGTH)
        check_whole("seed", self.seed, 0)
        for name in ("eval_every", "save_every"):
            check_whole(name, getattr(self, name), 1)
        for name in ("epochs", "dt_max_norm", "lora_alpha"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, MAX_FACTOR, "(]")
        check_number("held_out", self.held_out, 0, 1)
        check_number("weight_decay", self.weight_decay, 0, MAX_FACTOR)
        check_number("max_norm", self.max_norm, 0, ends="[]")
        if self.context is not None:
            check_whole("context", self.context, 1)
            if self.context < self.length:
                raise ValueError(f"context is {self.context}, below length {self.length}; lower length too")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        if self.lora_rank is not None:
            check_whole("lora_rank", self.lora_rank, 1)
        elif self.lora_alpha is not None or self.lora_targets is not None:
            raise ValueError("lora_alpha and lora_targets need a lora_rank")
        self.schedule(1 if self.steps is None else self.steps)

    @property
    def carry(self) -> bool:
        return (self.context or 0) > self.length

    def schedule(self, steps: int) -> Schedule:
        lr = (1e-3 if self.lora_rank else 1e-4) if self.lr is None else self.lr
        return Schedule(steps, lr, self.warmup, self.decay, self.final_lr_ratio)

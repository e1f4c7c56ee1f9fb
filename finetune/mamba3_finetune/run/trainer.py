"""One training step of any module and loss, and the state that lets another process continue exactly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mamba3_finetune.device import autocast, choose_precision, deterministic, to_device
from mamba3_finetune.limits import check_number
from mamba3_finetune.optim.adamw import AdamW, Schedule, decays
from mamba3_finetune.optim.clipping import GradientClipper, Region
from mamba3_finetune.optim.scaler import LossScaler
from mamba3_finetune.run import ranks
from mamba3_finetune.run.graphs import Graphed, can_capture
from mamba3_model.layers.quantized import quantized_tensors, quantized_weights

Loss = Callable[[Any, Any], Tensor]


class Report(NamedTuple):
    """What the last step did."""

    updates: int  # so far, without skipped steps
    loss: float
    norm: float  # of the unscaled gradient, before clipping
    lr: float
    scale: float  # for the next step
    skipped: bool


class _Objective(nn.Module):
    """The module and its loss as one forward, which is what DistributedDataParallel must see."""

    def __init__(self, module: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, batch: Any) -> Tensor:
        value = self.loss(self.module, batch)
        if not isinstance(value, Tensor) or value.ndim:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"the loss must return the batch's mean as a tensor of no axes, not {found}")
        return value.float()


class Trainer:
    """Trains the parameters of `module` that require gradients, where they are. They become float32.

    Within a process group, each rank steps with its own batches, and all make the same update.

    Args:
        loss: `loss(module, batch)` gives the mean over a batch.
        weigh: `weigh(batch)` gives the number of things that the loss is the mean of.
        precision: "f32", "f16" or "bf16". By default 16 bits on a GPU, and "f32" on a CPU.
        weight_decay, betas, eps: AdamW's settings.
        max_norm, regions: As for `GradientClipper`.
        cuda_graph: True replays steps as CUDA graphs, and None does so where it can. The Python code of the
            module and the loss then runs only at capture, and must not read a tensor's values.

    Raises:
        ValueError: If a setting is out of range, or there is nothing to train.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        schedule: Schedule,
        *,
        weigh: Callable[[Any], float | Tensor] = lambda batch: 1,
        precision: str | None = None,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        max_norm: float | None = 1.0,
        regions: Mapping[str, Region] | None = None,
        scaler: LossScaler | None = None,
        cuda_graph: bool | None = False,
    ) -> None:
        self.module, self.schedule, self._weigh = module, schedule, weigh
        self.device = next(module.parameters(), torch.empty(0)).device
        self.precision = choose_precision(precision, self.device)
        if cuda_graph and not can_capture(self.device):
            raise ValueError("cuda_graph needs one process and a module on a GPU; turn it off")
        if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
            raise ValueError("the loss has parameters, which would not be trained; make them the module's")
        for parameter in module.parameters():
            if parameter.is_floating_point() and (parameter.requires_grad or self.precision == "f32"):
                parameter.grad, parameter.data = None, parameter.data.float()
        for weight in quantized_weights(module).values() if self.precision == "f32" else ():
            weight.float()
        named = sorted(module.named_parameters(), key=lambda item: not decays(*item))
        self.scaler = scaler or LossScaler(self.precision)
        self.clipper = GradientClipper(named, max_norm, regions)
        self._gradients = self.clipper._gradients
        self._adamw = AdamW(self._gradients, schedule, weight_decay, betas, eps)
        self._objective = _Objective(module, loss).to(self.device)
        self._parallel: DistributedDataParallel | None = None
        if ranks.count() > 1:
            # Looking for unused parameters also stops it from regrouping its buckets after the first step,
            # which would give a resumed run another order of sums. Buffers may hold a rank's carried state.
            self._parallel = DistributedDataParallel(
                self._objective, broadcast_buffers=False, find_unused_parameters=True
            )
        optional = cuda_graph is None and can_capture(self.device)
        self._graphed = Graphed(self._work, self.device, optional) if cuda_graph or optional else None
        self._settings: dict[str, Any] = {"weight_decay": weight_decay, "betas": betas, "eps": eps}
        self._settings |= {
            "max_norm": max_norm,
            "regions": {k: r.max_norm for k, r in (regions or {}).items()},
        }
        self._results = torch.zeros(3, dtype=torch.float64, device=self.device)  # loss, norm, skipped

    @property
    def updates(self) -> int:
        """Updates made so far. Waits for the device."""
        return int(self._adamw.updates)

    def step(self, *batches: Any) -> None:
        """Make one update from the weighted mean over `batches`, or none if its gradient is not finite.

        A batch is tensors within tuples, lists and dicts, on any device. This does not wait for the result.
        """
        if not batches:
            raise ValueError("a step needs at least one batch")
        self._adamw.check_attached(self.module)
        weights = [float(self._weigh(batch)) for batch in batches]
        for weight in weights:
            check_number("a batch's weight", weight, 0)
        self.module.train()
        if not (total := ranks.total(sum(weights), self.device)):
            with torch.no_grad(), autocast(self.device, self.precision):  # the loss may carry state
                for batch in batches:
                    self._objective(to_device(batch, self.device))
            self._results.copy_(torch.tensor([0, 0, 1]))
            return
        # DistributedDataParallel divides by the number of ranks.
        shares = torch.tensor([weight * ranks.count() / total for weight in weights])
        for index, (batch, share) in enumerate(zip(*to_device((batches, shares), self.device), strict=True)):
            (self._graphed or self._work)((batch, share, index == 0, index == len(batches) - 1))

    def _work(self, inputs: tuple[Any, Tensor, bool, bool]) -> None:
        """One batch of a step, and after the last the update. A graph for each keeps their number small."""
        batch, share, first, last = inputs
        if first:
            self._results.zero_()
        synchronising = self._parallel.no_sync() if self._parallel and not last else nullcontext()
        with self._gradients.accumulating(first), deterministic(), torch.enable_grad(), synchronising:
            with autocast(self.device, self.precision):
                loss = (self._parallel or self._objective)(batch) * share
            self.scaler.scale(loss).backward()
        self._results[0].add_(loss.detach().where(share > 0, 0))  # the mean of an empty batch is NaN
        if not last:
            return
        norm, factor = self.clipper._measure(self.scaler)
        self._adamw.step(factor, self.clipper.overflow)
        self.scaler.update()
        self._results[1].copy_(norm)
        self._results[2].copy_(self.clipper.overflow)

    def report(self) -> Report:
        """Wait for the last step. Raises if training is stuck on NaN or infinity. Every rank must call it."""
        loss, norm, skipped = self._results.tolist()
        if skipped:
            self.scaler.check()
        loss, updates = ranks.total(loss, self.device) / ranks.count(), self.updates
        lr = self.schedule.rate(updates if skipped else max(updates - 1, 0))
        return Report(updates, loss, norm, lr, self.scaler.value, bool(skipped))

    def state_dict(self) -> dict[str, Any]:
        """Trained weights, moments, counts, the scale, and each rank's buffers and random state.

        The tensors are not copies. Every rank must call it.
        """
        own = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self._rank_state().items()}
        state: dict[str, Any] = {"scaler": self.scaler.state_dict(), **self._shared_state()}
        for rank, tensors in enumerate(ranks.gather(own)):
            state |= {f"rank{rank}/{name}": tensor for name, tensor in tensors.items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`. Raises ValueError, and changes nothing, if the state does not fit."""
        own, prefix = self._rank_state(), f"rank{ranks.rank()}/"
        targets = self._shared_state() | {prefix + name: tensor for name, tensor in own.items()}
        stored = {name for name in state if not name.startswith("rank") or name.startswith(prefix)}
        for name in sorted((stored | targets.keys()) - {"scaler"}):
            if name not in state or name not in targets or state[name].shape != targets[name].shape:
                raise ValueError(f"the saved state is of another module, device or rank count: see {name!r}")
        self.scaler.load_state_dict(state.get("scaler", {}))
        for name, target in targets.items():
            target.copy_(state[name])
        torch.set_rng_state(own["random/cpu"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(own["random/cuda"], self.device)

    def _shared_state(self) -> dict[str, Tensor]:
        adamw = self._adamw
        flats = {"weight": adamw.weights, "mean": adamw.mean, "variance": adamw.variance}
        return {"updates": adamw.updates} | {
            f"{kind}/{name}": view
            for kind, flat in flats.items()
            for name, view in self._gradients.split(flat).items()
        }

    def _rank_state(self) -> dict[str, Tensor]:
        frozen = set(map(id, quantized_tensors(self.module)))
        own = {f"buffer/{name}": x for name, x in self._objective.named_buffers() if id(x) not in frozen}
        own["random/cpu"] = torch.get_rng_state()
        if self.device.type == "cuda":
            own["random/cuda"] = torch.cuda.get_rng_state(self.device)
        return own

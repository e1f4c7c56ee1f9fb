"""Clipping by a norm that has the same bits on every run, on a GPU and on a CPU. See clip.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_finetune.device import try_launch
from mamba3_finetune.limits import check_number
from mamba3_finetune.optim.gradients import FlatGradients
from mamba3_finetune.optim.scaler import LossScaler
from mamba3_model import Mamba3
from mamba3_plugins import training


@dataclass(frozen=True)
class Region:
    """Gradients that are clipped together: whole parameters by name, or (name, slice) for a run of rows."""

    parts: Sequence[str | tuple[str, slice]]
    max_norm: float


def dt_region(module: nn.Module, max_norm: float) -> Region:
    """A region of every Mamba-3 layer's step size: `dt_bias` and the dt rows of `in_proj`, if trained."""
    trained = {name for name, p in module.named_parameters() if p.requires_grad}
    parts: list[tuple[str, slice]] = []
    for path, layer in module.named_modules():
        if isinstance(layer, Mamba3):
            prefix, first = f"{path}." if path else "", sum(layer.shape.splits[:4])
            rows = slice(first, first + layer.shape.heads)
            parts += [(f"{prefix}in_proj.{leaf}", rows) for leaf in ("weight", "bias", "lora_B.weight")]
            parts += [(f"{prefix}dt_bias", slice(None))]
    return Region([part for part in parts if part[0] in trained], max_norm)


class GradientClipper:
    """Unscales and clips the gradients of a module, or of its `named_parameters()`, without a sync.

    Each of `regions` is clipped by itself first. With `max_norm=None`, the whole is only unscaled.
    Raises ValueError if trained parameters are not float32 on one device, or a region names another.
    """

    def __init__(
        self,
        module: nn.Module | Iterable[tuple[str, nn.Parameter]],
        max_norm: float | None = 1.0,
        regions: Mapping[str, Region] | None = None,
    ) -> None:
        named = list(module.named_parameters() if isinstance(module, nn.Module) else module)
        if not all(isinstance(item, tuple) for item in named):
            raise ValueError("the clipper needs names: give the module, or its named_parameters()")
        if max_norm is not None:
            check_number("max_norm", max_norm, 0, ends="(]")
        self._gradients = flat = FlatGradients(named)
        everything = [(0, len(flat.buffer))]
        self._whole = _Norm(flat.buffer, everything, max_norm or math.inf)
        self._regions = {
            name: _Norm(flat.buffer, _spans(flat, name, region), region.max_norm)
            for name, region in (regions or {}).items()
        }
        self._unclipped = _Norm(flat.buffer, everything, math.inf) if regions else self._whole

    @property
    def overflow(self) -> Tensor:
        """1 if the last gradients held NaN or infinity, else 0. Those are left unclipped."""
        return self._whole.overflow

    @property
    def region_norms(self) -> dict[str, Tensor]:
        """Each region's last norm before it was clipped."""
        return {name: region.norm.clone() for name, region in self._regions.items()}

    def clip(self, scaler: LossScaler | None = None) -> Tensor:
        """Unscale and clip in place. Returns the unscaled norm before any clipping, as a float64 tensor."""
        norm, _ = self._measure(scaler)
        self._whole.apply()
        return norm.clone()

    def _measure(self, scaler: LossScaler | None) -> tuple[Tensor, Tensor]:
        """Clip the regions. Returns the norm, and the factor by which to multiply all gradients."""
        self._gradients.collect()
        scale = None if scaler is None else scaler._begin_unscaling(self._gradients, self.overflow)
        if self._regions:
            self._unclipped.measure(scale, unscale=False)
        for region in self._regions.values():
            region.measure(scale, unscale=False)
            region.apply()
        self._whole.measure(scale, unscale=True)
        return self._unclipped.norm, self._whole.factor


def _spans(flat: FlatGradients, name: str, region: Region) -> list[tuple[int, int]]:
    check_number(f"the max_norm of region {name!r}", region.max_norm, 0, ends="(]")
    spans = []
    for part in region.parts:
        key, rows = (part, slice(None)) if isinstance(part, str) else part
        if key not in flat.views:
            raise ValueError(f"region {name!r} names {key!r}, which is not a trained parameter")
        view = torch.atleast_1d(flat.views[key])
        first, end, stride = rows.indices(len(view))
        if stride != 1 or first >= end or (rows.stop or 0) > len(view):
            raise ValueError(f"region {name!r}: {rows} is not a run of the {len(view)} rows of {key}")
        spans.append((flat.starts[key] + first * view[0].numel(), view[first:end].numel()))
    if not spans:
        raise ValueError(f"region {name!r} holds no trained parameter")
    if any(first + length > after for (first, length), (after, _) in pairwise(sorted(spans))):
        raise ValueError(f"region {name!r} names some rows twice")
    return spans


class _Norm:
    """The norm of some (first, length) spans of a buffer, and the factor that clips them."""

    def __init__(self, values: Tensor, spans: list[tuple[int, int]], max_norm: float) -> None:
        self.parts = [values.narrow(0, *span) for span in spans]
        self.longest, self.max_norm = max(length for _, length in spans), max_norm
        self.norm = values.new_zeros((), dtype=torch.float64)
        self.factor, self.overflow = values.new_ones(()), values.new_zeros(())
        table = torch.tensor(spans, dtype=torch.int64, device=values.device)
        self.fields: dict[str, Tensor | float] = {
            "values": values,
            "spans": table,
            "span_count": len(spans),
            "max_norm": max_norm,
            "norm": self.norm,
            "factor": self.factor,
            "overflow": self.overflow,
        }

    def measure(self, scale: Tensor | None, unscale: bool) -> None:
        plan = training.measure_norm(self.longest)
        if try_launch(plan, self.norm, **self.fields, scale=scale, unscale=unscale):
            return
        width = training.NORM_BLOCK_LANES
        lanes = self.norm.new_zeros(training.norm_blocks(self.longest) * width)
        for part in self.parts:
            for run in part.split(len(lanes)):
                wide = run.double()
                lanes[: len(run)].addcmul_(wide, wide)
        partials = _fold(lanes.view(-1, width))
        total = _fold(F.pad(partials, (0, training.NORM_BLOCKS - len(partials)))).item()
        divisor = 1.0 if scale is None else scale.item()
        norm = math.sqrt(total) / divisor  # correctly rounded, which a vectorised square root may not be
        coefficient = min(1.0, self.max_norm / (norm + 1e-6))
        self.norm.fill_(norm)
        self.overflow.fill_(not math.isfinite(total))
        self.factor.fill_(coefficient / (divisor if unscale else 1) if math.isfinite(total) else 1)

    def apply(self) -> None:
        if not try_launch(training.apply_factor(self.longest), self.norm, **self.fields):
            for part in self.parts:
                part.mul_(self.factor)


def _fold(lanes: Tensor) -> Tensor:
    while lanes.shape[-1] > 1:
        lanes = torch.add(*lanes.chunk(2, -1))
    return lanes[..., 0]

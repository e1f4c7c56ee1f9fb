"""Running a live module's Mamba-3 projections on our own kernel, when a call is a single frame.

That call's time is the latency of its kernels. Ours load their weights while the kernel before them runs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mamba3_model import Mamba3
from mamba3_model.ops import gpu
from mamba3_model.torch_internals import own_tensors
from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Plan


class FusedProjections(TorchFunctionMode):
    """The module's `forward` must not write to its weights, since these kernels read them early."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        super().__init__()
        layers = [x for part in parts if isinstance(part, Mamba3) for x in (part.in_proj, part.out_proj)]
        plain = (x for x in layers if type(x) is nn.Linear and "weight" in own_tensors(x)[0])
        self._weights = {id(x.weight) for x in plain}
        # The first launch waits for all before it, so that later steps may start early.
        self._overlaps = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        is_ours = func is F.linear and len(args) == 3 and args[2] is None and id(args[1]) in self._weights
        if is_ours and (result := _multiply(args[0], args[1], self._overlaps)) is not None:
            self._overlaps = True
            return result
        return func(*args, **kwargs or {})


def _multiply(x: Tensor, weight: Tensor, overlap: bool) -> Tensor | None:
    (rows, columns), device = weight.shape, gpu.device_of(x)
    is_plain = type(x) is Tensor and type(weight) is nn.Parameter and gpu.readable(weight) is weight
    if not (device and is_plain and x.dtype == weight.dtype and x.dtype in gpu.DTYPES):
        return None
    if x.numel() != columns or x.shape[-1] != columns or torch.is_autocast_enabled(x.device.type):
        return None
    if (plan := dense.matvec("linear", gpu.DTYPES[x.dtype], rows, columns, False, 0.0)) is None:
        return None
    plan = Plan(tuple(replace(launch, overlap=overlap) for launch in plan.launches))
    device.load(*plan.kernels)
    out = gpu.empty((*x.shape[:-1], rows), x.dtype, x)
    gpu.run(device, plan, weight=weight, input=gpu.readable(x), out=out)
    return out

"""Choosing the device and the precision, moving batches there, and launching the step's kernels."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from mamba3_finetune.run import ranks
from mamba3_model.layers.quantized import QuantizedWeight
from mamba3_model.ops import gpu
from mamba3_plugins.cuda.launch import Plan

DTYPES = {name: dtype for dtype, name in gpu.DTYPES.items()}


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or ranks.local_rank())
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no device cuda:{index}: PyTorch sees {count} GPUs; choose device cpu")
    return torch.device("cuda", index)


def choose_precision(name: str | None, device: torch.device) -> str:
    if name is None and device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "f16"
    if name not in (None, *DTYPES):
        raise ValueError(f"precision must be f32, f16 or bf16, not {name!r}")
    return name or "f32"


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = map_tensors(function, item)
    elif type(value) in (tuple, list) or hasattr(value, "_make"):  # the latter is a named tuple
        return getattr(value, "_make", type(value))([map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def to_device(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda x: x.to(device), value)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "f32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)  # a graph can't hold the cache


def compute_dtype(weight: Tensor | QuantizedWeight) -> torch.dtype:
    """The dtype of a matrix product with this weight, under any autocast."""
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


@contextmanager
def deterministic() -> Iterator[None]:
    """Have PyTorch choose kernels with a fixed order of sums, as for an embedding's gradient, or warn."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings = torch.utils.deterministic
    fill = settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    # Unlike use_deterministic_algorithms, this does not import the compiler, which takes seconds.
    torch.set_deterministic_debug_mode("warn")
    settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
        settings.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def try_launch(plan: Plan, like: Tensor, /, **values: Tensor | float | None) -> bool:
    """Run the plan if `like` is on a GPU. Otherwise the caller does the same work on the host."""
    device = gpu.device_of(like)
    if device is not None:
        device.load(*plan.kernels)
        gpu.run(device, plan, **values)
    return device is not None

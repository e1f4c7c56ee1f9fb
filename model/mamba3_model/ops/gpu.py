"""Runs the kernels' launch lists on torch tensors, on torch's current stream."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Device, Plan
from mamba3_plugins.scan.shape import LayerShape

DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_NOTHING = nullcontext()


def device_of(tensor: Tensor) -> Device | None:
    """Where kernels on this tensor run, or None if it is not on a GPU."""
    if not tensor.is_cuda:
        return None
    with _selected(index := tensor.get_device()):
        return driver.current(index)


def run(device: Device, plan: Plan, **values: Tensor | float | None) -> None:
    """Launch with `values` as the fields of the kernels' Args. Tensors must be contiguous, on one device."""
    like = next(value for value in values.values() if isinstance(value, Tensor))
    if plan.workspace_bytes:
        values["workspace"] = empty((plan.workspace_bytes,), torch.uint8, like)
    fields = {
        name: value.data_ptr() if isinstance(value, Tensor) else value or 0 for name, value in values.items()
    }
    with _selected(index := like.get_device()):
        stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0  # a Stream costs microseconds
        plan.run(device, stream, **fields)  # type: ignore[arg-type]


def _selected(index: int) -> AbstractContextManager[object]:
    return _NOTHING if index < 0 or index == torch.cuda.current_device() else torch.cuda.device(index)


def empty(size: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Memory for a kernel to fill. Tests replace this, to poison it and put guard bytes round it."""
    return torch.empty(size, dtype=dtype, device=like.device)


def readable(tensor: Tensor) -> Tensor:
    """The tensor as kernels need it: contiguous, from a multiple of 16 bytes. Copies only if it must."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def flatten_parameters(params: Mapping[str, Tensor], shape: LayerShape) -> Tensor:
    """A layer's small parameters as the one float32 vector that the kernels read."""
    for name, size in shape.parameters.items():
        if params[name].shape != size:
            raise ValueError(f"{name} has shape {tuple(params[name].shape)}, and the layer needs {size}")
    return torch.cat([params[name].flatten() for name in shape.parameters]).float()

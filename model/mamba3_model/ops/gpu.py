"""Runs the kernels' launch lists on torch tensors, on torch's current stream."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mamba3_model.torch_internals import raw_stream
from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Device, Plan
from mamba3_plugins.scan.loader import Scan, load_scan
from mamba3_plugins.scan.shape import LayerShape

DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def device_of(tensor: Tensor) -> Device | None:
    """Where kernels on this tensor run, or None if it is not on a GPU."""
    if not tensor.is_cuda:
        return None
    if (index := tensor.get_device()) == torch.cuda.current_device():
        return driver.current(index)
    with torch.cuda.device(index):
        return driver.current(index)


def scan_for(proj: Tensor, shape: LayerShape) -> Scan | None:
    """The compiled scan for this input, or None if the kernels do not take its device or dtype."""
    device = device_of(proj) if proj.dtype in DTYPES else None
    return None if device is None else load_scan(device, shape, DTYPES[proj.dtype], _precision())


def _precision() -> str:
    """What the user allows float32 matrix products, by either of torch's two ways to say so."""
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "highest"
    return "medium" if torch.backends.mkldnn.matmul.fp32_precision == "bf16" else "high"  # type: ignore[attr-defined]


def run(device: Device, plan: Plan, **values: Tensor | float | None) -> None:
    """Launch with `values` as the fields of the kernels' Args. Tensors must be contiguous.

    The first tensor chooses the GPU, the stream and the workspace. Others may be in pinned host memory.
    """
    fields: dict[str, Any] = {}
    for name, value in reversed(values.items()):  # one plain loop: small calls are bound by the host's time
        if isinstance(value, Tensor):
            like, fields[name] = value, value.data_ptr()
        else:
            fields[name] = value or 0
    if (index := like.get_device()) >= 0 and index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return run(device, plan, **values)
    workspace = empty((plan.workspace_bytes,), torch.uint8, like) if plan.workspace_bytes else None
    stream = raw_stream(index) if index >= 0 else 0
    plan.run(device, stream, 0 if workspace is None else workspace.data_ptr(), **fields)


def empty(size: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Memory for a kernel to fill. Tests replace this, to poison it and put guard bytes around it."""
    return torch.empty(size, dtype=dtype, device=like.device)


def readable(tensor: Tensor) -> Tensor:
    """The tensor as kernels need it: contiguous, from a multiple of 16 bytes. Copies only if it must."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def matmul_f32(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """The product of two matrices as float32, never rounded to 16 bits, in which a long sum may overflow."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    return torch.mm(left.float(), right.float(), out=out)


def flatten_parameters(params: Mapping[str, Tensor], shape: LayerShape) -> Tensor:
    """A layer's small parameters as the one float32 vector that the kernels read."""
    for name, size in shape.parameters.items():
        if params[name].shape != size:
            raise ValueError(f"{name} has shape {tuple(params[name].shape)}, and the layer needs {size}")
    return concatenate([params[name] for name in shape.parameters])


def concatenate(params: Sequence[Tensor]) -> Tensor:
    """`flatten_parameters` for parameters that are in order and have been checked."""
    return torch.cat([x if x.ndim == 1 else x.flatten() for x in params]).float()


def split_parameters(flat: Tensor, shape: LayerShape) -> list[Tensor]:
    """The inverse of `flatten_parameters`, as views."""
    sizes = shape.parameters.values()
    parts = flat.split_with_sizes([math.prod(size) for size in sizes])
    return [x if len(size) == 1 else x.view(size) for x, size in zip(parts, sizes, strict=True)]

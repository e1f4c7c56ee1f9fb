"""Checks of a call's tensors, made before anything runs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mamba3_plugins.scan.shape import LayerShape


def has_values(x: Tensor) -> bool:
    """Whether Python may look at the values: not while a graph is being traced or captured."""
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def check_integers(name: str, x: Tensor, axes: tuple[int | str, ...], highest: int | None = None) -> None:
    """Require integers from 0 to `highest`, on axes of the given sizes. A named axis may have any size."""
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be an int32 or int64 tensor, not {getattr(x, 'dtype', type(x).__name__)}"
        )
    if x.ndim != len(axes) or any(
        not isinstance(a, str) and a != n for a, n in zip(axes, x.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, axes))}), not {tuple(x.shape)}")
    if highest is not None and has_values(x):
        outside = (x < 0) | (x > highest)
        if outside.any():
            raise ValueError(f"{name} holds {int(x[outside][0])}, outside the range 0 to {highest}")


def _check_rows(batch: int, time: int, lengths: Tensor | None, cu_seqlens: Tensor | None) -> int:
    """Check how a call is divided into sequences, and return their number."""
    if cu_seqlens is None:
        if lengths is not None:
            check_integers("lengths", lengths, (batch,), time)
        return batch
    if lengths is not None:
        raise ValueError("give lengths for padded rows or cu_seqlens for packed ones, not both")
    if batch != 1:
        raise ValueError(f"with cu_seqlens, sequences are packed into a batch of 1, not {batch}")
    check_integers("cu_seqlens", cu_seqlens, ("sequences + 1",))
    if len(cu_seqlens) < 2:
        raise ValueError("cu_seqlens needs at least two entries: 0 and the end of each sequence")
    if has_values(cu_seqlens):
        edges = cu_seqlens.tolist()
        if edges[0] != 0 or edges[-1] != time or edges != sorted(edges):
            raise ValueError(f"cu_seqlens must run from 0 to the {time} packed tokens without falling")
    return len(cu_seqlens) - 1


def check_scan(
    shape: LayerShape,
    proj: Tensor,
    params: Sequence[Tensor],
    state: Sequence[Tensor] | None,
    lengths: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    """Check everything that the kernels, which see only addresses, take on trust."""
    (batch, time, width), device = proj.shape, proj.device
    rows = _check_rows(batch, time, lengths, cu_seqlens)
    if width != shape.width:
        raise ValueError(f"in_proj gave {width} features, and the layer needs {shape.width}")
    for value, (name, size) in zip(params, shape.parameters.items(), strict=True):
        if value.shape != size:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, and the layer needs {size}")
        if value.device != device:
            raise ValueError(f"the layer's parameters are on {value.device} and its input is on {device}")
    if state is None:
        return
    if len(state) != len(shape.state):
        raise ValueError(f"a layer's state has the parts {', '.join(shape.state)}, not {len(state)} parts")
    for part, (name, size) in zip(state, shape.state.items(), strict=True):
        if part.shape != (rows, *size):
            raise ValueError(f"state.{name} must have shape {(rows, *size)}, not {tuple(part.shape)}")
        if part.device != device:
            raise ValueError(f"state.{name} is on {part.device} and the input on {device}; move it there")

"""Checks of a call's tensors and modules, made before anything runs."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mamba3_model.ops.reference import LayerState
from mamba3_plugins.scan.shape import LayerShape


def readable(x: Tensor) -> bool:
    """Whether Python may look at the values: not while a graph is being traced or captured."""
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def forward_is_altered(module: nn.Module) -> bool:
    """Whether a hook or a patch runs with this module, which code that only reads its weights would miss."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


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
    if highest is not None and readable(x):
        outside = (x < 0) | (x > highest)
        if outside.any():
            raise ValueError(f"{name} holds {int(x[outside][0])}, outside the range 0 to {highest}")


def check_rows(batch: int, time: int, lengths: Tensor | None, cu_seqlens: Tensor | None) -> int:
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
    if readable(cu_seqlens):
        edges = cu_seqlens.tolist()
        if edges[0] != 0 or edges[-1] != time or edges != sorted(edges):
            raise ValueError(f"cu_seqlens must run from 0 to the {time} packed tokens without falling")
    return len(cu_seqlens) - 1


def check_state(state: LayerState, shape: LayerShape, rows: int, device: torch.device) -> None:
    if len(state) != len(shape.state):
        raise ValueError(f"a layer's state has the parts {', '.join(shape.state)}, not {len(state)} parts")
    for part, (name, size) in zip(state, shape.state.items(), strict=True):
        if part.shape != (rows, *size):
            raise ValueError(f"state.{name} must have shape {(rows, *size)}, not {tuple(part.shape)}")
        if part.device != device:
            raise ValueError(f"state.{name} is on {part.device} and the input on {device}; move it there")

"""Rules for calls that read a fixed number of neighbouring frames: padding, slices, convolutions and pooling.

A rule takes the piece, the layout of the result, and the call's own arguments. It returns NotImplemented if
the call does not work along time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba3_model.streaming.replay.spellings import each
from mamba3_model.streaming.replay.timeline import (
    Layout,
    Opening,
    Padding,
    Piece,
    Size,
    Summary,
    Timed,
    Unsupported,
)
from mamba3_model.streaming.replay.totals import last_frame, pool

TRAILING = "a token after the sequence, which only its end would bring"


def _recorded(size: Any) -> Any:
    return size.recorded if isinstance(size, Size) else size


def _with_padding(
    piece: Piece, value: Timed, left: int, right: int, mode: str = "constant", fill: float = 0.0
) -> Timed:
    if (old := value.padding) and (
        (old.mode, old.value, mode) != ("constant", fill, "constant") or old.prefix is not None
    ):
        value = piece.delayed(value)
    padding = value.padding or Padding(value.span, mode, fill, max(left, 0), max(right, 0))
    return replace(value, delay=value.delay - left, padding=padding)


def _pad(piece: Piece, out: Layout, input: Timed, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    at, pad = -2 - 2 * input.layout.back, list(pad)
    if at >= len(pad):
        return NotImplemented
    left, right = pad[at], _recorded(pad[at + 1])
    if mode == "circular" or isinstance(left, Size):
        raise Unsupported("padding that depends on the end of the sequence")
    pad[at : at + 2] = 0, 0
    if any(pad):
        input = piece.delayed(input)
        layout = replace(input.layout, shape=out.shape)
        input = Timed(F.pad(input.x, pad, mode, value), layout, input.delay)
    if left < 0:
        input = piece.delayed(input)
    result = replace(_with_padding(piece, input, left, right, mode, value or 0.0), layout=out)
    return piece.delayed(result) if min(left, right) < 0 else result


def cat(piece: Piece, out: Layout, tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    """Along time, only as padding or a prefix. The check must show that a summary copies an end."""
    timed = [(at, x) for at, x in enumerate(tensors) if isinstance(x, Timed)]
    if (dim if axis is None else axis) % len(out.shape) != out.axis or len(tensors) == 1 or not timed:
        return NotImplemented
    (at, value), *others = timed
    if others:
        raise Unsupported("sequences joined along time")
    if any(isinstance(x, Tensor) for x in tensors[at + 1 :]):
        raise Unsupported(TRAILING)
    before = [getattr(x, "x", x) for x in tensors[:at]]
    left = sum(x.shape[out.axis] for x in before)
    mode = "replicate" if any(isinstance(x, Summary) for x in tensors) else "constant"
    if any(isinstance(x, Tensor) for x in tensors):
        if mode != "constant" or out.batch is None:
            raise Unsupported("")
        value = piece.delayed(value)
        padding = Padding(value.span, left=left, prefix=torch.cat(before, out.axis))
        return Timed(value.x, out, value.delay - left, padding)
    return replace(_with_padding(piece, value, left, 0, mode), layout=out)


def time_index(index: Any, axis: int, rank: int) -> tuple[list[Any], int]:
    """An index with an entry for every axis, and which of them is for `axis`."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    at = next(at for at, item in enumerate(items) if item is ...)
    items[at : at + 1] = [slice(None)] * (rank + 1 - sum(item is not None for item in items))
    return items, [at for at, item in enumerate(items) if item is not None][axis]


def _getitem(piece: Piece, out: Layout | None, input: Any, index: Any) -> Any:
    layout = input.layout
    items, at = time_index(index, layout.axis, len(layout.shape))
    item, items[at] = items[at], slice(None)
    if isinstance(item, slice) and item == slice(None):
        return NotImplemented
    if out is None and item in (slice(1), slice(0, 1)):
        items[at] = item
        return Opening(input.x[tuple(items)], frozenset([input.span]))
    if out is None:
        start = item.start if isinstance(item, slice) and item.stop is None else item
        if _recorded(start) not in (
            -1,
            layout.length(piece.recorded_time) - 1 if isinstance(start, Size) else -1,
        ):
            raise Unsupported("")
        last = last_frame(piece, input)
        items[at] = slice(None) if isinstance(item, slice) else 0
        return replace(last, x=last.x[tuple(items)])
    if not isinstance(item, slice) or (isinstance(item.start, Size) and item.start.recorded >= 0):
        raise Unsupported("")
    start = _recorded(item.start) or 0
    start += layout.length(piece.recorded_time) if start < 0 else 0
    items[at] = slice(None, None, item.step)
    lifted = [slice(None)] * (layout.batch is None)
    moved = replace(input, delay=input.delay + start)
    if not input.padding and start:  # its own span, which the delay no longer gives
        moved = replace(moved, padding=Padding(input.span))
    return piece.slide(moved, out, lambda x: x[(*lifted, *items)], 1, item.step or 1)


def _unfold(piece: Piece, out: Layout, input: Timed, *args: Any, **kwargs: Any) -> Any:
    if len(out.shape) != len(input.layout.shape) + 1:
        raise Unsupported("")
    dimension, size, step = (*args, *(kwargs[key] for key in ("dimension", "size", "step")[len(args) :]))
    if dimension % len(input.layout.shape) != input.layout.axis:
        return NotImplemented
    starts = torch.arange(piece.hops * out.frames, device=piece.device) * step
    index, back = (starts[:, None] + torch.arange(size, device=piece.device)).flatten(), input.layout.back

    def frames(x: Tensor) -> Tensor:
        return x.index_select(back, index).unflatten(back, (-1, size)).movedim(back, -1)

    return piece.slide(input, out, frames, size, step)


def _any_batch(function: Callable[[Tensor], Tensor], value: Timed) -> Callable[[Tensor], Tensor]:
    if value.layout.batch is not None:
        return function
    return lambda x: function(x.flatten(0, 1)).unflatten(0, (-1, value.layout.shape[0]))


def _convolve(
    function: Any,
    piece: Piece,
    out: Layout,
    input: Timed,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not isinstance(weight, Tensor) or -(axis := input.layout.back) > (rank := weight.ndim - 2):
        return NotImplemented
    stride, dilation = each(stride, rank), each(dilation, rank)
    reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    uneven = [0, 0] * rank  # what "same" adds on the right of an even kernel
    if isinstance(padding, str):
        reach_padded = reach if padding == "same" else [0] * rank
        padding, uneven[1::2] = [n // 2 for n in reach_padded], [n % 2 for n in reversed(reach_padded)]
    padding = each(padding, rank)
    if padding[axis] or uneven[-1 - 2 * axis]:
        input = _with_padding(piece, input, padding[axis], 0)
    padding[axis] = uneven[-1 - 2 * axis] = 0

    def convolve(x: Tensor) -> Tensor:
        return function(
            F.pad(x, uneven) if any(uneven) else x, weight, bias, stride, padding, dilation, groups
        )

    return piece.slide(input, out, _any_batch(convolve, input), reach[axis] + 1, stride[axis])


def _convolve_transposed(
    function: Any,
    piece: Piece,
    out: Layout,
    input: Timed,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if not isinstance(weight, Tensor) or -(axis := input.layout.back) > (rank := weight.ndim - 2):
        return NotImplemented
    stride, padding, extra, dilation = (each(x, rank) for x in (stride, padding, output_padding, dilation))
    size, factor, trimmed = dilation[axis] * (weight.shape[axis] - 1) + 1, stride[axis], padding[axis]
    earlier = (size - 1) // factor  # the frames that reach into a later frame's share of the output
    padding[axis], extra[axis] = 0, max(0, factor - size)
    share = slice(earlier * factor, min(0, factor - size) or None)

    def convolve(x: Tensor) -> Tensor:
        y = function(x, weight, bias, stride, padding, extra, groups, dilation)
        return y[(..., share, *[slice(None)] * (-1 - axis))]

    input = _with_padding(piece, piece.delayed(input), earlier, 0)
    result = piece.slide(input, out, _any_batch(convolve, input), earlier + 1, least=0)
    result = replace(result, delay=result.delay * factor + trimmed)
    return piece.delayed(result, max(result.delay, piece.least_delay(out)))


def _pool_all(kind: str, piece: Piece, input: Timed, size: list[Any]) -> Summary:
    """Pooling whose kernel is the whole of the last axes, time among them."""
    layout = input.layout
    if [*map(_recorded, size)] != [*layout.sized(layout.length(piece.recorded_time))[-len(size) :]]:
        raise Unsupported("")
    return pool(kind, piece, None, input, [*range(-len(size), 0)], True)


def _max_pool(
    rank: int,
    piece: Piece,
    out: Layout,
    input: Timed,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if -(axis := input.layout.back) > rank:
        return NotImplemented
    size, stride, padding, dilation = (
        each(x, rank) for x in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if isinstance(size[axis], Size):
        return _pool_all("amax", piece, input, size)
    if padding[axis] or ceil_mode:
        input = _with_padding(piece, input, padding[axis], 0, fill=-math.inf)
    padding[axis] = 0

    def largest(x: Tensor) -> Tensor:
        if rank == 2:
            return F.max_pool2d(x, size, stride, padding, dilation, ceil_mode)
        # PyTorch traces max_pool1d for one length only.
        return F.max_pool2d(x.unsqueeze(-2), [1, *size], [1, *stride], 0, [1, *dilation]).squeeze(-2)

    return piece.slide(
        input, out, _any_batch(largest, input), dilation[axis] * (size[axis] - 1) + 1, stride[axis]
    )


def _average_pool(
    rank: int,
    piece: Piece,
    out: Layout,
    input: Timed,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if -(axis := input.layout.back) > rank:
        return NotImplemented
    size, stride, padding = (each(x, rank) for x in (kernel_size, stride or kernel_size, padding))
    if isinstance(size[axis], Size):
        return _pool_all("mean", piece, input, size)
    left, padding[axis] = padding[axis], 0
    options: Any = (size, stride, padding, ceil_mode, count_include_pad, divisor_override)[: 4 + rank]
    average = _any_batch(lambda x: (F.avg_pool1d, F.avg_pool2d)[rank - 1](x, *options), input)

    def slide(value: Timed) -> Timed:
        value = _with_padding(piece, value, left, 0) if left or ceil_mode else value
        return piece.slide(value, out, average, size[axis], stride[axis])

    if divisor_override or (count_include_pad if left else not ceil_mode):
        return slide(input)
    input = piece.delayed(input)  # a window at either end is divided by the frames that it has
    result = slide(input)
    return replace(result, x=result.x / slide(replace(input, x=torch.ones_like(input.x))).x)


CONCATENATIONS = "cat", "concat", "concatenate"
RULES: dict[str, Callable[..., Any]] = {
    "pad": _pad,
    "getitem": _getitem,
    "unfold": _unfold,
    **{f"conv{n}d": partial(_convolve, getattr(F, f"conv{n}d")) for n in (1, 2, 3)},
    **{
        f"conv_transpose{n}d": partial(_convolve_transposed, getattr(F, f"conv_transpose{n}d"))
        for n in (1, 2, 3)
    },
    **{f"max_pool{n}d": partial(_max_pool, n) for n in (1, 2)},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (1, 2)},
}

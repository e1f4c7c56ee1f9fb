"""Rules for calls that depend on all earlier frames: running totals, pooling over time, and positions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mamba3_model.streaming.replay.spellings import each
from mamba3_model.streaming.replay.timeline import Layout, Piece, Size, Span, Summary, Timed, Unsupported


def accumulate(piece: Piece, x: Tensor, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Add `x`, (streams, ...), to a total, or to its share `kept`, and return that before and after.

    What each addition rounds away is kept beside the total, or it would drift over a long stream.
    """
    name, words = piece.read("total", (2, *x.shape[1:]))
    total, lost = (words if kept is None else words * kept[:, None]).unbind(1)
    step = x.float() + lost
    after = total + step
    piece.write(name, torch.stack([after, step - (after - total)], 1))
    return total, after


def _cumsum(piece: Piece, out: Layout, input: Timed, dim: int | None = None, **options: Any) -> Any:
    if options.pop("axis", dim) % len(out.shape) != out.axis:
        return NotImplemented
    input = piece.delayed(input)
    sums = out.collect(piece.clean(input), piece.streams).cumsum(out.back, **options)
    before, _ = accumulate(piece, sums[(*[slice(None)] * (out.axis + 1), slice(-1, None))])
    return Timed(out.spread(sums + before.to(sums.dtype)), out, input.delay)


def _count(piece: Piece, span: Span) -> Tensor:
    """How many frames of the sequence have come, by the end of this piece, as (streams, 1)."""
    first, end = piece.first(span), piece.end(span)
    taken = piece.hops * span.layout.frames - first
    return (taken if end is None else torch.minimum(taken, end - first)).clamp(min=0)


def axes_of(value: Timed, dim: Any) -> list[int]:
    return [] if dim is None else sorted(axis % len(value.layout.shape) for axis in each(dim, 1))


def averaged(piece: Piece, total: Tensor, value: Timed, axes: list[int]) -> Tensor:
    """A value's sum so far over `axes`, with those axes kept, as a mean."""
    layout, count = value.layout, _count(piece, value.span).clamp(min=1)
    return total / (layout.along(count) * math.prod(layout.shape[axis] for axis in axes))


def pool(
    kind: str, piece: Piece, out: Any, input: Timed, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    layout, dim, keepdim = input.layout, options.get("axis", dim), options.get("keepdims", keepdim)
    if out is not None or not isinstance(dim, int | tuple | list):
        return NotImplemented
    input, axes = piece.delayed(input), axes_of(input, dim)
    if layout.batch is None or layout.batch in axes:
        raise Unsupported("")
    if kind in ("sum", "mean"):
        sums = layout.collect(piece.clean(input).sum(axes, keepdim=True), piece.streams)
        x = layout.spread(accumulate(piece, sums)[1].to(sums.dtype))
        if kind == "mean":
            x = averaged(piece, x, input, axes)
    else:
        sign = 1 if kind.endswith("max") else -1
        most = piece.clean(replace(input, x=sign * input.x.float()), -math.inf).amax(axes, keepdim=True)
        name, before = piece.read("extreme", tuple(layout.collect(most, piece.streams).shape[1:]))
        fresh = layout.along(piece.first(input.span) >= 0)
        most = torch.maximum(most, layout.spread(before).masked_fill(fresh, -math.inf))
        most = most.masked_fill(layout.along(_count(piece, input.span) == 0), 0)
        piece.write(name, layout.collect(most, piece.streams))
        x = (sign * most).to(input.x.dtype)
    result = Summary(x if keepdim else x.squeeze(axes), frozenset([input.span]))
    return [result, None] if kind in ("max", "min") else result  # the indices are not carried


def _spread(
    kind: str,
    piece: Piece,
    out: Any,
    input: Timed,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    """The variance or standard deviation. Squares are taken about the mean so far, so that none cancel."""
    if out is not None or isinstance(dim, bool) or not isinstance(dim, int | tuple | list):
        return NotImplemented
    input = piece.delayed(input)
    layout, mean = input.layout, pool("mean", piece, None, input, dim, True)
    axes = axes_of(input, dim)
    width = math.prod(layout.shape[axis] for axis in axes)
    count = _count(piece, input.span)
    earlier = torch.minimum(count, -piece.first(input.span)).clamp(min=0)
    name, before = piece.read("mean", tuple(layout.collect(mean.x, piece.streams).shape[1:]))
    piece.write(name, layout.collect(mean.x, piece.streams))
    squares = piece.clean(replace(input, x=input.x - mean.x)).square().sum(axes, keepdim=True)
    squares = squares + (mean.x - layout.spread(before)).square() * layout.along(earlier * width)
    total = layout.spread(accumulate(piece, layout.collect(squares, piece.streams))[1])
    freedom = layout.along(count * width - (int(unbiased) if correction is None else correction))
    variance = (total / freedom).masked_fill(freedom <= 0, 0)
    results = [variance.sqrt() if kind.startswith("std") else variance, mean.x][: 1 + kind.endswith("mean")]
    return [replace(mean, x=x if keepdim else x.squeeze(axes)) for x in results]


def _norm(
    piece: Piece,
    out: Any,
    input: Timed,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    **options: Any,
) -> Any:
    """A vector's 1-norm or 2-norm."""
    power = {None: 2, "fro": 2, 2: 2, 1: 1}.get(options.get("ord", p))
    if out is not None or not power or dim is None or len(each(dim, 1)) > 1:
        return NotImplemented
    input = piece.delayed(input)
    total = pool("sum", piece, None, replace(input, x=input.x.abs() ** power), dim, keepdim)
    return replace(total, x=total.x ** (1 / power))


def divide_by_length(piece: Piece, total: Summary, length: Size) -> Summary:
    """A mean that is spelt as a sum and a division."""
    spans = [span for span in total.spans if span.layout.length(piece.recorded_time) == length.recorded]
    if not spans:
        raise Unsupported("a division by the length of another value")
    count = _count(piece, spans[0]).clamp(min=1)[(slice(None), 0, *[None] * (total.x.ndim - 1))]
    return replace(total, x=total.x / count)


def last_frame(piece: Piece, value: Timed) -> Summary:
    """The latest frame of the sequence, with a time axis of size 1."""
    value = piece.delayed(value)
    layout, spans, end = value.layout, frozenset([value.span]), piece.end(value.span)
    if layout.batch is None:
        raise Unsupported("")
    if end is None:
        return Summary(value.x[(*[slice(None)] * layout.axis, slice(-1, None))], spans)
    at = piece.positions(layout.frames)
    others = layout.along(at != torch.minimum(end - 1, at[-1:]))
    name, before = piece.read("last", layout.shape)
    x = piece.clean(value).float().masked_fill(others, 0).sum(layout.axis, keepdim=True)
    x = torch.where(layout.along(end > 0), x, layout.spread(before))
    piece.write(name, layout.collect(x, piece.streams))
    return Summary(x.to(value.x.dtype), spans)


def arange(piece: Piece, out: Layout, *args: Any, dtype: Any = None, **options: Any) -> Timed:
    start = args[0] if len(args) > 1 else options.get("start", 0)
    step = args[2] if len(args) > 2 else options.get("step", 1)
    if isinstance(start, Size) or isinstance(step, Size) or out.batch is not None:
        raise Unsupported("positions that depend on the length")
    delay = piece.least_delay(out)
    at = piece.clock * out.frames + torch.arange(-delay, piece.hops * out.frames - delay, device=piece.device)
    x = out.spread(at.clamp(min=0)) * step + start
    return Timed(x.to(dtype) if dtype else x, out, delay)


RULES: dict[str, Callable[..., Any]] = {
    "cumsum": _cumsum,
    **{kind: partial(pool, kind) for kind in ("sum", "mean", "amax", "amin", "max", "min")},
    **{kind: partial(_spread, kind) for kind in ("var", "std", "var_mean", "std_mean")},
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
}

"""Rules for weighted sums over time: matrix products along it, and pooling by a softmax over it.

A softmax's weights change with each new frame, so they are never computed. Its scores travel beside whatever
multiplies it, until a sum over time takes both, and keeps its totals relative to the highest score so far.
"""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mamba3_model.streaming.replay.recording import leaves
from mamba3_model.streaming.replay.timeline import Piece, Summary, Timed, Unsupported
from mamba3_model.streaming.replay.totals import accumulate, averaged, axes_of, pool

_LOWEST = -1e30  # in place of a masked score's minus infinity, whose differences are NaN


@dataclass(frozen=True)
class Weighted:
    """The softmax of `scores` over time, times `factor`, which has the same delay."""

    scores: Timed
    factor: Timed


def _softmax(piece: Piece, out: Any, input: Timed, dim: int | None = None, *_: Any, **options: Any) -> Any:
    if (dim := options.get("axis", dim)) is None or dim % len(input.layout.shape) != input.layout.axis:
        return NotImplemented
    input = piece.delayed(input)
    return Weighted(input, replace(input, x=torch.ones_like(input.x)))


def _exponential_sums(piece: Piece, scores: Timed, *factors: Timed) -> tuple[Summary, list[Tensor]]:
    """The highest score so far, and the totals of exp(score - highest): alone, and times each factor."""
    layout, scores = scores.layout, replace(scores, x=scores.x.float().clamp(min=_LOWEST))
    peak = pool("amax", piece, None, scores, layout.axis, True)
    now = layout.collect(peak.x, piece.streams)
    name, before = piece.read("peak", tuple(now.shape[1:]))
    piece.write(name, now)
    kept, weights = (before - now).clamp(max=0).exp(), (scores.x - peak.x).exp()
    sums = []
    for x in (weights, *(weights * factor.x for factor in factors)):
        added = layout.collect(
            piece.clean(replace(scores, x=x)).sum(layout.axis, keepdim=True), piece.streams
        )
        sums.append(layout.spread(accumulate(piece, added, kept)[1]))
    return peak, [sums[0].clamp(min=1), *sums[1:]]  # the highest score adds 1, once there is a frame


def _logsumexp(piece: Piece, out: Any, input: Timed, dim: Any, keepdim: bool = False) -> Any:
    if out is not None or input.layout.batch in (axes := axes_of(input, dim)):
        return NotImplemented
    peak, (total,) = _exponential_sums(piece, piece.delayed(input))
    x = peak.x + total.log()
    if len(axes) > 1:
        return replace(peak, x=x.logsumexp(axes, keepdim))
    return replace(peak, x=x if keepdim else x.squeeze(axes))


def _sum(
    piece: Piece, out: Any, input: Weighted, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    axes = axes_of(input.scores, options.get("axis", dim))
    if out is not None or not axes or input.scores.layout.batch in axes:
        return NotImplemented
    peak, (total, weighted) = _exponential_sums(piece, input.scores, input.factor)
    return replace(peak, x=(weighted / total).sum(axes, options.get("keepdims", keepdim)))


def _mean(piece: Piece, out: Any, input: Weighted, dim: Any = None, keepdim: bool = False) -> Any:
    if (total := _sum(piece, out, input, dim, True)) is NotImplemented:
        return NotImplemented
    axes = axes_of(input.scores, dim)
    x = averaged(piece, total.x, input.scores, axes)
    return replace(total, x=x if keepdim else x.squeeze(axes))


def _arranged(value: Timed, own: str, order: str) -> Timed:
    """With its axes, which `own` names by letter, in `order`, and with size 1 for those that it lacks."""
    layout, index = value.layout, tuple(slice(None) if letter in own else None for letter in order)
    if layout.batch is None:
        raise Unsupported("")
    layout = replace(
        layout,
        shape=tuple(layout.shape[own.index(letter)] if letter in own else 1 for letter in order),
        axis=order.index(own[layout.axis]),
        batch=order.index(own[layout.batch]),
    )
    x = value.x.permute([own.index(letter) for letter in order if letter in own])
    return Timed(x[index], layout, value.delay)


def _contract(piece: Piece, operands: Any, letters: list[str], kept: str) -> Any:
    """A sum over time of products of two values, with their axes named as for `einsum`."""
    order = "".join(dict.fromkeys(kept + "".join(letters)))
    named = [
        (x.factor if isinstance(x, Weighted) else x, own) for x, own in zip(operands, letters, strict=True)
    ]
    named += [(x.scores, own) for x, own in zip(operands, letters, strict=True) if isinstance(x, Weighted)]
    named = [(piece.delayed(x), own) for x, own in named]
    delay = max(x.delay for x, _ in named)
    left, right, *scores = (_arranged(piece.delayed(x, delay), own, order) for x, own in named)
    layout = replace(left.layout, shape=tuple(map(max, left.layout.shape, right.layout.shape)))
    if len(scores) > 1 or replace(right.layout, shape=layout.shape) != layout:
        return NotImplemented
    product, summed = Timed(left.x * right.x, layout, delay), [*range(len(kept), len(order))]
    if not scores:
        return pool("sum", piece, None, product, summed)
    return _sum(piece, None, Weighted(scores[0], product), summed)


def _rank(x: Any) -> int:
    return len((x.scores if isinstance(x, Weighted) else x).layout.shape)


def _einsum(piece: Piece, out: Any, equation: Any, *operands: Any) -> Any:
    operands = tuple(leaves(operands))  # which may come as one list
    if out is not None or not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return NotImplemented
    if not all(isinstance(x, Timed | Weighted) for x in operands):
        return NotImplemented
    *inputs, kept = re.split(",|->", equation.replace(" ", ""))
    # Digits name the axes under "...", from the right.
    dots = [
        string.digits[: _rank(x) + 3 - len(own)][::-1] * ("..." in own)
        for x, own in zip(operands, inputs, strict=True)
    ]
    letters = [own.replace("...", digits) for own, digits in zip(inputs, dots, strict=True)]
    return _contract(piece, operands, letters, kept.replace("...", max(dots, key=len)))


def _matmul(piece: Piece, out: Any, *operands: Any, **options: Any) -> Any:
    return _einsum(piece, out, "...ij,...jk->...ik", *operands)


_PRODUCTS: dict[str, Callable[..., Any]] = {"matmul": _matmul, "bmm": _matmul, "einsum": _einsum}
RULES = _PRODUCTS | {"softmax": _softmax, "logsumexp": _logsumexp}
WEIGHTED_RULES = _PRODUCTS | {"sum": _sum, "mean": _mean}

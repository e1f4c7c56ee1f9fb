"""Replays the calls that treat each frame alone."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from mamba3_model.streaming.replay.attention import Weighted
from mamba3_model.streaming.replay.recording import Call, leaves, map_leaves, tensors_of
from mamba3_model.streaming.replay.timeline import Layout, Opening, Piece, Size, Summary, Timed, Unsupported

FEEDS_BACK = "a mean or other pooling over time that feeds earlier frames, which is not causal"
# Calls that only move values, so padding can wait for a later window.
_MOVES = {"transpose", "permute", "movedim", "swapaxes", "unsqueeze", "getitem", "reshape", "flatten"}
_MOVES |= {"unflatten", "contiguous", "clone", "float"}
MAKERS = {"zeros", "ones", "full", "empty"}
# Calls that may be given the length as a size. In any other it would be a value, or a place in a table.
_SIZED = {"reshape", "unflatten", "expand", "broadcast_to", "repeat", "interpolate", "repeat_interleave"}
_SIZED |= {*MAKERS, *(f"new_{name}" for name in MAKERS)}


def frame_by_frame(piece: Piece, call: Call, outs: list[Layout | None], arguments: Any) -> list[Any]:
    """Any call without a rule is taken to treat each frame alone, once its inputs have the same delay."""
    found = leaves(arguments)
    timed = [x for x in found if isinstance(x, Timed)]
    spans = frozenset(span for x in found if isinstance(x, Summary) for span in x.spans)
    out = next(filter(None, outs), None)
    opens = any(isinstance(x, Opening) for x in found)
    if opens and (out or call.name not in ("repeat", "expand")):
        raise Unsupported("indexing of the first frame, other than to pad with it")
    if spans and (timed or out):
        raise Unsupported(FEEDS_BACK)
    if timed and not all(outs):
        raise Unsupported("")
    if out and out.batch is None and any(x.layout.batch is not None for x in timed[:1]):
        raise Unsupported("a stream that depends on the others in its batch")
    if any(isinstance(x, Size) for x in found) and (out is None or call.name not in _SIZED):
        raise Unsupported("the length, as a value or as a place in a table")
    if call.name in ("embedding", "getitem", "index_select") and any(
        (x.layout.batch is None and not x.x.is_floating_point() and x is not found[0])
        or (x.layout.batch is None and call.name == "embedding")
        for x in timed
    ):
        raise Unsupported("a table of positions, which a stream would outrun")
    moves = call.name in _MOVES and out and [x.layout.frames for x in timed] == [out.frames]
    moves = moves and not (timed[0].padding and timed[0].padding.prefix is not None)
    lag = Fraction(0)  # in hops
    if moves:
        lag, aligned = Fraction(timed[0].delay, timed[0].layout.frames), {id(timed[0]): timed[0]}
    elif out:
        settled = {id(x): piece.delayed(x) for x in timed}
        lags = [Fraction(x.delay, x.layout.frames) for x in settled.values()]
        grain = math.gcd(*(x.layout.frames for x in timed), *(x.frames for x in outs if x))
        lag = Fraction(math.ceil(grain * max([*lags, Fraction(piece.least_delay(out), out.frames)])), grain)
        aligned = {key: piece.delayed(x, int(lag * x.layout.frames)) for key, x in settled.items()}

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Size):
            size = (leaf.per_hop + leaf.per_both * piece.streams) * piece.hops
            return size * piece.streams if out and out.batch is None else size
        if isinstance(leaf, Timed) and out:
            x = aligned[id(leaf)].x
            if leaf.layout.batch is None and out.batch is not None:
                x = leaf.layout.collect(x, piece.streams)
                x = out.spread(x[(slice(None), *[None] * (len(out.shape) + 1 - x.ndim))])
            return x
        return leaf.x if isinstance(leaf, Summary) else leaf

    args, kwargs = map_leaves(plain, arguments)
    if call.name == "repeat" and out and timed and timed[0].layout.batch is None and out.batch is not None:
        counts = leaves(args[1:])
        args = args[0], [1 if axis == out.batch else count for axis, count in enumerate(counts)]
    if call.in_place:
        args = (args[0].clone(), *args[1:])
    result = call.function(*args, **kwargs)
    results = [args[0]] if call.in_place else tensors_of(result)
    padding = timed[0].padding if moves else None
    summary = Opening if opens else Summary
    return [
        Timed(x, layout, int(lag * layout.frames), padding) if layout else summary(x, spans) if spans else x
        for x, layout in zip(results, outs, strict=True)
    ]


def carry_softmax(piece: Piece, call: Call, outs: list[Layout | None], arguments: Any) -> Any:
    """Move or scale a softmax over time. Returns NotImplemented for any other use of it."""
    (weighted, *others), out = [x for x in leaves(arguments) if isinstance(x, Weighted)], outs[0]
    if others or len(outs) > 1 or out is None or out.lengths != weighted.scores.layout.lengths:
        return NotImplemented

    def apply(part: Timed) -> Timed:
        return frame_by_frame(
            piece, call, outs, map_leaves(lambda x: part if x is weighted else x, arguments)
        )[0]

    is_first = leaves(arguments)[0] is weighted
    if is_first and call.name in (*_MOVES, "expand", "repeat", "to"):
        return Weighted(apply(weighted.scores), apply(weighted.factor))
    if call.name not in ("mul", "rmul", "multiply", *("div", "truediv") * is_first):
        return NotImplemented
    product = apply(weighted.factor)
    widen = replace(call, name="expand", function=Tensor.expand_as, in_place=False)
    return Weighted(frame_by_frame(piece, widen, outs, ((weighted.scores, product), {}))[0], product)

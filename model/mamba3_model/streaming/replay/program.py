"""Replays a module's recorded calls on one piece of each stream."""

from __future__ import annotations

import math
from collections.abc import Hashable
from fractions import Fraction
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model.streaming.replay import recurrent, totals, windows
from mamba3_model.streaming.replay.recording import LAYER, Call, Part, Ref, leaves, map_leaves, tensors_of
from mamba3_model.streaming.replay.survey import Survey
from mamba3_model.streaming.replay.timeline import Layout, Opening, Piece, Size, Summary, Timed, Unsupported
from mamba3_model.streaming.signature import Tensors
from mamba3_plugins.tensors import PADDING

FEEDS_BACK = "a mean or other pooling over time that feeds earlier frames, which is not causal"
Constants = dict[Hashable, Tensor]
_RULES = windows.RULES | totals.RULES | recurrent.RULES
# Calls that only move values, so padding can wait for a later window.
_MOVES = {"transpose", "permute", "movedim", "swapaxes", "unsqueeze", "getitem", "reshape", "flatten"}
_MOVES |= {"unflatten", "contiguous", "clone", "float"}
_MAKERS = {"zeros", "ones", "full", "empty"}
# Calls that may be given the length as a size. In any other it would be a value, or a place in a table.
_SIZED = {"reshape", "unflatten", "expand", "broadcast_to", "repeat", "interpolate", "repeat_interleave"}
_SIZED |= {*_MAKERS, *(f"new_{name}" for name in _MAKERS)}


class CallFailed(Exception):
    def __init__(self, call: Call, kind: str) -> None:
        self.call, self.kind = call, kind


class Program:
    """`lead` and `flush` are as for a `Piece`. `constants` gains those that the rules make."""

    def __init__(self, survey: Survey) -> None:
        base, self.layouts, self.hop, self.time = survey.base, survey.layouts, survey.hop, survey.time
        self.inputs, self.outputs = base.inputs, base.outputs
        self.lead = self.flush = 0
        self._parts = {index: x for index, x in base.sources.items() if isinstance(x, Part)}
        known = {index: x for index, x in base.sources.items() if isinstance(x, Tensor)}
        calls = []
        for call in survey.calls:
            varies = any(isinstance(x, Size | Part) for x in leaves(call.arguments))
            if varies or not all(index in known for index in call.reads):
                calls.append(call)
            else:
                known |= {index: base.values[index] for index in call.results}
        self._wanted, self.calls = set(self.outputs.values()), list[Call]()
        self._last_use: list[set[int]] = []  # the values that are not needed after each call
        for call in reversed(calls):
            if self._wanted.intersection(call.results):
                self.calls.insert(0, call)
                self._last_use.insert(0, set(call.reads) - self._wanted)
                self._wanted.update(call.reads)
        self.constants: Constants = {index: x for index, x in known.items() if index in self._wanted}

    def __call__(
        self, module: nn.Module, inputs: Tensors, state: Tensors, constants: Constants
    ) -> tuple[Tensors, Tensors]:
        """The outputs, as the graphs give them, and the next state."""
        piece, values = self.replay(module, inputs, state, constants)
        return {name: as_output(piece, values[index]) for name, index in self.outputs.items()}, piece.after

    def replay(
        self, module: nn.Module, inputs: Tensors, state: Tensors, constants: Constants, keep: bool = False
    ) -> tuple[Piece, dict[Hashable, Any]]:
        """The values that lead to outputs. Without `keep`, each is dropped after its last use."""
        hops = next(inputs[name].shape[1] for name, index in self.inputs.items() if index in self.layouts)
        padding = inputs[PADDING] if self.flush else None
        piece = Piece(inputs["lengths"], hops, self.lead, padding, self.flush, state, constants, self.time)
        values: dict[Hashable, Any] = dict(constants)
        for index, part in self._parts.items():
            if index in self._wanted:
                x = _find(module, part)
                values[index] = x.float() if x.is_floating_point() else x
        for name, index in self.inputs.items():
            values[index] = x = inputs[name]
            if layout := self.layouts.get(index):
                values[index] = Timed(x.flatten(1, 2) if self.hop > 1 else x, layout, self.lead)

        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                if values[leaf.index] is None:
                    raise Unsupported("the place of an extreme over time")
                return values[leaf.index]
            if isinstance(leaf, Size) and not leaf.grows:
                return leaf.fixed + leaf.per_stream * piece.streams
            if isinstance(leaf, Part):
                return _find(module, leaf)
            return piece.device if isinstance(leaf, torch.device) else leaf

        for call, done in zip(self.calls, self._last_use, strict=True):
            piece.wanted = [index in self._wanted for index in call.results]
            try:
                results = self._step(piece, call, *map_leaves(resolve, call.arguments))
            except Unsupported as error:
                raise CallFailed(call, str(error)) from None
            except Exception as error:
                if not keep:
                    raise
                raise CallFailed(call, "") from error
            values.update(zip(call.results, results if isinstance(results, list) else [results], strict=True))
            for index in () if keep else done:
                del values[index]
        return piece, values

    def _step(self, piece: Piece, call: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
        outs = [self.layouts.get(index) for index in call.results]
        first = args[0] if args else kwargs.get("input")
        if call.name == "arange" and outs[0]:
            return totals.arange(piece, outs[0], *args, **kwargs)
        if call.name in ("div", "truediv") and [*map(type, args)] == [Summary, Size] and not kwargs:
            return totals.divide_by_length(piece, *args)
        rule = _RULES.get(call.name) if any(isinstance(x, Timed) for x in leaves(first)) else None
        if rule and (result := rule(piece, outs[0], *args, **kwargs)) is not NotImplemented:
            return result
        if call.name == LAYER and isinstance(first, Timed) and not args[1].starts_fresh:
            first = piece.delayed(first)  # zeros leave a layer's zero state as it is
            return Timed(call.function(piece.clean(first), args[1]), outs[0] or first.layout, first.delay)
        if call.name.startswith("new_"):  # these read only another tensor's type
            args = (getattr(first, "x", first), *args[1:])
        elif call.name in ("to", "type_as"):
            args = (first, *(getattr(x, "x", x) for x in args[1:]))
        elif call.name in (*_MAKERS, "arange", "eye"):
            kwargs = kwargs | {"device": piece.device}
        return _frame_by_frame(piece, call, outs, (args, kwargs))


def _find(module: nn.Module, part: Part) -> Any:
    return reduce(getattr, part.name.split(".") if part.name else (), module)


def _frame_by_frame(piece: Piece, call: Call, outs: list[Layout | None], arguments: Any) -> list[Any]:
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


def as_output(piece: Piece, value: Any) -> Tensor:
    """With zeros for garbage, and with the frames of a hop on an axis of their own."""
    if isinstance(value, Summary):
        x = value.x
        for span in sorted(value.spans, key=lambda span: (span.delay, span.layout.frames)):
            if span.delay >= span.layout.frames:
                early = piece.first(span) >= piece.hops * span.layout.frames
                x = x.masked_fill(early[(slice(None), 0, *[None] * (x.ndim - 1))], 0)
        return x
    if not isinstance(value, Timed):
        return value
    x = piece.clean(value := piece.delayed(value))
    return x.unflatten(1, (piece.hops, value.layout.frames)) if value.layout.frames > 1 else x

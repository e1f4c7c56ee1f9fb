"""Replays a module's recorded calls on one piece of each stream."""

from __future__ import annotations

from collections.abc import Hashable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model.streaming.replay import attention, recurrent, totals, windows
from mamba3_model.streaming.replay.attention import Weighted
from mamba3_model.streaming.replay.framewise import MAKERS, carry_softmax, frame_by_frame
from mamba3_model.streaming.replay.recording import LAYER, Call, Part, Recording, Ref, leaves, map_leaves
from mamba3_model.streaming.replay.survey import Survey
from mamba3_model.streaming.replay.timeline import Piece, Size, Summary, Timed, Unsupported, Zeros, filled
from mamba3_model.streaming.signature import Tensors
from mamba3_plugins.tensors import PADDING

Constants = dict[Hashable, Tensor]
_RULES = windows.RULES | totals.RULES | attention.RULES | recurrent.RULES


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
        self._zeros = _zeros(base)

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
            if results is NotImplemented or (
                isinstance(results, Weighted) and call.results[0] in self.outputs.values()
            ):
                raise CallFailed(self._softmax_before(call), "")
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
        if any(isinstance(x, Weighted) for x in leaves((args, kwargs))):
            if total := attention.WEIGHTED_RULES.get(call.name):
                return total(piece, outs[0], *args, **kwargs)
            return carry_softmax(piece, call, outs, (args, kwargs))
        if call.name in windows.CONCATENATIONS and outs[0] and args:
            blank = [ref.index in self._zeros for ref in call.arguments[0][0]]
            parts = [
                Zeros(x) if own and isinstance(x, Tensor) else x
                for x, own in zip(args[0], blank, strict=True)
            ]
            if (result := windows.cat(piece, outs[0], parts, *args[1:], **kwargs)) is not NotImplemented:
                return result
        subject = args if call.name == "einsum" else first
        rule = _RULES.get(call.name) if any(isinstance(x, Timed) for x in leaves(subject)) else None
        if rule and (result := rule(piece, outs[0], *args, **kwargs)) is not NotImplemented:
            return result
        if call.name == LAYER and isinstance(first, Timed) and not args[1].starts_fresh:
            first = piece.delayed(first)  # zeros leave a layer's zero state as it is
            return Timed(call.function(piece.clean(first), args[1]), outs[0] or first.layout, first.delay)
        if call.name.startswith("new_"):  # these read only another tensor's type
            args = (getattr(first, "x", first), *args[1:])
        elif call.name in ("to", "type_as"):
            args = (first, *(getattr(x, "x", x) for x in args[1:]))
        elif call.name in (*MAKERS, "arange", "eye"):
            kwargs = kwargs | {"device": piece.device}
        return frame_by_frame(piece, call, outs, (args, kwargs))

    def _softmax_before(self, call: Call) -> Call:
        """The latest softmax that leads to this call."""
        needed = set(call.results)
        for earlier in reversed(self.calls):
            if needed.intersection(earlier.results):
                if earlier.name == "softmax":
                    return earlier
                needed.update(earlier.reads)
        return call


def _zeros(base: Recording) -> set[int]:
    """The values that were zeros, and depend on no input, parameter or buffer."""
    varying = {*base.inputs.values(), *(index for index, x in base.sources.items() if isinstance(x, Part))}
    for call in base.calls.values():
        # These read only the type of their first tensor, or of their second.
        reads = (
            call.reads[:1] if call.name in ("to", "type_as") else call.reads[call.name.startswith("new_") :]
        )
        varying.update(call.results if varying.intersection(reads) else ())
    return {index for index, x in enumerate(base.values) if index not in varying and not x.any()}


def _find(module: nn.Module, part: Part) -> Any:
    return reduce(getattr, part.name.split(".") if part.name else (), module)


def as_output(piece: Piece, value: Any) -> Tensor:
    """With zeros for garbage, and with the frames of a hop on an axis of their own."""
    if isinstance(value, Summary):
        x = value.x
        for span in sorted(value.spans, key=lambda span: (span.delay, span.layout.frames)):
            if span.delay >= span.layout.frames:
                early = piece.first(span) >= piece.hops * span.layout.frames
                x = filled(x, early[(slice(None), 0, *[None] * (x.ndim - 1))], 0)
        return x
    if not isinstance(value, Timed):
        return value
    x = piece.clean(value := piece.delayed(value))
    return x.unflatten(1, (piece.hops, value.layout.frames)) if value.layout.frames > 1 else x

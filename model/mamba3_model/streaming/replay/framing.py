"""Gives an analysed module graphs that advance by hops, with their state, rates and delays."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba3_model.layers.interception import intercepted
from mamba3_model.streaming.analysis import WHOLE_SEQUENCE, ModuleAnalysis, NotCausal, NotStreamable
from mamba3_model.streaming.carried_state import Use
from mamba3_model.streaming.diagnosis import kind_of
from mamba3_model.streaming.explicit_state import ExplicitState
from mamba3_model.streaming.replay.framewise import FEEDS_BACK
from mamba3_model.streaming.replay.program import CallFailed, Program, as_output
from mamba3_model.streaming.replay.recording import LAYER
from mamba3_model.streaming.replay.survey import Survey
from mamba3_model.streaming.replay.timeline import Layout, Piece, Span, Summary, Timed
from mamba3_model.streaming.replay.windows import TRAILING
from mamba3_model.streaming.signature import Tensors, describe
from mamba3_plugins.state import StateSpec
from mamba3_plugins.tensors import PADDING, Framing, Rate, TensorSpec

_HOPS = 40  # to test on, beyond all histories: more than a chunk of the scan
_MOST_HOPS = 1 << 13


class Framer:
    """Completes `analysis`, in place of `ModuleAnalysis.describe`."""

    def __init__(self, analysis: ModuleAnalysis, survey: Survey) -> None:
        survey.complete()
        self._analysis, self.survey, self.inputs = analysis, survey, analysis.inputs
        self.program = program = Program(survey)
        for index, place in survey.base.inspected.items():
            if index in survey.layouts or index in self._dependents():
                raise NotStreamable(f"Python reads the value of a tensor in {place}, so it can't be replayed")
        self._find_uses()
        self._choose_lead()
        program.flush = max((self._flush(span) for span in self._spans(self._dry_run()[1])), default=0)
        hop = program.hop
        analysis.inputs = tuple(
            replace(x, shape=(hop, *x.shape)) if x.per == "token" and hop > 1 else x for x in self.inputs
        )
        if program.flush:
            analysis.inputs += (TensorSpec(PADDING, "int32", limit=program.flush + 1),)
        piece, values = self._dry_run()
        self.skips = {name: x.delay for name, x in values.items() if isinstance(x, Timed)}
        self.outputs = tuple(self._describe(name, value) for name, value in values.items())
        analysis.outputs = tuple(
            TensorSpec(x.name, x.dtype, (x.rate.factor,) * (x.rate.factor > 1) + x.shape) if x.rate else x
            for x in map(self._by_hop, self.outputs)
        )
        analysis.carried = tuple(StateSpec(name, tuple(x.shape[1:])) for name, x in piece.before.items())
        analysis.program, analysis.draw = program, self._draw
        analysis.time = min(_HOPS + math.ceil(piece.reach), _MOST_HOPS)
        analysis.long_time = 2 * analysis.time + 1
        analysis.framing = Framing(
            analysis.signature.laid_out(self.inputs),
            analysis.signature.laid_out(self.outputs),
            hop,
            program.lead,
            program.flush,
            self.skips,
            survey.whole_hops,
        )
        timed = next(spec.name for spec in self.inputs if spec.per == "token")
        analysis.run = ExplicitState(analysis.module, analysis.uses, timed, self._forward, analysis.carried)

    def _forward(self, inputs: Tensors) -> Tensors:
        prefix = f"state.{len(self._analysis.stateful)}."
        state = {spec.name: inputs[prefix + spec.name] for spec in self._analysis.carried}
        outputs, after = self.program(self._analysis.module, inputs, state, self.program.constants)
        return outputs | {f"next_{prefix}{name}": after[name] for name in state}

    def _dependents(self) -> set[int]:
        found = set(self.survey.base.inputs.values())
        for call in self.survey.calls:
            found.update(call.results if found.intersection(call.reads) else ())
        return found

    def _find_uses(self) -> None:
        analysis = self._analysis
        analysis.uses, analysis.stateful = [], {}
        for call in (call for call in self.program.calls if call.name == LAYER):
            name, layout = call.arguments[0][1].name, self.program.layouts.get(call.reads[0])
            fresh = analysis.module.get_submodule(name).starts_fresh
            if fresh and layout and layout.axis == 1:
                raise NotStreamable(
                    f"layer {name!r} starts fresh on every call and runs along time, which can't be combined "
                    f"with other state over time: {WHOLE_SEQUENCE}"
                )
            if not fresh and not (layout and (layout.batch, layout.axis) == (0, 1)):
                raise NotStreamable(
                    f"layer {name!r} does not run along time, frame by frame. If it runs along another axis, "
                    f"set its starts_fresh = True; otherwise {WHOLE_SEQUENCE}"
                )
            sizes = () if fresh or not layout else (layout.shape[0], layout.inner, layout.frames)
            use = Use(name, None if fresh else len(analysis.stateful), *sizes)
            analysis.uses.append(use if fresh else analysis.label(use))

    def _draw(self, batch: int, time: int) -> Tensors:
        """Inputs of `time` hops for the graphs. Streams after the second end in their last hop."""
        inputs = self.in_hops(self._analysis.signature.draw(batch, time * self.program.hop), 0, 0)
        if flush := self.program.flush:
            inputs[PADDING][2:, -1] = torch.linspace(1, flush, max(batch - 2, 0)).int()
        return inputs

    def in_hops(self, inputs: Tensors, lead: int, flush: int) -> Tensors:
        """Whole sequences as the runtime gives them to the graphs."""
        hop, result = self.program.hop, dict(inputs)
        for name, index in self.program.inputs.items():
            if index in self.program.layouts:
                x, end = inputs[name], lead + inputs[name].shape[1]
                hops = (end + flush) // hop
                x = F.pad(x, (*[0, 0] * (x.ndim - 2), lead, flush))[:, : hops * hop]
                result[name] = x.unflatten(1, (hops, hop)) if hop > 1 else x
        if self.program.flush:
            result[PADDING] = (torch.arange(1, hops + 1) * hop - end).clamp(min=0).int().repeat(len(x), 1)
        return result

    def replay(self, inputs: Tensors, state: Tensors, scan: Any) -> tuple[Piece, dict[Hashable, Any]]:
        """Two streams' values, all of them, with `scan` in place of the layers' own."""
        hops = next(inputs[spec.name].shape[1] for spec in self.inputs if spec.per == "token")
        lengths = torch.full((2,), hops, dtype=torch.int32)
        try:
            with intercepted(scan):
                given = inputs | {"lengths": lengths}
                return self.program.replay(self._analysis.module, given, state, self.program.constants, True)
        except CallFailed as failure:
            error = refusal(f"{failure.kind or kind_of(failure.call.name)}: {failure.call.where}")
            raise NotCausal(error) if failure.kind in (FEEDS_BACK, TRAILING) else error from failure

    def _dry_run(self) -> tuple[Piece, dict[str, Any]]:
        """One hop, which shows the state that is needed, and each output with its delay."""
        piece, values = self.replay(self._draw(2, 1), {}, _shapes_only)
        outputs = {name: values[index] for name, index in self.program.outputs.items()}
        outputs = {name: piece.delayed(x) if isinstance(x, Timed) else x for name, x in outputs.items()}
        for value in outputs.values():
            as_output(piece, value)
        return piece, outputs

    @staticmethod
    def _spans(outputs: dict[str, Any]) -> list[Span]:
        spans = [x.span for x in outputs.values() if isinstance(x, Timed)]
        return spans + [span for x in outputs.values() if isinstance(x, Summary) for span in x.spans]

    def _choose_lead(self) -> None:
        """The most that delays no output by a frame, so that a hop ends just as its outputs are complete."""
        program = self.program

        def delays(lead: int) -> list[tuple[int, int]]:
            program.lead = lead
            return sorted((span.layout.frames, span.delay) for span in self._spans(self._dry_run()[1]))

        if self.survey.whole_hops:
            program.lead = -self.survey.time % program.hop
        elif program.hop > 1:
            least = delays(0)
            program.lead = bisect_left(range(program.hop), True, 1, key=lambda n: delays(n) != least) - 1

    def _flush(self, span: Span) -> int:
        """The padding after which every hop that this value still needs is whole."""
        hop, lead = self.program.hop, self.program.lead
        most = (abs(span.missing(lead, 0)) // span.layout.frames + 3) * hop
        return bisect_left(range(most), True, key=lambda n: span.missing(lead, n - hop + 1) <= 0)

    def _describe(self, name: str, value: Any) -> TensorSpec:
        x = getattr(value, "x", value)
        if not isinstance(value, Timed):
            if not x.ndim or len(x) != 2 or name in self.program.inputs:
                raise NotStreamable(
                    f"output {name!r} must start with the batch axis, and be named like no input"
                )
            delay = max(map(self._flush, self._spans({name: value})), default=0)
            return replace(describe(name, x, per_token=False), delay=delay)
        layout, hop = value.layout, self.program.hop
        if (layout.batch, layout.axis, layout.shape[0]) != (0, 1, 1) or name in self.program.inputs:
            raise NotStreamable(f"output {name!r} must start with the batch axis, and be named like no input")
        delay = math.ceil(value.delay * hop / layout.frames) + hop - self.program.lead - 1
        return replace(describe(name, x, per_token=True), rate=_rate(name, layout), delay=delay)

    def _by_hop(self, spec: TensorSpec) -> TensorSpec:
        layout = self.program.layouts.get(self.program.outputs[spec.name])
        return (
            replace(spec, rate=Rate(self.program.hop, 0, layout.frames, 0))
            if layout
            else replace(spec, delay=0)
        )


def refusal(cause: str, fault: str = "") -> NotStreamable:
    return NotStreamable(
        f"streamed, the module would not give its whole-sequence result{fault and f' ({fault})'}, because of "
        f"{cause}. Change that, or {WHOLE_SEQUENCE}"
    )


def _shapes_only(layer: Any, proj: Tensor, *_: object) -> tuple[Tensor, None]:
    return proj[..., : layer.shape.inner], None


def _rate(name: str, layout: Layout) -> Rate | None:
    hop = len(layout.lengths)
    lengths = [layout.length(time) for time in range(2 * hop + 1)]
    first, second = [time for time in range(1, 2 * hop + 1) if lengths[time] != lengths[time - 1]][:2]
    stride, factor = second - first, lengths[second] - lengths[first]
    offset = -first % stride
    rate = Rate(stride, offset, factor, lengths[first] - (first + offset) // stride * factor)
    if any((time + offset) // stride * factor + rate.extra != n for time, n in enumerate(lengths)):
        raise NotStreamable(f"output {name!r} does not gain frames at even intervals: {WHOLE_SEQUENCE}")
    return None if rate == Rate(1, 0, 1, 0) else rate

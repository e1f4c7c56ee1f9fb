"""Tests that a module fed in pieces, beside other streams, gives what it gives on each whole sequence."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model import Mamba3
from mamba3_model.streaming.analysis import (
    WHOLE_SEQUENCE,
    ModuleAnalysis,
    NotCausal,
    NotStreamable,
    SizeRefused,
    plain_torch,
)
from mamba3_model.streaming.carried_state import Use
from mamba3_model.streaming.diagnosis import Tape, name_cause
from mamba3_model.streaming.explicit_state import Scan, reference
from mamba3_model.streaming.replay import comparison
from mamba3_model.streaming.replay.framing import Framer
from mamba3_model.streaming.replay.survey import Survey
from mamba3_model.streaming.signature import Signature, Tensors, TimeAxis
from mamba3_model.streaming.tolerance import Tolerance, check_finite, check_independent, difference, perturb

_STREAMS = 3
_DORMANT = 1e-4  # a parameter that is nowhere larger may hide what it multiplies from the checks
_log = logging.getLogger("mamba3_runtime")


def analyze(
    module: nn.Module,
    example_inputs: Any,
    dtype: str | None,
    whole_sequence: bool,
    fixed_shapes: bool = False,
    time_axis: TimeAxis = None,
    *,
    randomised: Sequence[str] = (),
) -> ModuleAnalysis:
    """Analyse a module, and raise NotStreamable, naming the cause, unless it can run as the result says.

    The parameters that `randomised` names are given random values in the copy that is checked.
    """

    def attempt(axis: TimeAxis) -> ModuleAnalysis:
        analysis = ModuleAnalysis(module, example_inputs, dtype, whole_sequence, fixed_shapes, axis)
        generator = torch.Generator().manual_seed(0)
        for name in randomised:
            analysis.module.get_parameter(name).normal_(0, 0.1, generator=generator)
        _complete(analysis)
        return analysis

    with plain_torch():
        try:
            return attempt(time_axis)
        except NotStreamable as error:
            if isinstance(time_axis, Mapping) and isinstance(error, SizeRefused):
                names = [*Signature(module, example_inputs).dtypes]
                if not time_axis.keys() & names:
                    raise NotStreamable(
                        f"time_axis names none of the inputs, {names}, and {error}"
                    ) from error
            if time_axis is not None or fixed_shapes:
                raise
            for axis in Signature(module, example_inputs).other_axes:
                try:
                    attempt(axis)
                except SizeRefused:
                    continue
                except NotStreamable as other:
                    if isinstance(error, SizeRefused):
                        raise NotStreamable(
                            f"time seems to be axis {axis}, and with time_axis={axis}, {other}"
                        ) from error
                    continue
                raise NotStreamable(
                    f"it works with time_axis={axis}, so pass that. As it is, {error}"
                ) from error
            raise


def analyze_live(module: nn.Module, *arguments: Any) -> ModuleAnalysis:
    """`analyze` for a module that may be trained afterwards, which wakes branches that start at zero."""
    dormant = [
        name
        for name, x in module.named_parameters()
        if x.is_floating_point() and not name.endswith("bias") and (x.detach().abs() <= _DORMANT).all()
    ]
    attempt = partial(analyze, module, *arguments)
    try:
        return attempt(randomised=dormant)
    except NotStreamable as error:
        if not dormant:
            raise
        cause = str(error)
    analysis, names = attempt(), ", ".join(map(repr, dormant[:3])) + " or others" * (len(dormant) > 3)
    warnings.warn(f"The module streams now, but may not once training changes {names}: {cause}", stacklevel=4)
    return analysis


def _complete(analysis: ModuleAnalysis) -> None:
    """Run forward as it is written if only its Mamba-3 layers have a memory, and replay it otherwise."""
    survey = None
    if not analysis.whole_calls:
        with suppress(NotStreamable):  # running it as written gives the reason
            survey = Survey(analysis)
    if survey and survey.looks_back:
        return comparison.check(analysis, Framer(analysis, survey))
    try:
        _as_written(analysis)
    except NotStreamable as error:
        if survey is None:
            raise
        try:  # a shift, a mean over time or positions, say
            comparison.check(analysis, Framer(analysis, survey))
        except NotCausal:
            raise
        except NotStreamable:
            raise error from error.__cause__


def _as_written(analysis: ModuleAnalysis) -> None:
    analysis.describe()
    first = _Comparison(analysis, _STREAMS, analysis.time)
    first.check_streams_are_independent()
    if analysis.whole_calls:
        return
    analysis.whole_calls = first.needs_whole_calls()
    if analysis.signature.time > analysis.time:  # a window may be as long as the example
        analysis.whole_calls |= _Comparison(analysis, 1, analysis.signature.time).needs_whole_calls()
    if analysis.whole_calls:
        fresh = next(use.name for use in analysis.uses if use.index is None)
        _log.warning("Layer %r starts fresh on every call, so results depend on how calls are cut", fresh)


def _without_memory(use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
    """The reference, except that a layer which starts fresh does so at every step."""
    if use.index is not None:
        return reference(use, layer, proj, state, lengths)
    return reference(use, layer, proj.flatten(0, 1)[:, None], None, None)[0].view(*proj.shape[:2], -1), None


class _Comparison:
    def __init__(self, analysis: ModuleAnalysis, streams: int, time: int) -> None:
        self._analysis, self._streams, self._time = analysis, streams, time
        self._inputs = exact = analysis.signature.draw(streams, time)
        self._zeros = {f"next_{name}": x for name, x in analysis.run.zeros(streams).items()}
        self._whole = self._feed(reference)
        check_finite(self._whole)
        if fault := difference(self._feed(reference), self._whole, 0):
            raise NotStreamable(
                f"the same call twice gives two results ({fault}): forward must draw no random numbers "
                "in eval mode, and keep no state of its own"
            )
        generator = torch.Generator().manual_seed(0)

        def perturbed(use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
            return reference(use, layer, perturb(proj, generator), state, lengths)

        moved = self._feed(perturbed)
        # Some features pass through no layer, so their rounding is measured with perturbed inputs too.
        self._inputs = {name: perturb(x, generator) for name, x in exact.items()}
        self._tolerance = Tolerance(self._whole, moved, self._feed(perturbed), analysis.outputs)
        self._inputs = exact

    def check_streams_are_independent(self) -> None:
        check_independent(self._tolerance.fault(self._feed(reference, alone=[0]), self._whole))

    def needs_whole_calls(self) -> bool:
        """Whether cutting a call changes the result, which only a layer that starts fresh may cause."""
        if not (fault := self._in_pieces(reference)):
            return False
        fresh = any(use.index is None for use in self._analysis.uses)
        if fresh and not (fault := self._in_pieces(_without_memory)):
            return True
        raise NotStreamable(
            f"streamed, the module would not give its whole-sequence result ({fault}), because of "
            f"{self._cause()}. Change that, or {WHOLE_SEQUENCE}"
        )

    def _in_pieces(self, scan: Scan) -> str:
        """What differs, or "". Some pieces run each stream alone, which tests the layout of state rows."""
        cuts = [at for at in (1, 2, 5, self._time // 2, self._time - 1) if at < self._time]
        try:
            pieces = self._feed(scan, cuts, alone=[1, 3])
        except NotStreamable as error:
            raise type(error)(f"{error}. If it needs longer inputs, {WHOLE_SEQUENCE}") from error
        return self._tolerance.fault(pieces, self._feed(scan))

    def _cause(self) -> str:
        tapes, time = [], self._time
        for spans in ([(0, time)], pairwise([0, time // 2 | 1, time])):
            state = self._zeros
            for start, end in spans:
                tapes.append(tape := Tape(self._analysis.module))
                with tape.recording():
                    state = self._call(tape.scan(_without_memory), state, slice(None), start, end)
                tape.results = list(state.values())
        return name_cause(self._tolerance.bound, *tapes)

    def _call(self, scan: Scan, before: Tensors, streams: slice, start: int, end: int) -> Tensors:
        analysis, count = self._analysis, len(range(self._streams)[streams])
        inputs = {
            spec.name: self._inputs[spec.name][(streams, slice(start, end))[: 1 + (spec.per == "token")]]
            for spec in analysis.inputs
        }
        state = {
            name: before[f"next_{name}"].unflatten(0, (self._streams, -1))[streams].flatten(0, 1)
            for name in analysis.run.state
        }
        lengths = torch.full((count,), end - start, dtype=torch.int32)
        with analysis.trying(inputs):
            results = analysis.run(inputs | state | {"lengths": lengths}, scan)
            for spec in analysis.outputs:
                if (found := tuple(results[spec.name].shape)) != (wanted := spec.batched(count, end - start)):
                    raise ValueError(f"output {spec.name!r} has shape {found}, not {wanted}")
        return results

    def _feed(self, scan: Scan, cuts: Sequence[int] = (), alone: Sequence[int] = ()) -> Tensors:
        """The outputs and last state, with each stream by itself for the pieces in `alone`."""
        pieces = [self._zeros]
        for index, span in enumerate(pairwise(sorted({0, *cuts, self._time}))):
            groups = [slice(i, i + 1) for i in range(self._streams)] if index in alone else [slice(None)]
            calls = [self._call(scan, pieces[-1], streams, *span) for streams in groups]
            pieces.append({name: torch.cat([call[name] for call in calls]) for name in calls[0]})
        timed = [spec.name for spec in self._analysis.outputs if spec.per == "token"]
        joined = {name: torch.cat([piece[name] for piece in pieces[1:]], 1) for name in timed}
        return self._analysis.run.comparable(pieces[-1]) | joined

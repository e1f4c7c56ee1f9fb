"""Tests that a module fed in pieces, beside other streams, gives what it gives on each whole sequence."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model import Mamba3
from mamba3_model.streaming.analysis import WHOLE_SEQUENCE, ModuleAnalysis, NotStreamable, plain_torch
from mamba3_model.streaming.carried_state import Use
from mamba3_model.streaming.diagnosis import Tape, distance, name_cause
from mamba3_model.streaming.explicit_state import Scan, reference
from mamba3_model.streaming.signature import Tensors

_STREAMS = 3
_LEAST, _MOST = 1e-4, 1e-2  # the bound on a difference, which rises for a model that amplifies rounding
_log = logging.getLogger("mamba3_runtime")


def analyze(
    module: nn.Module,
    example_inputs: Any,
    dtype: str | None,
    whole_sequence: bool,
    fixed_shapes: bool = False,
) -> ModuleAnalysis:
    """Analyse a module, and raise NotStreamable, naming the cause, unless it can run as the result says."""
    with plain_torch():
        analysis = ModuleAnalysis(module, example_inputs, dtype, whole_sequence, fixed_shapes)
        comparison = _Comparison(analysis, _STREAMS, analysis.time)
        comparison.check_streams_are_independent()
        if whole_sequence or fixed_shapes:
            return analysis
        analysis.whole_calls = comparison.needs_whole_calls()
        if analysis.signature.time > analysis.time:  # a window may be as long as the example
            analysis.whole_calls |= _Comparison(analysis, 1, analysis.signature.time).needs_whole_calls()
        if analysis.whole_calls:
            fresh = next(use.name for use in analysis.uses if use.index is None)
            _log.warning("Layer %r starts fresh on every call, so results depend on how calls are cut", fresh)
        return analysis


def perturb(x: Tensor, generator: torch.Generator) -> Tensor:
    """Add the relative error that float32 sums in another order give a product or an angle."""
    return x * (1 + 5e-7 * torch.randn(x.shape, generator=generator)) if x.is_floating_point() else x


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
        self._rounding: Tensors = {}  # the most that rounding moves each feature of a per-frame float output
        self._whole = self._feed(reference)
        for name, x in self._whole.items():
            if not x.isfinite().all():
                raise NotStreamable(
                    f"the module gives NaN or infinity in {name!r}, on inputs like example_inputs: check its "
                    "weights, give real examples, and mask with a finite number"
                )
        if fault := self._fault(self._feed(reference), self._whole, 0):
            raise NotStreamable(
                f"the same call twice gives two results ({fault}): forward must draw no random numbers "
                "in eval mode, and keep no state of its own"
            )
        generator = torch.Generator().manual_seed(0)

        def perturbed(use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
            return reference(use, layer, perturb(proj, generator), state, lengths)

        moved = self._feed(perturbed)
        noises = [distance(moved[name], x) for name, x in self._whole.items() if x.is_floating_point()]
        self._bound = min(max(_LEAST, 8 * max(noises, default=0)), _MOST)
        # Some features pass through no layer, so their rounding is measured with perturbed inputs too.
        self._inputs = {name: perturb(x, generator) for name, x in exact.items()}
        moved, self._inputs = self._feed(perturbed), exact
        names = [x.name for x in analysis.outputs if x.per == "token" and x.dtype == "float32"]
        self._rounding = {name: (moved[name] - self._whole[name]).abs().amax((0, 1)) for name in names}

    def check_streams_are_independent(self) -> None:
        if fault := self._fault(self._feed(reference, alone=[0]), self._whole, self._bound):
            raise NotStreamable(
                f"a stream's result depends on the others in its batch ({fault}): forward must take no "
                "statistics over the batch, as a BatchNorm without running statistics does"
            )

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
            raise NotStreamable(f"{error}. If it needs longer inputs, {WHOLE_SEQUENCE}") from error
        return self._fault(pieces, self._feed(scan), self._bound)

    def _cause(self) -> str:
        tapes, time = [], self._time
        for spans in ([(0, time)], pairwise([0, time // 2 | 1, time])):
            state = self._zeros
            for start, end in spans:
                tapes.append(tape := Tape(self._analysis.module))
                with tape.recording():
                    state = self._call(tape.scan(_without_memory), state, slice(None), start, end)
                tape.results = list(state.values())
        return name_cause(self._bound, *tapes)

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

    def _fault(self, got: Tensors, want: Tensors, bound: float) -> str:
        for name, x in want.items():
            if (found := distance(got[name], x)) > bound:
                return f"{name!r} is off by {found:.1e}"
        # A large feature can hide a fault in a small one, so each is also held to its own scale. It must be
        # off in several frames, since a feature that is nearly always zero has no reliable scale.
        for name, rounding in self._rounding.items():
            x = want[name]
            allowed = _MOST * x.std((0, 1)) + _LEAST * x.abs().amax((0, 1)) + 100 * rounding
            if wrong := (((got[name] - x).abs() > allowed).sum((0, 1)) >= 3).nonzero().tolist():
                return f"feature {wrong[0]} of {name!r} is off by more than {_MOST:.0%} of its spread"
        return ""

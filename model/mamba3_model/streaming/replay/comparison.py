"""Tests that a replay, fed in pieces and flushed, gives what `forward` gives on each whole sequence."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mamba3_model import Mamba3
from mamba3_model.layers.interception import intercepted
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.streaming.analysis import ModuleAnalysis
from mamba3_model.streaming.diagnosis import distance, kind_of
from mamba3_model.streaming.replay.attention import Weighted
from mamba3_model.streaming.replay.framing import Framer, refusal
from mamba3_model.streaming.replay.recording import LAYER, Call
from mamba3_model.streaming.replay.timeline import Summary, Timed
from mamba3_model.streaming.signature import Tensors
from mamba3_model.streaming.tolerance import Tolerance, check_finite, check_independent, difference, perturb

_STREAMS = 3


def check(analysis: ModuleAnalysis, framer: Framer) -> None:
    """Raise NotStreamable, naming the cause, if they differ. The sequences end at several places in a hop."""
    hop, survey, generator = framer.program.hop, framer.survey, torch.Generator().manual_seed(0)
    time = survey.time + hop * max(analysis.time - survey.time // hop, 0)

    def whole(inputs: Tensors, perturbed: bool = False) -> Tensors:
        def scan(layer: Mamba3, proj: Tensor, *_: object) -> tuple[Tensor, Any]:
            proj = perturb(proj, generator) if perturbed else proj
            return scan_chunked(proj, layer.scan_parameters(), layer.shape)

        with analysis.trying(inputs), intercepted(scan):
            return analysis.forward(
                {name: perturb(x, generator) if perturbed else x for name, x in inputs.items()}
            )

    for extra in sorted({0} if survey.whole_hops else {0, 1 % hop, hop // 2, hop - 1}):
        inputs = analysis.signature.draw(1 if extra else _STREAMS, time + extra)
        check_finite(want := whole(inputs))
        moved = whole(inputs, perturbed=True)
        tolerance = Tolerance(want, moved, moved, framer.outputs)
        if not extra:
            alone = whole({name: x[:1] for name, x in inputs.items()})
            check_independent(difference(alone, {name: x[:1] for name, x in want.items()}, tolerance.bound))
        cuts = [-2] if extra else [1, 2, 5, analysis.time // 2, -1]
        if fault := tolerance.fault(_streamed(analysis, framer, inputs, cuts, alone=[1, 3]), want):
            raise refusal(_cause(analysis, framer, tolerance.bound), fault)


def _streamed(
    analysis: ModuleAnalysis, framer: Framer, inputs: Tensors, cuts: list[int], alone: list[int]
) -> Tensors:
    """In the pieces that `alone` lists, each stream runs by itself, which tests the layout of the state."""
    run = analysis.run
    given = framer.in_hops(inputs, framer.program.lead, framer.program.flush)
    timed = [spec.name for spec in analysis.inputs if spec.per == "token"]
    (streams, hops), time = given[timed[0]].shape[:2], inputs[timed[0]].shape[1]
    pieces = [{f"next_{name}": x for name, x in run.zeros(streams).items()}]
    for index, (start, end) in enumerate(pairwise(sorted({0, *(at % hops for at in cuts), hops}))):
        calls = []
        for rows in [slice(i, i + 1) for i in range(streams)] if index in alone else [slice(None)]:
            own = {name: x[rows, start:end] if name in timed else x[rows] for name, x in given.items()}
            own["lengths"] = torch.full(own[timed[0]].shape[:1], end - start, dtype=torch.int32)
            for name in run.state:
                own[name] = pieces[-1][f"next_{name}"].unflatten(0, (streams, -1))[rows].flatten(0, 1)
            with analysis.trying(own):
                calls.append(run(own))
        pieces.append({name: torch.cat([call[name] for call in calls]) for name in calls[0]})
    outputs = {spec.name: pieces[-1][spec.name] for spec in framer.outputs}
    for spec in (spec for spec in framer.outputs if spec.per == "token"):
        x = torch.cat([piece[spec.name] for piece in pieces[1:]], 1).reshape(streams, -1, *spec.shape)
        outputs[spec.name] = x[:, framer.skips[spec.name] :][:, : spec.batched(1, time)[1]]
    return outputs


def _cause(analysis: ModuleAnalysis, framer: Framer, bound: float) -> str:
    """The first call whose results on two halves of a sequence differ from the recorded ones."""
    program, base = framer.program, framer.survey.base
    given = framer.in_hops(framer.survey.inputs, program.lead, program.flush)
    timed = {spec.name for spec in analysis.inputs if spec.per == "token"}
    hops, halves = given[min(timed)].shape[1], list[dict[Hashable, Any]]()
    state, before, after = dict[str, Tensor](), list[Any](), list[Any]()

    def scan(layer: Mamba3, proj: Tensor, *_: object) -> tuple[Tensor, None]:
        own = before[len(after)] if before and not layer.starts_fresh else None
        out, kept = scan_chunked(proj, layer.scan_parameters(), layer.shape, own)
        after.append(kept)
        return out, None

    for start, end in pairwise([0, hops // 2 | 1, hops]):
        own = {name: x[:, start:end] if name in timed else x for name, x in given.items()}
        piece, values = framer.replay(own, state, scan)
        state, before, after = piece.after, after, []
        halves.append(values)

    def differs(call: Call) -> bool:
        first, second = (half[call.results[0]] for half in halves)
        want = base.values[call.results[0]]
        if isinstance(first, Weighted):
            return False
        if isinstance(first, Timed):
            layout = first.layout
            if first.padding or layout.batch == layout.axis:
                return False
            got = torch.cat([layout.collect(x.x, 2) for x in (first, second)], layout.back)
            want = want[None] if layout.batch is None else layout.collect(want, 2)
            got, want = (x.movedim(layout.back, 0)[:, : len(want)] for x in (got, want))
            got, want = got[first.delay :][: len(want)], want[: max(len(got) - first.delay, 0)]
        else:
            got = second.x if isinstance(second, Summary) else second
        got, want = (torch.view_as_real(x) if x.is_complex() else x for x in (got, want))
        return bool(want.numel()) and distance(got, want) > bound

    if (call := next(filter(differs, program.calls), None)) is None:
        return "how it treats the end of a sequence, or frames that change places from call to call"
    if call.name in (LAYER, "declared_state", "lstm", "rnn_tanh", "rnn_relu"):
        return f"state that depends on the cuts, or that zeros before a delay change: {call.where}"
    return f"{kind_of(call.name)}: {call.where}"

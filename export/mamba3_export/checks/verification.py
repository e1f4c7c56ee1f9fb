"""Runs a bundle on every back end of this machine, and compares with the reference's recorded outputs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from mamba3_export.checks.measures import MAX_BOUND, OUTPUT_BOUND, error, raised
from mamba3_runtime import BackendUnavailableError, Runtime
from mamba3_runtime.backends import CANDIDATES, unavailable
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED, LANGUAGE_MODEL
from mamba3_runtime.streams.results import HostArrays
from mamba3_runtime.streams.tensors import cut, gather

STREAMS = 2  # the rows of the expected outputs
# (tokens a call, whether the rows share it). Pieces end inside chunks, and single steps of each batch size
# recur after other calls, which tests the replay of an engine's CUDA graphs.
_CUTS = ((1, True), (15, True), (1, False), (7, False), (1, True), (1, False), (8, True), (16, True))
Calls = Iterator[tuple[Sequence[int], slice]]  # each one's rows and frames
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Verdict:
    """How one back end did. Errors are relative L2 errors of the worst output, and None if it did not run."""

    backend: str
    device: str
    status: str  # "passed", "failed" or "skipped"
    reason: str = ""  # why it failed or was skipped, or that its bound was raised
    whole: float | None = None
    streamed: float | None = None
    bound: float | None = None

    @property
    def detail(self) -> str:
        """The errors, the bound and the reason, in one line."""
        if self.bound is None:
            return self.reason
        errors = f"error {self.whole:.1e} whole, {self.streamed:.1e} streamed; bound {self.bound:.1e}"
        return f"{errors} ({self.reason})" if self.reason else errors


def verify(bundle: str | os.PathLike[str]) -> list[Verdict]:
    """Check the files of the bundle folder, run it, and return a verdict for each back end and device.

    Raises:
        BundleError: A file is missing or damaged.
        BackendUnavailableError: No back end can run on this machine.
    """
    opened = Bundle(bundle)
    for name in opened.manifest.files:
        opened.check(name)
    verdicts = [_judge(opened, backend, device) for backend, device in CANDIDATES]
    if all(verdict.status == "skipped" for verdict in verdicts):
        reasons = "; ".join(dict.fromkeys(verdict.reason for verdict in verdicts))
        raise BackendUnavailableError(f"no back end can run here, so nothing was verified ({reasons})")
    return verdicts


def _judge(bundle: Bundle, backend: str, device: str) -> Verdict:
    if reason := unavailable(backend, device, bundle):
        return Verdict(backend, device, "skipped", reason)
    try:
        with Runtime.load(bundle.path, backend, STREAMS, device=device) as runtime:
            return judge(bundle, runtime)
    except BackendUnavailableError as failure:
        return Verdict(backend, device, "skipped", str(failure))
    except Exception as failure:  # whatever stops one back end is its verdict, and the others still run
        return Verdict(backend, device, "failed", " ".join(str(failure).split()) or type(failure).__name__)


def judge(bundle: Bundle, runtime: Runtime) -> Verdict:
    """Compare a runtime that has room for STREAMS streams with the bundle's expected outputs."""
    expected, notes = bundle.tensors(EXPECTED)
    bounds = OUTPUT_BOUND | notes.get("bounds", {})
    manifest, dtype = bundle.manifest, bundle.manifest.dtype
    dtype = "f32" if (runtime.backend, dtype) == ("onnxruntime", "bf16") else dtype
    bound = min(bounds[dtype], MAX_BOUND[dtype])
    time, is_language = expected[manifest.timed_input].shape[1], manifest.kind == LANGUAGE_MODEL
    feed = _feed_tokens if is_language else _feed_hops if manifest.framing else _feed_frames
    whole, streamed = (
        max(error(got, expected[name]) for name, got in feed(runtime, expected, _calls(time, cuts)).items())
        for cuts in ([(time, True)], [(time, False)] if manifest.whole_calls else _CUTS)
    )
    passed = max(whole, streamed) <= bound
    what = "logits" if is_language else "outputs"
    reason = raised(dtype, bound) if passed else f"its {what} differ from the reference's"
    device = runtime.device.partition(":")[0]
    return Verdict(runtime.backend, device, "passed" if passed else "failed", reason, whole, streamed, bound)


def _calls(time: int, cuts: Sequence[tuple[int, bool]]) -> Calls:
    start = 0
    for size, together in cycle(cuts):
        if start >= time:
            return
        span, start = slice(start, min(start + size, time)), start + size
        for rows in [[*range(STREAMS)]] if together else [[row] for row in range(STREAMS)]:
            yield rows, span


def _feed_tokens(runtime: Runtime, expected: Arrays, calls: Calls) -> Arrays:
    """The logits at `positions`. Those before a piece's last are computed only if one of them is wanted."""
    ids, positions = expected["input_ids"], expected["positions"]
    found: dict[tuple[int, int], np.ndarray] = {}
    with runtime.open() as first, runtime.open() as second:
        streams = first, second
        for rows, span in calls:
            last_only = not ((span.start <= positions) & (positions < span.stop - 1)).any()
            results = runtime.feed({streams[row]: ids[row, span] for row in rows}, last_only=last_only)
            for row, logits in zip(rows, results.values(), strict=True):
                found |= {(row, at): one for at, one in enumerate(logits, span.stop - len(logits))}
    return {"logits": np.array([[found[row, at] for at in own] for row, own in enumerate(positions)])}


def _feed_hops(runtime: Runtime, expected: Arrays, calls: Calls) -> Arrays:
    """The expected arrays are the graphs' own, so they pass by the runtime's framing."""
    manifest, batcher, found = runtime.manifest, runtime._batcher, dict[int, Arrays]()
    inputs = [{x.name: expected[x.name][row] for x in manifest.inputs} for row in range(STREAMS)]
    time = expected[manifest.timed_input].shape[1]
    with runtime.open() as first, runtime.open() as second:
        for rows, span in calls:
            given, lengths = batcher.check(cut(manifest.inputs, inputs[row], span) for row in rows)
            slots = [(first, second)[row]._slot for row in rows]
            results = HostArrays(runtime._backend, given, lengths, False)
            for block in batcher.plan(lengths, False):
                results.add(block, batcher.pack(block, given, slots, False))
            for row, piece in zip(rows, results.values, strict=True):
                found[row] = gather(manifest.outputs, found.get(row), piece, span, time)
    return {x.name: np.stack([found[row][x.name] for row in range(STREAMS)]) for x in manifest.outputs}


def _feed_frames(runtime: Runtime, expected: Arrays, calls: Calls) -> Arrays:
    inputs = [{x.name: expected[x.name][row] for x in runtime.inputs} for row in range(STREAMS)]
    time, found = expected[runtime.manifest.timed_input].shape[1], dict[int, Arrays]()
    with runtime.open() as first, runtime.open() as second:
        streams = first, second
        for rows, span in calls:
            results = runtime.feed({streams[row]: cut(runtime.inputs, inputs[row], span) for row in rows})
            for row, piece in zip(rows, results.values(), strict=True):
                found[row] = gather(runtime.outputs, found.get(row), piece, span, time)
    return {x.name: np.stack([found[row][x.name] for row in range(STREAMS)]) for x in runtime.outputs}

"""Checks that a self-contained ONNX file computes what its bundle's own graph does."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mamba3_export import ExportError
from mamba3_export.checks.measures import MAX_BOUND, OUTPUT_BOUND, error
from mamba3_plugins.tensors import PADDING
from mamba3_runtime.backends.ort import open_session
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED, GRAPH, LANGUAGE_MODEL, WEIGHTS, Manifest

Arrays = dict[str, np.ndarray]
_CPU = ["CPUExecutionProvider"]


def check_file(bundle: Bundle, path: Path, batch: int | None, frames: int | None) -> None:
    """Run both on consecutive calls, each carrying its own state. Raises ExportError if they differ."""
    manifest, (expected, notes) = bundle.manifest, bundle.tensors(EXPECTED)
    dtype = "f16" if manifest.dtype == "f16" else "f32"
    bound = min(2 * (OUTPUT_BOUND | notes.get("bounds", {}))[dtype], MAX_BOUND[dtype])  # each may be off
    calls, weights = list(make_calls(manifest, expected, batch, frames)), bundle.map(WEIGHTS)
    if PADDING in expected:  # the streams end in the last call
        calls[-1][PADDING][:, -1] = 1
    graph = bundle.read(GRAPH)
    try:
        wanted = _run(open_session(graph, _CPU, weights, prepare=False), manifest, calls)
    except Exception as failure:  # ONNX Runtime's errors share no narrower base class
        raise ExportError(
            f"no file was written: the bundle's own graph fails ({str(failure).strip()}): give other frames, "
            "or export the bundle again"
        ) from None
    try:
        onnx.checker.check_model(path)
        found = _run(open_session(path, _CPU, prepare=False), manifest, calls)
    except Exception as failure:
        raise ExportError(f"no file was written: it would not run: {failure}") from None
    for call, got, want in zip(calls, found, wanted, strict=True):
        rows, time = call[manifest.timed_input].shape[:2]
        for spec in manifest.outputs:
            if want[spec.name].shape != spec.batched(rows, 1 if "positions" in call else time):
                raise ExportError(
                    f"no file was written: at {time} frames, the bundle's {spec.name} does not have the "
                    "shape that its manifest records: export the bundle again"
                )
        for name, x in want.items():
            limit = min(10 * bound, MAX_BOUND[dtype]) if name.startswith("next_state.") else bound
            if (distance := error(got[name], x)) > limit:
                raise ExportError(
                    f"no file was written: it differs from the bundle in {name} at (batch, time) = "
                    f"{(rows, time)} (error {distance:.1e}, bound {limit:.1e}): please report this"
                )


def make_calls(
    manifest: Manifest, expected: Arrays, batch: int | None, frames: int | None
) -> Iterator[Arrays]:
    """Inputs other than the state, drawn from the expected ones so that they are in range."""
    rows, recorded = batch or 3, expected[manifest.timed_input].shape[1]
    streams, start = np.arange(rows)[:, None] % 2, 0
    for time in [frames] * 2 if frames else [recorded, manifest.min_frames, manifest.min_frames + 36]:
        span = (start + np.arange(time)) % recorded
        call = {
            x.name: expected[x.name][(streams, span) if x.per == "token" else streams[:, 0]]
            for x in manifest.inputs
        }
        call["lengths"] = np.full(rows, time, np.int32)
        if manifest.kind == LANGUAGE_MODEL:
            call["lengths"][1::2] = (time + 1) // 2
            call["positions"] = call["lengths"][:, None].astype(np.int64) - 1
        yield call
        start += time


def _run(session: Any, manifest: Manifest, calls: list[Arrays]) -> list[Arrays]:
    """Each call's outputs and next state, with periodic state as points on a circle."""
    rows, results = len(calls[0]["lengths"]), []
    state = {name: np.zeros((rows * own, *rest), np.float32) for name, (own, *rest) in manifest.state.items()}
    specs = [spec for layer in manifest.layers for spec in layer.state_spec]
    names = [spec.name for spec in manifest.outputs] + [f"next_{name}" for name in state]
    for call in calls:
        outputs = dict(zip(names, session.run(names, call | state), strict=True))
        for name, spec in zip(list(state), specs, strict=True):
            state[name] = x = outputs[f"next_{name}"]
            outputs[f"next_{name}"] = np.stack([np.cos(x), np.sin(x)]) if spec.periodic else x
        results.append(outputs)
    return results

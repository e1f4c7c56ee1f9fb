"""Checking an engine at the limits of its profiles, which the bundle's expected outputs don't reach.

TensorRT and our plugin choose other kernels for many rows and for long ones, and the scan splits a long row
into segments. So large calls are compared with the same rows fed one at a time, in pieces no longer than
the expected outputs, which the engine has already matched. That needs no other back end.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from mamba3_runtime.backends import open_backend, unavailable
from mamba3_runtime.backends.base import Backend, Batch
from mamba3_runtime.bundle.engines import DECODE, Limits
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED, LANGUAGE_MODEL

Arrays = dict[str, np.ndarray]
_DISTINCT_ROWS = 7  # further rows repeat these, with a period that no tile size shares
_DECODE_STEPS = 16  # enough for the step kernel to write its state back twice
_WINDOW = 16  # frames that are judged together, so that a long row can't hide a local fault


def fault_at_limits(bundle: Bundle, engine: Backend, limits: Limits, bound: float) -> str:
    """Run each profile's longest rows at its optimum and maximum batch. Describe a fault, if any."""
    manifest, expected = bundle.manifest, bundle.tensors(EXPECTED)[0]
    checked, random = expected[manifest.timed_input].shape[1], np.random.default_rng(0)
    steps = 1 if manifest.fixed_shapes else _DECODE_STEPS
    with ExitStack() as stack:
        reference = engine
        if manifest.whole_calls and (reason := unavailable("onnxruntime", "cpu")):
            warnings.warn(f"long calls of this module are checked only in part: {reason}", stacklevel=3)
        elif manifest.whole_calls:  # its calls can't be cut into pieces
            stack.callback((reference := open_backend(bundle, "onnxruntime", "cpu", 1)).close)
        for profile, (_, usual, most) in limits.profiles(manifest).items():
            if profile == DECODE and manifest.min_frames > 1:
                continue  # a module that takes no single frame never uses the decode profile
            # `ends` are where the engine's calls stop. A short call checks the state that a long one left.
            after = [most.time + max(2, manifest.min_frames)] if manifest.layers else []
            ends = [*range(1, steps + 1)] if profile == DECODE else [most.time, *after]
            cuts = ends if manifest.whole_calls else sorted({*ends, *range(checked, ends[-1], checked)})
            spread = np.linspace(most.time - 1, 0, most.positions).round().astype(np.int64)
            positions = np.union1d(spread, np.subtract(ends, 1))
            rows, frames = random.integers(1 << 30, size=(2, min(most.rows, _DISTINCT_ROWS), ends[-1]))
            inputs = {  # drawn from the expected inputs, so that they are in range
                x.name: expected[x.name][(rows % 2, frames % checked) if -1 in x.axes else rows[:, 0] % 2]
                for x in manifest.inputs
            }
            alone = [_run(reference, inputs, [row], cuts, ends, positions) for row in range(len(rows))]
            for count in sorted({usual.rows, most.rows}):
                order = [row % len(alone) for row in range(count)]
                got = _run(engine, inputs, order, ends, ends, positions)
                error = max(_error(got[name], [alone[row][name][0] for row in order]) for name in got)
                if error > bound:
                    return f"error {error:.1e} at {count} × {most.time} (streams × length); bound {bound:.1e}"
    return ""


def _run(
    backend: Backend, inputs: Arrays, rows: list[int], cuts: list[int], ends: list[int], positions: np.ndarray
) -> Arrays:
    """Feed `rows` from zero state in calls that stop at `cuts`, and give each output as (rows, frames, ...).

    Logits are kept at `positions`, and per-call outputs at `ends`.
    """
    manifest, slots = backend.manifest, list(reversed(range(len(rows))))
    with backend.states() as pool:
        for slot in slots:
            pool.clear(slot)
    parts: dict[str, list[np.ndarray]] = {x.name: [] for x in manifest.outputs}
    for start, stop in pairwise([0, *cuts]):
        wanted = positions[(start <= positions) & (positions < stop)] - start
        kept = wanted.size if manifest.kind == LANGUAGE_MODEL else None
        asked = wanted if kept else np.zeros(1, np.int64)
        given = {
            x.name: inputs[x.name][rows, start:stop] if x.per == "token" else inputs[x.name][rows]
            for x in manifest.inputs
        }
        outputs = backend.run(Batch(given, slots, [stop - start] * len(rows), np.tile(asked, (len(rows), 1))))
        for x in manifest.outputs:
            if x.per == "token" or stop in ends:
                part = outputs[x.name] if -1 in x.axes else outputs[x.name][:, None]
                parts[x.name].append(part[:, :kept].copy())
    return {name: np.concatenate(own, axis=1) for name, own in parts.items()}


def _error(got: np.ndarray, want: Sequence[np.ndarray]) -> float:
    """The worst relative L2 error of any window of any row. For integers, the share that differ."""
    if got.dtype.kind != "f":
        return float(np.mean(got != want))

    def power(row: np.ndarray) -> np.ndarray:
        windows = np.split(row, range(_WINDOW, len(row), _WINDOW))
        return np.array([np.square(window, dtype=np.float64).mean() for window in windows])

    noise = np.array([power(a.astype(np.float64) - b) for a, b in zip(got, want, strict=True)])
    signal = np.array([power(row) for row in want])
    ratio = noise / np.maximum(signal, max(signal.mean(), 1e-60))  # quiet windows use the mean level
    return float(np.sqrt(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf).max()))

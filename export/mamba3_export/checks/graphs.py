"""Records the PyTorch reference's results, and checks that a graph computes the same."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mamba3_export import ExportError
from mamba3_export.checks.measures import MAX_BOUND, OUTPUT_BOUND, bound, error, raised
from mamba3_export.onnx.weights import write_tensors
from mamba3_export.trace.exportable import Exportable
from mamba3_model import Mamba3
from mamba3_model.streaming.analysis import DTYPES, summary
from mamba3_model.streaming.signature import Tensors
from mamba3_model.streaming.tolerance import perturb
from mamba3_plugins.scan.shape import A_ACTIVATIONS
from mamba3_runtime.backends.ort import CPU_PROVIDERS, open_session
from mamba3_runtime.bundle.manifest import WEIGHTS

_log = logging.getLogger("mamba3_export")


class Trial(NamedTuple):
    """One call, with the reference's outputs and the error allowed in each."""

    inputs: Tensors
    outputs: Tensors
    bounds: dict[str, float]


def write_expected(source: Exportable, path: Path) -> Tensors:
    """Record the outputs for two whole rows from zero state, and return the state that they end in."""
    inputs = source.example([source.expected_time] * 2, source.expected_time)
    names, bounds = [spec.name for spec in source.manifest.outputs], {}
    call = inputs | source.run.zeros(2)
    outputs = _reference(source, call)
    rows = slice(1 if source.brief else None)
    some, results = ({name: x[rows] for name, x in tensors.items()} for tensors in (call, outputs))
    for dtype in sorted({"f32", source.manifest.dtype}):
        found = _bounds(source, some, results, dtype, OUTPUT_BOUND[dtype])
        bounds[dtype] = max(found[name] for name in names)
        if note := raised(dtype, bounds[dtype]):
            _log.warning("For verify and build, %s", note)
    del inputs["lengths"]
    write_tensors(path, inputs | {name: outputs[name].clone() for name in names}, bounds=bounds)
    return {name: outputs[f"next_{name}"] for name in source.run.state}


def make_trials(source: Exportable, state: Tensors, only_time: int | None) -> Iterator[Trial]:
    """Calls that continue from `state`, at sizes that were not traced. A step graph has `only_time`."""

    def call(lengths: list[int]) -> Tensors:
        rows = torch.arange(len(lengths)) % 2
        before = {name: x.unflatten(0, (2, -1))[rows].flatten(0, 1) for name, x in state.items()}
        return source.example(lengths, lengths[0]) | before

    longest = only_time or source.trial_time
    lengths = (longest, 1) if source.brief else (longest, 5, 0, 1, 16)  # whole, padded and empty rows
    inputs = call([min(length, longest) for length in lengths])
    outputs = _reference(source, inputs)
    dtype = "f16" if source.manifest.dtype == "f16" else "f32"
    bounds = _bounds(source, inputs, outputs, dtype, OUTPUT_BOUND["f32"])
    loosest = max(bounds, key=bounds.__getitem__)
    if note := raised(dtype, bounds[loosest]):
        graph = "a step" if only_time else "a scan"
        _log.warning("For %s, the loosest case when checking %s, %s", loosest, graph, note)
    yield Trial(inputs, outputs, bounds)

    # A frozen size has a gross effect, and these few values are noisier, so they get a wider bound.
    wider = {name: min(10 * limit, MAX_BOUND[dtype]) for name, limit in bounds.items()}
    for index, time in enumerate(sorted({only_time or time for time in source.other_times})):
        for batch in (1, 2) if index < 2 else (1,):
            try:
                results = _reference(source, given := call([time] * batch))
            except Exception:  # the module itself refuses this size
                continue
            scaled = {name: wider[name] * _shrinkage(outputs[name], x, dtype) for name, x in results.items()}
            yield Trial(given, results, scaled)


def _shrinkage(usual: Tensor, found: Tensor, dtype: str) -> float:
    """How much larger a relative error is for a result that happens to be near zero, or a flipped class."""
    if not found.is_floating_point():
        return 1 if dtype == "f32" else 1 / OUTPUT_BOUND["f32"]
    return max(1, float(usual.square().mean().sqrt() / (found.square().mean().sqrt() + 1e-30)))


def check_graph(source: Exportable, path: Path, trials: list[Trial]) -> float:
    """Run the graph as the runtime will, and return the error in the first output of the first trial."""
    session, errors, weights = None, [], np.memmap(path.with_name(WEIGHTS), mode="c")
    for inputs, outputs, bounds in trials:
        size = f"(batch, time) = {tuple(inputs[source.manifest.timed_input].shape[:2])}"
        try:
            session = session or open_session(
                path.read_bytes(), CPU_PROVIDERS, weights, prepare=not source.brief
            )
            results = session.run(list(outputs), {name: x.numpy() for name, x in inputs.items()})
        except Exception as failure:  # ONNX Runtime's errors share no narrower base class
            named = (source.origins.get(word) for word in re.findall(r"\w+", str(failure)))
            origin = next((f". That node comes from {line}" for line in named if line), "")
            reason = f"ONNX Runtime can't run {path.name} at {size}: {summary(failure)}{origin}"
            raise ExportError(f"no bundle was written: {reason}") from None
        got = dict(zip(outputs, map(torch.from_numpy, results), strict=True))
        for name, found in _errors(source, got, outputs).items():
            errors.append(found)
            if found > bounds[name]:
                advice = "try bf16 or f32, or " * (source.manifest.dtype == "f16")
                advice += "export without reusing graphs, or " * (not source.origins)  # nothing was traced
                raise ExportError(
                    f"no bundle was written: {path.name} differs from the PyTorch model in {name} at {size} "
                    f"(error {found:.1e}, bound {bounds[name]:.1e}): {advice}look for an operation that "
                    "PyTorch exports for one size only; if there is none, please report this"
                )
    return errors[0]


def _errors(source: Exportable, got: Tensors, want: Tensors) -> dict[str, float]:
    got, want = source.run.comparable(got), source.run.comparable(want)
    return {name: error(got[name].numpy(), x.numpy()) for name, x in want.items()}


def _reference(source: Exportable, inputs: Tensors) -> Tensors:
    outputs = source.run(inputs)
    for name, value in outputs.items():
        if not value.isfinite().all():
            raise ExportError(f"the model itself gives NaN or infinity in {name}: check its weights")
    return outputs


def _bounds(
    source: Exportable, inputs: Tensors, exact: Tensors, dtype: str, least: float
) -> dict[str, float]:
    moved, faults = _errors(source, _with_rounding(source, inputs, dtype), exact), {}
    names = [spec.name for spec in source.manifest.outputs]
    if any(4 * moved[name] > least for name in names):
        faults = _errors(source, _with_wrong_a(source, inputs), {name: exact[name] for name in names})
    return {name: bound(dtype, least, moved[name], faults.get(name, math.inf)) for name in exact}


def _with_wrong_a(source: Exportable, inputs: Tensors) -> Tensors:
    """The results under the other form of A, which is the mildest real fault that we know."""
    with ExitStack() as restore:
        for layer in (layer for layer in source.module.modules() if isinstance(layer, Mamba3)):
            restore.callback(setattr, layer, "shape", layer.shape)
            other = next(form for form in A_ACTIVATIONS if form != layer.shape.a_activation)
            layer.shape = dataclasses.replace(layer.shape, a_activation=other)
        return source.run(inputs)


def _with_rounding(source: Exportable, inputs: Tensors, dtype: str) -> Tensors:
    """The results when every linear layer rounds its input and output as it would in `dtype`."""
    generator = torch.Generator().manual_seed(3)

    def rounded(x: Tensor) -> Tensor:
        return perturb(x, generator) if dtype == "f32" else x.to(DTYPES[dtype]).float()

    class Rounding(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            if func is nn.functional.linear and args:
                return rounded(func(rounded(args[0]), *args[1:], **kwargs or {}))
            return func(*args, **kwargs or {})

    with Rounding():
        results = source.run(inputs)
    if not all(value.isfinite().all() for value in results.values()):
        raise ExportError(f"the model's activations overflow {dtype}: export it as bf16 or f32")
    return results

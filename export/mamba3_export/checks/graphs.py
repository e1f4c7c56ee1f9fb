"""What the reference computes, and whether a graph computes the same."""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mamba3_export import ExportError
from mamba3_export.checks.measures import OUTPUT_BOUND, bound, error, raised
from mamba3_export.onnx.weights import write_tensors
from mamba3_export.trace.exportable import DTYPES, Subject, Tensors
from mamba3_model import Mamba3
from mamba3_plugins.scan.shape import A_ACTIVATIONS
from mamba3_runtime.backends.ort import open_session

_FLOAT32_NOISE = 5e-7  # relative; what summing in another order does to a product or an angle
_log = logging.getLogger("mamba3_export")


@dataclass(frozen=True)
class Trial:
    """One call, with the reference's outputs and the error allowed in each."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    bounds: dict[str, float]


def write_expected(subject: Subject, path: Path) -> Tensors:
    """Record the outputs for whole rows from zero state, and return the state that they end in."""
    manifest, time = subject.manifest, subject.expected_time
    inputs = subject.example([time] * 2, time, torch.Generator().manual_seed(1))
    call = inputs | subject.zero_state(2)
    outputs = _reference(subject, call)
    names = [spec.name for spec in manifest.outputs]
    bounds = {}
    for dtype in sorted({"f32", manifest.dtype}):
        found = _bounds(subject, call, outputs, dtype, OUTPUT_BOUND[dtype])
        bounds[dtype] = max(found[name] for name in names)
        if note := raised(dtype, bounds[dtype]):
            _log.warning("For verify and build, %s", note)
    del inputs["lengths"]
    write_tensors(path, inputs | {name: outputs[name] for name in names}, bounds=bounds)
    return {name: outputs[f"next_{name}"] for name in manifest.state}


def make_trial(subject: Subject, state: Tensors, time: int | None) -> Trial:
    """Five rows, which no trace has, from `state`: whole, padded and empty ones, over more than one chunk."""
    longest = time or subject.trial_time
    lengths = [min(length, longest) for length in (longest, 5, 0, 1, 16)]
    inputs = subject.example(lengths, max(lengths), torch.Generator().manual_seed(2))
    inputs |= {name: x.unflatten(0, (2, -1))[[0, 1, 0, 1, 0]].flatten(0, 1) for name, x in state.items()}
    outputs = _reference(subject, inputs)
    dtype = "f16" if subject.manifest.dtype == "f16" else "f32"
    bounds = _bounds(subject, inputs, outputs, dtype, OUTPUT_BOUND["f32"])
    loosest = max(bounds, key=bounds.__getitem__)
    if note := raised(dtype, bounds[loosest]):
        _log.warning(
            "For %s, the loosest case when checking %s, %s", loosest, "a step" if time else "a scan", note
        )
    return Trial(
        {k: x.numpy() for k, x in inputs.items()}, {k: x.numpy() for k, x in outputs.items()}, bounds
    )


def check_graph(path: Path, trial: Trial) -> float:
    """Run the graph as the runtime will, and return the error in its first output."""
    try:
        results = open_session(path, ["CPUExecutionProvider"]).run(list(trial.outputs), trial.inputs)
    except Exception as failure:  # ONNX Runtime's errors share no narrower base class
        reason = " ".join(str(failure).split())
        raise ExportError(f"ONNX Runtime can't run {path.name}, so no bundle was written: {reason}") from None
    errors = {
        name: error(name, got, want) for (name, want), got in zip(trial.outputs.items(), results, strict=True)
    }
    for name, found in errors.items():
        if found > trial.bounds[name]:
            raise ExportError(
                f"{path.name} differs from the PyTorch model in {name} (error {found:.1e}, bound "
                f"{trial.bounds[name]:.1e}), so no bundle was written: if the dtype is f16, try bf16 or f32; "
                "otherwise please report this"
            )
    return next(iter(errors.values()))


@torch.no_grad()
def _reference(subject: Subject, inputs: Tensors) -> Tensors:
    outputs = subject(inputs)
    for name, value in outputs.items():
        if not value.isfinite().all():
            raise ExportError(f"the model itself gives NaN or infinity in {name}: check its weights")
    return outputs


def _bounds(subject: Subject, inputs: Tensors, exact: Tensors, dtype: str, least: float) -> dict[str, float]:
    moved = _rounding(subject, inputs, exact, dtype)
    names = [spec.name for spec in subject.manifest.outputs]
    faults = _other_a(subject, inputs, exact, names) if any(4 * moved[name] > least for name in names) else {}
    return {name: bound(dtype, least, moved[name], faults.get(name, math.inf)) for name in exact}


@torch.no_grad()
def _other_a(subject: Subject, inputs: Tensors, exact: Tensors, names: list[str]) -> dict[str, float]:
    """How far the outputs move under the wrong form of A, the mildest real fault that we know."""
    shapes = {layer: layer.shape for layer in subject.modules() if isinstance(layer, Mamba3)}
    try:
        for layer, shape in shapes.items():
            other = next(form for form in A_ACTIVATIONS if form != shape.a_activation)
            layer.shape = dataclasses.replace(shape, a_activation=other)
        wrong = subject(inputs)
    finally:
        for layer, shape in shapes.items():
            layer.shape = shape
    return {name: error(name, wrong[name].numpy(), exact[name].numpy()) for name in names}


@torch.no_grad()
def _rounding(subject: Subject, inputs: Tensors, exact: Tensors, dtype: str) -> dict[str, float]:
    """How far each output moves when every linear layer rounds as it would in `dtype`."""
    generator = torch.Generator().manual_seed(3)

    def blur(x: Tensor) -> Tensor:
        if dtype == "f32":
            return x * (1 + _FLOAT32_NOISE * torch.randn(x.shape, generator=generator))
        return x.to(DTYPES[dtype]).float()

    linears = [module for module in subject.modules() if isinstance(module, nn.Linear)]
    hooks = [module.register_forward_pre_hook(lambda _, args: blur(args[0])) for module in linears]
    hooks += [module.register_forward_hook(lambda _, args, out: blur(out)) for module in linears]
    try:
        rounded = subject(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not all(value.isfinite().all() for value in rounded.values()):
        raise ExportError(f"the model's activations overflow {dtype}: export it as bf16 or f32")
    return {name: error(name, rounded[name].numpy(), want.numpy()) for name, want in exact.items()}

"""Tracing a model once: a float32 graph where each layer's scan is one node, and weights hold no data."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import warnings
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18, optimizer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mamba3_export import ExportError
from mamba3_export.trace.exportable import Subject
from mamba3_export.trace.size_guards import nothing_frozen
from mamba3_model import LayerState, Mamba3
from mamba3_model.streaming.carried_state import Use

op: Any = opset18  # its annotations describe run-time tensors, not the symbolic ones of a trace
OPSET = 18
DOMAIN = "mamba3"
# Inputs: in_proj's output, lengths, the four state parts, the small parameters. Outputs: the result and the
# next state. Attributes: `layer`, an index into the manifest's layers or FRESH, its `shape` as JSON, and its
# `steps` a frame.
LAYER = "Layer"
FRESH = -1
_END = "end:"  # before an input's or output's name while tracing, as the tracer may use the same itself


def trace(subject: Subject) -> ir.Model:
    """Weights come back as initializers without a value, under the names that they are stored by."""
    manifest = subject.manifest
    # Sizes that are neither 0, 1 nor equal, or the tracer would take them for constants or for one another.
    time, axes = subject.trace_time, subject.axes()
    inputs = subject.example([time] * 3, time, torch.Generator().manual_seed(0)) | subject.zero_state(3)
    outputs = [spec.name for spec in manifest.outputs] + [f"next_{name}" for name in manifest.state]
    dynamic = {name: dict.fromkeys(range(len(axes[name])), torch.export.Dim.DYNAMIC) for name in inputs}
    try:
        with _opaque_layers(subject), nothing_frozen(subject), _AngleByAtan2(), _quiet(), torch.no_grad():
            program = torch.onnx.export(
                subject,
                (),
                kwargs={"inputs": inputs},
                dynamic_shapes={"inputs": dynamic},
                input_names=[_END + name for name in inputs],
                output_names=[_END + name for name in outputs],
                custom_translation_table=_TRANSLATIONS,
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"PyTorch could not trace the model: {reason}") from error
    assert program is not None
    model = program.model
    _tidy(model, _detach_weights(model.graph, subject))
    _name_ends(model.graph, axes)
    _name_axes(model.graph, axes)
    return model


@contextmanager
def _opaque_layers(subject: Subject) -> Iterator[None]:
    real, subject.scan = subject.scan, _opaque_scan
    try:
        yield
    finally:
        subject.scan = real


def _opaque_scan(
    use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any
) -> tuple[Tensor, LayerState]:
    if use.index is None:
        state = LayerState.zeros(layer.shape, proj.shape[0])
        lengths = torch.full(proj.shape[:1], proj.shape[1], dtype=torch.int32)
    shape = json.dumps(dataclasses.asdict(layer.shape))
    y, *after = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{LAYER}",
        [proj, lengths, *state, *layer.scan_parameters().values()],
        {"layer": FRESH if use.index is None else use.index, "shape": shape, "steps": use.steps},
        dtypes=[torch.float32] * 5,
        shapes=[(*proj.shape[:2], layer.shape.inner), *(part.shape for part in state)],
        version=1,
    )
    return y, LayerState(*after)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, which nobody who calls us can act on."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        log.setLevel(level)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """A Gemm reads the weight as it is stored. The default translation transposes it first."""
    rows, columns = weight.shape
    y = op.Gemm(op.Reshape(x, op.Constant(value_ints=[-1, columns])), weight, bias, transB=1)
    return op.Reshape(y, op.Concat(op.Shape(x, end=-1), op.Constant(value_ints=[rows]), axis=0), allowzero=1)


def _rms_norm(x: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    """In the form that ONNX Runtime and TensorRT fuse."""
    axes = op.Constant(value_ints=list(range(-len(normalized_shape), 0)))
    mean = op.ReduceMean(op.Pow(x, op.Constant(value_float=2.0)), axes)
    floor = op.Constant(value_float=torch.finfo(torch.float32).eps if eps is None else eps)
    y = op.Div(x, op.Sqrt(op.Add(mean, floor)))
    return y if weight is None else op.Mul(y, weight)


def _atan2(y: Any, x: Any) -> Any:
    """The default translation is off by pi or 2 pi where either is zero, and turns NaN into zero."""
    zero, one, pi = (op.Cast(op.Constant(value_float=c), to=y.dtype) for c in (0.0, 1.0, math.pi))

    def negative(value: Any) -> Any:  # true of -0 too, whose reciprocal is -infinity
        return op.Or(op.Less(value, zero), op.Less(op.Div(one, value), zero))

    rise, run = op.Abs(y), op.Abs(x)
    angle = op.Atan(op.Where(op.Equal(rise, run), op.Sign(rise), op.Div(rise, run)))  # no 0/0 or inf/inf
    angle = op.Where(negative(x), op.Sub(pi, angle), angle)
    return op.Where(negative(y), op.Neg(angle), angle)


class _AngleByAtan2(TorchFunctionMode):
    """A complex angle's translation has the same fault, and the table takes none for complex inputs."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if (
            func in (torch.angle, torch.Tensor.angle)
            and (z := (*args, *(kwargs or {}).values())[0]).is_complex()
        ):
            parts = torch.view_as_real(z)
            return torch.atan2(parts[..., 1], parts[..., 0])
        return func(*args, **kwargs or {})


_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.atan2.default: _atan2,
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.rms_norm.default: _rms_norm,
}


def _detach_weights(graph: ir.Graph, subject: Subject) -> list[ir.Value]:
    """Take the weights out of the graph, one value for each stored tensor however many names it has."""
    tensors = subject.module.state_dict(keep_vars=True)
    stored_name = {id(tensors[name]): name for name in subject.weights}
    weights: dict[str, ir.Value] = {}
    for alias, tensor in tensors.items():
        if (
            id(tensor) in stored_name
            and (value := graph.initializers.pop(f"module.{alias}", None)) is not None
        ):
            name = stored_name[id(tensor)]
            if name not in weights:
                weights[name] = ir.val(name, value.dtype, value.shape)
            value.replace_all_uses_with(weights[name])
    return list(weights.values())


def _tidy(model: ir.Model, weights: list[ir.Value]) -> None:
    """Optimise while the weights pose as inputs, so that none is folded, transposed or merged."""
    graph = model.graph
    graph.inputs.extend(weights)
    optimizer.inline(model)
    optimizer.fold_constants(model)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.ClearMetadataAndDocStringPass(),  # stack traces, with this machine's paths
    )(model)
    for weight in weights:
        graph.inputs.remove(weight)
        graph.initializers.add(weight)


def _name_ends(graph: ir.Graph, names: Container[str]) -> None:
    for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        if value.name in names:
            value.name = f"{value.name}:inner"
    for value in (*graph.inputs, *graph.outputs):
        value.name = str(value.name).removeprefix(_END)


def _name_axes(graph: ir.Graph, axes: dict[str, list[str]]) -> None:
    """Name the axes of inputs and outputs, and drop the tracer's notes on every other value."""
    ends = {*graph.inputs, *graph.outputs}
    for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        value.metadata_props.clear()
        if value in ends and value.shape is not None:
            free = axes[str(value.name)]
            value.shape = ir.Shape(
                [*free, *(d if isinstance(d, int) else None for d in value.shape[len(free) :])]
            )
        elif value.producer() is not None:
            value.shape = value.type = None

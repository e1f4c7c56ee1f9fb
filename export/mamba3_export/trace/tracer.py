"""Traces a model once, to a float32 graph in which each layer's scan is one node and weights hold no data."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from mamba3_export import ExportError
from mamba3_export.trace.exportable import Exportable
from mamba3_export.trace.size_guards import SizeGuards, TraceAgain, Untraceable
from mamba3_export.trace.translations import OPSET, TRANSLATIONS, Rewrites
from mamba3_model import Mamba3
from mamba3_model.ops.onnx_export import has_translation
from mamba3_model.ops.scan import scan_operator
from mamba3_model.streaming.analysis import summary
from mamba3_model.streaming.carried_state import Use
from mamba3_model.streaming.signature import Tensors

_END = "end:"  # before an input's or output's name while tracing, as the tracer may use the same itself


def trace(source: Exportable) -> ir.Model:
    """Weights come back as initializers without a value, under the names that they are stored by."""
    # Sizes that are neither 0, 1 nor equal, or the tracer would take them for constants or for one another.
    time, axes = source.trace_time, source.axes()
    inputs = source.example([time] * 3, time) | source.run.zeros(3)
    outputs = [spec.name for spec in source.manifest.outputs] + [f"next_{name}" for name in source.run.state]
    dynamic = {name: dict.fromkeys(range(len(axes[name])), torch.export.Dim.DYNAMIC) for name in inputs}
    guards = SizeGuards(axes)
    export = partial(
        torch.onnx.export,
        _Traced(source, guards).eval(),
        kwargs={"inputs": inputs},
        dynamic_shapes={"inputs": dynamic},
        input_names=[_END + name for name in inputs],
        output_names=[_END + name for name in outputs],
        custom_translation_table=TRANSLATIONS,
        opset_version=OPSET,
    )
    program: Any = None
    try:
        while program is None:
            with _exporting(), suppress(TraceAgain):
                program = export(dynamo=True, optimize=False, verbose=False)
    except Untraceable as error:
        raise ExportError(f"no bundle was written: {error}") from error.__context__
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(
            f"no bundle was written: PyTorch can't export the model: {_causes(error)}"
        ) from error
    if source.other_times:
        source.other_times += guards.boundaries
    model = program.model
    stacks = {node.name: node.metadata_props.get("pkg.torch.onnx.stack_trace", "") for node in model.graph}
    source.origins = {
        str(name): " ".join(text.rpartition("File")[2].split()) for name, text in stacks.items()
    }
    _optimize(model, _detach_weights(model.graph, source))
    _name_inputs_and_outputs(model.graph, axes)
    return model


class _Traced(nn.Module):
    def __init__(self, source: Exportable, guards: SizeGuards) -> None:
        super().__init__()
        self.module, self._run, self._guards = source.module, source.run, guards

    def forward(self, inputs: Tensors) -> Tensors:
        with Rewrites():
            results = self._guards.run(lambda: self._run(inputs, _operator), inputs)
        return {name: x.clone() for name, x in results.items()}  # two names may share one tensor


def _operator(use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
    if state is None:  # the lowerings always read both
        state = [proj.new_zeros(proj.shape[0], *spec.shape) for spec in layer.state_spec]
        lengths = torch.full(proj.shape[:1], proj.shape[1], dtype=torch.int32)
    return scan_operator(proj, layer.scan_parameters(), layer.shape, state, lengths)


def _causes(error: BaseException) -> str:
    """The exporter's own message is general advice. What went wrong is in the exceptions behind it."""
    first = last = error.__cause__ or error
    while last.__cause__:
        last = last.__cause__
    return summary(first) if first is last else f"{summary(first)}; {summary(last)}"


@contextmanager
def _exporting() -> Iterator[None]:
    """Allow the scan operator, and hide the exporter's warnings about its own internals."""
    log = logging.getLogger("torch.onnx")
    with warnings.catch_warnings(), ExitStack() as restore:
        restore.callback(has_translation.reset, has_translation.set(True))
        restore.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
        yield


def _detach_weights(graph: ir.Graph, source: Exportable) -> list[ir.Value]:
    """Take the weights out of the graph, one value for each stored tensor however many names it has."""
    tensors = source.module.state_dict(keep_vars=True)
    stored_name = {id(tensors[name]): name for name in source.weight_names}
    weights: dict[str, ir.Value] = {}
    for alias, tensor in tensors.items():
        if (name := stored_name.get(id(tensor))) and (
            value := graph.initializers.pop(f"module.{alias}", None)
        ):
            value.replace_all_uses_with(weights.setdefault(name, ir.val(name, value.dtype, value.shape)))
    return list(weights.values())


def _optimize(model: ir.Model, weights: list[ir.Value]) -> None:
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


def _name_inputs_and_outputs(graph: ir.Graph, axes: dict[str, list[str]]) -> None:
    """Give them and their axes their final names, and drop the tracer's notes on every other value."""
    ends = {*graph.inputs, *graph.outputs}
    for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        value.metadata_props.clear()
        if value.name in axes:
            value.name = f"{value.name}:inner"
        if value not in ends and value.producer() is not None:
            value.shape = value.type = None
    for value in ends:
        value.metadata_props.clear()
        value.name = name = str(value.name).removeprefix(_END)
        if value.shape is not None:
            fixed = (size if isinstance(size, int) else None for size in value.shape[len(axes[name]) :])
            value.shape = ir.Shape([*axes[name], *fixed])

"""Makes each of a bundle's graphs from the one trace, by binding the weights and lowering the layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter

from mamba3_export.onnx import quantized, scan
from mamba3_export.onnx.builder import Builder, Value
from mamba3_export.tensorrt import plugins
from mamba3_export.trace.exportable import Exportable
from mamba3_export.trace.translations import DOMAIN, LAYER
from mamba3_runtime.bundle.manifest import GRAPH, PLUGIN_GRAPH, STEP_GRAPH

_FLOAT = ir.DataType.FLOAT
_NARROW = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_IR_VERSION = 10  # the newest that TensorRT 10.3 knows
Lowering = Callable[[Builder, scan.Operands], tuple[Value, scan.State]]


@dataclass(frozen=True)
class Recipe:
    """How one graph differs from the others."""

    lower: Lowering | None  # None for plugin nodes
    time: int | None = None  # the one length that it takes, if it doesn't take all
    # Weights of these types are multiplied as they are, and others as float32. No CPU kernel takes bf16.
    multiplies: tuple[ir.DataType, ...] = (ir.DataType.FLOAT16,)


RECIPES = {
    GRAPH: Recipe(scan.chunked),
    STEP_GRAPH: Recipe(scan.step, time=1),
    PLUGIN_GRAPH: Recipe(None, multiplies=_NARROW),
}


def write_graph(
    path: Path, traced: ir.Model, recipe: Recipe, source: Exportable, weights: Mapping[str, ir.ExternalTensor]
) -> None:
    model = traced.clone()
    graph, manifest = model.graph, source.manifest
    if manifest.quantization:
        version_converter.convert_version(model, quantized.OPSET)
    for name, packing in manifest.packings.items():
        quantized.lower(graph, name, packing)
    for name, stored in weights.items():
        if weight := graph.initializers.get(name):
            weight.const_value, weight.dtype = stored, stored.dtype
            if stored.dtype in _NARROW:
                _widen(weight, recipe)
    if recipe.lower is None:
        quantized.dequantize_products(model, recipe.multiplies)
    for_plugins = {}
    for count, node in enumerate([node for node in graph if (node.domain, node.op_type) == (DOMAIN, LAYER)]):
        # A layer that carries state reads it from the graph's inputs, and any other from zeros.
        use, _ = source.run.state.get(str(scan.Operands.of(node).state[0].name), (None, None))
        if use is None or use.index is None:  # along any axis, and with no slot for a plugin to work in
            _lower(node, scan.chunked, f"fresh.{count}")
        elif recipe.lower is None:
            for_plugins[node] = use
        else:
            _lower(node, recipe.lower if use.steps == 1 else scan.chunked, manifest.layers[use.index].name)
    if for_plugins:
        plugins.lower(graph, for_plugins, manifest)
    if recipe.time is not None:
        for value in (*graph.inputs, *graph.outputs):
            value.shape = ir.Shape([recipe.time if axis == "time" else axis for axis in value.shape or ()])
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.RemoveUnusedOpsetsPass())(model)
    graph.name, model.ir_version, model.producer_name = path.stem, _IR_VERSION, "mamba3-runtime"
    model.producer_version = None
    onnx.save(ir.to_proto(model), path)


def _widen(weight: Value, recipe: Recipe) -> None:
    """Fit a 16-bit weight into the float32 graph. Only matrix products ever run in 16 bits."""
    for index, (node, position) in enumerate(list(weight.uses())):
        g = Builder(f"{weight.name}/{index}")
        attributes = dict(node.attributes)
        if (node.op_type, position) == ("Gather", 0):  # widen the rows that were picked, not the table
            g.replace(node, [g.Cast(g.Gather(*node.inputs, **attributes), to=_FLOAT)])
        elif (node.op_type, position) == ("Gemm", 1) and weight.dtype in recipe.multiplies:
            x, _, *bias = node.inputs
            y = g.Cast(g.Gemm(g.Cast(x, to=weight.dtype), weight, **attributes), to=_FLOAT)
            g.replace(node, [g.Add(y, *bias) if bias and bias[0] is not None else y])
        else:
            node.replace_input_with(position, g.Cast(weight, to=_FLOAT))
            g.insert_before(node)


def _lower(node: ir.Node, lower: Lowering, name: str) -> None:
    g = Builder(name)
    out, state = lower(g, scan.Operands.of(node))
    g.replace(node, [out, *state])

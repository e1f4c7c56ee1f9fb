"""Layer nodes as TensorRT plugin nodes. State leaves the graph, and `slots` and `pools` say where it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from mamba3_export.onnx.builder import Builder, Value
from mamba3_plugins.tensorrt.fields import FIELD, NAME, NAMESPACE, POOL_WORDS, VERSION, Layer
from mamba3_runtime.bundle.manifest import Manifest

_TYPES = {"f32": ir.DataType.FLOAT, "f16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def lower(graph: ir.Graph, nodes: Sequence[ir.Node], manifest: Manifest) -> None:
    slots = ir.val("slots", ir.DataType.INT32, ["batch"])
    pools = ir.val("pools", ir.DataType.INT64, [len(manifest.layers), POOL_WORDS])
    for value in [
        value for value in graph.outputs if str(value.name).removeprefix("next_") in manifest.state
    ]:
        graph.outputs.remove(value)
    for node in nodes:
        _replace(node, manifest, slots, pools)
    for value in [value for value in graph.inputs if value.name in manifest.state]:
        graph.inputs.remove(value)
    graph.inputs.extend([slots, pools])
    graph.opset_imports[NAMESPACE] = int(VERSION)
    if manifest.dtype != "f32":
        _drop_round_trips(graph, _TYPES[manifest.dtype])


def _replace(node: ir.Node, manifest: Manifest, slots: Value, pools: Value) -> None:
    index, graph, own = node.attributes["layer"].as_int(), node.graph, _TYPES[manifest.dtype]
    assert graph is not None
    layer, (proj, lengths, *rest) = manifest.layers[index], node.inputs
    assert layer.shape is not None  # only Mamba-3 layers become plugin nodes
    g = Builder(layer.name)
    params = g.Concat(*(g.Reshape(value, [-1]) for value in rest[4:]), axis=0)  # TensorRT folds this
    attributes: dict[str, Any] = {FIELD: Layer(layer.shape, manifest.dtype, index).encode()}
    attributes |= {"plugin_version": VERSION, "plugin_namespace": NAMESPACE}
    if layer.rows > 1:  # a stream's rows lie together in the pool, and a negative slot stays negative
        first = g.Mul(g.Reshape(g.Cast(slots, to=ir.DataType.INT64), [-1, 1]), layer.rows)
        slots = g.Cast(g.Reshape(g.Add(first, list(range(layer.rows))), [-1]), to=ir.DataType.INT32)
    narrow = own != ir.DataType.FLOAT
    out = g.node(NAME, g.Cast(proj, to=own) if narrow else proj, params, slots, lengths, pools, **attributes)
    out.producer().domain, out.dtype = NAMESPACE, own
    time = "time" if node.attributes["steps"].as_int() == 1 else None
    out.shape = ir.Shape(["batch" if layer.rows == 1 else None, time, layer.shape.inner])
    node.outputs[0].replace_all_uses_with(g.Cast(out, to=ir.DataType.FLOAT) if narrow else out)
    g.insert_before(node)
    graph.remove(node, safe=True)


def _drop_round_trips(graph: ir.Graph, narrow: ir.DataType) -> None:
    """Between a matrix product and a plugin, widening and narrowing again would be two needless copies."""

    def before_widening(value: Value | None) -> Value | None:
        cast = value.producer() if value else None
        source = cast.inputs[0] if cast and cast.op_type == "Cast" else None
        maker = source.producer() if source else None
        return source if maker and maker.op_type in ("Gemm", NAME) else None

    for node in list(graph):
        first = node.inputs[0] if node.inputs else None
        if node.op_type == "Shape" and (source := before_widening(first)):
            node.replace_input_with(0, source)
        elif node.op_type == "Cast" and node.attributes["to"].as_int() == narrow:
            reshape = first.producer() if first else None
            if reshape and reshape.op_type == "Reshape" and (source := before_widening(reshape.inputs[0])):
                g = Builder(f"{node.name}/direct")
                g.replace(node, [g.Reshape(source, reshape.inputs[1], **reshape.attributes)])

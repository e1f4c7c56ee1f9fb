"""Layer nodes as TensorRT plugin nodes. Their state leaves the graph for `slots` and `pools`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from mamba3_export.onnx.builder import Builder, Value
from mamba3_export.onnx.scan import Operands
from mamba3_export.onnx.weights import ONNX_TYPES
from mamba3_model.streaming.carried_state import Use
from mamba3_plugins.tensorrt.fields import FIELD, NAME, NAMESPACE, POOL_WORDS, VERSION, Layer
from mamba3_runtime.bundle.manifest import Manifest


def lower(graph: ir.Graph, nodes: Mapping[ir.Node, Use], manifest: Manifest) -> None:
    slots = ir.val("slots", ir.DataType.INT32, ["batch"])
    pools = ir.val("pools", ir.DataType.INT64, [len(nodes), POOL_WORDS])
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    in_place = [name for name in manifest.state if manifest.layers[int(name.split(".")[1])].shape]
    for name in in_place:
        graph.outputs.remove(ends[f"next_{name}"])
    for node, use in nodes.items():
        _replace(node, use, manifest, slots, pools)
    for name in in_place:
        graph.inputs.remove(ends[name])
    graph.inputs.extend([slots, pools])
    graph.opset_imports[NAMESPACE] = int(VERSION)
    if manifest.dtype != "f32":
        _drop_round_trips(graph, ONNX_TYPES[manifest.dtype])


def _replace(node: ir.Node, use: Use, manifest: Manifest, slots: Value, pools: Value) -> None:
    graph, own = node.graph, ONNX_TYPES[manifest.dtype]
    assert graph is not None and use.index is not None
    shape, proj, lengths, _, named = Operands.of(node)
    g = Builder(manifest.layers[use.index].name)
    params = g.Concat(*(g.Reshape(value, [-1]) for value in named.values()), axis=0)  # TensorRT folds this
    attributes: dict[str, Any] = {FIELD: Layer(shape, manifest.dtype, use.index).encode()}
    attributes |= {"plugin_version": VERSION, "plugin_namespace": NAMESPACE}
    if use.rows > 1:  # a stream's rows lie together in the pool, and a negative slot stays negative
        first = g.Mul(g.Reshape(g.Cast(slots, to=ir.DataType.INT64), [-1, 1]), use.rows)
        slots = g.Cast(g.Reshape(g.Add(first, list(range(use.rows))), [-1]), to=ir.DataType.INT32)
    narrow = own != ir.DataType.FLOAT
    out = g.node(NAME, g.Cast(proj, to=own) if narrow else proj, params, slots, lengths, pools, **attributes)
    out.producer().domain, out.dtype = NAMESPACE, own
    out.shape = ir.Shape(
        ["batch" if use.rows == 1 else None, "time" if use.steps == 1 else None, shape.inner]
    )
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

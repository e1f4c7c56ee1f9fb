"""Adapting model.plugin.onnx to hosts that own the state."""

import dataclasses
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mamba3_export.onnx.builder import Builder
from mamba3_plugins.tensorrt.fields import FIELD, NAME, Layer
from mamba3_runtime.bundle.manifest import Manifest


def expose_state(path: Path, manifest: Manifest) -> None:
    """Rewrite a graph in place, so that it has model.onnx's inputs and outputs and no `slots` or `pools`."""
    model = ir.load(path)
    graph, pooled = model.graph, [(index, x) for index, x in enumerate(manifest.layers) if x.shape]
    for node in [node for node in graph if node.op_type == NAME]:
        layer = Layer.decode(node.attributes[FIELD].as_string().encode())
        assert layer.pool is not None
        (index, spec), (proj, params, _, lengths, _) = pooled[layer.pool], node.inputs
        rows = "batch" if spec.rows == 1 else None
        state = [
            ir.val(f"state.{index}.{part}", ir.DataType.FLOAT, ir.Shape([rows, *size]))
            for part, size in layer.shape.state.items()
        ]
        g = Builder(f"{node.name}/state")
        attributes = {**node.attributes, FIELD: dataclasses.replace(layer, pool=None).encode()}
        out, *after = g.node(NAME, proj, params, lengths, *state, outputs=1 + len(state), **attributes)
        out.producer().domain = node.domain
        g.replace(node, [out])
        for given, result in zip(state, after, strict=True):
            result.name, result.type, result.shape = f"next_{given.name}", given.type, given.shape
        graph.inputs.extend(state)
        graph.outputs.extend(after)
    RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if value.name in ("slots", "pools") and not value.uses()]:
        graph.inputs.remove(value)
    ir.save(model, path)

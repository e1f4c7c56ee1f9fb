"""Adapting model.onnx to TensorRT-RTX."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mamba3_export.onnx.builder import Builder


def multiply_in_bf16(path: Path) -> None:
    """Rewrite a graph in place, so that matrix products take their bf16 weights as they are stored.

    model.onnx casts them to float32 for the CPU's sake, and RTX would store and multiply the wide copies.
    """
    model = ir.load(path)
    for node in [node for node in model.graph if node.op_type == "Gemm"]:
        x, wide, *bias = node.inputs
        cast = wide.producer() if wide else None
        weight = cast.inputs[0] if cast and cast.op_type == "Cast" else None
        if weight and weight.is_initializer() and weight.dtype == ir.DataType.BFLOAT16:
            g = Builder(f"{node.outputs[0].name}/bf16")
            y = g.Cast(g.Gemm(g.Cast(x, to=weight.dtype), weight, **node.attributes), to=ir.DataType.FLOAT)
            g.replace(node, [g.Add(y, *bias) if bias and bias[0] is not None else y])
    RemoveUnusedNodesPass()(model)
    ir.save(model, path)

"""Quantised matrices in ONNX graphs, as MatMulNBits or as DequantizeLinear. It needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from mamba3_export.onnx.builder import Builder, Value
from mamba3_plugins.quantized import CODES, SCALES, TAIL, Packing

PRODUCT, MICROSOFT = "MatMulNBits", "com.microsoft"
OPSET = 21  # the first with 4-bit types and scales by block
_FLOAT = ir.DataType.FLOAT
_UNSIGNED = {4: ir.DataType.UINT4, 8: ir.DataType.UINT8}


def readers(weight: Value) -> set[str]:
    """How a traced graph reads a weight: "product" for a linear layer, "rows" for a lookup, or "other"."""

    def kind(node: ir.Node, position: int) -> str:
        options = {name: attribute.value for name, attribute in node.attributes.items()}
        if (node.op_type, position, options.get("transB")) == ("Gemm", 1, 1):
            plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
            return "product" if plain else "other"
        return "rows" if (node.op_type, position, options.get("axis", 0)) == ("Gather", 0, 0) else "other"

    return {kind(*use) if use.node.graph is weight.graph else "other" for use in weight.uses()}


def lower(graph: ir.Graph, name: str, packing: Packing) -> None:
    """Make the readers of the matrix `name` read its stored tensors, which have no value yet."""
    weight = graph.initializers.pop(name)
    parts = {part: ir.val(f"{name}.{part}", _FLOAT, ir.Shape(size)) for part, size in packing.shapes.items()}
    for part in parts.values():
        graph.initializers.add(part)
    for index, (node, _) in enumerate(list(weight.uses())):
        g = Builder(f"{name}/packed_{index}")
        if node.op_type == "Gemm":
            x, _, *bias = node.inputs
            g.replace(node, [_multiply(g, packing, parts, x, *bias)])
            graph.opset_imports[MICROSOFT] = 1
        else:
            g.replace(node, [_look_up(g, packing, parts, node.inputs[1])])


def _multiply(g: Builder, packing: Packing, parts: Mapping[str, Value], x: Any, bias: Any = None) -> Value:
    sizes = {"N": packing.rows - packing.tail, "K": packing.columns, "block_size": packing.block}
    # Level 1 multiplies in float32. Level 4 would round the activations to 8 bits too.
    y = g.node(PRODUCT, x, parts[CODES], parts[SCALES], bits=packing.bits, accuracy_level=1, **sizes)
    y.producer().domain = MICROSOFT
    if packing.tail:
        y = g.Concat(y, g.Gemm(x, parts[TAIL], transB=1), axis=1)
    return y if bias is None else g.Add(y, bias)


def _look_up(g: Builder, packing: Packing, parts: Mapping[str, Value], ids: Any) -> Value:
    """Only the rows that were picked are widened. A table has 8 bits and no tail."""
    flat, width = g.Reshape(ids, [-1]), packing.blocks * packing.block
    steps = g.Sub(g.Cast(g.Gather(parts[CODES], flat), to=_FLOAT), float(packing.zero))
    scales = g.Reshape(g.Gather(parts[SCALES], flat), [-1, 1])
    rows = g.Reshape(g.Mul(g.Reshape(steps, [-1, packing.block]), scales), [-1, width])
    if width > packing.columns:
        rows = g.Slice(rows, [0], [packing.columns], [1])
    return g.Reshape(rows, g.dims(g.Shape(ids), packing.columns), allowzero=1)


def dequantize_products(model: ir.Model, multiplies: tuple[ir.DataType, ...]) -> None:
    """Replace each MatMulNBits by DequantizeLinear and Gemm on the same bytes.

    The product has the type in which the scales are stored if `multiplies` has it, and otherwise float32.
    """
    graph = model.graph
    model.opset_imports.pop(MICROSOFT, None)
    for node in [node for node in graph if node.op_type == PRODUCT]:
        inputs: Any = node.inputs
        (x, codes, scales), g = inputs, Builder(f"{node.name}/standard")
        bits, block, rows, columns = (node.attributes[x].as_int() for x in ("bits", "block_size", "N", "K"))
        blocks, own = -(-columns // block), _FLOAT
        if (cast := scales.producer()) and cast.inputs[0].dtype in multiplies:
            scales, own = cast.inputs[0], cast.inputs[0].dtype
        reinterpret(codes, _UNSIGNED[bits], [rows, blocks * block])
        middle = g.ConstantOfShape([rows, blocks], value=ir.tensor(np.array([1 << (bits - 1)], np.float32)))
        weight = g.DequantizeLinear(codes, scales, g.Cast(middle, to=codes.dtype), axis=1, block_size=block)
        x = x if own == _FLOAT else g.Cast(x, to=own)
        if blocks * block > columns:
            x = g.Pad(x, [0, 0, 0, blocks * block - columns])
        y = g.Gemm(x, weight, transB=1)
        g.replace(node, [y if own == _FLOAT else g.Cast(y, to=_FLOAT)])


def content(weight: Any, weights: Any) -> np.ndarray:
    """A weight's bytes, as a view of the weights file's content."""
    return np.frombuffer(weights, np.uint8, weight.const_value.length, weight.const_value.offset)


def follow(node: ir.Node, op_type: str) -> ir.Node:
    """The first node of a type after `node`, in a lookup or a product as this module writes them."""
    while node.op_type != op_type:
        (node,) = node.successors()
    return node


def reinterpret(weight: Value, dtype: ir.DataType, shape: list[int]) -> None:
    """Give the bytes of a weight in the weights file another type and shape."""
    old: Any = weight.const_value
    weight.dtype, weight.shape = dtype, ir.Shape(shape)
    weight.const_value = ir.ExternalTensor(
        old.location, old.offset, old.length, dtype, shape=ir.Shape(shape), name=old.name
    )

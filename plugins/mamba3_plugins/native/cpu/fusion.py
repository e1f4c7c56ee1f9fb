"""Joining each Mamba-3 layer's nodes into one Mamba3Mixer.

In a small model's step, ONNX Runtime takes about as long to start a node as our kernels take to run it.
"""

from __future__ import annotations

import struct
from typing import Any

from mamba3_plugins.native.cpu.proto import (
    FLOAT_ATTRIBUTE,
    INT_ATTRIBUTE,
    LINEAR,
    MIXER,
    Index,
    attributes,
    numbers,
    parse_model,
    remove_unused,
)
from mamba3_plugins.tensorrt.fields import FIELD, NAME, NAMESPACE


def fuse_mixers(cpu_graph: bytes) -> bytes:
    """Takes the result of `for_cpu`. A layer stays as it is if anything else reads a value inside it."""
    model = parse_model(cpu_graph)
    index = Index(model.graph)
    readers = {name: node for node in model.graph.node for name in node.input if index.uses[name] == 1}
    for scan in [node for node in model.graph.node if node.op_type == NAME]:
        before, after = index.made_by(scan.input[0], LINEAR), readers.get(scan.output[0])
        if not (before and scan.input[0] in readers and after and after.op_type == LINEAR):
            continue
        (x, in_weight, in_bias), (_, out_weight, out_bias) = (
            [*node.input, ""][:3] for node in (before, after)
        )
        features = index.constants[in_weight].dims[1]
        x, norm, epsilon = _rms_norm(index, x, features) or (x, "", 0)
        add = readers.get(after.output[0])
        residual = (
            add is not None
            and add.op_type == "Add"
            and x in add.input
            and index.constants[out_weight].dims[0] == features
        )
        last = add if add and residual else after
        last.input[:] = [x, *scan.input[1:], in_weight, out_weight, norm, in_bias, out_bias]
        last.domain, last.op_type = NAMESPACE, MIXER
        last.attribute.append(attributes(scan)[FIELD])
        last.attribute.add(name="epsilon", type=FLOAT_ATTRIBUTE, f=epsilon)
        last.attribute.add(name="residual", type=INT_ATTRIBUTE, i=int(residual))
        scan.op_type = "Identity"  # nothing reads it now, and it no longer counts as changing the state
    remove_unused(model.graph)
    return model.SerializeToString()


def _rms_norm(index: Index, name: str, features: int) -> tuple[str, str, float] | None:
    """x, the weight and epsilon, if this value is x / sqrt(mean(x^2) + epsilon) * weight."""
    chain: list[Any] = []
    for op_type, position in (("Mul", 0), ("Div", 1), ("Sqrt", 0), ("Add", 0), ("ReduceMean", 0), ("Pow", 0)):
        if (node := index.made_by(name, op_type)) is None:
            return None
        chain.append(node)
        name = node.input[position]
    scale, divide, _, add, mean, square = chain

    def operand(node: Any) -> bytes:
        constant = index.constants.get(node.input[-1])
        return constant.raw_data if constant and len(constant.dims) <= 1 else b""

    cast = index.made_by(weight := scale.input[1], "Cast")  # of a weight that is stored in 16 bits
    stored = index.constants.get(cast.input[0] if cast else weight)
    if (
        divide.input[0] == name
        and stored
        and list(stored.dims) == [features]
        and operand(square) == struct.pack("<f", 2)
        and operand(mean) == struct.pack("<q", -1)
        and numbers(mean).get("keepdims", 1)
        and len(operand(add)) == 4
    ):
        return name, weight, struct.unpack("<f", operand(add))[0]
    return None

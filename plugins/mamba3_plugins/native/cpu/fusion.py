"""Joining each Mamba-3 layer's nodes into one Mamba3Mixer.

In a small model's step, ONNX Runtime takes about as long to start a node as our kernels take to run it.
"""

from __future__ import annotations

import struct
from typing import Any

from mamba3_plugins.native.cpu.proto import (
    LINEAR,
    MIXER,
    Index,
    attributes,
    linear_inputs,
    numbers,
    parse_model,
    remove_unused,
    set_numbers,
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
        first, second, features = linear_inputs(before), linear_inputs(after), _features(index, before)
        x, norm, epsilon = _rms_norm(index, first.x, features) or (first.x, "", 0.0)
        add = readers.get(after.output[0])
        residual = (
            add is not None and add.op_type == "Add" and x in add.input and index.outputs(after) == features
        )
        last = add if add and residual else after
        in_bits, out_bits = (numbers(node).get("bits", 0) for node in (before, after))
        last.input[:] = [x, *scan.input[1:], first.weight, second.weight, norm, first.bias, second.bias]
        last.input.extend([first.scales, first.tail, second.scales, second.tail])
        last.domain, last.op_type = NAMESPACE, MIXER
        del last.attribute[:]
        last.attribute.append(attributes(scan)[FIELD])
        set_numbers(last, epsilon=epsilon, residual=int(residual), in_bits=in_bits, out_bits=out_bits)
        scan.op_type = "Identity"  # nothing reads it now, and it no longer counts as changing the state
    remove_unused(model.graph)
    return model.SerializeToString()


def _features(index: Index, in_proj: Any) -> int | None:
    """The number of input features. Codes are padded, so only the tail of a quantised weight tells it."""
    inputs = linear_inputs(in_proj)
    floats = inputs.tail if inputs.scales else inputs.weight
    return index.constants[floats].dims[1] if floats else None


def _rms_norm(index: Index, name: str, features: int | None) -> tuple[str, str, float] | None:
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

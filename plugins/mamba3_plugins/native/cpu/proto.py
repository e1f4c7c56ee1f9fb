"""The few fields of an ONNX file that we edit, so that a deployment needs no `onnx` package.

ONNX Runtime installs protobuf, which keeps every field that is not declared here as it found it.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from mamba3_plugins.tensorrt.fields import NAME

LINEAR, MIXER = "Mamba3Linear", "Mamba3Mixer"  # our operators, beside the plugin's own
STATEFUL = (NAME, MIXER)
N_BITS = "MatMulNBits"  # ONNX Runtime's product with a quantised weight
FLOAT, UINT8, INT64, BOOL, FLOAT16, BFLOAT16 = 1, 2, 7, 9, 10, 16  # of `data_type`
EXTERNAL = 1  # of `data_location`
FLOAT_ATTRIBUTE, INT_ATTRIBUTE = 1, 2  # of an attribute's `type`

# By message, each field's number and type in onnx.proto. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Model": {"graph": (7, "Graph"), "metadata_props": (14, ["Entry"])},
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Graph": {
        "node": (1, ["Node"]),
        "initializer": (5, ["Tensor"]),
        "input": (11, ["Value"]),
        "output": (12, ["Value"]),
        "value_info": (13, ["Value"]),
    },
    "Node": {
        "input": (1, ["string"]),
        "output": (2, ["string"]),
        "op_type": (4, "string"),
        "attribute": (5, ["Attribute"]),
        "domain": (7, "string"),
    },
    "Attribute": {
        "name": (1, "string"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "g": (6, "Graph"),
        "type": (20, "int32"),
    },
    "Tensor": {
        "dims": (1, ["int64"]),
        "data_type": (2, "int32"),
        "name": (8, "string"),
        "raw_data": (9, "bytes"),
        "data_location": (14, "int32"),
    },
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32")},
}


def parse_model(data: bytes) -> Any:
    return _classes()["mamba3.Model"].FromString(data)


class LinearInputs(NamedTuple):
    """A Mamba3Linear node's inputs. With `scales`, the weight is codes, and the node has their `bits`."""

    x: str
    weight: str
    bias: str = ""
    scales: str = ""
    tail: str = ""


def linear_inputs(node: Any) -> LinearInputs:
    return LinearInputs(*node.input)


class Index:
    """A graph's values by name: its constants, the node that makes each other, and how often each is read."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.uses = Counter(name for node in graph.node for name in reads(node))
        self.uses.update(value.name for value in graph.output)

    def made_by(self, name: str, op_type: str) -> Any:
        """The node that makes this value, or None if it is of another type."""
        node = self.makers.get(name)
        return node if node is not None and node.op_type == op_type else None

    def outputs(self, linear: Any) -> int:
        """The number of output features of a Mamba3Linear node."""
        inputs = linear_inputs(linear)
        return sum(self.constants[name].dims[0] for name in (inputs.weight, inputs.tail) if name)


class Adder:
    """Adds standard nodes to the end of a graph, which ONNX Runtime sorts. New names start with `prefix`."""

    def __init__(self, graph: Any, prefix: str) -> None:
        self._graph, self._prefix = graph, prefix

    def __call__(
        self, op_type: str, *inputs: str | list[int] | np.ndarray, output: str = "", **given: float
    ) -> str:
        """The new node's output. An input is a value's name, a list of int64 or an array of float32."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = output or f"{self._prefix}/{len(self._graph.node)}"
        set_numbers(self._graph.node.add(op_type=op_type, input=names, output=[output]), **given)
        return output

    def _constant(self, given: list[int] | np.ndarray) -> str:
        dtype, kind = ("<i8", INT64) if isinstance(given, list) else ("<f4", FLOAT)
        x, name = np.array(given, dtype), f"{self._prefix}/constant{len(self._graph.initializer)}"
        self._graph.initializer.add(name=name, dims=x.shape, data_type=kind, raw_data=x.tobytes())
        return name


def set_numbers(node: Any, **given: float) -> None:
    """Give a node these attributes, which it must not have yet."""
    for name, value in given.items():
        if isinstance(value, float):
            node.attribute.add(name=name, type=FLOAT_ATTRIBUTE, f=value)
        else:
            node.attribute.add(name=name, type=INT_ATTRIBUTE, i=value)


def attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: attribute for attribute in node.attribute}


def numbers(node: Any) -> dict[str, float]:
    return {one.name: one.i if one.type == INT_ATTRIBUTE else one.f for one in node.attribute}


def bodies(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: Any) -> Iterator[str]:
    yield from node.input
    for body in bodies(node):
        for inner in body.node:
            yield from reads(inner)


def remove_unused(graph: Any) -> None:
    makers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), [value.name for value in graph.output]
    pending += [node.output[0] for node in graph.node if node.op_type in STATEFUL]
    while pending:
        if (name := pending.pop()) in makers and name not in needed:
            needed.add(name)
            pending += reads(makers[name])
    for index, node in reversed(list(enumerate(graph.node))):
        for body in bodies(node):
            remove_unused(body)
        if needed.isdisjoint(node.output):
            del graph.node[index]


@functools.cache
def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="mamba3.proto", package="mamba3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label, kind = (
                (field.LABEL_REPEATED, kind[0]) if isinstance(kind, list) else (field.LABEL_OPTIONAL, kind)
            )
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".mamba3.{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])

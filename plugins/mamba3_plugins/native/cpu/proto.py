"""The few fields of an ONNX file that we edit, so that a deployment needs no `onnx` package.

ONNX Runtime installs protobuf, which keeps every field that is not declared here as it found it.
"""

from __future__ import annotations

import functools
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

FLOAT, FLOAT16, BFLOAT16 = 1, 10, 16  # of `data_type`
EXTERNAL = 1  # of `data_location`
INT_ATTRIBUTE = 2  # of an attribute's `type`

# By message, each field's number and type in onnx.proto. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Model": {"graph": (7, "Graph"), "metadata_props": (14, ["Entry"])},
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Graph": {
        "node": (1, ["Node"]),
        "initializer": (5, ["Tensor"]),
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
    "Value": {"name": (1, "string")},
}


def parse_model(data: bytes) -> Any:
    return _classes()["mamba3.Model"].FromString(data)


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

"""KServe v2 inference messages, with Triton's binary tensors: JSON, then each one's bytes in order."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import to_json
from starlette.responses import Response

from mamba3_runtime.bundle.manifest import TensorSpec
from mamba3_runtime.server.protocol import parse, respond
from mamba3_runtime.streams.tensors import convert

JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_ID_LENGTH = 128
_JSON_TYPES: dict[str, tuple[set[type], str]] = {"f": ({int, float}, "float64"), "b": ({bool}, "bool")}


class Parameters(BaseModel):
    model_config = ConfigDict(extra="allow")
    sequence_id: Any = 0  # 0 and "" mean none
    sequence_start: bool = False
    sequence_end: bool = False
    sequence_offset: int | None = None
    binary_data_output: bool = False
    last_only: bool = False

    @field_validator("sequence_id")
    @classmethod
    def _check_id(cls, id: Any) -> Any:
        if (type(id) is int and 0 <= id < 2**64) or (type(id) is str and len(id) <= _MAX_ID_LENGTH):
            to_json(id)  # raises for half of a surrogate pair, which no response could repeat
            return id
        raise ValueError(
            f"must be an unsigned 64-bit number, or a string of at most {_MAX_ID_LENGTH} characters"
        )


class _InputParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # such as shared memory
    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    content_type: str | None = None  # MLServer's clients send it


class _OutputParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")
    binary_data: bool | None = None


class Input(BaseModel):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=16, fail_fast=True)]
    data: list[Any] | None = None
    parameters: _InputParameters = _InputParameters()


class Output(BaseModel):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class Inference(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misplaced sequence_id must not mean a fresh state
    id: Annotated[str, Field(max_length=1 << 16)] | None = None
    inputs: Annotated[list[Input], Field(fail_fast=True)]
    outputs: Annotated[list[Output], Field(fail_fast=True)] | None = None
    parameters: Parameters = Parameters()
    model_name: str | None = None  # KServe's own client repeats it here


def datatype(spec: TensorSpec) -> str:
    return spec.dtype.upper().replace("FLOAT", "FP")


def shape(spec: TensorSpec) -> list[int]:
    return [1, *spec.axes]


def json_size(body: bytes | bytearray, header: str | None) -> int:
    if header is not None and not (header.isdecimal() and int(header[:20]) <= len(body)):
        raise ValueError(f"{JSON_LENGTH} must be a number from 0 to the body's {len(body)} bytes")
    return len(body) if header is None else int(header)


def decode(
    body: bytes | bytearray, json_length: str | None, specs: Sequence[TensorSpec]
) -> tuple[Inference, dict[str, np.ndarray]]:
    """The request, less its parsed data, which takes many times the body's size, and its unbatched inputs."""
    at = json_size(body, json_length)
    request = parse(Inference, body[:at])
    _check_sequence(request.parameters)
    by_name, given = {spec.name: spec for spec in specs}, [tensor.name for tensor in request.inputs]
    if sorted(given) != sorted(by_name):
        raise ValueError(f"the inputs must be {list(by_name)}, not {reprlib.repr(given)}")
    arrays = {}
    for tensor in request.inputs:
        spec, size = by_name[tensor.name], tensor.parameters.binary_data_size
        _check_header(tensor, spec)
        if (size is None) == (tensor.data is None):
            raise ValueError(f"input {spec.name!r} needs either data or binary_data_size")
        if size is None:
            values = _from_json(tensor, spec)
        else:
            values = _from_bytes(memoryview(body)[at : at + size], tensor, spec)
            at += size
        arrays[spec.name], tensor.data = values.reshape(tensor.shape[1:]), None
    if at != len(body):
        raise ValueError(f"the body has {len(body)} bytes, but its JSON and binary_data_size add up to {at}")
    return request, arrays


def _check_sequence(parameters: Parameters) -> None:
    while parameters.model_extra:
        name, _ = parameters.model_extra.popitem()
        if name.lower().lstrip().startswith(("seq", "correlation")):
            raise ValueError(
                f"parameter {reprlib.repr(name)} is unknown: use sequence_id, sequence_start and sequence_end"
            )
    if not parameters.sequence_id and (
        parameters.sequence_start or parameters.sequence_end or parameters.sequence_offset
    ):
        raise ValueError("a sequence needs a sequence_id other than 0 and the empty string")


def _check_header(tensor: Input, spec: TensorSpec) -> None:
    if tensor.datatype != datatype(spec):
        raise ValueError(f"input {spec.name!r} must be {datatype(spec)}, not {reprlib.repr(tensor.datatype)}")
    wanted = shape(spec)
    if len(tensor.shape) != len(wanted) or any(
        a not in (-1, b) for a, b in zip(wanted, tensor.shape, strict=True)
    ):
        raise ValueError(
            f"input {spec.name!r} must have shape {wanted}, where -1 is time, not {tensor.shape}"
        )


def _from_json(tensor: Input, spec: TensorSpec) -> np.ndarray:
    values = np.array(tensor.data, object)  # not NumPy's own choice of type, which takes true and "1" for 1
    if list(values.shape) not in (tensor.shape, [math.prod(tensor.shape)]):
        raise ValueError(
            f"input {spec.name!r} has shape {tensor.shape}, but its data has {list(values.shape)}"
        )
    types, widest = _JSON_TYPES.get(np.dtype(spec.dtype).kind, ({int}, "int64"))
    if not set(map(type, values.flat)) <= types:
        wrong = next(value for value in values.flat if type(value) not in types)
        raise ValueError(f"input {spec.name!r} must hold {datatype(spec)} values, not {reprlib.repr(wrong)}")
    try:
        return convert(values.astype(widest), spec)
    except OverflowError:
        raise ValueError(f"input {spec.name!r} holds a value outside the range of {spec.dtype}") from None


def _from_bytes(data: memoryview, tensor: Input, spec: TensorSpec) -> np.ndarray:
    dtype = np.dtype(spec.dtype).newbyteorder("<")
    if len(data) != (size := dtype.itemsize * math.prod(tensor.shape)):
        raise ValueError(
            f"input {spec.name!r} of shape {tensor.shape} takes {size} bytes, but has {len(data)}"
        )
    return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)


def wanted_outputs(request: Inference, specs: Sequence[TensorSpec]) -> dict[TensorSpec, bool]:
    """The outputs that the request asks for, and whether as binary."""
    binary, by_name = request.parameters.binary_data_output, {spec.name: spec for spec in specs}
    wanted = {}
    for output in request.outputs or [Output(name=name) for name in by_name]:
        if output.name not in by_name:
            raise ValueError(f"there is no output {reprlib.repr(output.name)}: the model has {list(by_name)}")
        choice = output.parameters.binary_data
        wanted[by_name[output.name]] = binary if choice is None else choice
    return wanted


def encode(
    head: dict[str, Any], wanted: Mapping[TensorSpec, bool], arrays: Mapping[str, np.ndarray]
) -> Response:
    outputs, tails = [], []
    for spec, binary in wanted.items():
        array = arrays[spec.name]
        output: dict[str, Any] = {"name": spec.name, "datatype": datatype(spec), "shape": [1, *array.shape]}
        if binary:
            tails.append(np.ascontiguousarray(array, np.dtype(spec.dtype).newbyteorder("<")).reshape(-1))
            output["parameters"] = {"binary_data_size": tails[-1].nbytes}
        else:
            output["data"] = array.reshape(-1).tolist()
        outputs.append(output)
    if not tails:
        return respond(head | {"outputs": outputs})
    text = to_json(head | {"outputs": outputs})
    # Unlike bytes.join, this releases the GIL.
    body = np.concatenate([np.frombuffer(text, np.uint8), *(tail.view(np.uint8) for tail in tails)])
    return Response(body.data, 200, {JSON_LENGTH: str(len(text))}, "application/octet-stream")

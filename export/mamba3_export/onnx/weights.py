"""The weights file, and references into it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mamba3_runtime.bundle.manifest import tensor_metadata

ONNX_TYPES = {"f32": ir.DataType.FLOAT, "f16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: object) -> None:
    metadata = tensor_metadata(**notes)
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path.name} could not be written: {error}") from None
    os.chmod(path, mode)  # safetensors may ignore the umask


def references(path: Path) -> dict[str, ir.ExternalTensor]:
    """Each tensor of a safetensors file as ONNX external data, for a graph in the same folder."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors, types = {}, ONNX_TYPES | {"u8": ir.DataType.UINT8}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        dtype, shape = types[entry["dtype"].lower()], ir.Shape(entry["shape"])
        tensors[name] = ir.ExternalTensor(
            path.name, start + first, last - first, dtype, shape=shape, name=name
        )
    return tensors

"""A bundle's model.onnx as a model of Triton Inference Server, which then keeps each sequence's state."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mamba3_files import atomic_folder, recover
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, LANGUAGE_MODEL, WEIGHTS, Manifest, TensorSpec

CONFIG = "config.pbtxt"
_MARK = "# Written by mamba3-runtime, format version 1.\n"


class _Enum(str):
    """A value that protobuf's text format takes without quotes."""


def export_triton(
    bundle: str | os.PathLike[str],
    repository: str | os.PathLike[str],
    *,
    name: str | None = None,
    device: str = "cpu",
    max_sequences: int = 64,
    idle_seconds: float = 3600,
) -> Path:
    """Add a bundle to a Triton model repository, replacing a model that this function wrote before.

    Args:
        bundle: A folder that `export` wrote.
        repository: The model repository, which need not exist yet.
        name: The model's name, by default the bundle folder's.
        device: "cpu", or "cuda", which needs Triton's release 24.06 or later.
        max_sequences: How many sequences an instance keeps open.
        idle_seconds: How long a sequence may be idle before it expires.

    Returns:
        The model's folder.

    Raises:
        ValueError: An option is out of range, or the bundle is damaged.
        FileExistsError: The repository has a model of that name from another source.
    """
    source = Bundle(bundle)
    name = Path(os.path.abspath(source.path)).name if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"{name!r} can't name a Triton model: give a --name of letters, digits, _, - and .")
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, not {device!r}")
    if type(max_sequences) is not int or not 1 <= max_sequences < 2**31:
        raise ValueError(f"max_sequences must be a whole number, at least 1, not {max_sequences!r}")
    if not 1e-6 <= idle_seconds <= 1e9:  # 0 would mean Triton's default
        raise ValueError(f"idle_seconds must be above 0 and at most 1e9, not {idle_seconds!r}")
    target = Path(repository).expanduser() / name
    recover(target)
    ours = (target / CONFIG).is_file() and (target / CONFIG).read_bytes().startswith(_MARK.encode())
    if target.is_dir() and any(target.iterdir()) and not ours:
        raise FileExistsError(f"{target} holds something else: give another --name or repository")
    config = {"name": name} | _config(source.manifest, max_sequences, idle_seconds) | _placement(device)
    with atomic_folder(target) as folder:
        note = "# The use_tf32 parameter needs Triton's release 24.06 or later.\n" if device == "cuda" else ""
        (folder / CONFIG).write_text(_MARK + note + "".join(_text(config, "")), encoding="utf-8")
        (files := folder / "1" / GRAPH).mkdir(parents=True)  # a model of several files is a folder
        for file in (GRAPH, WEIGHTS):
            source.copy(file, files)
    return target


def _config(manifest: Manifest, max_sequences: int, idle_seconds: float) -> dict[str, Any]:
    # Triton batches one row a sequence, so a model with several state rows a stream runs unbatched.
    batched = all(layer.rows == 1 for layer in manifest.layers)

    def tensor(spec: TensorSpec, rows: int) -> dict[str, Any]:
        dims = [*[rows] * (not batched), *spec.axes]
        kind = _Enum("TYPE_" + spec.dtype.upper().replace("FLOAT", "FP"))
        sizes = {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}
        return {"name": spec.name, "data_type": kind} | sizes

    def state(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        if 0 in shape:
            raise ValueError(
                f"{name} has shape {list(shape)}, and Triton keeps no empty state: use `mamba3 serve`"
            )
        sizes = {"data_type": _Enum("TYPE_FP32"), "dims": list(shape[batched:])}
        zeros = {"name": name, "zero_data": True} | sizes  # or a sequence starts from uninitialised memory
        return {"input_name": name, "output_name": f"next_{name}", **sizes, "initial_state": zeros}

    inputs = [*manifest.inputs, TensorSpec("lengths", "int32", per="call")]
    if manifest.kind == LANGUAGE_MODEL:
        inputs.append(TensorSpec("positions", "int64"))
    return {
        "backend": "onnxruntime",
        "max_batch_size": max_sequences if batched else 0,
        "input": tuple(tensor(spec, 1) for spec in inputs),
        "output": tuple(tensor(spec, -1) for spec in manifest.outputs),  # these must match the graph exactly
        "sequence_batching": {
            "max_sequence_idle_microseconds": round(1e6 * idle_seconds),
            "oldest": {"max_candidate_sequences": max_sequences},  # `direct` would run idle rows on garbage
            "state": tuple(state(name, shape) for name, shape in manifest.state.items()),
        },
    }


def _placement(device: str) -> dict[str, Any]:
    if device == "cpu":
        return {"instance_group": {"count": 1, "kind": _Enum("KIND_CPU")}}
    cuda = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
    return {
        "instance_group": {"count": 1, "kind": _Enum("KIND_GPU")},
        "optimization": {"execution_accelerators": {"gpu_execution_accelerator": cuda}},
    }


def _text(message: dict[str, Any], indent: str) -> Iterator[str]:
    """Protobuf's text format. A dict is a message, and a tuple a repeated one."""
    for key, values in message.items():
        for value in values if isinstance(values, tuple) else [values]:
            if isinstance(value, dict):
                yield f"{indent}{key} {{\n"
                yield from _text(value, indent + "  ")
                yield f"{indent}}}\n"
            else:
                literal = value if isinstance(value, _Enum) else json.dumps(value, ensure_ascii=False)
                yield f"{indent}{key}: {literal}\n"

"""A bundle as a model of Triton Inference Server.

On Triton's ONNX Runtime and TensorRT back ends, Triton keeps each sequence's state. On its Python back end,
our `Runtime` does: see mamba3_runtime/triton_model.py.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mamba3_export.tensorrt.engine import build
from mamba3_files import atomic_folder, recover
from mamba3_plugins.tensorrt import library
from mamba3_runtime.bundle import manifest as names
from mamba3_runtime.bundle.engines import DECODE, PREFILL, has_engine
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, LANGUAGE_MODEL, WEIGHTS, Manifest, TensorSpec
from mamba3_runtime.errors import BundleError
from mamba3_runtime.streams.runtime import MAX_STREAMS
from mamba3_runtime.text.sampling import is_whole

CONFIG = "config.pbtxt"
BACKENDS = ("onnxruntime", "python", "tensorrt")
_MARK = "# Written by mamba3-runtime, format version 1.\n"


class _Enum(str):
    """A value that protobuf's text format takes without quotes."""


def export_triton(
    bundle: str | os.PathLike[str],
    repository: str | os.PathLike[str],
    *,
    name: str | None = None,
    backend: str = "onnxruntime",
    device: str | None = None,
    max_sequences: int = 64,
    idle_seconds: float = 3600,
    max_batch: int = 16,
    prefill_tokens: int = 512,
) -> Path:
    """Add a bundle to a Triton model repository, replacing a model that this function wrote before.

    Args:
        bundle: A folder that `export` wrote.
        repository: The model repository, which need not exist yet.
        name: The model's name, by default the bundle folder's.
        backend: Triton's back end. "onnxruntime" runs model.onnx, "python" runs our `Runtime`, and for
            "tensorrt" an engine is built and checked here, which Triton runs with our native plugin.
        device: "cpu" or "cuda". By default "cpu", or "cuda" for TensorRT. ONNX Runtime on "cuda" needs
            Triton's release 24.06 or later.
        max_sequences: How many sequences an instance keeps open.
        idle_seconds: How long a sequence may be idle before it expires.
        max_batch, prefill_tokens: For TensorRT, the most requests in one run, and the most tokens in one.

    Returns:
        The model's folder.

    Raises:
        ValueError: An option is out of range, or the bundle is damaged.
        FileExistsError: The repository has a model of that name from another source.
        BuildError, BackendUnavailableError, ImportError: For TensorRT, as `build` raises them.
    """
    source = Bundle(bundle)
    name = Path(os.path.abspath(source.path)).name if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"{name!r} can't name a Triton model: give a --name of letters, digits, _, - and .")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    devices = ("cuda",) if backend == "tensorrt" else ("cpu", "cuda")
    if (device := devices[0] if device is None else device) not in devices:
        raise ValueError(f"device must be {' or '.join(devices)} for {backend}, not {device!r}")
    most = MAX_STREAMS if backend == "python" else 2**31 - 1
    for option, value in {"max_sequences": max_sequences, "max_batch": max_batch}.items():
        if not is_whole(value) or not 1 <= value <= most:
            raise ValueError(f"{option} must be a whole number from 1 to {most}, not {value!r}")
    if not 1e-6 <= idle_seconds <= 1e9:  # 0 would mean Triton's default
        raise ValueError(f"idle_seconds must be above 0 and at most 1e9, not {idle_seconds!r}")
    target = Path(repository).expanduser() / name
    recover(target)
    ours = (target / CONFIG).is_file() and (target / CONFIG).read_bytes().startswith(_MARK.encode())
    if target.is_dir() and any(target.iterdir()) and not ours:
        raise FileExistsError(f"{target} holds something else: give another --name or repository")

    manifest, sequences = source.manifest, int(max_sequences)
    if manifest.framing and backend != "python":
        warnings.warn(
            "clients of this model must send the graph's own tensors, and do the manifest's `framing` "
            "themselves; with --backend python they send the module's",
            stacklevel=2,
        )
    batch = min(int(max_batch), sequences) if backend == "tensorrt" else sequences
    config = (
        _runtime_config(manifest, batch) if backend == "python" else _graph_config(manifest, batch, sequences)
    )
    config["sequence_batching"]["max_sequence_idle_microseconds"] = round(1e6 * idle_seconds)
    config = {"name": name, "backend": backend} | config | _placement(backend, device)
    with atomic_folder(target) as folder:
        note = "# The use_tf32 parameter needs Triton's release 24.06 or later.\n" * (
            "optimization" in config
        )
        (folder / CONFIG).write_text(_MARK + note + "".join(_text(config, "")), encoding="utf-8")
        (version := folder / "1").mkdir()
        if backend == "python":
            _write_python_model(source, version)
        elif backend == "tensorrt":
            _write_engine(source, version, config["max_batch_size"] or 1, prefill_tokens)
        else:
            (version / GRAPH).mkdir()  # a model of several files is a folder
            for file in (GRAPH, WEIGHTS):
                source.copy(file, version / GRAPH)
        if (
            backend != "onnxruntime" and Bundle(source.path).manifest != manifest
        ):  # both read the folder again
            raise BundleError(f"{source.path} was replaced while it was being read: try again")
    return target


def _write_python_model(source: Bundle, version: Path) -> None:
    (version / "model.py").write_text("from mamba3_runtime.triton_model import TritonPythonModel\n")
    (copy := version / "bundle").mkdir()
    for file in source.manifest.files:
        source.copy(file, copy)
    for file in (names.MANIFEST, *(names.ENGINE, names.ENGINE_RECORD) * has_engine(source)):
        shutil.copyfile(source.path / file, copy / file)  # the runtime checks these when it loads them


def _write_engine(source: Bundle, version: Path, batch: int, tokens: int) -> None:
    """Triton requires each profile to reach the config's max_batch_size."""
    library.load(library.FULL)  # or `build` might use TensorRT-RTX, whose engines Triton can't load
    engine = version / "model.plan"
    build(
        source.path, max_batch=batch, prefill_batch=batch, prefill_tokens=tokens, output=engine, state_io=True
    )


def _tensor(spec: TensorSpec, leading: tuple[int, ...] = ()) -> dict[str, Any]:
    dims, kind = [*leading, *spec.axes], _Enum("TYPE_" + spec.dtype.upper().replace("FLOAT", "FP"))
    sizes = {"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}}
    return {"name": spec.name, "data_type": kind} | sizes


def _runtime_config(manifest: Manifest, slots: int) -> dict[str, Any]:
    ready = {"kind": _Enum("CONTROL_SEQUENCE_READY"), "int32_false_true": [0, 1]}
    return {
        "max_batch_size": slots,
        "input": tuple(
            _tensor(spec) | {"allow_ragged_batch": -1 in spec.axes} for spec in manifest.public.inputs
        ),
        "output": tuple(map(_tensor, manifest.public.outputs)),
        "sequence_batching": {"direct": {}, "control_input": {"name": "READY", "control": ready}},
        "parameters": {"key": "backend", "value": {"string_value": "auto"}},
    }


def _graph_config(manifest: Manifest, batch: int, sequences: int) -> dict[str, Any]:
    # Triton batches one row a sequence, so a model with several state rows a stream runs unbatched.
    batched = all(layer.rows == 1 for layer in manifest.layers)

    def state(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
        if 0 in shape:
            raise ValueError(
                f"{name} has shape {list(shape)}, and Triton keeps no empty state: use --backend python"
            )
        sizes = {"data_type": _Enum("TYPE_FP32"), "dims": list(shape[batched:])}
        zeros = {"name": name, "zero_data": True} | sizes  # or a sequence starts from uninitialised memory
        return {"input_name": name, "output_name": f"next_{name}", **sizes, "initial_state": zeros}

    inputs = [*manifest.inputs, TensorSpec("lengths", "int32", per="call")]
    if manifest.kind == LANGUAGE_MODEL:
        inputs.append(TensorSpec("positions", "int64"))
    return {
        "max_batch_size": batch if batched else 0,
        "input": tuple(_tensor(spec, () if batched else (1,)) for spec in inputs),
        # These must match the graph exactly.
        "output": tuple(_tensor(spec, () if batched else (-1,)) for spec in manifest.outputs),
        "sequence_batching": {
            "oldest": {"max_candidate_sequences": sequences},  # `direct` would run idle rows on garbage
            "state": tuple(state(name, shape) for name, shape in manifest.state.items()),
        },
    }


def _placement(backend: str, device: str) -> dict[str, Any]:
    group = {"count": 1, "kind": _Enum("KIND_CPU" if device == "cpu" else "KIND_GPU")}
    if backend == "tensorrt":  # Triton uses only the profiles that are named
        return {"instance_group": group | {"profile": [str(DECODE), str(PREFILL)]}}
    if backend == "python" or device == "cpu":
        return {"instance_group": group}
    cuda = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
    return {
        "instance_group": group,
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

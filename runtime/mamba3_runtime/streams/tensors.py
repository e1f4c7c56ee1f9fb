"""What one call takes and gives, by the manifest. Arrays have no batch axis, and time comes first.

Inputs are a dict by name, and so are the outputs. A lone input may be bare, and then so is a lone output.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda.arrays import is_on_device
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, Manifest, TensorSpec
from mamba3_runtime.streams.inputs import check_ids, check_total, download


def check_inputs(manifest: Manifest, inputs: Any, queue: Queue | None = None) -> tuple[Any, int]:
    """A checked copy of `inputs`, which the caller can't change while it is queued, and its length."""
    if manifest.kind == LANGUAGE_MODEL:
        ids = np.array(check_ids(inputs, manifest.vocab_size or 0), np.int64)
        return ids, len(ids)
    names = [spec.name for spec in manifest.inputs]
    if len(names) == 1 and not isinstance(inputs, Mapping):
        arrays, time = check_inputs(manifest, {names[0]: inputs}, queue)
        return arrays[names[0]], time
    if not isinstance(inputs, Mapping) or set(inputs) != set(names):
        raise ValueError(f"the inputs must be a dict with exactly the keys {names}")
    arrays = {spec.name: _check_array(spec, inputs[spec.name], queue) for spec in manifest.inputs}
    times = {spec.name: len(arrays[spec.name]) for spec in manifest.inputs if spec.per == "token"}
    if len(set(times.values())) > 1:
        raise ValueError(f"the inputs must have one length in time, not {times}")
    time = max(times.values(), default=1)
    check_total(time)
    if 0 < time < manifest.min_frames:
        raise ValueError(f"this module needs at least {manifest.min_frames} frames a call, not {time}")
    if not time and (heads := [spec.name for spec in manifest.outputs if spec.per == "call"]):
        raise ValueError(f"output {heads[0]!r} comes once a call, so a call needs at least one frame")
    return arrays, time


def _check_array(spec: TensorSpec, value: Any, queue: Queue | None) -> np.ndarray:
    if not isinstance(value, np.ndarray) and is_on_device(value):
        value = download(value, queue, f"the values of {spec.name!r}")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"input {spec.name!r} must be an array or nested lists of numbers: {error}"
        ) from None
    wanted = ["time" if size < 0 else size for size in spec.axes]
    if array.shape != spec.batched(1, len(array) if array.ndim else 0)[1:]:
        raise ValueError(f"input {spec.name!r} must have shape {wanted}, not {list(array.shape)}")
    array = convert(array, spec)
    if spec.limit and array.size and not 0 <= int(array.min()) <= int(array.max()) < spec.limit:
        raise ValueError(f"input {spec.name!r} indexes a table, so it must be from 0 to {spec.limit - 1}")
    return array


def convert(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """A copy in the spec's dtype. Floats may round, and nothing else may change."""
    dtype = np.dtype(spec.dtype)
    if array.dtype == dtype:
        return array.copy()
    if array.size and array.dtype.kind not in {"f": "fiu", "b": "b"}.get(dtype.kind, "iu"):
        raise ValueError(f"input {spec.name!r} must hold {spec.dtype} values, not {array.dtype}")
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if (np.isinf(result) != np.isinf(array) if dtype.kind == "f" else result != array).any():
        raise ValueError(f"input {spec.name!r} holds a value outside the range of {spec.dtype}")
    return result


def cut(specs: Sequence[TensorSpec], inputs: Any, span: slice) -> Any:
    """Some frames of a call's inputs."""
    if not isinstance(inputs, Mapping):
        return inputs[span]
    return {spec.name: inputs[spec.name][span if spec.per == "token" else ...] for spec in specs}


def gather(specs: Sequence[TensorSpec], so_far: Any, piece: Any, span: slice, time: int) -> Any:
    """Add the outputs of the frames in `span` to those of a call of `time`, which start as None."""
    if isinstance(piece, Mapping):
        so_far = so_far or dict.fromkeys(piece)
        return {spec.name: gather([spec], so_far[spec.name], piece[spec.name], span, time) for spec in specs}
    if specs[0].per == "call":
        return piece
    if so_far is None:
        so_far = np.empty((time, *piece.shape[1:]), piece.dtype)
    so_far[span] = piece
    return so_far


def count_values(spec: TensorSpec, time: int, last_only: bool = False) -> int:
    return math.prod(spec.batched(1, min(time, 1) if last_only and spec.per == "token" else time))


def size_in_bytes(specs: Iterable[TensorSpec], time: int, last_only: bool = False) -> int:
    return sum(np.dtype(spec.dtype).itemsize * count_values(spec, time, last_only) for spec in specs)

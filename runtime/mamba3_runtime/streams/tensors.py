"""What one call takes and gives, by the manifest. Arrays have no batch axis.

Inputs are a dict by name, and so are the outputs. A lone input may be bare, and then so is a lone output.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda.arrays import is_on_device
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, Manifest, TensorSpec
from mamba3_runtime.streams.inputs import check_ids, check_total, view_of


def check_inputs(manifest: Manifest, inputs: Any, queue: Queue | None = None) -> tuple[Any, int]:
    """A checked copy of `inputs`, which the caller can't change while it is queued, and its length."""
    if manifest.kind == LANGUAGE_MODEL:
        ids = np.array(check_ids(inputs, manifest.vocab_size or 0), np.int64)
        return ids, len(ids)
    arrays, time, is_bare = check_named(manifest, inputs, queue)
    return next(iter(arrays.values())) if is_bare else arrays, time


def check_named(
    manifest: Manifest, inputs: Any, queue: Queue | None, rows: int | None = None
) -> tuple[dict[str, Any], int, bool]:
    """The checked arrays by name, their length, and whether one was given bare.

    With `rows` they are stacked, with that many streams first. Such arrays are used at once, so they are not
    copied, and those on the device stay there as `View`s unless their values must be checked or converted.
    """
    specs = manifest.inputs
    if is_bare := len(specs) == 1 and (type(inputs) is np.ndarray or not isinstance(inputs, Mapping)):
        inputs = {specs[0].name: inputs}
    elif not isinstance(inputs, Mapping) or set(inputs) != {spec.name for spec in specs}:
        raise ValueError(f"the inputs must be a dict with exactly the keys {[spec.name for spec in specs]}")
    arrays, times, time = {}, {}, 1
    for spec in specs:
        arrays[spec.name] = array = _check_array(spec, inputs[spec.name], queue, rows)
        if spec.per == "token":
            times[spec.name] = time = array.shape[spec.time_axis - (rows is None)]
    if len(times) > 1 and len(set(times.values())) > 1:
        raise ValueError(f"the inputs must have one length in time, not {times}")
    check_total(time)
    if 0 < time < manifest.min_frames:
        raise ValueError(f"this module needs at least {manifest.min_frames} frames a call, not {time}")
    if (
        not time
        and (manifest.whole_calls or not manifest.framing)
        and (heads := [spec.name for spec in manifest.outputs if spec.per == "call"])
    ):
        raise ValueError(f"output {heads[0]!r} comes once a call, so a call needs at least one frame")
    return arrays, time, is_bare


def _check_array(spec: TensorSpec, value: Any, queue: Queue | None, rows: int | None) -> Any:
    if not isinstance(value, np.ndarray) and is_on_device(value):
        value = view_of(value, queue, f"the values of {spec.name!r}")
        _check_shape(spec, value.shape, rows)
        if rows is not None and value.dtype == spec.dtype and not spec.limit and value.is_contiguous:
            return value
        check_total(math.prod(value.shape[: len(value.shape) - len(spec.shape)]))
        value = value.download(queue)
    elif type(value) is not np.ndarray and str(getattr(value, "dtype", "")) == "torch.bfloat16":
        value = value.float()  # NumPy has no such type
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"input {spec.name!r} must be an array or nested lists of numbers: {error}"
        ) from None
    _check_shape(spec, array.shape, rows)
    if rows is None or spec.limit or array.dtype != spec.dtype:
        array = convert(array, spec)
    if spec.limit and array.size and not 0 <= int(array.min()) <= int(array.max()) < spec.limit:
        raise ValueError(f"input {spec.name!r} indexes a table, so it must be from 0 to {spec.limit - 1}")
    return array


@functools.lru_cache(maxsize=1024)
def _check_shape(spec: TensorSpec, shape: tuple[int, ...], rows: int | None) -> None:
    batched = (1, *shape) if rows is None else shape
    if batched != spec.batched(
        1 if rows is None else rows, batched[spec.time_axis] if len(batched) > spec.time_axis else 0
    ):
        wanted = [rows] * (rows is not None) + ["time" if size < 0 else size for size in spec.axes]
        raise ValueError(f"input {spec.name!r} must have shape {wanted}, not {list(shape)}")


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
    if isinstance(inputs, Mapping):
        return {spec.name: cut([spec], inputs[spec.name], span) for spec in specs}
    return inputs[(*[slice(None)] * (specs[0].time_axis - 1), span)] if specs[0].per == "token" else inputs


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
    """The most that a call gives, with any frames that were held back."""
    if last_only and spec.per == "token":
        return math.prod(spec.shape) * min(time, 1)
    return math.prod(spec.batched(1, time + spec.delay))


def size_in_bytes(specs: Iterable[TensorSpec], time: int, last_only: bool = False) -> int:
    return sum(np.dtype(spec.dtype).itemsize * count_values(spec, time, last_only) for spec in specs)

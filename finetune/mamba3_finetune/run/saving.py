"""A run's folder. All that resuming needs is one file with a checksum, which is replaced atomically."""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mamba3_files import atomic_file
from mamba3_files.signals import held_signals
from mamba3_model.checkpoint import adapters
from mamba3_model.checkpoint.files import WEIGHTS, read_tensors, write_tensors

FORMAT_VERSION = 2  # version 1 has no checksum, and fewer keys in its recipe
STATE, LOGS, _STAGING = "training_state.safetensors", "logs", ".saving"
_ZEROS = 8  # consecutive zeros that chance does not explain


def checksum(tensors: Iterable[Tensor], header: str = "") -> str:
    """The CRC-32 of `header` and of the bytes of each plain, dense tensor."""
    value = zlib.crc32(header.encode())
    for tensor in map(torch.detach, tensors):
        if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
            dense = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            value = zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def _state_checksum(record: str, tensors: Mapping[str, Tensor]) -> str:
    layout = [(name, str(tensors[name].dtype), *tensors[name].shape) for name in sorted(tensors)]
    return checksum((tensors[name] for name in sorted(tensors)), record + json.dumps(layout))


def check_folder(folder: Path, resume: bool) -> bool:
    """Refuse a folder in which a run could destroy something. True if it holds a run to resume."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give the name of a folder for the run")
    if (folder / STATE).exists():
        if not resume:
            raise FileExistsError(f"{folder} holds an earlier run: add --resume, or give another folder")
        return True
    if folder.exists() and any(name != LOGS and not name.startswith(".") for name in os.listdir(folder)):
        raise FileExistsError(f"{folder} is not empty, and holds no {STATE} to resume; give a new folder")
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it where its file system has locks.

    The lock is on the folder itself. A lock file would be written before we know that the folder is ours.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked data loader would keep it
        except (ImportError, OSError) as error:
            if isinstance(error, BlockingIOError):
                raise OSError(f"another run is using {folder}: stop it, or give another folder") from None
        yield


def write_run(folder: Path, state: Mapping[str, Any], publish: Callable[[Path], None] | None) -> None:
    """Save the state, then whatever `publish` writes into the folder that it is given."""
    tensors = {key: value.cpu() for key, value in state.items() if isinstance(value, Tensor)}
    record = json.dumps({"format_version": FORMAT_VERSION} | {k: state[k] for k in state if k not in tensors})
    for key, tensor in tensors.items():
        if key.startswith("weight/") and not tensor.isfinite().all():
            raise RuntimeError(f"{key} holds NaN or infinity, so nothing was saved; lower the learning rate")
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # what a killed save left
    (result := staging / "result").mkdir(parents=True)
    failure = None
    try:
        try:
            with atomic_file(staging / STATE) as temporary:
                write_tensors(
                    temporary, tensors, {"run": record, "checksum": _state_checksum(record, tensors)}
                )
            (staging / STATE).replace(folder / STATE)
        except OSError as error:  # the result is smaller, and may still fit on the disk
            failure = error
        if publish:
            _publish(publish, result, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if failure:
        raise failure


def _publish(write: Callable[[Path], None], staging: Path, folder: Path) -> None:
    """File by file, so that the folder always holds a model, and the weights last, so that it is whole."""
    write(staging)
    with held_signals():
        for file in sorted(
            filter(Path.is_file, staging.rglob("*")), key=lambda p: p.suffix == ".safetensors"
        ):
            (target := folder / file.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


def read_run(folder: Path) -> dict[str, Any]:
    """What `write_run` saved, and its "format_version". Raises ValueError if the file is damaged."""
    path = folder / STATE
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        version = (record := json.loads(metadata["run"]))["format_version"]
        if version == 1 and "checksum" not in metadata:
            if "model" in record["recipe"]:  # a run of the command, whose betas we know
                _check_moments(tensors)
        elif version in (1, FORMAT_VERSION) and metadata["checksum"] != _state_checksum(
            metadata["run"], tensors
        ):
            raise ValueError("its checksum does not match")
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged or cut short ({error}); restore it, or start a new run"
        ) from None
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade mamba3-runtime")
    if version == 1:
        _check_result(folder, tensors)
    return record | tensors


def _check_moments(state: Mapping[str, Tensor]) -> None:
    """Without a checksum: look for values that AdamW cannot have left, such as a block that was zeroed."""
    for name in (key.removeprefix("weight/") for key in state if key.startswith("weight/")):
        parts = {kind: state[f"{kind}/{name}"].flatten() for kind in ("weight", "mean", "variance")}
        # Well above where one moment underflows before the other, in a weight that is no longer used.
        moving = (parts["mean"].abs() > 1e-12) | (parts["variance"] > 1e-16)
        for kind, values in parts.items():
            lost = (values == 0) & moving
            in_a_row = lost.any() and lost.unfold(0, min(len(lost), _ZEROS), 1).all(1).any()
            if in_a_row or not values.isfinite().all() or (kind == "variance" and (values < 0).any()):
                raise ValueError(f"{kind}/{name} holds values that training cannot have left")


def _check_result(folder: Path, state: Mapping[str, Tensor]) -> None:
    """Without a checksum: the result that was saved with a state is a second copy of its weights."""
    for path in (folder / name for name in (WEIGHTS[0], adapters.WEIGHTS[0])):
        for name, saved in read_tensors(path).items() if path.exists() else ():
            weight = state.get(f"weight/{name.removeprefix(adapters.PREFIX)}")
            if weight is not None and not torch.equal(weight.to(saved.dtype), saved):
                raise ValueError(
                    f"{folder / STATE} disagrees with {path} in {name}, so one of them is damaged, or the "
                    "run was killed while saving. Start a new run from the result or, to resume all the "
                    f"same, move {path.name} out of the folder"
                )

"""A run's folder. All that resuming needs is one file, replaced in one step, so no crash can tear it."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mamba3_files import atomic_file
from mamba3_model.checkpoint.files import write_tensors

FORMAT_VERSION = 1
STATE, LOGS, _STAGING = "training_state.safetensors", "logs", ".saving"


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
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it where its file system has locks. Leaves no file."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                raise OSError(f"another run is using {folder}: stop it, or give another folder") from None
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader would keep it past our close
        os.close(descriptor)


def write_run(folder: Path, state: Mapping[str, Any], publish: Callable[[Path], None] | None) -> None:
    """Save the state, then whatever `publish` writes into the folder that it is given, file by file."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # what a killed save left
    staging.mkdir(parents=True)
    try:
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        record = {key: value for key, value in state.items() if key not in tensors}
        with atomic_file(staging / STATE) as temporary:
            write_tensors(
                temporary, tensors, {"run": json.dumps({"format_version": FORMAT_VERSION, **record})}
            )
        (staging / STATE).replace(folder / STATE)
        if publish:
            (result := staging / "result").mkdir()
            publish(result)
            for file in sorted(path for path in result.rglob("*") if path.is_file()):
                (target := folder / file.relative_to(result)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / STATE
    try:
        with safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["run"])
            version = record.pop("format_version")
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged or cut short ({error}); restore it, or start a new run"
        ) from None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade mamba3-runtime")
    return record | tensors

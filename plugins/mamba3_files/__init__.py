"""Writing files whole or not at all, and reading JSON as people save it."""

from __future__ import annotations

import ctypes
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 << 20


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a file in UTF-8, UTF-16 or UTF-32, with or without a BOM. Every error names the file."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file")
        data = file.read()
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        reason = f"{error.msg} at line {error.lineno}, column {error.colno}" if data else "it is empty"
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not {error.encoding}; save it as UTF-8"
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"{path} is not valid JSON: {reason}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r} appears twice with different values")
        result[key] = value
    return result


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block ends without an error."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_name(target.parent, target)
    try:
        yield temporary
        _sync(temporary)
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
        _sync(target.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: str | os.PathLike[str], replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty temporary folder, whose entries appear in `path` if the block ends without an error.

    Where `path` exists, entries that have the name of a new one or match a glob in `replaces` go, and all
    others stay. A new folder appears in one step, and on Linux so does one in which nothing stays.
    Otherwise old entries leave before new ones arrive, so not even a crash leaves a mix of the two.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file; give the name of a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    # A mount point, the working directory and a folder in a read-only parent cannot be swapped for another.
    pinned = target.exists() and (
        os.path.ismount(target) or target.samefile(".") or not os.access(target.parent, os.W_OK)
    )
    temporary = _temporary_name(target if pinned else target.parent, target)
    temporary.mkdir()
    try:
        yield temporary
        for entry in (*temporary.rglob("*"), temporary):
            _sync(entry)
        if target.exists():
            _update(target, temporary, replaces)
        else:
            temporary.rename(target)
        _sync(target.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _update(target: Path, source: Path, replaces: Sequence[str]) -> None:
    new, present = sorted(os.listdir(source)), sorted(os.listdir(target))
    old = [
        name
        for name in present
        if name in new or (name != source.name and any(fnmatchcase(name, glob) for glob in replaces))
    ]
    if old == present:
        shutil.copymode(target, source)
        if _exchange(source, target):
            return
    aside = source.with_suffix(".old")
    aside.mkdir()
    moves = [(target / name, aside / name) for name in old] + [(source / name, target / name) for name in new]
    done = []
    try:
        for origin, destination in moves:
            origin.rename(destination)
            done.append((origin, destination))
    except BaseException:
        for origin, destination in reversed(done):
            destination.rename(origin)
        aside.rmdir()
        raise
    _sync(target)
    shutil.rmtree(aside, ignore_errors=True)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2
    return rename is not None and rename(at_fdcwd, bytes(a), at_fdcwd, bytes(b), rename_exchange) == 0


def _temporary_name(folder: Path, target: Path) -> Path:
    return folder / f".{target.name[:40]}.{secrets.token_hex(6)}.tmp"


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Writing a file or a folder whole or not at all, whatever stops the process.

Each writer stages its work in a locked folder of its own, inside a hidden one that is named for the target.
An unlocked staging folder belongs to a writer that was killed, and `recover` deals with it.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from mamba3_files.signals import held_signals

_LOCK, _NEW, _OLD, _JOURNAL = "lock", "new", "old", "journal.json"  # the entries of a staging folder


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block ends without an error."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file, so it can't be replaced; give another name")
    with _staging(target.parent, target) as folder:
        yield (temporary := folder / target.name)
        _sync(temporary)
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)


@contextmanager
def atomic_folder(path: str | os.PathLike[str], replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty temporary folder, whose entries appear in `path` if the block ends without an error.

    Where `path` exists, entries that have the name of a new one or match a glob in `replaces` go, and all
    others stay. A new folder appears in one step, and on Linux so does one in which nothing stays.
    Otherwise old entries leave before new ones arrive, so not even a crash leaves a mix of the two.
    """
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file; give the name of a folder")
    # A mount point, the working directory and a folder in a read-only parent cannot be swapped for another.
    pinned = target.exists() and (
        os.path.ismount(target) or target.samefile(".") or not os.access(target.parent, os.W_OK)
    )
    with _staging(target if pinned else target.parent, target) as folder:
        yield folder
        for entry in (*folder.rglob("*"), folder):
            _sync(entry)
        with held_signals():
            if target.exists():
                _update(target, folder, replaces)
            else:
                folder.rename(target)


def scratch_folder(path: Path) -> AbstractContextManager[Path]:
    """A temporary folder inside the folder `path`. A signal removes it, and so does `recover(path)`."""
    return _staging(path.resolve(), path.resolve())


def recover(path: str | os.PathLike[str]) -> None:
    """Finish the moves that a killed writer of `path` had begun, and delete its temporary files.

    Every write does this first. Call it yourself before you judge what an output folder holds.
    """
    target = Path(path).expanduser().resolve()
    for root in (_staging_root(target.parent, target), _staging_root(target, target)):
        # A writer makes its lock before anything else, so these are locked unless it has died.
        for stage in {entry.parent for entry in root.glob("*/*") if entry.name != _LOCK}:
            with suppress(OSError), FileLock(stage / _LOCK, timeout=0), held_signals():
                _resume(target, stage)
                shutil.rmtree(stage)
                root.rmdir()


def _staging_root(parent: Path, target: Path) -> Path:
    return parent / f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}.tmp"


@contextmanager
def _staging(parent: Path, target: Path) -> Iterator[Path]:
    recover(target)
    stage = _staging_root(parent, target) / secrets.token_hex(6)
    with held_signals(unwind=True), ExitStack() as locked:
        try:
            with suppress(OSError):  # a file system without locks can still be written
                locked.enter_context(FileLock(stage / _LOCK))
            (stage / _NEW).mkdir(parents=True)
            yield stage / _NEW
            _sync(parent)
        finally:
            with held_signals(), suppress(OSError):
                locked.close()
                # Moves that could be neither finished nor undone are left for `recover`.
                if not ((stage / _JOURNAL).exists() and os.listdir(stage / _OLD)):
                    shutil.rmtree(stage, ignore_errors=True)
                    stage.parent.rmdir()  # fails while another writer is using it


def _update(target: Path, source: Path, replaces: Sequence[str]) -> None:
    stage, new, present = source.parent, sorted(os.listdir(source)), sorted(os.listdir(target))
    matches = [name for name in present if name in new or any(fnmatchcase(name, glob) for glob in replaces)]
    old = [name for name in matches if target / name != stage.parent]
    if old == present:
        shutil.copymode(target, source)
        if _exchange(source, target):
            return
    (stage / _OLD).mkdir()
    (stage / _JOURNAL).write_text(json.dumps([_stamps(target, old), _stamps(source, new)]))
    _sync(stage / _JOURNAL)
    _move(target, stage, old, new)


def _resume(target: Path, stage: Path) -> None:
    """Make the journal's remaining moves, unless someone has since changed an entry that it names."""
    with suppress(FileNotFoundError, ValueError):  # without a whole journal, nothing has moved
        old, new = json.loads((stage / _JOURNAL).read_text())
        leaving, arriving = old.keys() - os.listdir(stage / _OLD), os.listdir(stage / _NEW)
        expected = dict.fromkeys(arriving) | {name: new[name] for name in new.keys() - arriving}
        expected |= {name: old[name] for name in leaving}
        present = _stamps(target, os.listdir(target))
        if all(present.get(name) == stamp for name, stamp in expected.items()):
            _move(target, stage, sorted(leaving & present.keys()), arriving)


def _move(target: Path, stage: Path, old: Sequence[str], new: Sequence[str]) -> None:
    moves = [(target / name, stage / _OLD / name) for name in old]
    moves += [(stage / _NEW / name, target / name) for name in new]
    with ExitStack() as undo:
        for origin, destination in moves:
            origin.rename(destination)
            undo.callback(destination.rename, origin)
        undo.pop_all()
    _sync(target)
    (stage / _JOURNAL).unlink()


def _stamps(folder: Path, names: Sequence[str]) -> dict[str, str]:
    return {name: f"{(entry := (folder / name).lstat()).st_size} {entry.st_mtime_ns}" for name in names}


def _exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_fdcwd, rename_exchange = -100, 2
    return rename is not None and rename(at_fdcwd, bytes(a), at_fdcwd, bytes(b), rename_exchange) == 0


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which means that the file system has no way to sync this
            raise
    finally:
        os.close(descriptor)

"""Open sequences across a restart: a snapshot each, and an index that is written last and removed first.

A server removes the index before it takes a request. So after a crash, a sequence is unknown, and never
comes back as it was some calls ago.
"""

from __future__ import annotations

import errno
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mamba3_files import atomic_file, read_json
from mamba3_runtime.bundle.records import parse_record
from mamba3_runtime.errors import SnapshotError
from mamba3_runtime.scheduling import OverloadedError, Scheduler
from mamba3_runtime.server.sequences import Key, Sequences

FORMAT_VERSION = 1
INDEX = "sequences.json"
_log = logging.getLogger("mamba3_runtime.server")
_DISCARD = f"to give up the saved sequences, delete {INDEX}"


@dataclass(frozen=True)
class _Index:
    format_version: int
    ids: tuple[Any, ...] = ()  # the state of ids[n] is in sequence-n.snapshot


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        self._index = self._folder / INDEX

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self._folder.is_file():
            raise NotADirectoryError(f"{self._folder} is a file: give the name of a folder for the state")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            claim = FileLock(self._folder / "sequences.lock").acquire(timeout=0)
        except Timeout:
            raise OSError(f"another server is using {self._folder}: give each its own state folder") from None
        with claim:
            yield

    def take(self, scheduler: Scheduler, sequences: Sequences, keep_state: bool = False) -> int:
        """Move the saved sequences into the server. After an error, the folder is as it was."""
        ids = self._read_ids() if self._index.exists() else ()
        for number, id in enumerate(ids):
            path = self._path(number)
            try:
                session = scheduler.restore(path.read_bytes(), keep_state=keep_state)
                sequences.add(Key("", id, session.adapter or ""), session)
            except (SnapshotError, FileNotFoundError) as error:
                reason = str(getattr(error, "strerror", error)).replace("keep_state=True", "--keep-state")
                raise ValueError(f"{path}: {reason}; {_DISCARD}") from None
            except OverloadedError:
                raise ValueError(
                    f"{self._folder} holds {len(ids)} sequences, and the limit is {scheduler.max_sessions}: "
                    f"raise --max-sequences, or {_DISCARD}"
                ) from None
        self._write_ids([])  # not an unlink, which a power cut could undo
        for path in self._folder.glob("sequence-*.snapshot"):
            path.unlink()
        return len(ids)

    def save(self, sequences: Sequences) -> int:
        """If the disk fills up, the sequences that were written by then are kept."""
        ids: list[int | str] = []
        try:
            for key, session in sequences.sessions().items():
                try:
                    snapshot = session.snapshot().result()
                except Exception as error:  # its state is on a device that has failed
                    _log.error("Sequence %r is lost: %s", key.id, error)
                    continue
                with atomic_file(self._path(len(ids))) as temporary:
                    temporary.write_bytes(snapshot)
                ids.append(key.id)
        finally:
            self._write_ids(ids)
        return len(ids)

    def _path(self, number: int) -> Path:
        return self._folder / f"sequence-{number}.snapshot"

    def _write_ids(self, ids: list[int | str]) -> None:
        while True:
            try:
                with atomic_file(self._index) as temporary:
                    temporary.write_text(json.dumps({"format_version": FORMAT_VERSION, "ids": ids}) + "\n")
                return
            except OSError as error:  # without the index all would be lost, so give one up to make room
                if not ids or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                _log.error("Sequence %r is lost: %s", ids.pop(), error)
                self._path(len(ids)).unlink()

    def _read_ids(self) -> tuple[int | str, ...]:
        try:
            index = parse_record(_Index, read_json(self._index))
        except ValueError as error:
            raise ValueError(f"{self._index} is damaged ({error}); {_DISCARD}") from None
        if index.format_version > FORMAT_VERSION:
            raise ValueError(
                f"{self._index} has format version {index.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade mamba3-runtime"
            )
        if not all(type(id) in (int, str) for id in index.ids):
            raise ValueError(f"{self._index} is damaged (an id is neither a number nor a string); {_DISCARD}")
        return index.ids

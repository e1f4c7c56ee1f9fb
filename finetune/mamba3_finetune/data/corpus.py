"""Data files, checked and tokenised once into temporary files, so that memory does not grow with them."""

from __future__ import annotations

import errno
import hashlib
import os
import struct
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mamba3_finetune.data.encoder import Encoder
from mamba3_finetune.data.files import files_in, open_data

MAX_HELD_OUT = 1000  # pieces from one file
MAX_WARNINGS = 10  # about one file
_ENTRY = struct.Struct("=qq")


class Piece(NamedTuple):
    """Consecutive tokens of one document: `length` inputs, and the token that the last one predicts."""

    start: int
    length: int


class Pieces:
    """A list of pieces, on disk."""

    def __init__(self, index: IO[bytes], tokens: IO[bytes]) -> None:
        self._index, self._tokens, self._count = index, tokens, 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Piece:
        self._index.seek(number * _ENTRY.size)
        return Piece(*_ENTRY.unpack(self._index.read(_ENTRY.size)))

    def append(self, piece: Piece) -> None:
        self._index.seek(self._count * _ENTRY.size)
        self._index.write(_ENTRY.pack(*piece))
        self._count += 1

    def move_last(self, count: int, other: Pieces) -> None:
        self._count -= count
        for number in range(self._count, self._count + count):
            other.append(self[number])

    def tokens(self, piece: Piece) -> np.ndarray:
        self._tokens.seek(4 * piece.start)
        return np.frombuffer(self._tokens.read(4 * (piece.length + 1)), np.int32)


class Corpus(ExitStack):
    """Documents cut into pieces of at most `context` inputs, some to train on and some held out."""

    def __init__(self, encoder: Encoder, context: int) -> None:
        super().__init__()
        self._encoder, self._context = encoder, context
        self._tokens, *indexes = (self.enter_context(_temporary_file()) for _ in range(3))
        self.training, self.held_out = (Pieces(index, self._tokens) for index in indexes)
        self._size, self._hash = 0, hashlib.sha256()

    @property
    def checksums(self) -> dict[str, str]:
        """Equal for files that give the same documents and hold out the same, however they were saved."""
        split = hashlib.sha256()
        for number in range(len(self.held_out)):
            split.update(_ENTRY.pack(*self.held_out[number]))
        return {"data": self._hash.hexdigest()[:16], "held-out data": split.hexdigest()[:16]}

    def add(self, paths: Sequence[str | os.PathLike[str]], held_out: float) -> None:
        """Read files and folders, and hold out that share of the pieces at the end of each: 1 for all."""
        for path in (Path(path).expanduser() for path in paths):
            pieces = self.held_out if held_out == 1 else self.training
            before = len(pieces)
            for file in files_in(path) if path.is_dir() else [path]:
                with open_data(file, self._encoder.columns) as (items, unit):
                    if unit:
                        self._add_rows(file, items, unit, pieces)
                    else:
                        self._add_document(self._encoder.document(items), pieces)
            if not (count := len(pieces) - before):
                raise ValueError(f"{path} holds no token to predict; give a file with text or rows in it")
            if held_out < 1:
                pieces.move_last(min(round(count * held_out), count - 1, MAX_HELD_OUT), self.held_out)

    def _add_rows(self, path: Path, rows: Iterable[tuple[int, object]], unit: str, pieces: Pieces) -> None:
        notes: dict[str, tuple[int, int]] = {}  # what happened, to how many rows, and first on which line
        for line, row in rows:
            try:
                tokens, happened = self._row_tokens(row)
            except ValueError as error:
                raise ValueError(f"{path}, {unit} {line}: {error}") from None
            if len(tokens):
                self._add_document([tokens], pieces)
            for what in happened:
                if what in notes or len(notes) < MAX_WARNINGS:
                    count, first = notes.get(what, (0, line))
                    notes[what] = count + 1, first
        for what, (count, first) in notes.items():
            warnings.warn(f"{path}: {count} row(s), from {unit} {first}, {what}", stacklevel=2)

    def _row_tokens(self, row: object) -> tuple[np.ndarray, list[str]]:
        """The tokens to keep of a row, and what to warn of."""
        tokens, notes = self._encoder.row(row)
        if not (tokens[1:] >= 0).any():
            return tokens[:0], ["left out, with no token to predict", *notes]
        if len(tokens) <= self._context + 1 or tokens[1:].min() >= 0:
            return tokens, notes
        if tokens[1 : self._context + 1].max() < 0:  # a completion needs its prompt, so it is not split off
            raise ValueError(
                f"cutting this row to {self._context} tokens removes every label; raise --length or "
                f"--context to {len(tokens) - 1}, or shorten the prompt"
            )
        notes.append(f"cut to {self._context} tokens, which --length or --context can raise")
        return tokens[: self._context + 1], notes

    def _add_document(self, runs: Iterable[np.ndarray], pieces: Pieces) -> None:
        start = self._size
        for run in runs:
            self._tokens.write(run.data)
            self._hash.update(run.data)
            self._size += len(run)
        self._hash.update(_ENTRY.pack(start, self._size))
        for first in range(start, self._size - 1, self._context):
            pieces.append(Piece(first, min(self._context, self._size - 1 - first)))


@contextmanager
def _temporary_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise OSError(
            f"{error}; tokens are kept in {tempfile.gettempdir()}, which TMPDIR can change"
        ) from None

"""Data files, checked and tokenised once into temporary files, so that memory does not grow with them."""

from __future__ import annotations

import hashlib
import os
import struct
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mamba3_finetune.data.encoder import Encoder
from mamba3_finetune.data.rows import json_rows, open_data, passages

MAX_HELD_OUT = 1000  # pieces from one file
_ENTRY = struct.Struct("=qq")


class Piece(NamedTuple):
    """A run of one document that starts from a zero state: `length` inputs, and one more token."""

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
        self._tokens, *indexes = (self.enter_context(tempfile.TemporaryFile()) for _ in range(3))  # noqa: SIM115
        self.training, self.held_out = (Pieces(index, self._tokens) for index in indexes)
        self._size, self._hash = 0, hashlib.sha256()

    @property
    def digest(self) -> str:
        """Equal for files that give the same documents, however they were saved."""
        return self._hash.hexdigest()[:16]

    def add(self, paths: Sequence[str | os.PathLike[str]], held_out: float) -> None:
        """Read files, and hold out that share of the pieces at the end of each: 1 for all."""
        for path in (Path(path).expanduser() for path in paths):
            pieces = self.held_out if held_out == 1 else self.training
            before = len(pieces)
            with open_data(path) as (is_json, blocks):
                if is_json:
                    self._add_rows(path, json_rows(path, blocks), pieces)
                else:
                    self._add_document(self._encoder.document(passages(blocks)), pieces)
            if not (count := len(pieces) - before):
                raise ValueError(f"{path} holds no token to predict; give a file with text or rows in it")
            if held_out < 1:
                pieces.move_last(min(round(count * held_out), count - 1, MAX_HELD_OUT), self.held_out)

    def _add_rows(self, path: Path, rows: Iterable[tuple[int, object]], pieces: Pieces) -> None:
        noted: dict[str, tuple[int, int]] = {}  # what happened, to how many rows, and first on which line

        def note(what: str) -> None:
            count, first = noted.get(what, (0, line))
            noted[what] = count + 1, first

        for line, row in rows:
            try:
                tokens = self._encoder.row(row)
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {error}") from None
            if max(tokens[1:], default=-1) < 0:
                note("left out, with no token to predict")
                continue
            if len(tokens) > self._context + 1 and min(tokens[1:]) < 0:  # a completion needs its prompt
                whole, tokens = len(tokens), tokens[: self._context + 1]
                if max(tokens[1:]) < 0:
                    raise ValueError(
                        f"{path}, line {line}: cutting this row to {self._context} tokens removes every "
                        f"label; raise --length or --context to {whole - 1}, or shorten the prompt"
                    )
                note(f"cut to {self._context} tokens, which --length or --context can raise")
            self._add_document([tokens], pieces)
        for what, (count, first) in noted.items():
            warnings.warn(f"{path}: {count} row(s), from line {first}, {what}", stacklevel=2)

    def _add_document(self, runs: Iterable[list[int]], pieces: Pieces) -> None:
        start = self._size
        for run in runs:
            data = np.array(run, np.int32).tobytes()
            self._tokens.write(data)
            self._hash.update(data)
            self._size += len(run)
        self._hash.update(_ENTRY.pack(start, self._size))
        for first in range(start, self._size - 1, self._context):
            pieces.append(Piece(first, min(self._context, self._size - 1 - first)))

"""Shuffling and packing pieces into batches.

A lane is one row position of the batch, followed from batch to batch. A long piece continues in its lane.
The order follows from the seed alone, so a count of batches is all that a resumed run needs.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mamba3_finetune.data.corpus import Piece, Pieces
from mamba3_finetune.data.encoder import IGNORED


class Batch(NamedTuple):
    """`labels[i, t]` is the token that follows `input_ids[i, t]`, or -100 where there is none to predict."""

    input_ids: Tensor  # (batch, time), or (1, total) when packed
    labels: Tensor
    cu_seqlens: Tensor | None = None
    sources: Tensor | None = None  # for each sequence, the lane that it continues, or the number of lanes
    lasts: Tensor | None = None  # for each lane, its last sequence


class _Row(NamedTuple):
    parts: list[Piece]
    continues: bool  # whether the first part continues the lane's previous row


@dataclass(frozen=True)
class Batcher:
    """Gives each rank `lanes` rows of at most `length` tokens at a time."""

    pieces: Pieces
    lanes: int
    length: int
    pack: bool = True
    carry: bool = False  # pieces may be longer than a row, and split across rows
    fixed_shapes: bool = False  # pad to few shapes, for CUDA graphs
    rank: int = 0
    ranks: int = 1

    def endless(self, seed: int, skip: int = 0) -> Iterator[Batch]:
        """Batches without end, after the first `skip`. Each pass over the data is shuffled anew."""
        order = (piece for number in itertools.count() for piece in self._pass(seed, number))
        return map(self._batch, itertools.islice(self._rows(order), skip, None))

    def once(self) -> Iterator[Batch]:
        """In the order of the files. The last batches may have empty rows."""
        return map(self._batch, self._rows(self.pieces[i] for i in range(len(self.pieces))))

    def count(self, seed: int, passes: float) -> float:
        """The number of batches in that many passes, estimated from the first pass."""
        filled = span = 0
        for rows in self._rows(self._pass(seed, 0)):
            filled, span = filled + sum(bool(row.parts) for row in rows), span + 1
        # A long piece stays in its lane, so the first pass may end well after the second has begun.
        return max(passes * filled / (self.lanes * self.ranks), min(passes, 1) * span * self.carry)

    def _pass(self, seed: int, number: int) -> Iterator[Piece]:
        size = len(self.pieces)
        return (self.pieces[permuted(i, size, f"{seed}/{number}")] for i in range(size))

    def _rows(self, pieces: Iterator[Piece]) -> Iterator[list[_Row]]:
        """The rows of all ranks, batch by batch. Reads no tokens."""
        rests: list[Piece | None] = [None] * (self.lanes * self.ranks)
        waiting, drawn = next(pieces, None), 0
        while waiting or any(rests):
            rows = []
            for lane, rest in enumerate(rests):
                row, room = _Row([], rest is not None), self.length
                while room and (self.pack or not row.parts):
                    if rest is None:
                        if waiting is None or (waiting.length > room and not self.carry):
                            break
                        if row.parts and drawn % len(self.pieces) == 0:
                            break  # a pass starts a new row, or a tiny file would be packed many times over
                        rest, waiting, drawn = waiting, next(pieces, None), drawn + 1
                    taken = min(room, rest.length)
                    row.parts.append(Piece(rest.start, taken))
                    room -= taken
                    rest = Piece(rest.start + taken, rest.length - taken) if taken < rest.length else None
                rests[lane] = rest
                rows.append(row)
            yield rows

    def _padded(self, tokens: int, most: int) -> int:
        """One of at most eight sizes, so that few graphs are needed and little work goes on padding."""
        step = max(math.ceil(most / 8), 64) if self.fixed_shapes else 1
        return min(math.ceil(tokens / step) * step, most)

    def _batch(self, rows: list[_Row]) -> Batch:
        # Padding follows a row's last token and has no label, so it reaches neither the loss nor a state
        # that is continued: a row that continues is full.
        rows = rows[self.rank * self.lanes :][: self.lanes]
        packed = any(len(row.parts) > 1 for row in rows)
        widths = [max(sum(part.length for part in row.parts), 1) for row in rows]
        if not packed:
            widths = [self._padded(max(widths), self.length)] * len(rows)
        else:
            spare = self._padded(sum(widths), self.lanes * self.length) - sum(widths)
            for lane, width in enumerate(widths):
                widths[lane] = min(width + spare, self.length)
                spare -= widths[lane] - width
        ids, labels = np.zeros(sum(widths), np.int64), np.full(sum(widths), IGNORED, np.int64)
        starts, sources, lasts = [], [], []
        for lane, (row, at) in enumerate(zip(rows, itertools.accumulate(widths, initial=0), strict=False)):
            for index, part in enumerate(row.parts or [None]):
                starts.append(at)
                sources.append(lane if row.continues and not index else self.lanes)
                if part:
                    tokens = self.pieces.tokens(part)
                    ids[at : at + part.length] = np.maximum(tokens, ~tokens)[:-1]
                    labels[at : at + part.length] = np.where(tokens < 0, IGNORED, tokens)[1:]
                    at += part.length
            lasts.append(len(starts) - 1)
        empty = (1 << (len(starts) - 1).bit_length()) - len(starts) if packed and self.fixed_shapes else 0
        return Batch(
            torch.from_numpy(ids).view(1 if packed else len(rows), -1),
            torch.from_numpy(labels).view(1 if packed else len(rows), -1),
            torch.tensor(starts + [len(ids)] * (empty + 1), dtype=torch.int32) if packed else None,
            torch.tensor(sources + [self.lanes] * empty) if self.carry else None,
            torch.tensor(lasts) if self.carry else None,
        )


def permuted(index: int, size: int, key: str) -> int:
    """Where a keyed shuffle of range(size) sends `index`. A Feistel network, so it needs no table."""
    bits = max((size - 1).bit_length() + 1, 2) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        if (index := left << bits | right) < size:
            return index

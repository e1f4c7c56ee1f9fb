"""Turning a call into batches: checking its rows, cutting them into blocks, and packing each block.

This is all that differs between a language model, which takes token ids, and a module, which takes frames.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mamba3_runtime.backends.base import Backend, Batch
from mamba3_runtime.streams.blocks import Piece
from mamba3_runtime.streams.inputs import check_ids, check_total
from mamba3_runtime.streams.tensors import check_inputs

_BLOCK_LOGITS_BYTES = 256 << 20


class TokenBatcher:
    takes = "token ids"

    def __init__(self, backend: Backend) -> None:
        self._backend, self._vocab_size = backend, backend.manifest.vocab_size or 0
        self._max_positions = max(1, _BLOCK_LOGITS_BYTES // (4 * backend.manifest.outputs[0].shape[0]))

    def check(self, given: Iterable[Any]) -> tuple[list[Any], list[int]]:
        """Each stream's checked input, and its length."""
        vocab_size = self._vocab_size
        rows = [
            ids  # decoding: NumPy's checks would cost more than the rest of the call
            if type(ids) is list and len(ids) == 1 and type(ids[0]) is int and 0 <= ids[0] < vocab_size
            else check_ids(ids, vocab_size, self._backend.queue)
            for ids in given
        ]
        check_total(sum(lengths := list(map(len, rows))))
        return rows, lengths

    def plan(self, lengths: Sequence[int], last_only: bool) -> Iterator[list[Piece]]:
        tokens = self._backend.block_tokens
        tokens = tokens if last_only else min(tokens, self._max_positions)
        return self._backend.plan(lengths, tokens, self._max_positions, last_only)

    def pack(self, block: list[Piece], rows: Sequence[Any], slots: Sequence[int], last_only: bool) -> Batch:
        lengths = [piece[2] for piece in block]
        time = max(lengths)
        if time == 1:
            ids = np.array([rows[row][start] for row, start, _ in block], np.int64)[:, None]
            positions = np.zeros((len(block), 1), np.int64)
        else:
            ids = np.zeros((len(block), time), np.int64)
            for index, (row, start, length) in enumerate(block):
                ids[index, :length] = rows[row][start : start + length]
            last = np.array(lengths, np.int64)[:, None] - 1
            positions = last if last_only else np.minimum(np.arange(time), last)
        return Batch({"input_ids": ids}, [slots[piece[0]] for piece in block], lengths, positions)


class FrameBatcher:
    takes = "inputs"

    def __init__(self, backend: Backend) -> None:
        self._backend, self._manifest = backend, backend.manifest

    def check(self, given: Iterable[Any]) -> tuple[list[Any], list[int]]:
        checked = [check_inputs(self._manifest, inputs, self._backend.queue) for inputs in given]
        check_total(sum(lengths := [length for _, length in checked]))
        self._check_longest(max(lengths, default=0))
        return [row for row, _ in checked], lengths

    def _check_longest(self, time: int) -> None:
        if (
            self._manifest.whole_calls
            and (max_time := self._backend.max_time) is not None
            and time > max_time
        ):
            raise ValueError(
                f"this module's calls can't be cut, and {time} frames are more than the engine's "
                f"{max_time}: build it with a larger --prefill-tokens"
            )

    def plan(self, lengths: Sequence[int], last_only: bool) -> Iterator[list[Piece]]:
        manifest, tokens = self._manifest, self._backend.block_tokens
        if manifest.whole_calls:
            self._check_longest(longest := max(lengths, default=0))
            tokens = max(tokens, longest)
        # A head that reads the last frame, or a pass that runs backwards, would read padding. So would
        # state other than Mamba-3's.
        exact = manifest.whole_calls or any(spec.per == "call" for spec in manifest.outputs)
        exact = exact or any(layer.state for layer in manifest.layers)
        for block in self._backend.plan(lengths, tokens, tokens, True):
            groups: dict[int, list[Piece]] = {}
            for piece in block:
                groups.setdefault(piece[2] if exact else 0, []).append(piece)
            yield from groups.values()

    def pack(self, block: list[Piece], rows: Sequence[Any], slots: Sequence[int], last_only: bool) -> Batch:
        lengths = [length for _, _, length in block]
        time, inputs = max(lengths), {}
        for spec in self._manifest.inputs:
            inputs[spec.name] = packed = np.empty(spec.batched(len(block), time), spec.dtype)
            for index, (row, start, length) in enumerate(block):
                given = rows[row][spec.name] if isinstance(rows[row], dict) else rows[row]
                if spec.per == "call":
                    packed[index] = given
                    continue
                packed[index, :length] = given[start : start + length]
                if length < time:  # pad with a frame that the module is sure to accept
                    packed[index, length:] = given[start]
        return Batch(
            inputs, [slots[row] for row, _, _ in block], lengths, np.zeros((len(block), 1), np.int64)
        )

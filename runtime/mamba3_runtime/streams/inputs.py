"""Checking what callers feed, and packing it into a back end's batch."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda.arrays import View, is_on_device
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.backends.base import Batch
from mamba3_runtime.streams.blocks import Piece

Ids = Sequence[int] | np.ndarray
MAX_CALL_TOKENS = 1 << 24


def check_rows(given: Iterable[Any], vocab_size: int, queue: Queue | None) -> list[Ids]:
    rows = [
        ids  # decoding: NumPy's checks would cost more than the rest of the call
        if type(ids) is list and len(ids) == 1 and type(ids[0]) is int and 0 <= ids[0] < vocab_size
        else check_ids(ids, vocab_size, queue)
        for ids in given
    ]
    check_total(sum(map(len, rows)))
    return rows


def check_ids(ids: Any, vocab_size: int, queue: Queue | None = None) -> Ids:
    if isinstance(ids, str):
        raise ValueError("a stream takes token ids, not text: use `runtime.tokenizer.encode(text)`")
    if isinstance(ids, Sequence):
        check_total(len(ids))
    elif not isinstance(ids, np.ndarray) and is_on_device(ids):
        ids = download(
            ids, queue, "these token ids"
        )  # ids are small, and must be checked before anything runs
    try:
        array = np.frombuffer(ids, np.uint8) if isinstance(ids, bytes) else np.asarray(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"token ids must be a flat list or array of whole numbers: {error}") from None
    if array.ndim != 1:
        given = f"shape {array.shape}" if array.ndim else reprlib.repr(ids)
        raise ValueError(f"token ids must be a flat list or array, such as [5, 6], not {given}")
    if not array.size:
        return []
    if array.dtype.kind not in "iu":
        raise ValueError(
            f"token ids must be whole numbers from 0 to {vocab_size - 1}, not {reprlib.repr(ids)}"
        )
    check_total(array.size)
    if int(array.min()) < 0 or int(array.max()) >= vocab_size:
        index = int(((array < 0) | (array >= vocab_size)).argmax())
        raise ValueError(
            f"token id {array[index]} at position {index} is outside the vocabulary, 0 to {vocab_size - 1}"
        )
    return array


def download(array: Any, queue: Queue | None, what: str) -> np.ndarray:
    if queue is None:
        raise ValueError(
            f"{what} are on a GPU: copy them to the host, or feed them to the tensorrt or torch "
            "back end on a GPU"
        )
    view = View.of(array, queue)
    check_total(math.prod(view.shape[:1]))
    return view.download(queue)


def check_total(tokens: int) -> None:
    if tokens > MAX_CALL_TOKENS:
        raise ValueError(
            f"{tokens} tokens are more than the {MAX_CALL_TOKENS} of one call: feed them in parts"
        )


def pack(block: list[Piece], rows: Sequence[Ids], slots: Sequence[int], last_only: bool) -> Batch:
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

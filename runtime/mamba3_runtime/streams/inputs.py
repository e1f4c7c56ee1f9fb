"""Checking the token ids that callers feed, and the size of a call."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda.arrays import View, is_on_device
from mamba3_plugins.cuda.queues import Queue

Ids = Sequence[int] | np.ndarray
MAX_CALL_TOKENS = 1 << 24


def check_ids(ids: Any, vocab_size: int, queue: Queue | None = None) -> Ids:
    if isinstance(ids, str):
        raise ValueError("a stream takes token ids, not text: use `runtime.tokenizer.encode(text)`")
    if isinstance(ids, Sequence):
        check_total(len(ids))
    elif not isinstance(ids, np.ndarray) and is_on_device(ids):
        view = view_of(ids, queue, "these token ids")
        check_total(math.prod(view.shape[:1]))
        assert queue is not None
        ids = view.download(queue)  # they must be checked before anything runs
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


def view_of(array: Any, queue: Queue | None, what: str) -> View:
    if queue is None:
        raise ValueError(
            f"{what} are on a GPU: copy them to the host, or feed them to the tensorrt or torch "
            "back end on a GPU"
        )
    return View.of(array, queue)


def check_total(tokens: int) -> None:
    if tokens > MAX_CALL_TOKENS:
        raise ValueError(
            f"{tokens} tokens are more than the {MAX_CALL_TOKENS} of one call: feed them in parts"
        )

"""Tokenising a data file's text and rows. A token that is not to be predicted is stored as ~id."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from mamba3_finetune.data.rows import in_blocks, passages
from mamba3_runtime.text.tokenizer import Tokenizer

IGNORED = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks")
_ANSWER_KEY = re.compile(
    r"(?<![a-z])(answer|assistant|chosen|completion|label|output|reply|response|solution|summary|target)s?"
    r"(_?(text|ids))?$",
    re.I,
)
_MASK_KEY = re.compile(r"(?<!attention_)masks?$|^seq_lengths$", re.I)  # the latter marks a packed row


class Encoder:
    """Gives tokens as int32 arrays."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer, self.vocab_size = tokenizer, vocab_size

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer, and the checkpoint names none; give --tokenizer")
        return self._tokenizer

    def document(self, blocks: Iterator[str]) -> Iterator[np.ndarray]:
        """A text between BOS and EOS, if the tokenizer has them. An empty text has no tokens."""
        return self._encode(chain([head], blocks)) if (head := next(blocks, "")) else iter(())

    def row(self, row: Any) -> tuple[np.ndarray, list[str]]:
        """A row's tokens, and its ignored keys that look as if they say what is to be predicted."""
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {reprlib.repr(row)}")
        left = {key: value for key, value in row.items() if value is not None}  # keys leave as they are read
        if "input_ids" in left:
            runs = [self._ids(left)]
        elif "completion" in left or ("prompt" in left and "text" not in left):
            runs = [~run for run in self._encode(_text(left, "prompt"), eos=False)]
            runs += self._encode(_text(left, "completion"), bos=False)
        elif "text" in left:
            runs = list(self.document(_text(left, "text")))
        else:
            keys = reprlib.repr([key if key in left else f"{key} (null)" for key in row])
            raise ValueError(
                f'a row needs "text", or "prompt" and "completion", or "input_ids"; it has {keys}'
            )
        tokens = np.concatenate([np.empty(0, np.int32), *runs])
        masked = tokens.min(initial=0) < 0  # then the row has already said which part is the answer
        return tokens, [
            key for key in left if _MASK_KEY.search(key) or (not masked and _ANSWER_KEY.search(key))
        ]

    def _encode(self, blocks: Iterator[str], bos: bool = True, eos: bool = True) -> Iterator[np.ndarray]:
        """A passage at a time, since a tokenizer takes hundreds of bytes for each character of a call."""
        encode, before, last = self.tokenizer.encode, "", None
        for passage in passages(blocks):
            ids = encode(before + passage, bos=bos and not before)
            if before:  # some tokenizers mark the start of a text, so a passage follows the end of the last
                known = encode(before, bos=False)
                ids = ids[len(known) :] if ids[: len(known)] == known else encode(passage, bos=False)
            yield np.array(ids, np.int32)
            before, last = passage[-32:], ids[-1] if ids else last
        if eos and last not in self.tokenizer.eos_ids:
            yield np.array(self.tokenizer.eos_ids[:1], np.int32)

    def _ids(self, row: dict[str, Any]) -> np.ndarray:
        ids = _integers(row, "input_ids")
        kept = _integers(row, "attention_mask", len(ids)) != 0 if "attention_mask" in row else slice(None)
        labels = _integers(row, "labels", len(ids))[kept] if "labels" in row else ids[kept]
        masks = {key: _integers(row, key, len(ids))[kept] for key in _LOSS_MASKS if key in row}
        ids, predicted = ids[kept], labels != IGNORED
        if len(bad := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise ValueError(f'"input_ids" holds {bad[0]}, outside the range 0 to {self.vocab_size - 1}')
        if len(bad := labels[predicted & (labels != ids)]):
            raise ValueError(f'"labels" must repeat "input_ids", unshifted, or be {IGNORED}, not {bad[0]}')
        for key, mask in masks.items():
            if ((mask != 0) & (mask != 1)).any():
                raise ValueError(f'"{key}" must hold only 0 and 1')
            predicted &= mask == 1
        return np.where(predicted, ids, ~ids).astype(np.int32)


def _text(row: dict[str, Any], key: str) -> Iterator[str]:
    if not isinstance(text := row.pop(key, None), str):
        raise ValueError(
            f'"{key}" must be a string, and is {"missing" if text is None else reprlib.repr(text)}'
        )
    return in_blocks(text)


def _integers(row: dict[str, Any], key: str, length: int | None = None) -> np.ndarray:
    values, kinds = row.pop(key), (int, float, bool) if "mask" in key else (int, float)
    if not isinstance(values, list) or not all(
        type(x) in kinds and x % 1 == 0 and abs(x) < 2**63 for x in values
    ):
        raise ValueError(f'"{key}" must be a list of whole numbers, not {reprlib.repr(values)}')
    if length not in (None, len(values)):
        raise ValueError(f'"{key}" must be as long as "input_ids"')
    return np.array(values, np.int64)

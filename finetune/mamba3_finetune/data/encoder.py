"""From a row of a data file to tokens. A token that is not to be predicted is stored as ~id."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

from mamba3_runtime.text.tokenizer import Tokenizer

IGNORED = -100


class Encoder:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer, self.vocab_size = tokenizer, vocab_size

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer, and the checkpoint names none; give --tokenizer")
        return self._tokenizer

    def document(self, passages: Iterator[str]) -> Iterator[list[int]]:
        """A text between BOS and EOS, if the tokenizer has them. An empty text has no tokens."""
        last: list[int] = []
        for passage in filter(None, passages):
            yield (ids := self.tokenizer.encode(passage, bos=not last))
            last = ids or last
        if last:
            yield self._ending(last)

    def row(self, row: Any) -> list[int]:
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {reprlib.repr(row)}")
        keys = reprlib.repr([key if value is not None else f"{key} (null)" for key, value in row.items()])
        row = {key: value for key, value in row.items() if value is not None}
        if "input_ids" in row:
            return self._ids(row)
        if "completion" in row or ("prompt" in row and "text" not in row):
            prompt = self.tokenizer.encode(_string(row, "prompt"))
            completion = self.tokenizer.encode(_string(row, "completion"), bos=False)
            return [~token for token in prompt] + completion + self._ending(completion)
        if "text" in row:
            return [token for ids in self.document(iter([_string(row, "text")])) for token in ids]
        raise ValueError(f'a row needs "text", or "prompt" and "completion", or "input_ids"; it has {keys}')

    def _ending(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_ids
        return [] if ids and ids[-1] in eos else list(eos[:1])

    def _ids(self, row: dict[str, Any]) -> list[int]:
        ids = _integers(row, "input_ids")
        labels = _integers(row, "labels") if "labels" in row else ids
        mask = _integers(row, "attention_mask") if "attention_mask" in row else [1] * len(ids)
        if not len(ids) == len(labels) == len(mask):
            raise ValueError('"labels" and "attention_mask" must be as long as "input_ids"')
        tokens = []
        for token, label, kept in zip(ids, labels, mask, strict=True):
            if not kept:
                continue
            if not 0 <= token < self.vocab_size:
                raise ValueError(f'"input_ids" holds {token}, outside the range 0 to {self.vocab_size - 1}')
            if label not in (token, IGNORED):
                raise ValueError(f'"labels" must repeat "input_ids", unshifted, or be {IGNORED}, not {label}')
            tokens.append(~token if label == IGNORED else token)
        return tokens


def _string(row: dict[str, Any], key: str) -> str:
    if not isinstance(row.get(key), str):
        raise ValueError(
            f'"{key}" must be a string, and is {reprlib.repr(row[key]) if key in row else "missing"}'
        )
    return row[key]


def _integers(row: dict[str, Any], key: str) -> list[int]:
    values = row[key]
    if not isinstance(values, list) or not all(
        type(x) is int or (type(x) is float and x.is_integer()) for x in values
    ):
        raise ValueError(f'"{key}" must be a list of whole numbers, not {reprlib.repr(values)}')
    return [int(x) for x in values]

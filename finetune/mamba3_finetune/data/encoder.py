"""Tokenising a data file's text and rows. A token that is not to be predicted is stored as ~id."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from mamba3_finetune.data.columns import CHAT_KEYS, PROMPT_PARTS, Columns
from mamba3_finetune.data.conversations import Conversation, alpaca_prompt, alpaca_row, chat_row, text
from mamba3_finetune.data.rows import in_blocks, passages
from mamba3_runtime.text.chat import ChatTemplate, find_template
from mamba3_runtime.text.tokenizer import Tokenizer

IGNORED = -100
_ALPACA = {"instruction", "output"}
_LOSS_MASKS = ("completion_mask", "assistant_masks")
_ANSWER_KEY = re.compile(
    r"(?<![a-z])(answer|assistant|chosen|completion|conversation|label|message|output|reply|response|solution"
    r"|summary|target)s?(_?(text|ids))?$",
    re.I,
)
_MASK_KEY = re.compile(r"(?<!attention_)masks?$|^(loss|token)_weights?$|^seq_lengths$|^cu_seq", re.I)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_HOW_TO_MARK = 'only "completion" beside "prompt", or "labels" or a mask beside "input_ids", marks an answer'
_HOW_TO_JOIN = 'put its text in the prompt, or give "messages"'
_PACKED = "that pack several sequences, each of which would see those before it: give one in each row"
_NO_TEMPLATE = 'of strings, which get no chat template unless the columns are "instruction" and "output"'
_TODAY = datetime(2025, 1, 1)  # for templates that state the date, since a run must repeat on another day


class Encoder:
    """Gives tokens as int32 arrays. `template` is as for `find_template`."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        columns: Columns | None = None,
        template: str | os.PathLike[str] | None = None,
    ) -> None:
        self._tokenizer, self.vocab_size = tokenizer, vocab_size
        self.columns, self._given_template = columns or Columns(), template

    @cached_property
    def template(self) -> ChatTemplate | None:
        """Found on first use, so that a broken template stops only work on chat rows."""
        return find_template(self.tokenizer, self._given_template)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer, and the checkpoint names none; give --tokenizer")
        return self._tokenizer

    def document(self, blocks: Iterator[str]) -> Iterator[np.ndarray]:
        """A text between BOS and EOS, if the tokenizer has them. An empty text has no tokens."""
        return self._encode(chain([head], blocks)) if (head := next(blocks, "")) else iter(())

    def row(self, row: Any) -> tuple[np.ndarray, list[str]]:
        """A row's tokens, and what to warn of, such as an ignored key that looks like the answer."""
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {reprlib.repr(row)}")
        left, notes = self.columns.select(row), list[str]()  # keys leave as they are read
        if tokenised := "input_ids" in left:
            notes += [_PACKED] * _is_packed(left)
            runs = [self._ids(left)]
        elif "text" in left and "completion" not in left:
            runs = list(self.document(in_blocks(text(left, "text"))))
        elif "completion" in left and list not in (type(left.get("prompt")), type(left["completion"])):
            notes += [_NO_TEMPLATE] * (self._given_template is not None)
            runs = self._pair(text(left, "prompt"), text(left, "completion"))
        elif "completion" in left or left.keys() & CHAT_KEYS:
            runs = self._chat(chat_row(left), notes)
        elif left.keys() >= _ALPACA and (self.template or left.get("history")):
            runs = self._chat(alpaca_row(left), notes)
        elif left.keys() >= _ALPACA:
            runs = self._pair(alpaca_prompt(left), text(left, "output"))
        elif "prompt" in left:
            raise ValueError(
                '"completion" must be a string, and is missing; --completion-column names another'
            )
        else:
            raise self.columns.missing([key if row[key] is not None else f"{key} (null)" for key in row])
        tokens = np.concatenate([np.empty(0, np.int32), *runs])
        masked = tokens.min(initial=0) < 0  # then the row has already said which part is the answer
        for key, value in left.items():
            if _MASK_KEY.search(key) or (not masked and _ANSWER_KEY.search(_WORD_START.sub("_", key))):
                notes.append(f"with the key {key[:40]!r}, which is ignored: {_HOW_TO_MARK}")
            elif masked and not tokenised and key.lower() in PROMPT_PARTS and value:
                notes.append(f"with the key {key.lower()!r}, which is no part of the prompt: {_HOW_TO_JOIN}")
            elif key == "label" and str(value).lower() == "false":
                notes.append('whose "label" is false, and which are trained on like the others')
        return tokens, notes

    def _pair(self, prompt: str, completion: str) -> list[np.ndarray]:
        runs = [~run for run in self._encode(in_blocks(prompt), eos=False)]
        return runs + list(self._encode(in_blocks(completion), bos=False))

    def _chat(self, chat: Conversation, notes: list[str]) -> list[np.ndarray]:
        """The template's text and nothing else. A token is predicted if any part of it is in an answer."""
        if self.template is None:
            raise ValueError(
                "a conversation needs a chat template, and the tokenizer has none: give --chat-template a "
                ".jinja file, another model's name, or chatml"
            )
        variables = {"strftime_now": _TODAY.strftime} | chat.variables
        whole, answers = self.template.answers(chat.messages, chat.turns, **variables)
        if any(chat.messages[turn].get("tool_calls") for turn in chat.turns):
            bare = [message | {"tool_calls": None} for message in chat.messages]
            with suppress(ValueError):  # then the template does read them
                if self.template.render(bare, **variables) == whole:
                    notes.append("whose tool calls the chat template leaves out: give one that has them")
        starts, ends = np.array([*answers, (len(whole), len(whole))]).T
        runs, done, spans_of = [], 0, self.tokenizer.spans
        for before, passage in _with_context(in_blocks(whole)):
            ids, spans = spans_of(before + passage)
            if ids[: len(known := spans_of(before)[0])] != known:
                before, known, (ids, spans) = "", [], spans_of(passage)
            tokens = np.array(ids[len(known) :], np.int32)
            first, last = np.array(spans, np.int64).reshape(-1, 2)[len(known) :].T + done - len(before)
            answer = np.searchsorted(ends[:-1], first, side="right")  # the first that ends after its start
            runs.append(np.where(last > starts[answer], tokens, ~tokens))
            done += len(passage)
        eos = self.tokenizer.eos_ids
        if eos and answers and not any(np.isin(run, eos).any() for run in runs):
            notes.append("whose answers hold no EOS, so generation will need a stop string to end a turn")
        return runs

    def _encode(self, blocks: Iterator[str], bos: bool = True, eos: bool = True) -> Iterator[np.ndarray]:
        encode, last = self.tokenizer.encode, None
        for before, passage in _with_context(blocks):
            ids = encode(before + passage, bos=bos and not before)
            if before:
                known = encode(before, bos=False)
                ids = ids[len(known) :] if ids[: len(known)] == known else encode(passage, bos=False)
            yield np.array(ids, np.int32)
            last = ids[-1] if ids else last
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


def _with_context(blocks: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Text a passage at a time, since a tokenizer takes hundreds of bytes for each character of a call.

    Each comes after the end of the last, because some tokenizers mark the start of a text.
    """
    before = ""
    for passage in passages(blocks):
        yield before, passage
        before = passage[-32:]


def _is_packed(row: dict[str, Any]) -> bool:
    """Other trainers mark the sequences of a row by numbers in the mask, or by positions that start again."""
    mask, positions = row.get("attention_mask"), row.get("position_ids")
    restarts = isinstance(positions, list) and sum(pair == (0, 1) for pair in pairwise(positions)) > 1
    return restarts or (isinstance(mask, list) and 2 in mask)


def _integers(row: dict[str, Any], key: str, length: int | None = None) -> np.ndarray:
    values, kinds = row.pop(key), (int, float, bool) if "mask" in key else (int, float)
    if not isinstance(values, list) or not all(
        type(x) in kinds and x % 1 == 0 and abs(x) < 2**63 for x in values
    ):
        raise ValueError(f'"{key}" must be a list of whole numbers, not {reprlib.repr(values)}')
    if length not in (None, len(values)):
        raise ValueError(f'"{key}" must be as long as "input_ids"')
    return np.array(values, np.int64)

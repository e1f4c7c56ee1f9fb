"""The kinds of row, and which of a row's keys or a table's columns say what."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

# The keys that make each kind of row, in order of precedence.
_EXACT = (("input_ids",), ("prompt", "completion"), ("text",))
CHAT_KEYS = ("messages", "conversations", "conversation")
_KINDS = (*_EXACT, *((key,) for key in CHAT_KEYS), ("instruction", "output"))
_CHAT_EXTRAS = ("system", "tools", "chat_template_kwargs")
PROMPT_PARTS = ("system", "system_prompt", "input", "context")  # which a kind of row may have no place for
# Keys whose values are not text, and which a table's cell holds as JSON.
STRUCTURED = (
    *("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "position_ids"),
    *(*CHAT_KEYS, "history", "tools", "chat_template_kwargs"),
)
_READ = {*STRUCTURED, *_CHAT_EXTRAS, "input", "label", *(key for kind in _KINDS for key in kind)}


def folded(name: str) -> str:
    return name.strip().lstrip("\ufeff").casefold()


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. Without any, a row's keys must be the usual ones."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.text, self.prompt or self.completion, self.messages))) > 1:
            raise ValueError("name a text column, a messages column, or prompt and completion columns")
        if self.prompt and folded(self.prompt) == folded(self.completion or "completion"):
            raise ValueError(f"the prompt and the completion cannot both be the column {self.prompt!r}")

    @cached_property
    def named(self) -> dict[str, str]:
        """The user's name for each usual key."""
        if self.prompt or self.completion:
            return {"prompt": self.prompt or "prompt", "completion": self.completion or "completion"}
        return {key: name for key, name in (("text", self.text), ("messages", self.messages)) if name}

    def usual(self, name: str) -> str:
        """The key under which a column is read."""
        return next((key for key, own in self.named.items() if folded(own) == folded(name)), folded(name))

    def reads(self, name: str) -> bool:
        return self.usual(name) in _READ

    def suffice(self, names: Iterable[str]) -> bool:
        """Whether columns of these names make a row."""
        kinds = [map(folded, self.named.values())] if self.named else _KINDS
        return any(map(set(map(folded, names)).issuperset, kinds))

    def select(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row's values under the usual keys, without nulls. Letter case matters only to break a tie."""
        values = {key: value for key, value in row.items() if value is not None}
        if not self.named and any(values.keys() >= set(kind) for kind in _EXACT):
            return values
        loose = {folded(key): value for key, value in values.items()} | values
        if not self.named:
            return {folded(key): loose[folded(key)] for key in values}
        if not self.suffice(values):
            raise self.missing([key if key in values else f"{key} (null)" for key in row])
        named = {key: loose.get(name, loose[folded(name)]) for key, name in self.named.items()}
        extras = *_CHAT_EXTRAS, *PROMPT_PARTS
        return named | {key: loose[key] for key in extras if key in loose and self.usual(key) == key}

    def missing(self, found: Collection[str], what: str = "a row") -> ValueError:
        shown = f"[{', '.join(map(reprlib.repr, list(found)[:20]))}]"
        if self.named:
            return ValueError(f"{what} needs {' and '.join(map(repr, self.named.values()))}; it has {shown}")
        return ValueError(
            f'{what} needs "text", "prompt" and "completion", "messages", "instruction" and "output", or '
            f'"input_ids"; it has {shown}. Name other columns with --text-column, --messages-column, or '
            "--prompt-column and --completion-column"
        )

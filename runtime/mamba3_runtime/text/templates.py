"""Which chat template each of a runtime's models has: the base, and its adapters."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.chat import ChatTemplate, select_template
from mamba3_runtime.text.tokenizer import Tokenizer
from mamba3_runtime.updating.adapters import Adapter

_NO_TEMPLATE = (
    "the model has no chat template: give --chat-template a .jinja file, another model's folder or "
    "Hugging Face id, or chatml"
)


class Templates:
    """The one given at start, else an adapter's, else the tokenizer's, which a reload may change.

    A template is compiled on first use, so that a broken one stops only chats.
    """

    def __init__(
        self, runtime: Runtime, tokenizer: Tokenizer | None, given: Mapping[str, str] | None
    ) -> None:
        self._runtime, self._tokenizer, self._given = runtime, tokenizer, given
        self._compiled: WeakKeyDictionary[object, tuple[Tokenizer, ChatTemplate | None]] = WeakKeyDictionary()

    def find(self, adapter: Adapter | None) -> tuple[Tokenizer, ChatTemplate]:
        """Blocks. Raises ValueError if the model has no tokenizer, no template, or a broken one."""
        if (tokenizer := self._tokenizer or self._runtime.tokenizer) is None:
            raise ValueError("the bundle has no tokenizer, which a chat needs: give one with --tokenizer")
        weights = adapter.weights if adapter else None
        owner, template = self._compiled.get(weights or self, (None, None))
        if owner is not tokenizer:
            template = select_template([tokenizer.files, weights.chat_files if weights else {}], self._given)
            self._compiled[weights or self] = tokenizer, template
        if template is None:
            raise ValueError(_NO_TEMPLATE)
        return tokenizer, template

"""A conversation that goes on turn by turn, in which a scheduler's prefix cache carries the state."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.chat import Message
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.prompts import chat_prompt
from mamba3_runtime.text.sampling import Sampler
from mamba3_runtime.text.schema import Schema
from mamba3_runtime.text.templates import Templates
from mamba3_runtime.text.tokenizer import Tokenizer

_STATES, _ID_BYTES = 8, 32 << 20  # what the cache has room for: the last turns' states, and their ids


class Conversation:
    """Has the runtime to itself until `close`. A bad argument, or a missing template, is a ValueError.

    Args:
        sources: From `read_template`, in place of the adapter's or the tokenizer's template.
        schema: A JSON schema that every answer follows.
        sampling: The arguments of each answer's `Sampler`.
        ending: The arguments of its `Completion`, from `max_tokens` on.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        system: str | None,
        tokenizer: Tokenizer | None,
        sources: Mapping[str, str] | None,
        adapter: str | None,
        schema: Mapping[str, Any] | None,
        sampling: Mapping[str, Any],
        ending: Mapping[str, Any],
    ) -> None:
        if runtime.manifest.kind != LANGUAGE_MODEL:
            raise ValueError("a chat needs a language model, and this bundle is not one")
        self._adapter = None if adapter is None else runtime.find_adapter(adapter)
        self._tokenizer, self._template = Templates(runtime, tokenizer, sources).find(self._adapter)
        self._tokenizer.check_fits(runtime.vocab_size)
        compiled = {"schema": None if schema is None else Schema(schema, self._tokenizer)}
        self._sampling, self._ending = {**sampling, **compiled}, {**ending, **compiled}
        Sampler(**self._sampling).check(runtime.vocab_size)
        Completion(self._tokenizer, (), **self._ending).check(runtime.vocab_size)
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.prompt_tokens = self.cached_tokens = 0  # of the last answer, as is the following
        self.finish_reason: str | None = None
        self._scheduler = Scheduler(runtime, cache_bytes=_STATES * runtime.manifest.state_bytes + _ID_BYTES)

    def answer(self, text: str) -> Generator[str, None, None]:
        """The answer to the user's `text`, in pieces.

        An answer that is left early stays in the conversation as far as it went. If it had not begun, the
        conversation is as it was.
        """
        asked = [*self.messages, {"role": "user", "content": text}]
        ids, turn, checkpoints = chat_prompt(self._tokenizer, self._template, asked)
        completion, pieces = Completion(self._tokenizer, ids, turn=turn, **self._ending), []
        tokens = self._scheduler.generate(
            ids,
            max_tokens=self._ending["max_tokens"],
            sampler=Sampler(**self._sampling),
            stop_ids=completion.stop_ids,
            until=completion.until,
            adapter=self._adapter,
            checkpoints=checkpoints,
        )
        try:
            with closing(tokens):
                for token in tokens:
                    if piece := completion.push(token.id, token.final):
                        pieces.append(piece)
                        yield piece
                    if completion.finish_reason:
                        break
        finally:
            self.prompt_tokens, self.cached_tokens = len(ids), tokens.cached_tokens
            self.finish_reason = completion.finish_reason
            if pieces or completion.finish_reason:
                self.messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]

    def close(self) -> None:
        self._scheduler.close(cancel=True)

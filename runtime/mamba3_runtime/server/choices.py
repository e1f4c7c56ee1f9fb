"""One choice of an OpenAI completion: from its tokens to the pieces of its JSON."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any

from mamba3_runtime.scheduling import Generation, Token
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.tokenizer import Tokenizer

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Choice:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        completion: Completion,
        *,
        echo: str | None,
        logprobs: bool,
    ) -> None:
        """`echo` is the prompt's text, if it is to come first."""
        self.completion = completion
        self._index, self._tokenizer, self._logprobs = index, tokenizer, logprobs
        self._text = [echo or ""]
        self._echoes = len(prompt) if logprobs and echo is not None else 0  # prompt tokens still to come
        self._decoder = tokenizer.decoder(() if self._echoes else prompt[-8:])
        self._offset = 0
        self._rows: list[tuple] = []

    async def pieces(self, tokens: Generation) -> AsyncIterator[dict[str, Any]]:
        """A piece for whatever has come, each time that there is something to show."""
        async for token in tokens:
            if self._push(token):
                break
            if not tokens.ready and (self._rows or any(self._text)):
                yield self._take(None)
        tokens.close()
        yield self._take(self.completion.finish_reason)

    async def whole(self, tokens: Generation) -> dict[str, Any]:
        async for token in tokens:
            if self._push(token):
                break
        tokens.close()
        return self._take(self.completion.finish_reason)

    def _push(self, token: Token) -> bool:
        if self._logprobs:
            self._score(token)
        if self._echoes:
            self._echoes -= 1
            return False
        self._text.append(self.completion.push(token.id))
        return self.completion.finish_reason is not None

    def _score(self, token: Token) -> None:
        top: dict[str, float] | None = None
        label = self._label(token.id)
        if token.logprob is not None:
            top = {}
            for id, logprob in (dict(token.top) | {token.id: token.logprob}).items():
                name = self._label(id)
                top[f"token_id:{id}" if id != token.id and (name == label or name in top) else name] = logprob
        self._rows.append((label, token.logprob, top, self._offset))
        self._offset += len(self._decoder.push(token.id))

    def _label(self, id: int) -> str:
        text = self._tokenizer.spell(id)
        return text if text and "\ufffd" not in text else f"token_id:{id}"

    def _take(self, finish_reason: str | None) -> dict[str, Any]:
        text, rows, self._text, self._rows = "".join(self._text), self._rows, [], []
        columns = {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
        logprobs = columns if self._logprobs else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}


class Numerals(Tokenizer):
    """Stands in where a bundle has no tokenizer: a token's text is a space and its id."""

    name = "none"
    size = 0

    def _encode(self, text: str) -> list[int]:
        raise ValueError("the bundle has no tokenizer: send token ids, or serve it with --tokenizer")

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return "".join(f" {token}" for token in ids)

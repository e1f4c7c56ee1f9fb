"""One choice's tokens as pieces of a response, in the shape of a text completion or of a chat completion."""

from __future__ import annotations

from typing import Any, ClassVar

from mamba3_runtime.scheduling import Token
from mamba3_runtime.server.plans import Plan, Prompt

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Choice:
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what a response is called: whole, and in a stream

    def __init__(self, index: int, plan: Plan, prompt: Prompt) -> None:
        self._index, self._plan, self._tokenizer = index, plan, plan.tokenizer
        self._scored = plan.asked.alternatives is not None
        self.completion = plan.completion(prompt)
        self._text: list[str] = []
        self._rows: list[Any] = []  # of logprobs

    @staticmethod
    def openings(plan: Plan) -> list[dict[str, Any]]:
        """The pieces that go out just before the first that any choice gives."""
        return []

    @property
    def pending(self) -> bool:
        """Whether `take` has anything to give."""
        return bool(self._rows) or any(self._text)

    def push(self, token: Token) -> bool:
        """Add the next token, and return whether the choice has ended."""
        self._text.append(self.completion.push(token.id, token.final))
        if self._scored:
            self._score(token)
        return self.completion.finish_reason is not None

    def take(self, finish_reason: str | None) -> dict[str, Any]:
        """What has been added since the last call."""
        text, rows, self._text, self._rows = "".join(self._text), self._rows, [], []
        logprobs = self._logprobs(rows) if self._scored else None
        return {
            "index": self._index,
            **self._content(text),
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }

    def _score(self, token: Token) -> None:
        raise NotImplementedError

    def _content(self, text: str) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, rows: list[Any]) -> dict[str, Any]:
        raise NotImplementedError


class TextChoice(Choice):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, index: int, plan: Plan, prompt: Prompt) -> None:
        super().__init__(index, plan, prompt)
        self._text += [prompt.echo, self.completion.lead(list(map(int, prompt.ids[prompt.whole :])))]
        self._echoed, self._offset = iter(prompt.offsets), sum(map(len, self._text))
        self._decoder = self._tokenizer.decoder(prompt.ids if self._scored else ())

    def push(self, token: Token) -> bool:
        if (offset := next(self._echoed, None)) is None:
            return super().push(token)
        self._add_row(token, offset)
        return False

    def _score(self, token: Token) -> None:
        self._add_row(token, self._offset)
        self._offset += len(self._decoder.push(token.id))

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, rows: list[Any]) -> dict[str, Any]:
        return {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}

    def _add_row(self, token: Token, offset: int) -> None:
        top: dict[str, float] | None = None
        label = self._label(token.id)
        if token.logprob is not None:
            top = {}
            for id, logprob in (dict(token.top) | {token.id: token.logprob}).items():
                name = self._label(id)
                top[f"token_id:{id}" if id != token.id and (name == label or name in top) else name] = logprob
        self._rows.append((label, token.logprob, top, offset))

    def _label(self, id: int) -> str:
        text = self._tokenizer.spell(id)
        return text if text and "\ufffd" not in text else f"token_id:{id}"


class ChatChoice(Choice):
    """The role waits for the first text, since benchmarks take the first event for the first token."""

    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, index: int, plan: Plan, prompt: Prompt) -> None:
        super().__init__(index, plan, prompt)
        self._begun = _has_openings(plan)

    @staticmethod
    def openings(plan: Plan) -> list[dict[str, Any]]:
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **empty} for index in range(plan.asked.n) if _has_openings(plan)]

    def _score(self, token: Token) -> None:
        if token.id not in self.completion.stop_ids:
            top = [self._entry(*alternative) for alternative in token.top]
            self._rows.append(self._entry(token.id, token.logprob) | {"top_logprobs": top})

    def _content(self, text: str) -> dict[str, Any]:
        message = {"content": text} if self._begun else {"role": "assistant", "content": text}
        self._begun = True
        return {"delta": message} if self._plan.asked.stream else {"message": message | {"refusal": None}}

    def _logprobs(self, rows: list[Any]) -> dict[str, Any]:
        return {"content": rows, "refusal": None}

    def _entry(self, id: int, logprob: float | None) -> dict[str, Any]:
        if (data := self._tokenizer.raw_bytes(id)) is None:  # after itself, a token keeps its leading space
            once, twice = (self._tokenizer.decode([id] * count, special=True) for count in (1, 2))
            data = twice[len(once) :].encode()
        return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}


def _has_openings(plan: Plan) -> bool:
    """The openai client needs several streamed choices to begin in order, and without logprobs."""
    return plan.asked.stream and plan.asked.n > 1

"""Runs the choices of an OpenAI completion, and turns their tokens into pieces of the response."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any, NamedTuple

from pydantic_core import to_json
from starlette.exceptions import HTTPException

from mamba3_runtime.scheduling import Scheduler, Token
from mamba3_runtime.scheduling.worker import MAX_UNREAD
from mamba3_runtime.server.openai_schema import CompletionRequest
from mamba3_runtime.server.protocol import MAX_JSON_VALUES, Limits
from mamba3_runtime.streams.inputs import Ids
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.tokenizer import Tokenizer
from mamba3_runtime.updating.adapters import Adapter

TOKEN_BYTES, _LOGPROB_BYTES, _CHOICE_BYTES = 64, 256, 1 << 13  # estimates, as Python objects
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_SPARE_CHOICES = 8  # queued beyond the number of slots, so that a freed slot is filled at once
_TOKENS_PER_TURN = 16  # of one choice, before other tasks get the event loop


class Prompt(NamedTuple):
    ids: Ids
    whole: int  # how many of the ids `echo` covers: the rest begin a character that the completion finishes
    echo: str = ""
    offsets: Sequence[int] = ()  # where each id starts in `echo`, if its logprob is wanted


def read_prompt(tokenizer: Tokenizer, given: str | list[int], ids: Ids, asked: CompletionRequest) -> Prompt:
    if not len(ids):
        raise ValueError("a prompt is empty, and the model needs at least one token to go on from")
    if not asked.echo:
        return Prompt(ids, len(ids))
    scored = asked.logprobs is not None
    if isinstance(given, str):
        return Prompt(ids, len(ids), given, tokenizer.offsets(given) if scored else ())
    whole = tokenizer.whole_prefix(given) if asked.max_tokens else len(given)
    ends = accumulate(map(len, map(tokenizer.decoder(special=True).push, given[:-1])))
    return Prompt(ids, whole, tokenizer.decode(given[:whole], special=True), [0, *ends] if scored else ())


def check_size(asked: CompletionRequest, prompts: list[Prompt], limits: Limits) -> int:
    """Refuse too large a response, and return an estimate of the memory that the request takes."""
    count = asked.n * len(prompts)
    read, made = asked.n * sum(len(prompt.ids) for prompt in prompts), count * asked.max_tokens
    echo = asked.n * sum(len(to_json(prompt.echo)) for prompt in prompts)
    if echo > (limit := limits.response_bytes):
        raise HTTPException(413, f"the echoed prompts would take {echo} bytes, and the limit is {limit}")
    held = min(read * asked.echo + made, count * 2 * MAX_UNREAD) if asked.stream else read * asked.echo + made
    values = 0 if asked.logprobs is None else (asked.logprobs + 1) * held
    if values > MAX_JSON_VALUES and not asked.stream:
        raise HTTPException(413, f"{values} logprobs exceed the {MAX_JSON_VALUES} of a response: set stream")
    return count * _CHOICE_BYTES + (read + made) * TOKEN_BYTES + values * _LOGPROB_BYTES + 2 * echo


class Choices:
    """The pieces of all of a request's choices, for `async for`. Unless it streams, a choice is one piece."""

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        asked: CompletionRequest,
        prompts: list[Prompt],
        cleanup: ExitStack,
        adapter: Adapter | None,
    ) -> None:
        self._scheduler, self._tokenizer, self._asked, self._prompts = scheduler, tokenizer, asked, prompts
        # The group ends with the last choice, so that a reload doesn't wait for the response to be read.
        self._running, self._adapter = cleanup.enter_context(ExitStack()), adapter
        self._group = self._running.enter_context(scheduler.group())
        # It holds one piece, so that a slow client slows its choices.
        self._pieces: asyncio.Queue[dict[str, Any] | Exception] = asyncio.Queue(1)
        self._unfinished = asked.n * len(prompts)
        self._unstarted = iter(range(self._unfinished))
        read = sum(len(prompt.ids) for prompt in prompts)
        self.usage = {"prompt_tokens": read, "completion_tokens": 0, "total_tokens": read}
        for _ in range(min(self._unfinished, scheduler.runtime.max_streams + _SPARE_CHOICES)):
            cleanup.callback(asyncio.ensure_future(self._run_choices()).cancel)

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        while self._unfinished:
            if isinstance(piece := await self._pieces.get(), Exception):
                raise piece
            self._unfinished -= piece["finish_reason"] is not None
            if not self._unfinished:
                self._running.close()
            yield piece

    async def _run_choices(self) -> None:
        try:
            for index in self._unstarted:
                await self._run_choice(index, self._prompts[index // self._asked.n])
        except Exception as error:
            await self._pieces.put(error)

    async def _run_choice(self, index: int, prompt: Prompt) -> None:
        asked, choice = self._asked, _Choice(index, self._tokenizer, prompt, self._asked)
        tokens = self._scheduler.generate(
            prompt.ids,
            max_tokens=asked.max_tokens,
            sampler=asked.sampler(index % asked.n),
            stop_ids=self._tokenizer.eos_ids,
            logprobs=asked.logprobs,
            echo=bool(prompt.offsets),
            group=self._group,
            adapter=self._adapter,
        )
        with closing(tokens):
            async for token in tokens:
                if choice.push(token):
                    break
                if asked.stream and not tokens.ready and (choice.rows or any(choice.text)):
                    await self._pieces.put(choice.take(None))
                elif not choice.seen % _TOKENS_PER_TURN:
                    await asyncio.sleep(0)
        self.usage["completion_tokens"] += choice.completion.tokens
        self.usage["total_tokens"] += choice.completion.tokens
        await self._pieces.put(choice.take(choice.completion.finish_reason))


class _Choice:
    def __init__(self, index: int, tokenizer: Tokenizer, prompt: Prompt, asked: CompletionRequest) -> None:
        self._index, self._tokenizer, self._offsets = index, tokenizer, prompt.offsets
        self.completion = Completion(tokenizer, prompt.ids[: prompt.whole], asked.max_tokens, asked.stop)
        self.text = [prompt.echo, self.completion.lead(list(map(int, prompt.ids[prompt.whole :])))]
        self.rows: list[tuple] = []
        self.seen = 0  # tokens, with those of the echoed prompt
        self._decoder = None if asked.logprobs is None else tokenizer.decoder(list(prompt.ids[-8:]))
        self._offset = sum(map(len, self.text))

    def push(self, token: Token) -> bool:
        """Add the next token, and return whether the choice has ended."""
        self.seen += 1
        if self.seen <= len(self._offsets):
            self._add_row(token, self._offsets[self.seen - 1])
            return False
        if self._decoder:
            self._add_row(token, self._offset)
            self._offset += len(self._decoder.push(token.id))
        self.text.append(self.completion.push(token.id))
        return self.completion.finish_reason is not None

    def take(self, finish_reason: str | None) -> dict[str, Any]:
        text, rows, self.text, self.rows = "".join(self.text), self.rows, [], []
        columns = {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
        logprobs = columns if self._decoder else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _add_row(self, token: Token, offset: int) -> None:
        top: dict[str, float] | None = None
        label = self._label(token.id)
        if token.logprob is not None:
            top = {}
            for id, logprob in (dict(token.top) | {token.id: token.logprob}).items():
                name = self._label(id)
                top[f"token_id:{id}" if id != token.id and (name == label or name in top) else name] = logprob
        self.rows.append((label, token.logprob, top, offset))

    def _label(self, id: int) -> str:
        text = self._tokenizer.spell(id)
        return text if text and "\ufffd" not in text else f"token_id:{id}"


class Numerals(Tokenizer):
    """Stands in where a bundle has no tokenizer: a token's text is a space and its id."""

    name = "none"
    size = 0

    def _encode(self, text: str) -> list[int]:
        raise ValueError("the bundle has no tokenizer: send token ids, or serve it with --tokenizer")

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return "".join(f" {token}" for token in ids)

"""OpenAI's models and completions, and the tokenizer routes that lm-evaluation-harness looks for."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from mamba3_runtime.scheduling import Generation, Scheduler
from mamba3_runtime.server.choices import Choice, Numerals
from mamba3_runtime.server.protocol import (
    MAX_JSON_VALUES,
    Limits,
    check_model,
    cleanup,
    describe,
    dumps,
    parse,
    respond,
)
from mamba3_runtime.streams.inputs import check_ids
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.sampling import Sampler
from mamba3_runtime.text.tokenizer import Tokenizer

MAX_CHOICES = 1024
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
_THREAD_BYTES = 1 << 14  # a larger request is tokenized away from the event loop
T = TypeVar("T")


class _StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = None
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # not OpenAI's; other servers' clients send -1 for all
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Any = ()
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None
    # Clients send these at their defaults. Ignoring another value would be silently wrong.
    best_of: int = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict = {}
    suffix: str = ""

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, record: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in record.items() if value is not None}

    @field_validator("best_of", "frequency_penalty", "presence_penalty", "logit_bias", "suffix")
    @classmethod
    def _check_unused(cls, value: Any, info: ValidationInfo) -> Any:
        if value not in (1, info.data.get("n")) if info.field_name == "best_of" else value:
            raise ValueError("this server does not support it, so leave it out")
        return value

    @field_validator("prompt")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[str | list[int]]:
        prompts = prompt if type(prompt) is list and prompt and type(prompt[0]) is not int else [prompt]
        if all(type(one) is str or (type(one) is list and set(map(type, one)) <= {int}) for one in prompts):
            return prompts
        raise ValueError("must be a string, a list of token ids, or a list of either")

    @field_validator("stop")
    @classmethod
    def _list_stops(cls, stop: Any) -> list[str]:
        stops = stop if type(stop) is list else [stop]
        if len(stops) <= MAX_STOPS and all(type(one) is str and len(one) <= MAX_STOP_LENGTH for one in stops):
            return [one for one in stops if one]
        raise ValueError(
            f"must be a string or up to {MAX_STOPS}, of at most {MAX_STOP_LENGTH} characters each"
        )


class _TokenizeRequest(BaseModel):
    prompt: str
    add_special_tokens: bool = True


class _DetokenizeRequest(BaseModel):
    tokens: Annotated[list[int], Field(fail_fast=True)]


class OpenAI:
    def __init__(self, scheduler: Scheduler, name: str, limits: Limits, tokenizer: Tokenizer | None) -> None:
        self._scheduler, self._name, self._limits = scheduler, name, limits
        self._has_tokenizer = tokenizer is not None
        self._tokenizer = tokenizer or Numerals()
        self._vocab_size = scheduler.runtime.vocab_size
        self._tokenizer.check_fits(self._vocab_size)
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mamba3-runtime",
        }

    def add_routes(self, app: FastAPI) -> None:
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/models", self.models)
        app.add_route("/v1/models/{model}", self.model)
        if self._has_tokenizer:
            app.add_route("/tokenizer_info", self.tokenizer_info)
            app.add_route("/tokenize", self.tokenize, ["POST"])
            app.add_route("/detokenize", self.detokenize, ["POST"])

    async def models(self, request: Request) -> Response:
        return respond({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        check_model(self._name, request.path_params["model"])
        return respond(self._card)

    async def tokenizer_info(self, request: Request) -> Response:
        tokenizer = self._tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": next(iter(tokenizer.eos_ids), None)}
        return respond({key: None if id is None else tokenizer.spell(id) for key, id in ids.items()})

    async def tokenize(self, request: Request) -> Response:
        asked = parse(_TokenizeRequest, body := await request.body())
        ids = await _off_loop(
            body, lambda: self._tokenizer.encode(asked.prompt, bos=asked.add_special_tokens)
        )
        return respond({"tokens": ids, "count": len(ids)})

    async def detokenize(self, request: Request) -> Response:
        ids = parse(_DetokenizeRequest, body := await request.body()).tokens
        check_ids(ids, self._vocab_size)
        return respond({"prompt": await _off_loop(body, lambda: self._tokenizer.decode(ids))})

    async def completions(self, request: Request) -> Response:
        asked = parse(CompletionRequest, body := await request.body())
        check_model(self._name, self._name if asked.model is None else asked.model)
        count, limit = len(asked.prompt) * asked.n, min(MAX_CHOICES, self._scheduler.max_queue)
        if count > limit:
            raise ValueError(f"the request asks for {count} choices, and the limit is {limit}")
        prompts = await _off_loop(body, lambda: [self._read_prompt(one, asked) for one in asked.prompt])
        prompt_tokens = sum(len(ids) for ids, *_ in prompts)
        self._check_size(asked, asked.n * prompt_tokens, count * asked.max_tokens)
        choices: dict[Choice, Generation] = {}
        for index in range(count):
            choice, tokens = self._start(asked, index, *prompts[index // asked.n])
            choices[choice] = tokens
            cleanup(request).callback(tokens.close)

        def usage() -> dict[str, int]:
            made = sum(choice.completion.tokens for choice in choices)
            return {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": made,
                "total_tokens": prompt_tokens + made,
            }

        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        head["model"] = self._name
        if asked.stream:
            events = _events(request, head, choices, usage if asked.stream_options.include_usage else None)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, 200, headers, "text/event-stream")
        tasks = [asyncio.ensure_future(choice.whole(tokens)) for choice, tokens in choices.items()]
        for task in tasks:
            cleanup(request).callback(task.cancel)
        return respond(head | {"choices": await asyncio.gather(*tasks), "usage": usage()})

    def _check_size(self, asked: CompletionRequest, tokens_in: int, tokens_out: int) -> None:
        self._limits.check_tokens(tokens_in + tokens_out)
        if asked.logprobs is not None and not asked.stream:
            values = (asked.logprobs + 1) * (tokens_in * asked.echo + tokens_out)
            if values > MAX_JSON_VALUES:
                raise HTTPException(
                    413, f"{values} logprobs are more than the {MAX_JSON_VALUES} of one response: set stream"
                )

    def _read_prompt(
        self, prompt: str | list[int], asked: CompletionRequest
    ) -> tuple[list[int], str | None, int]:
        """The ids, the text to echo, and how many ids that covers: the rest begin an unfinished character."""
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        check_ids(ids, self._vocab_size)
        if not ids:
            raise ValueError("a prompt is empty, and the model needs at least one token to go on from")
        if not asked.echo:
            return ids, None, len(ids)
        if isinstance(prompt, str):
            return ids, prompt, len(ids)
        cut = self._tokenizer.whole_prefix(ids) if asked.max_tokens else len(ids)
        return ids, self._tokenizer.decode(ids[:cut]), cut

    def _start(
        self, asked: CompletionRequest, index: int, ids: list[int], echo: str | None, cut: int
    ) -> tuple[Choice, Generation]:
        seed = None if asked.seed is None else asked.seed + index % asked.n
        completion = Completion(self._tokenizer, ids[:cut], asked.max_tokens, asked.stop)
        if echo is not None:
            echo += completion.lead(ids[cut:])
        scored = asked.logprobs is not None
        choice = Choice(index, self._tokenizer, ids, completion, echo=echo, logprobs=scored)
        return choice, self._scheduler.generate(
            ids,
            max_tokens=asked.max_tokens,
            sampler=Sampler(asked.temperature, max(asked.top_k, 0), asked.top_p, seed),
            stop_ids=self._tokenizer.eos_ids,
            logprobs=asked.logprobs,
            echo=asked.echo and scored,
        )


async def _off_loop(body: bytes, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if len(body) > _THREAD_BYTES else work()


async def _events(
    request: Request, head: dict[str, Any], choices: dict[Choice, Generation], usage: Callable[[], Any] | None
) -> AsyncIterator[bytes]:
    queue: asyncio.Queue[dict[str, Any] | Exception] = asyncio.Queue(1)  # so a slow client slows its choices

    async def forward(choice: Choice, tokens: Generation) -> None:
        try:
            async for piece in choice.pieces(tokens):
                await queue.put(piece)
        except Exception as error:
            await queue.put(error)

    for choice, tokens in choices.items():
        cleanup(request).callback(asyncio.ensure_future(forward(choice, tokens)).cancel)
    unfinished = len(choices)
    while unfinished:
        if isinstance(piece := await queue.get(), Exception):
            yield _event(describe(request.scope, piece)[1])
            return
        unfinished -= piece["finish_reason"] is not None
        yield _event(head | {"choices": [piece]} | ({"usage": None} if usage else {}))
    if usage:
        yield _event(head | {"choices": [], "usage": usage()})
    yield b"data: [DONE]\n\n"


def _event(record: dict[str, Any]) -> bytes:
    return b"data: " + dumps(record) + b"\n\n"

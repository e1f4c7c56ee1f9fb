"""OpenAI's models and completions routes, and the tokenizer routes that lm-evaluation-harness uses."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.scheduling.worker import MAX_UNREAD
from mamba3_runtime.server.choices import Choices, Numerals, Prompt, read_prompt
from mamba3_runtime.server.openai_schema import (
    MAX_CHOICES,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from mamba3_runtime.server.protocol import (
    MAX_JSON_VALUES,
    Limits,
    check_model,
    describe_error,
    parse,
    respond,
)
from mamba3_runtime.streams.inputs import check_ids
from mamba3_runtime.text.tokenizer import Tokenizer, TooManyTokensError

_CHOICE_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 1 << 13, 64, 256  # estimates, as Python objects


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
        def work() -> dict[str, Any]:
            asked = parse(TokenizeRequest, request.state.resources.body)
            ids = self._encode(asked.prompt, self._limits.tokens, asked.add_special_tokens)
            return {"tokens": ids, "count": len(ids)}

        return await _compute_response(request, work)

    async def detokenize(self, request: Request) -> Response:
        def work() -> dict[str, Any]:
            ids = parse(DetokenizeRequest, request.state.resources.body).tokens
            self._limits.check_tokens(len(ids))
            check_ids(ids, self._vocab_size)
            return {"prompt": self._tokenizer.decode(ids, special=True)}

        return await _compute_response(request, work)

    async def completions(self, request: Request) -> Response:
        resources = request.state.resources
        asked, prompts = await resources.compute(len(resources.body), self._read, resources.body)
        resources.reserve(size := self._check_size(asked, prompts))
        choices = Choices(self._scheduler, self._tokenizer, asked, prompts, resources)
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        head["model"] = self._name
        if asked.stream:
            events = _events(request, head, choices, asked.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, 200, headers, "text/event-stream")
        pieces = sorted([piece async for piece in choices], key=lambda piece: piece["index"])
        return await resources.compute(
            size // _TOKEN_BYTES, respond, head | {"choices": pieces, "usage": choices.usage}
        )

    def _read(self, body: bytes) -> tuple[CompletionRequest, list[Prompt]]:
        """Tokenizing stops as soon as the request is known to be too large."""
        asked, prompts = parse(CompletionRequest, body), []
        check_model(self._name, self._name if asked.model is None else asked.model)
        if (count := len(asked.prompt) * asked.n) > MAX_CHOICES:
            raise ValueError(f"the request asks for {count} choices, and the limit is {MAX_CHOICES}")
        asked.sampler(0)  # checks its settings
        self._limits.check_tokens(tokens := count * asked.max_tokens)
        while asked.prompt:  # so that the lists of ids are not kept beside their arrays
            given = asked.prompt.pop(0)
            ids = (
                self._encode(given, (self._limits.tokens - tokens) // asked.n)
                if type(given) is str
                else given
            )
            self._limits.check_tokens(tokens := tokens + asked.n * len(ids))
            prompts.append(read_prompt(self._tokenizer, given, check_ids(ids, self._vocab_size), asked))
        return asked, prompts

    def _encode(self, text: str, limit: int, bos: bool = True) -> list[int]:
        try:
            return self._tokenizer.encode(text, bos=bos, limit=limit)
        except TooManyTokensError as error:
            message = (
                f"{error}, and the limit is {self._limits.tokens} for all that a request takes and asks for"
            )
            raise HTTPException(413, message) from None

    def _check_size(self, asked: CompletionRequest, prompts: list[Prompt]) -> int:
        """Refuse too large a response, and return an estimate of the memory that the request takes."""
        count = asked.n * len(prompts)
        tokens_in, tokens_out = asked.n * sum(len(prompt.ids) for prompt in prompts), count * asked.max_tokens
        echo = asked.n * sum(len(to_json(prompt.echo)) for prompt in prompts)
        if echo > (limit := self._limits.response_bytes):
            raise HTTPException(413, f"the echoed prompts would take {echo} bytes, and the limit is {limit}")
        scored = 0 if asked.logprobs is None else tokens_in * asked.echo + tokens_out
        values = ((asked.logprobs or 0) + 1) * (
            min(scored, count * 2 * MAX_UNREAD) if asked.stream else scored
        )
        if values > MAX_JSON_VALUES and not asked.stream:
            raise HTTPException(
                413, f"{values} logprobs are more than the {MAX_JSON_VALUES} of one response: set stream"
            )
        return (
            count * _CHOICE_BYTES
            + (tokens_in + tokens_out) * _TOKEN_BYTES
            + values * _LOGPROB_BYTES
            + 2 * echo
        )


async def _compute_response(request: Request, work: Callable[[], Any]) -> Response:
    resources = request.state.resources
    response = await resources.compute(len(resources.body), lambda: respond(work()))
    resources.reserve(len(response.body))
    return response


async def _events(
    request: Request, head: dict[str, Any], choices: Choices, usage: bool
) -> AsyncIterator[bytes]:
    try:
        async for piece in choices:
            yield _event(head | {"choices": [piece]} | ({"usage": None} if usage else {}))
    except Exception as error:
        yield _event(describe_error(request.scope, error)[1])
        return
    if usage:
        yield _event(head | {"choices": [], "usage": choices.usage})
    yield b"data: [DONE]\n\n"


def _event(record: dict[str, Any]) -> bytes:
    return b"data: " + to_json(record) + b"\n\n"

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
from mamba3_runtime.server import openai_schema as schema
from mamba3_runtime.server.choices import TOKEN_BYTES, Choices, Numerals, Prompt, check_size, read_prompt
from mamba3_runtime.server.models import Models
from mamba3_runtime.server.protocol import Limits, describe_error, parse, respond
from mamba3_runtime.streams.inputs import check_ids
from mamba3_runtime.text.tokenizer import Tokenizer, TooManyTokensError


class OpenAI:
    def __init__(
        self, scheduler: Scheduler, models: Models, limits: Limits, tokenizer: Tokenizer | None
    ) -> None:
        self._scheduler, self._models, self._limits = scheduler, models, limits
        self._has_tokenizer = tokenizer is not None
        self._tokenizer = tokenizer or Numerals()
        self._vocab_size = scheduler.runtime.vocab_size
        self._tokenizer.check_fits(self._vocab_size)
        self._card = dict(object="model", created=int(time.time()), owned_by="mamba3-runtime")

    def add_routes(self, app: FastAPI) -> None:
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/models", self.models)
        app.add_route("/v1/models/{model}", self.model)
        if self._has_tokenizer:
            app.add_route("/tokenizer_info", self.tokenizer_info)
            app.add_route("/tokenize", self.tokenize, ["POST"])
            app.add_route("/detokenize", self.detokenize, ["POST"])

    async def models(self, request: Request) -> Response:
        return respond({"object": "list", "data": [{"id": name} | self._card for name in self._models.names]})

    async def model(self, request: Request) -> Response:
        self._models.adapter_for(name := request.path_params["model"])
        return respond({"id": name} | self._card)

    async def tokenizer_info(self, request: Request) -> Response:
        tokenizer = self._tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": next(iter(tokenizer.eos_ids), None)}
        return respond({key: None if id is None else tokenizer.spell(id) for key, id in ids.items()})

    async def tokenize(self, request: Request) -> Response:
        def work() -> dict[str, Any]:
            asked = parse(schema.TokenizeRequest, request.state.resources.body)
            ids = self._encode(asked.prompt, self._limits.tokens, asked.add_special_tokens)
            return {"tokens": ids, "count": len(ids)}

        return await _compute_response(request, work)

    async def detokenize(self, request: Request) -> Response:
        def work() -> dict[str, Any]:
            ids = parse(schema.DetokenizeRequest, request.state.resources.body).tokens
            self._limits.check_tokens(len(ids))
            check_ids(ids, self._vocab_size)
            return {"prompt": self._tokenizer.decode(ids, special=True)}

        return await _compute_response(request, work)

    async def completions(self, request: Request) -> Response:
        resources = request.state.resources
        asked, prompts = await resources.compute(len(resources.body), self._read, resources.body)
        resources.reserve(size := check_size(asked, prompts, self._limits))
        adapter = self._models.adapter_for(asked.model)
        choices = Choices(self._scheduler, self._tokenizer, asked, prompts, resources, adapter)
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        head["model"] = adapter.name if adapter else self._models.names[0]
        if asked.stream:
            events = _events(request, head, choices, asked.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, 200, headers, "text/event-stream")
        pieces = sorted([piece async for piece in choices], key=lambda piece: piece["index"])
        record = head | {"choices": pieces, "usage": choices.usage}
        return await resources.compute(size // TOKEN_BYTES, respond, record)

    def _read(self, body: bytes) -> tuple[schema.CompletionRequest, list[Prompt]]:
        """Tokenizing stops as soon as the request is known to be too large."""
        asked, prompts = parse(schema.CompletionRequest, body), []
        self._models.adapter_for(asked.model)
        asked.sampler(0)  # checks its settings
        if (count := len(asked.prompt) * asked.n) > schema.MAX_CHOICES:
            raise ValueError(f"the request asks for {count} choices, and the limit is {schema.MAX_CHOICES}")
        self._limits.check_tokens(tokens := count * asked.max_tokens)
        while asked.prompt:  # so that the lists of ids are not kept beside their arrays
            given, room = asked.prompt.pop(0), (self._limits.tokens - tokens) // asked.n
            ids = self._encode(given, room) if isinstance(given, str) else given
            self._limits.check_tokens(tokens := tokens + asked.n * len(ids))
            prompts.append(read_prompt(self._tokenizer, given, check_ids(ids, self._vocab_size), asked))
        return asked, prompts

    def _encode(self, text: str, limit: int, bos: bool = True) -> list[int]:
        try:
            return self._tokenizer.encode(text, bos=bos, limit=limit)
        except TooManyTokensError as error:
            raise HTTPException(413, f"{error}, and a request has {self._limits.tokens} in all") from None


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

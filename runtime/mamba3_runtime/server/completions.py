"""OpenAI's models, completions and chat routes, and the tokenizer routes that lm-evaluation-harness uses."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.scheduling.prefixes import shared_prefixes
from mamba3_runtime.server import openai_schema as schema
from mamba3_runtime.server.choices import Choices
from mamba3_runtime.server.models import Models
from mamba3_runtime.server.pieces import ChatChoice, Choice, TextChoice
from mamba3_runtime.server.plans import TOKEN_BYTES, Plan, Prompt, read_prompt
from mamba3_runtime.server.protocol import Limits, describe_error, parse, respond
from mamba3_runtime.streams.inputs import check_ids
from mamba3_runtime.text.chat import limited
from mamba3_runtime.text.prompts import DEFAULT_MAX_TOKENS, chat_prompt
from mamba3_runtime.text.schema import Schema, index_ahead
from mamba3_runtime.text.templates import Templates
from mamba3_runtime.text.tokenizer import Tokenizer, TooManyTokensError

_COMPLETION_TOKENS = 16  # OpenAI's default
RENDER_SECONDS = 2  # of CPU time, for all of a request's renderings and the tokenizing between them


class OpenAI:
    def __init__(
        self,
        scheduler: Scheduler,
        models: Models,
        limits: Limits,
        tokenizer: Tokenizer | None,
        templates: Templates,
    ) -> None:
        self._scheduler, self._models, self._limits, self._templates = scheduler, models, limits, templates
        self._has_tokenizer = tokenizer is not None
        self._tokenizer = tokenizer or _Numerals()
        self._vocab_size = scheduler.runtime.vocab_size
        self._tokenizer.check_fits(self._vocab_size)
        if tokenizer:
            index_ahead(tokenizer)
        self._card = dict(object="model", created=int(time.time()), owned_by="mamba3-runtime")
        self._card["root"] = models.names[0]  # the base model, which vLLM's benchmark client looks for

    def add_routes(self, app: FastAPI) -> None:
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/chat/completions", self.chat_completions, ["POST"])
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
        plan = await resources.compute(len(resources.body), self._read_completion, resources.body)
        return await self._generate(request, plan, TextChoice)

    async def chat_completions(self, request: Request) -> Response:
        resources = request.state.resources
        plan = await resources.in_thread(len(resources.body), self._read_chat, resources.body)
        return await self._generate(request, plan, ChatChoice)

    async def _generate(self, request: Request, plan: Plan, kind: type[Choice]) -> Response:
        resources, asked = request.state.resources, plan.asked
        resources.reserve(size := plan.check_size(self._limits))
        if (definition := asked.response_format.definition) is not None:
            plan.schema = await resources.in_thread("schema", self._compile, definition)
        self._check_options(plan)
        choices = Choices(self._scheduler, plan, kind, resources)
        head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.objects[asked.stream],
            "created": int(time.time()),
            "model": plan.adapter.name if plan.adapter else self._models.names[0],
        }
        if asked.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                _events(request, head, choices, asked), 200, headers, "text/event-stream"
            )
        pieces = sorted([piece async for piece in choices], key=lambda piece: piece["index"])
        record = head | {"choices": pieces, "usage": choices.usage}
        return await resources.compute(size // TOKEN_BYTES, respond, record)

    def _read_completion(self, body: bytes) -> Plan:
        """Tokenizing stops as soon as the request is known to be too large."""
        asked, prompts = schema.CompletionRequest.read(body), []
        adapter, max_tokens = self._models.adapter_for(asked.model), asked.token_limit(_COMPLETION_TOKENS)
        if (count := len(asked.prompt) * asked.n) > schema.MAX_CHOICES:
            raise ValueError(f"the request asks for {count} choices, and the limit is {schema.MAX_CHOICES}")
        self._limits.check_tokens(tokens := count * max_tokens)
        while asked.prompt:  # so that the lists of ids are not kept beside their arrays
            given, room = asked.prompt.pop(0), (self._limits.tokens - tokens) // asked.n
            ids = self._encode(given, room) if isinstance(given, str) else given
            self._limits.check_tokens(tokens := tokens + asked.n * len(ids))
            prompts.append(read_prompt(self._tokenizer, given, check_ids(ids, self._vocab_size), asked))
        shared = shared_prefixes([prompt.ids for prompt in prompts])
        prompts = [prompt._replace(checkpoints=x) for prompt, x in zip(prompts, shared, strict=True)]
        return Plan(asked, self._tokenizer, adapter, prompts, max_tokens)

    def _read_chat(self, body: bytes) -> Plan:
        asked = schema.ChatRequest.read(body)
        adapter, least = self._models.adapter_for(asked.model), asked.token_limit(1)
        self._limits.check_tokens(asked.n * least)
        (tokenizer, template), room = self._templates.find(adapter), self._limits.tokens // asked.n
        messages, variables = [x.for_template() for x in asked.messages], asked.chat_template_kwargs
        asked.messages, asked.chat_template_kwargs = [], {}  # only the ids are kept, and counted
        try:
            with limited(RENDER_SECONDS, 2 * self._limits.request_bytes):
                ids, turn, checkpoints = chat_prompt(
                    tokenizer,
                    template,
                    messages,
                    add_generation_prompt=asked.add_generation_prompt is not False,
                    continue_final_message=asked.continue_final_message,
                    variables=variables,
                    limit=room - least,
                )
        except TooManyTokensError as error:
            raise self._too_long(error) from None
        prompt = Prompt(check_ids(ids, self._vocab_size), len(ids), checkpoints=checkpoints)
        max_tokens = asked.token_limit(min(DEFAULT_MAX_TOKENS, room - len(ids)))
        return Plan(asked, self._tokenizer, adapter, [prompt], max_tokens, turn)

    def _compile(self, definition: dict[str, Any]) -> Schema:
        if not self._has_tokenizer:
            raise ValueError("response_format needs a tokenizer: serve the bundle with --tokenizer")
        try:
            return Schema(definition, self._tokenizer)
        except ValueError as error:
            raise ValueError(f"response_format: {error}") from None

    def _check_options(self, plan: Plan) -> None:
        """What a choice would refuse must be refused before a stream's status has been sent."""
        if not all(len(prompt.ids) for prompt in plan.prompts):
            raise ValueError("a prompt is empty, and the model needs at least one token to go on from")
        plan.asked.sampler(0, plan.schema).check(self._vocab_size)
        plan.completion(plan.prompts[0]).check(self._vocab_size)

    def _encode(self, text: str, limit: int, bos: bool = True) -> list[int]:
        try:
            return self._tokenizer.encode(text, bos=bos, limit=limit)
        except TooManyTokensError as error:
            raise self._too_long(error) from None

    def _too_long(self, error: TooManyTokensError) -> HTTPException:
        return HTTPException(413, f"{error}, and a request has {self._limits.tokens} in all")


class _Numerals(Tokenizer):
    """Stands in where a bundle has no tokenizer: a token's text is a space and its id."""

    name = "none"
    size = 0

    def _encode(self, text: str) -> list[int]:
        raise ValueError("the bundle has no tokenizer: send token ids, or serve it with --tokenizer")

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return "".join(f" {token}" for token in ids)


async def _compute_response(request: Request, work: Callable[[], Any]) -> Response:
    resources = request.state.resources
    response = await resources.compute(len(resources.body), lambda: respond(work()))
    resources.reserve(len(response.body))
    return response


async def _events(
    request: Request, head: dict[str, Any], choices: Choices, asked: schema.GenerationRequest
) -> AsyncIterator[bytes]:
    at_end, throughout = asked.stream_options.include_usage, asked.stream_options.continuous_usage_stats
    try:
        async for piece in choices:
            usage = {"usage": choices.usage if throughout else None} if at_end or throughout else {}
            yield _event(head | {"choices": [piece]} | usage)
    except Exception as error:
        yield _event(describe_error(request.scope, error)[1])
        return
    if at_end:
        yield _event(head | {"choices": [], "usage": choices.usage})
    yield b"data: [DONE]\n\n"


def _event(record: dict[str, Any]) -> bytes:
    return b"data: " + to_json(record) + b"\n\n"

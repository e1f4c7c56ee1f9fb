"""The ASGI application: the routes of both protocols, health checks and metrics."""

from __future__ import annotations

import os
import re

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.server.admission import LIVE, READY, Admission
from mamba3_runtime.server.completions import OpenAI
from mamba3_runtime.server.kserve import KServe
from mamba3_runtime.server.metrics import Metrics
from mamba3_runtime.server.models import Folders, Models
from mamba3_runtime.server.protocol import Limits, error_response, respond_health
from mamba3_runtime.server.resources import Budget
from mamba3_runtime.server.sequences import Sequences
from mamba3_runtime.text.chat import read_template
from mamba3_runtime.text.templates import Templates
from mamba3_runtime.text.tokenizer import Tokenizer, load_tokenizer


def create_app(
    scheduler: Scheduler,
    name: str,
    *,
    api_key: str | None = None,
    limits: Limits | None = None,
    tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    allow_reload: Folders | None = None,
) -> FastAPI:
    """An app that serves the scheduler's model as `name`. It needs no lifespan, so it can be mounted.

    Clients must send `api_key`, if there is one, as a bearer token. `tokenizer` replaces the bundle's,
    and `chat_template` every model's: it is "chatml", a template's text or file, or a model's folder or id.
    The runtime's adapters are models too. With `allow_reload` and a key, clients may load from those folders.
    Raises ValueError for a name or key that HTTP can't carry, too large a tokenizer, or a bad template.
    """
    check_settings(name, api_key, allow_reload is not None)
    limits = limits or Limits()
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    sequences = app.state.sequences = Sequences(scheduler, limits.idle_seconds)
    models = Models(scheduler, name, sequences, allow_reload)
    budget = Budget(limits.memory_bytes)
    prometheus = Metrics(scheduler, budget)
    language = scheduler.runtime.manifest.kind == LANGUAGE_MODEL
    hint = (
        ": try /v1/chat/completions, /v1/completions or"
        if language
        else ", and this is not a language model: try"
    )

    async def live(request: Request) -> Response:
        sequences.expire()
        return respond_health("live", scheduler)

    async def ready(request: Request) -> Response:
        return respond_health("ready", scheduler)

    async def metrics(request: Request) -> Response:
        sequences.expire()
        return prometheus.response()

    async def http_error(request: Request, error: Exception) -> Response:
        if "endpoint" not in request.scope or request.scope["endpoint"] is app:
            error = HTTPException(404, f"there is no such route{hint} /v2/models/NAME/infer")
        return error_response(request.scope, error)

    models.add_routes(app)
    KServe(scheduler, models, limits, sequences).add_routes(app)
    if language:
        codec = None if tokenizer is None else load_tokenizer(tokenizer)
        sources = None if chat_template is None else read_template(chat_template)
        templates = Templates(scheduler.runtime, codec, sources)
        OpenAI(scheduler, models, limits, codec or scheduler.runtime.tokenizer, templates).add_routes(app)
    elif chat_template is not None:
        raise ValueError("a chat template is for a language model, and this bundle is not one")
    for paths, route in ((LIVE, live), (READY, ready), (["/metrics"], metrics)):
        for path in paths:
            app.add_route(path, route)
    app.add_exception_handler(HTTPException, http_error)
    app.add_middleware(Admission, scheduler, limits, api_key, budget, prometheus)
    return app


def check_settings(name: str, api_key: str | None, allow_reload: bool = False) -> None:
    if allow_reload and api_key is None:
        raise ValueError("changing models over HTTP needs a key: set --api-key or MAMBA3_API_KEY")
    if not name.isprintable() or not name.strip(".") or "/" in name:
        raise ValueError(
            f"the model's name is a part of URLs, so it can't be {name!r}: give one without a slash"
        )
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise ValueError("the API key must be printable ASCII without spaces, and not empty")

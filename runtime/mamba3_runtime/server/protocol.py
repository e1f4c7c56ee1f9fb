"""What both protocols share: limits, reading and writing JSON, and turning an error into a response."""

from __future__ import annotations

import dataclasses
import json
import logging
import reprlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from mamba3_runtime.errors import NonFiniteError, StreamError
from mamba3_runtime.scheduling import OverloadedError, Scheduler

M = TypeVar("M", bound=BaseModel)
MAX_JSON_VALUES = 1 << 21  # in one response; writing them holds the GIL for about a second
CLEANUP = "mamba3.cleanup"  # in the ASGI scope
_STATUS = ((OverloadedError, 429), (NonFiniteError, 422), (StreamError, 409), (ValueError, 400))
_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_log = logging.getLogger("mamba3_runtime")


@dataclass(frozen=True)
class Limits:
    request_bytes: int = 16 << 20  # of a body, also once it is decompressed
    response_bytes: int = 1 << 30  # of one inference's output tensors
    tokens: int = 1 << 20  # of one request: input and most output, over all its choices
    idle_seconds: float = 3600.0  # after which a sequence expires
    upload_seconds: float = 60.0  # for a body to arrive

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not value > 0:
                raise ValueError(f"the limit {name} must be above 0, not {value!r}")

    def check_tokens(self, count: int) -> None:
        if count > self.tokens:
            raise HTTPException(
                413, f"the request takes and asks for {count} tokens, and the limit is {self.tokens}"
            )


def parse(model: type[M], body: bytes) -> M:
    try:
        record = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the request is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise ValueError("the request must be a JSON object")
    try:
        return model.model_validate(record, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part)[:64] for part in first["loc"])
        reason = first["msg"].removeprefix("Value error, ")
        given = "" if first["type"] == "missing" else f" (got {reprlib.repr(first['input'])})"
        raise ValueError(f"{key}: {reason}{given}") from None


def check_model(name: str, wanted: str) -> None:
    if wanted != name:
        raise HTTPException(404, f"there is no model {reprlib.repr(wanted)}: this server has {name!r}")


def cleanup(request: Request) -> ExitStack:
    """Unwinds when the response has been sent, or the client has gone."""
    return request.scope[CLEANUP]


def dumps(record: Any) -> bytes:
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode()


def respond(record: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(record), status, headers, "application/json")


def respond_health(key: str, scheduler: Scheduler, **more: str) -> Response:
    healthy = scheduler.healthy
    return respond({**more, key: healthy}, 200 if healthy else 503)


def route_path(scope: Scope) -> str:
    """The path without the prefix that the app is mounted under."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


def describe(scope: Scope, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for an error, in the form that the route's clients read."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = next((code for kind, code in _STATUS if isinstance(error, kind)), 500), str(error)
        if status == 500:
            _log.error("a request has failed", exc_info=error)
            message = f"the server failed with {type(error).__name__}: see its log"
    if not route_path(scope).startswith("/v1/"):
        return status, {"error": message}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def refuse(scope: Scope, error: Exception) -> Response:
    status, record = describe(scope, error)
    return respond(record, status, getattr(error, "headers", None) or _HEADERS.get(status))

"""What both protocols share: limits, reading and writing JSON, and turning an error into a response."""

from __future__ import annotations

import dataclasses
import json
import logging
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from mamba3_runtime.errors import NonFiniteError, StreamError
from mamba3_runtime.scheduling import OverloadedError, Scheduler
from mamba3_runtime.scheduling.jobs import StoppedError

M = TypeVar("M", bound=BaseModel)
MAX_JSON_VALUES = 1 << 21  # in one response, which is written without releasing the GIL
# In one request. Many arrays stall the garbage collector, and each key may become a validation error.
_MAX_JSON_ARRAYS, _MAX_JSON_KEYS = 1 << 18, 1 << 12
_STATUS = {OverloadedError: 429, NonFiniteError: 422, StoppedError: 503, StreamError: 409, ValueError: 400}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_log = logging.getLogger("mamba3_runtime")


@dataclass(frozen=True)
class Limits:
    """What one request, and all requests together, may take. A limit that is not above 0 is a ValueError."""

    request_bytes: int = 16 << 20  # of a body, also once it is decompressed
    response_bytes: int = 1 << 30  # of one inference's output tensors
    tokens: int = 1 << 20  # of one request: input and most output, over all its choices
    idle_seconds: float = 3600.0  # after which a sequence expires
    upload_seconds: float = 60.0  # for headers or a body to arrive, or a client to read more of a response
    memory_bytes: int = 3 << 30  # for all requests' bodies and results; one request alone may exceed it

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not value > 0:
                raise ValueError(f"the limit {name} must be above 0, not {value!r}")

    def check_tokens(self, count: int) -> None:
        if count > self.tokens:
            raise HTTPException(
                413, f"the request takes and asks for {count} tokens, and the limit is {self.tokens}"
            )


def parse(model: type[M], body: bytes | bytearray, max_keys: int = _MAX_JSON_KEYS, unknown: str = "") -> M:
    """`unknown` is what to say of a field that the model lacks, in place of pydantic's words."""
    if body.count(b"[") > _MAX_JSON_ARRAYS:
        raise HTTPException(413, f"the request has more than {_MAX_JSON_ARRAYS} arrays: send flat data")
    keys = 0

    def count_keys(record: dict[str, Any]) -> dict[str, Any]:
        nonlocal keys
        if (keys := keys + len(record) + 1) > max_keys:
            raise HTTPException(413, f"the request has more than {max_keys} objects and keys")
        if len(record) > _MAX_JSON_KEYS:
            raise HTTPException(413, f"an object in the request has more than {_MAX_JSON_KEYS} keys")
        return record

    try:  # The lambdas let other threads have the GIL, which the parser would otherwise hold throughout.
        record = json.loads(
            body,
            object_hook=count_keys,
            parse_int=lambda text: int(text),
            parse_float=lambda text: float(text),
        )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the request is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise ValueError("the request must be a JSON object")
    try:
        return model.model_validate(record, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(ascii(part)[:64].strip("'") for part in first["loc"])
        reason = unknown if unknown and first["type"] == "extra_forbidden" else first["msg"]
        reason = reason.removeprefix("Value error, ")
        given = "" if first["type"] == "missing" else f" (got {reprlib.repr(first['input'])})"
        raise ValueError(f"{key}: {reason}{given}") from None


def respond(record: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(record), status, headers, "application/json")


def respond_health(key: str, scheduler: Scheduler, **more: str) -> Response:
    healthy = scheduler.healthy
    return respond({**more, key: healthy}, 200 if healthy else 503)


def route_path(scope: Scope) -> str:
    """The path without the prefix that the app is mounted under."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


def describe_error(scope: Scope, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for an error, in the form that the route's clients read."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = (
            next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500),
            str(error),
        )
        if status == 500:
            _log.error("a request has failed", exc_info=error)
            message = f"the server failed with {type(error).__name__}: see its log"
    if not route_path(scope).startswith("/v1/"):
        return status, {"error": message}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(scope: Scope, error: Exception) -> Response:
    status, record = describe_error(scope, error)
    return respond(record, status, getattr(error, "headers", None) or _HEADERS.get(status))

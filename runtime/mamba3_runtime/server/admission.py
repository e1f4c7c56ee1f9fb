"""Middleware that checks the API key, bounds a request's size and time, and notices a disconnect."""

from __future__ import annotations

import asyncio
import hmac
import time
import zlib
from dataclasses import dataclass

import anyio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mamba3_runtime.scheduling import OverloadedError, Scheduler
from mamba3_runtime.server.metrics import Metrics
from mamba3_runtime.server.protocol import Limits, error_response, route_path
from mamba3_runtime.server.resources import INLINE_BYTES, Budget, Resources

LIVE, READY = ("/health", "/v2/health/live"), ("/ready", "/v2/health/ready")
_CLIENT_LEFT = 499  # as nginx logs it
_STOPPING = "the server is shutting down"
_SEND_BYTES = 1 << 17


@dataclass(eq=False)
class Admission:
    app: ASGIApp
    scheduler: Scheduler
    limits: Limits
    api_key: str | None
    budget: Budget
    metrics: Metrics
    _in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        reply, start = _Reply(send, self.limits.upload_seconds), time.perf_counter()
        try:
            self._check_key(scope)
            await (self._post if scope["method"] == "POST" else self.app)(scope, receive, reply)
        except ClientDisconnect:
            reply.status = _CLIENT_LEFT
        except asyncio.CancelledError:
            if not reply.status:
                await error_response(scope, HTTPException(503, _STOPPING))(scope, receive, reply)
            raise
        except Exception as error:
            if reply.status:
                raise
            await error_response(scope, error)(scope, receive, reply)
        finally:
            self.metrics.observe(scope, reply.status or _CLIENT_LEFT, time.perf_counter() - start)

    def _check_key(self, scope: Scope) -> None:
        if self.api_key is None or (scope["method"] in ("GET", "HEAD") and route_path(scope) in LIVE + READY):
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self.api_key.encode()):
            raise HTTPException(401, "the API key is missing or wrong: send `Authorization: Bearer KEY`")

    async def _post(self, scope: Scope, receive: Receive, reply: _Reply) -> None:
        """A request takes a place in the queue only once its body has arrived."""
        request = Request(scope, receive)
        with Resources(self.budget) as resources:
            request.state.resources = resources
            await self._read_body(request, resources)
            if self.scheduler.closed:
                raise HTTPException(503, _STOPPING)
            if self._in_flight >= self.scheduler.max_queue:
                raise OverloadedError(f"the queue is full, with {self._in_flight} requests: try again later")
            self._in_flight += 1
            try:
                await self._run_route(scope, receive, reply)
            finally:
                self._in_flight -= 1

    async def _read_body(self, request: Request, resources: Resources) -> None:
        limit, seconds = self.limits.request_bytes, self.limits.upload_seconds
        too_large = HTTPException(413, f"the body is over the limit of {limit} bytes: send it in parts")

        def append(chunk: bytes) -> None:
            if len(resources.body) + len(chunk) > limit:
                raise too_large
            resources.reserve(len(chunk))
            resources.body += chunk

        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "Content-Encoding must be gzip or deflate, if there is one")
        with anyio.move_on_after(seconds) as upload:
            async for chunk in request.stream():
                append(chunk)
        if upload.cancelled_caught:
            raise HTTPException(408, f"the body did not arrive within {seconds:g} seconds")
        if encoding == "identity":
            return
        inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes either header
        compressed, resources.body = bytes(resources.body), bytearray()
        try:
            while not inflater.eof:  # in growing steps, since the size is not known beforehand
                step = min(max(len(resources.body), INLINE_BYTES), limit + 1 - len(resources.body))
                work = max(step, len(compressed))
                if not (chunk := await resources.compute(work, inflater.decompress, compressed, step)):
                    break
                append(chunk)
                compressed = inflater.unconsumed_tail
        except zlib.error as error:
            raise ValueError(f"the body is not valid {encoding}: {error}") from None
        if not inflater.eof or inflater.unused_data:
            raise ValueError(f"the body is not one whole {encoding} stream")

    async def _run_route(self, scope: Scope, receive: Receive, reply: _Reply) -> None:
        """Run the route, which has no more messages to receive, and cancel it if the client leaves."""
        route = asyncio.ensure_future(self.app(scope, asyncio.Future, reply))
        left = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([route, left], return_when=asyncio.FIRST_COMPLETED)
            if not (route.done() or reply.complete):
                raise ClientDisconnect
            await route
        finally:
            left.cancel()
            if route.cancel():
                await asyncio.wait([route])


@dataclass
class _Reply:
    """Sends a response in slices, so that its request stays counted until the client has read it."""

    send: Send
    seconds: float  # for the client to make room for one slice
    status: int = 0
    complete: bool = False

    async def __call__(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        body = memoryview(message.get("body", b""))
        while len(body) > _SEND_BYTES:
            await self._send({**message, "body": bytes(body[:_SEND_BYTES]), "more_body": True})
            await asyncio.sleep(0)
            body = body[_SEND_BYTES:]
        self.complete = "body" in message and not message.get("more_body")
        await self._send({**message, "body": bytes(body)} if "body" in message else message)

    async def _send(self, message: Message) -> None:
        with anyio.move_on_after(self.seconds):
            return await self.send(message)
        raise ClientDisconnect

"""What every request passes first: the key, limits on load and size, and a watch for the client leaving."""

from __future__ import annotations

import asyncio
import hmac
import time
import zlib
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mamba3_runtime.scheduling import OverloadedError, Scheduler
from mamba3_runtime.server.metrics import Metrics
from mamba3_runtime.server.protocol import CLEANUP, Limits, refuse, route_path

LIVE, READY = ("/health", "/v2/health/live"), ("/ready", "/v2/health/ready")
_CLIENT_LEFT = 499  # as nginx logs it
_STOPPING = "the server is shutting down"


class Gate:
    def __init__(
        self, app: ASGIApp, scheduler: Scheduler, limits: Limits, api_key: str | None, metrics: Metrics
    ) -> None:
        self._app, self._scheduler, self._limits, self._metrics = app, scheduler, limits, metrics
        self._key = None if api_key is None else api_key.encode()
        self._posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        reply, start = _Reply(send), time.perf_counter()
        try:
            self._check_key(scope)
            if scope["method"] == "POST":
                await self._post(scope, receive, reply)
            else:
                await self._app(scope, receive, reply)
        except ClientDisconnect:
            reply.status = _CLIENT_LEFT
        except asyncio.CancelledError:
            if not reply.status:
                await refuse(scope, HTTPException(503, _STOPPING))(scope, receive, reply)
            raise
        except Exception as error:
            if reply.status:
                raise
            await refuse(scope, error)(scope, receive, reply)
        finally:
            self._metrics.observe(scope, reply.status or _CLIENT_LEFT, time.perf_counter() - start)

    def _check_key(self, scope: Scope) -> None:
        if self._key is None or route_path(scope) in LIVE + READY:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._key):
            raise HTTPException(401, "the API key is missing or wrong: send `Authorization: Bearer KEY`")

    async def _post(self, scope: Scope, receive: Receive, reply: _Reply) -> None:
        if self._scheduler.closed:
            raise HTTPException(503, _STOPPING)
        if self._posts >= self._scheduler.max_queue:
            raise OverloadedError(f"the queue is full, with {self._posts} requests: try again later")
        self._posts += 1
        try:
            try:
                body = await asyncio.wait_for(
                    self._read(Request(scope, receive)), self._limits.upload_seconds
                )
            except asyncio.TimeoutError:
                raise HTTPException(
                    408, f"the body did not arrive within {self._limits.upload_seconds:g} seconds"
                ) from None
            with ExitStack() as scope[CLEANUP]:
                await self._run(scope, body, receive, reply)
        finally:
            self._posts -= 1

    async def _read(self, request: Request) -> bytes:
        limit = self._limits.request_bytes
        too_large = HTTPException(413, f"the body is over the limit of {limit} bytes: send it in parts")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "Content-Encoding must be gzip or deflate, if there is one")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        if encoding == "identity":
            return bytes(body)
        inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes either header
        try:
            plain = inflater.decompress(body, limit + 1)
        except zlib.error as error:
            raise ValueError(f"the body is not valid {encoding}: {error}") from None
        if len(plain) > limit:
            raise too_large
        if not inflater.eof or inflater.unused_data:
            raise ValueError(f"the body is not one whole {encoding} stream")
        return plain

    async def _run(self, scope: Scope, body: bytes, receive: Receive, reply: _Reply) -> None:
        """Run the route, and cancel it if the client leaves."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, reply))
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


class _Reply:
    """`send`, noting how far the response has got."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status = 0
        self.complete = False

    async def __call__(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.complete = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

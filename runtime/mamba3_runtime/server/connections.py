"""The listening socket, and the bounds on what a connection may hold before it has made a request."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_BYTES = 1 << 16
_SPARE_CONNECTIONS, _SPARE_FILES = 3072, 128  # beyond the requests in flight, and beyond the connections


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a busy port is reported before the model loads."""
    with contextlib.ExitStack() as on_error:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = on_error.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
            listener.bind(address)
        except OSError as error:
            message = f"can't listen on {host} port {port} ({error.strerror}): change --host or --port"
            raise OSError(message) from None
        on_error.pop_all()
    return listener


def configure(app: ASGIApp, max_queue: int, header_seconds: float) -> uvicorn.Config:
    max_connections = _allow_files(max_queue + _SPARE_CONNECTIONS + _SPARE_FILES) - _SPARE_FILES
    arrivals = itertools.count()

    class Connection(H11Protocol):
        """Unlike httptools, h11 bounds the headers' size. This bounds their time, and the connections."""

        @property
        def idle(self) -> bool:
            return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()

        def await_headers(self) -> None:
            self.arrival = next(arrivals)  # not the timer, which uvloop rounds to milliseconds
            self.header_timer = self.loop.call_later(header_seconds, self.transport.abort)

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.await_headers()
            if len(self.connections) > max_connections:
                others = [other for other in self.connections if isinstance(other, Connection)]
                idle = [other for other in others if other.idle]
                uploading = [other for other in others if not other.idle and other.cycle.more_body]
                crowd = max(idle, uploading, key=len)  # so that a flood of one kind spares the other
                self.connections.discard(oldest := min(crowd, key=lambda other: other.arrival))
                oldest.transport.abort()

        def data_received(self, data: bytes) -> None:
            if self.idle and self.header_timer.cancelled():
                self.await_headers()
            super().data_received(data)
            if not self.idle:
                self.header_timer.cancel()

        def connection_lost(self, error: Exception | None) -> None:
            self.header_timer.cancel()
            super().connection_lost(error)

    async def quiet_app(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(asyncio.CancelledError):  # at shutdown, uvicorn would print its traceback
            await app(scope, receive, send)

    return uvicorn.Config(
        quiet_app,
        http=Connection,
        h11_max_incomplete_event_size=_HEADER_BYTES,
        log_config=None,  # applying one would close every log handler of the program
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=600,  # tritonclient keeps its connections between a sequence's requests
    )


def _allow_files(count: int) -> int:
    """Raise the process's limit on open files towards `count`, and return how many of those it may open."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        count = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))
    return count

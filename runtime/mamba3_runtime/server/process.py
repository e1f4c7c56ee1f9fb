"""A server from start to end: bind, load, restore, serve, drain, save."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.server.app import check_settings, create_app
from mamba3_runtime.server.protocol import Limits
from mamba3_runtime.server.store import Store
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.tokenizer import load_tokenizer

_log = logging.getLogger("mamba3_runtime.server")


def serve(
    bundle: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    api_key: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    device: str = "auto",
    state_dtype: str = "f32",
    tokenizer: str | None = None,
    max_streams: int = 64,
    max_sequences: int | None = None,
    max_queue: int = 1024,
    block_tokens: int | None = None,
    limits: Limits | None = None,
    drain_seconds: int = 25,
) -> None:
    """Serve a bundle until SIGTERM or Ctrl-C, and then give the requests in flight `drain_seconds` to end."""
    name = Path(os.path.abspath(bundle)).name if name is None else name
    check_settings(name, api_key)
    keep_usage_private()
    codec = None if tokenizer is None else load_tokenizer(tokenizer)
    store = None if state_dir is None else Store(state_dir)
    with (
        _bind(host, port) as listener,
        store.locked() if store else contextlib.nullcontext(),
        Runtime.load(bundle, backend, max_streams, device=device, state_dtype=state_dtype) as runtime,
        Scheduler(
            runtime, max_queue=max_queue, max_sessions=max_sequences, block_tokens=block_tokens
        ) as scheduler,
    ):
        app = create_app(scheduler, name, api_key=api_key, limits=limits, tokenizer=codec)
        config = uvicorn.Config(
            _quietly_cancelled(app),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=600,  # tritonclient keeps its connections between a sequence's requests
            timeout_graceful_shutdown=drain_seconds,
        )
        server = uvicorn.Server(config)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warnings.warn(f"anyone who can reach {address} can use this server: set --api-key", stacklevel=2)
        with _signals_stop(server):
            listener.listen(config.backlog)
            if store:
                _log.info(
                    "Restored %d sequences from %s", store.take(scheduler, app.state.sequences), state_dir
                )
            try:
                url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
                _log.info("Serving %s at %s, with %s on %s", name, url, runtime.backend, runtime.device)
                asyncio.run(server.serve([listener]))
            finally:
                if store:
                    _log.info("Saved %d sequences in %s", store.save(app.state.sequences), state_dir)


def keep_usage_private() -> None:
    """ONNX Runtime reports its use to its maker, unless this is set before it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def _quietly_cancelled(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels the requests that outlast the drain, and would print a traceback for each."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    return call


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port is reported at once. Nothing connects until `listen`."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name != "nt")
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise OSError(
            f"can't listen on {host} port {port} ({error.strerror}): change --host or --port"
        ) from None
    return listener


@contextlib.contextmanager
def _signals_stop(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn raises its signal again when it has drained, which would end the process before it saves."""

    def stop(*_: object) -> None:
        server.should_exit = True

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

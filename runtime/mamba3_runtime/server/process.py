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
from collections.abc import Iterator, Mapping
from pathlib import Path

import uvicorn

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.scheduling.cache import DEFAULT_BYTES
from mamba3_runtime.server.app import check_settings, create_app
from mamba3_runtime.server.connections import bind, configure
from mamba3_runtime.server.models import Folders
from mamba3_runtime.server.protocol import Limits
from mamba3_runtime.server.store import Store
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.chat import read_template
from mamba3_runtime.text.tokenizer import load_tokenizer

# Like SIGTERM these end a process, unless they are ignored (as under nohup) or the program handles them.
_OTHER_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGPWR", "SIGBREAK")
_REPLY_SECONDS = 1.0  # for the last responses to be sent, once the scheduler has stopped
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
    chat_template: str | os.PathLike[str] | None = None,
    cache_bytes: int = DEFAULT_BYTES,
    max_streams: int = 64,
    max_sequences: int | None = None,
    max_queue: int = 1024,
    block_tokens: int | None = None,
    limits: Limits | None = None,
    drain_seconds: int = 25,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    adapter_dir: str | os.PathLike[str] | None = None,
    allow_reload: bool = False,
    keep_state: bool = False,
) -> None:
    """Serve a bundle until a signal such as SIGTERM, and then give requests in flight `drain_seconds` to end.

    The arguments are the options of `mamba3 serve`. Raises OSError if the port or `state_dir` is in use, and
    ValueError for a bad setting or saved sequences that can't be restored.
    """
    limits = limits or Limits()
    name = Path(os.path.abspath(bundle)).name if name is None else name
    check_settings(name, api_key, allow_reload)
    if keep_state and state_dir is None:
        raise ValueError("--keep-state is about the sequences in --state-dir: give that too")
    folders = Folders(bundle, dict(adapters or {}), adapter_dir)
    sources = folders.list_adapters()
    keep_usage_private()
    codec = None if tokenizer is None else load_tokenizer(tokenizer)
    template = None if chat_template is None else read_template(chat_template)["default"]
    store = None if state_dir is None else Store(state_dir)
    with (
        bind(host, port) as listener,
        store.locked() if store else contextlib.nullcontext(),
        Runtime.load(bundle, backend, max_streams, device=device, state_dtype=state_dtype) as runtime,
        Scheduler(
            runtime,
            max_queue=max_queue,
            max_sessions=max_sequences,
            block_tokens=block_tokens,
            cache_bytes=cache_bytes,
        ) as scheduler,
    ):
        for adapter, source in sources.items():
            runtime.load_adapter(adapter, source)
        allowed = folders if allow_reload else None
        app = create_app(
            scheduler,
            name,
            api_key=api_key,
            limits=limits,
            tokenizer=codec,
            chat_template=template,
            allow_reload=allowed,
        )
        server = _DrainingServer(configure(app, max_queue, limits.upload_seconds), scheduler, drain_seconds)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warnings.warn(f"anyone who can reach {address} can use this server: set --api-key", stacklevel=2)
        with _signals_stop(server):
            listener.listen(server.config.backlog)
            if store:
                count = store.take(scheduler, app.state.sequences, keep_state)
                _log.info("Restored %d sequences from %s", count, state_dir)
            try:
                url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
                _log.info("Serving %s at %s, with %s on %s", name, url, runtime.backend, runtime.device)
                asyncio.run(server.serve([listener]))
            finally:
                if store:
                    scheduler.suspend()
                    _log.info("Saved %d sequences in %s", store.save(app.state.sequences), state_dir)


def keep_usage_private() -> None:
    """ONNX Runtime reports its use to its maker, unless this is set before it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class _DrainingServer(uvicorn.Server):
    """Suspends the scheduler at the deadline, since cancelling requests would end their sequences."""

    def __init__(self, config: uvicorn.Config, scheduler: Scheduler, drain_seconds: int) -> None:
        super().__init__(config)
        self._scheduler, self._drain_seconds = scheduler, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._drain_seconds)
        await asyncio.to_thread(self._scheduler.suspend)
        await asyncio.wait([draining, *self.server_state.tasks], timeout=_REPLY_SECONDS)


@contextlib.contextmanager
def _signals_stop(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn raises its signal again when it has drained, which would end the process before it saves."""

    def stop(*_: object) -> None:
        server.should_exit = True

    others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
    numbers = [signal.SIGINT, signal.SIGTERM, *(n for n in others if signal.getsignal(n) is signal.SIG_DFL)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, stop) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Controlling when the signals that end a process take effect. Only the main thread can do so."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def held_signals(unwind: bool = False) -> Iterator[list[int]]:
    """Deliver STOP_SIGNALS only when the block ends, and yield the list of those that have arrived.

    With `unwind`, only signals that would kill the process outright are held, and the first one raises
    `SystemExit` in the block, so that its cleanup runs before the process dies of that signal.
    """
    received: list[int] = []

    def hold(number: int, _: object) -> None:
        received.append(number)
        if unwind and len(received) == 1:
            raise SystemExit(128 + number)

    previous = {}
    try:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if handler is signal.SIG_DFL or (callable(handler) and not unwind):
                previous[number] = signal.signal(number, hold)
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)

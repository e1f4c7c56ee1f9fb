"""Controlling when the signals that end a process take effect. Only the main thread can do so."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


def _signals(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


STOP_SIGNALS = _signals("SIGINT", "SIGTERM", "SIGHUP")
WARNING_SIGNALS = _signals("SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")  # job schedulers', of a time limit
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: None


@contextmanager
def held_signals(unwind: bool = False) -> Iterator[list[int]]:
    """Deliver STOP_SIGNALS only when the block ends, and yield the list of those that have arrived.

    WARNING_SIGNALS are held too, where they would kill the process. With `unwind`, only signals that would
    kill it are held, and the first one raises `SystemExit` in the block, so that its cleanup runs before the
    process dies of that signal.
    """
    received: list[int] = []

    def hold(number: int, _: object) -> None:
        received.append(number)
        if unwind and len(received) == 1:
            raise SystemExit(128 + number)

    with ExitStack() as undo:
        undo.callback(_deliver, received)
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS + WARNING_SIGNALS:
                _replace_handler(number, hold, undo, only_fatal=unwind)
        yield received


def _replace_handler(
    number: int, hold: Callable[[int, object], None], undo: ExitStack, only_fatal: bool
) -> None:
    """`signal` doesn't see a handler that C code installs, so the system's record is read and put back."""
    action = (ctypes.c_size_t * 32)()  # room for a `struct sigaction`, which starts with the handler
    _sigaction(number, None, action)
    handler = signal.getsignal(number)
    is_fatal = handler is signal.SIG_DFL and not action[0]
    is_wanted = number in STOP_SIGNALS or getattr(handler, "__module__", None) == __name__  # an outer block's
    if is_fatal or (callable(handler) and is_wanted and not only_fatal):
        undo.callback(_sigaction, number, action, None)
        undo.callback(signal.signal, number, handler)
        signal.signal(number, hold)


def _deliver(received: list[int]) -> None:
    """Each in turn, even if a handler raises. An event loop has heard of them already, by its wakeup file."""
    with ExitStack() as rest:
        if received:
            rest.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(-1))
        for number in reversed(received):
            rest.callback(signal.raise_signal, number)

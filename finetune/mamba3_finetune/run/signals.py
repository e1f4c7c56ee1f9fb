"""Defers the signals that would end a run until the current step has ended and can be saved."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mamba3_files.signals import STOP_SIGNALS
from mamba3_finetune.run import ranks

# Job schedulers send these ahead of a time limit.
_WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]
_ECHO_SECONDS = 1.0  # launchers such as `timeout` pass on a signal that we have had already
_NOTICE = b"\nFinishing this step. Another Ctrl-C stops without saving it.\n"


@contextmanager
def deferred_signals(visible: bool) -> Iterator[list[float]]:
    """Yield a list that gets the time of the first such signal. A later Ctrl-C stops at once."""
    received: list[float] = []

    def handle(number: int, _: object) -> None:
        if not received:
            received.append(time.monotonic())
            if visible and sys.__stderr__:  # without one, descriptor 2 is some file of ours
                with suppress(OSError):
                    os.write(2, _NOTICE)  # print is not reentrant
        elif (
            number == signal.SIGINT and time.monotonic() - received[0] >= _ECHO_SECONDS and ranks.count() == 1
        ):
            raise KeyboardInterrupt

    numbers = [
        n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN
    ]  # nohup
    numbers += [n for n in _WARNINGS if signal.getsignal(n) == signal.SIG_DFL]
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if may_handle}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

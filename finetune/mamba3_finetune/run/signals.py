"""Putting off a request to stop until the step in hand has ended and can be saved."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mamba3_finetune.run import ranks

_ECHO_SECONDS = 1.0  # launchers such as `timeout` pass on a signal that we have had already
_NOTICE = b"\nFinishing this step. Another Ctrl-C stops without saving it.\n"


@contextmanager
def deferred_signals(visible: bool) -> Iterator[threading.Event]:
    """Turn Ctrl-C, SIGTERM or a closed terminal into a flag. A later Ctrl-C stops at once."""
    stop, first = threading.Event(), None

    def handle(number: int, _: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            stop.set()
            if visible:
                with suppress(OSError):
                    os.write(2, _NOTICE)  # print is not reentrant
        elif number == signal.SIGINT and time.monotonic() - first >= _ECHO_SECONDS and ranks.count() == 1:
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if may_handle}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

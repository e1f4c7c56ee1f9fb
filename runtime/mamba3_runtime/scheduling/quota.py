"""How much the scheduler has taken on. Work past a limit is refused before it is queued."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mamba3_runtime.errors import StreamError
from mamba3_runtime.scheduling.jobs import OverloadedError

MAX_QUEUED_BYTES = 2 << 30  # of inputs and results; one call alone may pass it


class Quota:
    """Work is handed over inside a `with` block, so that none can arrive after `close` has returned."""

    def __init__(self, max_queue: int, max_sessions: int) -> None:
        self.max_queue, self.max_sessions = max_queue, max_sessions
        self.jobs = self.sessions = self._bytes = 0
        self.closed = False
        self._lock = threading.Lock()

    @contextmanager
    def job(self, weight: int) -> Iterator[None]:
        with self._lock:
            self._check_open()
            if self.jobs >= self.max_queue:
                raise OverloadedError(f"the queue is full, with {self.jobs} calls: try again later")
            if self.jobs and self._bytes + weight > MAX_QUEUED_BYTES:
                raise OverloadedError(
                    f"the queued calls' tensors would pass {MAX_QUEUED_BYTES >> 30} GiB: try again later"
                )
            yield
            self.jobs += 1
            self._bytes += weight

    @contextmanager
    def session(self) -> Iterator[None]:
        with self._lock:
            self._check_open()
            if self.sessions >= self.max_sessions:
                raise OverloadedError(
                    f"{self.sessions} sessions are open, which is the limit: end one, or try again later"
                )
            yield
            self.sessions += 1

    def end_job(self, weight: int) -> None:
        with self._lock:
            self.jobs -= 1
            self._bytes -= weight

    def end_session(self) -> None:
        with self._lock:
            self.sessions -= 1

    def close(self) -> None:
        with self._lock:
            self.closed = True

    def _check_open(self) -> None:
        if self.closed:
            raise StreamError("the scheduler is closed")

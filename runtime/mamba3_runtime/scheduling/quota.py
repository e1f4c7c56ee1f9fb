"""Admission control: work beyond a limit is refused before it is queued."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from mamba3_runtime.scheduling.jobs import OverloadedError, StoppedError

MAX_QUEUED_BYTES = 2 << 30  # of inputs and results; one call alone may exceed it


class Quota:
    """Counts `calls`, their `places` in the queue and their `nbytes`, and open `sessions`."""

    def __init__(self, max_queue: int, max_sessions: int) -> None:
        self.max_queue, self.max_sessions = max_queue, max_sessions
        self.used: Counter[str] = Counter()
        self.closed = self.suspended = False
        self.lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def forked(self) -> bool:
        """Whether this is a child process, which has no worker thread and may have inherited held locks."""
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.forked:
            raise StoppedError(
                "the scheduler was made before fork(), and its thread is not in this process: "
                "load the runtime and make the scheduler in each worker process"
            )

    @contextmanager
    def reserve(self, *, while_suspended: bool = False, **cost: int) -> Iterator[None]:
        """Work is handed over inside this block, under the lock, so that none can arrive after closing."""
        self.check_process()
        used = self.used
        with self.lock:
            if self.closed or (self.suspended and not while_suspended):
                raise StoppedError(f"the scheduler is {'closed' if self.closed else 'suspended'}")
            if "places" in cost and used["places"] >= self.max_queue:
                raise OverloadedError(f"the queue is full, with {used['calls']} calls: try again later")
            if "nbytes" in cost and used["nbytes"] and used["nbytes"] + cost["nbytes"] > MAX_QUEUED_BYTES:
                raise OverloadedError(
                    f"the queued calls' tensors would pass {MAX_QUEUED_BYTES >> 30} GiB: try again later"
                )
            if "sessions" in cost and used["sessions"] >= self.max_sessions:
                raise OverloadedError(
                    f"{used['sessions']} sessions are open, which is the limit: end one, or try again later"
                )
            yield
            used.update(cost)

    def release(self, **cost: int) -> None:
        with self.lock:
            self.used.subtract(cost)

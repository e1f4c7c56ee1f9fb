"""Bringing the worker to a point between requests, so that no result is a mix of two models.

The work that is there when a change is asked for runs to its end. New work that should end no later is let
in as well, and the rest is held until after the change.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable

from mamba3_runtime.scheduling.jobs import Group, Job, StoppedError


class Drain:
    """One change's wait. The changing thread sets `over` and `resets`, and the worker does the rest."""

    def __init__(self) -> None:
        self.reached, self.over, self.finished = (threading.Event() for _ in range(3))
        self.resets = False  # whether the change was made, and has reset the streams
        self.held: list[Job] = []
        self._jobs: list[Job] = []
        self._groups: list[Group] = []

    def wait(self, seconds: float) -> None:
        """In the changing thread, until no request is under way."""
        if not self.reached.wait(seconds):
            raise TimeoutError(
                f"the requests in flight did not end within {seconds:g} seconds, so nothing was changed: "
                "try again later"
            )
        if self.finished.is_set():
            raise StoppedError("the scheduler has stopped, so nothing was changed")

    def begin(self, jobs: Iterable[Job], groups: Iterable[Group]) -> None:
        self._jobs, self._groups = list(jobs), list(groups)

    def holds(self, job: Job, block_tokens: int) -> bool:
        def rounds(job: Job) -> int:
            return max(1, math.ceil(job.remaining / block_tokens) + job.tokens_left)

        self._jobs = [job for job in self._jobs if job.is_first]
        horizon = max(map(rounds, self._jobs), default=int(any(group.open for group in self._groups)))
        if held := rounds(job) > horizon:
            self.held.append(job)
        return held

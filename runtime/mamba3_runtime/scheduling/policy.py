"""Which job gets the next slot, which gives one up, and which runs in the next prefill block.

Slots are shared max-min fairly between groups. When there are more groups than slots, they take turns.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from mamba3_runtime.scheduling.jobs import Group, Job

_TURN_SECONDS = 1.0  # a group keeps its last slot for at least this long


class FairQueue:
    """Holds the first job of each session that has one, unless that job is paused."""

    def __init__(self) -> None:
        self.waiting: dict[Group, deque[Job]] = {}  # the group that has waited longest is first
        self.running: dict[Job, float] = {}  # when each got its slot, oldest first
        self.next_turn = -math.inf  # before this time, no group loses its last slot

    def add(self, job: Job) -> None:
        jobs = self.waiting.setdefault(job.group, deque())
        jobs.appendleft(job) if job.started else jobs.append(job)  # so that few states wait in host memory

    def remove(self, job: Job) -> None:
        if self.running.pop(job, None) is not None:
            job.group.running -= 1
        elif job in (jobs := self.waiting.get(job.group, deque())):
            jobs.remove(job)
            if not jobs:
                del self.waiting[job.group]

    def next_waiting(self) -> Job:
        without_slot = next((group for group in self.waiting if not group.running), None)
        return self.waiting[without_slot or min(self.waiting, key=lambda group: group.running)][0]

    def start(self, job: Job) -> None:
        self.remove(job)
        self.running[job] = now = time.monotonic()
        if not job.group.running:
            job.group.last_block = now
        job.group.running += 1
        if job.group in self.waiting:
            self.waiting[job.group] = self.waiting.pop(job.group)

    def victim(self, group: Group) -> Job | None:
        """The running job that should give its slot to `group`, if any."""
        job = max(self.running, key=lambda job: job.group.running, default=None)
        if job is None or job.group.running > group.running + 1:
            return job
        due = max(self.running[job] + _TURN_SECONDS, self.next_turn)
        return job if not group.running and time.monotonic() > due else None

    def prefill_order(self, is_awaited: Callable[[Job], bool]) -> Iterator[Job]:
        """The running jobs with several tokens to go. A group's turn is over once one has been taken."""
        jobs = [job for job in self.running if job.remaining > 1]
        for job in sorted(jobs, key=lambda job: (job.group.last_block, not is_awaited(job))):
            job.group.last_block = time.monotonic()
            yield job

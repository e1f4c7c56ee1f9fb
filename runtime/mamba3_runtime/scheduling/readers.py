"""Waking the readers of generations, with one call into each event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from typing import Any

from mamba3_runtime.scheduling.jobs import GenerationJob


class Readers:
    def __init__(self) -> None:
        self.due: list[GenerationJob] = []  # jobs with a new token, or that have ended

    def wake(self) -> None:
        """On a GPU this follows the next launch, or readers would hold the GIL while the GPU is idle."""
        by_loop = defaultdict(list)
        for job in self.due:
            if isinstance(waiter := job.waiter, asyncio.Future) and not waiter.done():
                by_loop[waiter.get_loop()].append(waiter)
            elif waiter is not None:
                _wake([waiter])
        self.due.clear()
        for loop, waiters in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_wake, waiters)


def _wake(waiters: list[Any]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)

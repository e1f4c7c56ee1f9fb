"""What callers hold while a job runs. Each works from any event loop or thread."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from mamba3_runtime.scheduling.jobs import GenerationJob, Lane, Token
from mamba3_runtime.scheduling.worker import Worker

T = TypeVar("T")
_CANCELLED = "had a call cancelled, so there is no telling how much it took in"


class Call(Future[T]):
    """A result to `await`, or to wait for with `result()`. Cancelling it ends its session."""

    def __init__(self, worker: Worker, lane: Lane) -> None:
        super().__init__()
        self._worker, self._lane = worker, lane

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._worker.abandon(self._lane, _CANCELLED)
        return cancelled

    def __await__(self) -> Generator[Any, None, T]:
        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except asyncio.CancelledError:
            self._worker.abandon(self._lane, _CANCELLED)  # also if it has run: the caller can't know that
            raise


class Generation:
    """Tokens, for `async for` or `for`. Closing or dropping it before its end ends its session."""

    def __init__(self, worker: Worker, job: GenerationJob) -> None:
        self._worker, self._job = worker, job
        self._closed = False

    @property
    def ready(self) -> int:
        """How many tokens can be read without waiting."""
        return len(self._job.unread)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._job.unread or not (self._job.whole or self._job.ended):
                self._worker.abandon(self._job.lane, _CANCELLED)

    __del__ = close

    def __aiter__(self) -> Generation:
        return self

    async def __anext__(self) -> Token:
        job = self._job
        while not (job.unread or job.ended or self._closed):
            waiter = asyncio.get_running_loop().create_future()
            if self._must_wait(waiter):
                try:
                    await waiter
                except asyncio.CancelledError:
                    self.close()
                    raise
        return self._pop(StopAsyncIteration)

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Token:
        job = self._job
        while not (job.unread or job.ended or self._closed):
            waiter: Future[None] = Future()
            if self._must_wait(waiter):
                waiter.result()
        return self._pop(StopIteration)

    def _must_wait(self, waiter: Any) -> bool:
        """The worker adds a token and then looks for a waiter, so do the two the other way round."""
        job = self._job
        job.waiter = waiter
        if job.paused:
            self._worker.resume(job)
        return not (job.unread or job.ended)

    def _pop(self, stop: type[Exception]) -> Token:
        if self._closed:
            raise stop
        if self._job.unread:
            return self._job.unread.popleft()
        raise self._job.error or stop

"""What callers hold while a job runs. Both classes work from any event loop or thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from mamba3_runtime.scheduling.jobs import GenerationJob, SessionState
from mamba3_runtime.scheduling.scores import PackedTokens, Token
from mamba3_runtime.scheduling.worker import Worker

T = TypeVar("T")


class Call(Future[T]):
    """A result to `await`, or to wait for with `result()`. Cancelling it ends its session."""

    def __init__(self, worker: Worker, state: SessionState) -> None:
        super().__init__()
        self._worker, self._session_state = worker, state

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._worker.abandon(self._session_state)
        return cancelled

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._worker.quota.check_process()
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        self._worker.quota.check_process()
        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except asyncio.CancelledError:
            self._worker.abandon(self._session_state)  # also if it has run: the caller can't know that
            raise


class Change(Future[None]):
    """A change of models, made in a thread of its own. `await` it, or wait for it with `result()`."""

    def __init__(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(None)

        super().__init__()
        self.set_running_or_notify_cancel()  # so it can't be cancelled
        threading.Thread(target=run, name="mamba3-change").start()

    def __await__(self) -> Generator[Any, None, None]:
        return asyncio.wrap_future(self).__await__()


class Generation:
    """Tokens, for `async for` or `for`. Closing or dropping it before its end ends its session."""

    def __init__(self, worker: Worker, job: GenerationJob) -> None:
        self._worker, self._job = worker, job
        self._closed = False

    @property
    def ready(self) -> int:
        """How many tokens can be read without waiting."""
        job = self._job
        return max(0, job.packed - job.unpacked) + len(job.unread)

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache. It is final once one is generated."""
        return self._job.cached_tokens

    def close(self) -> None:
        """Stop generating, and free the slot."""
        if not self._closed:
            self._closed = True
            if self._job.unread or not (self._job.complete or self._job.ended):
                self._worker.abandon(self._job.state)

    __del__ = close

    def __aiter__(self) -> Generation:
        return self

    async def __anext__(self) -> Token:
        try:
            while waiter := self._waiter(asyncio.Future):
                await waiter
        except asyncio.CancelledError:
            self.close()
            raise
        return self._pop(StopAsyncIteration)

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Token:
        while waiter := self._waiter(Future):
            waiter.result()
        return self._pop(StopIteration)

    def _waiter(self, make_future: Callable[[], Any]) -> Any:
        """The worker adds a token and then looks for a waiter, so this does the two in the opposite order."""
        job = self._job
        if job.unread or job.ended or self._closed:
            return None
        self._worker.quota.check_process()
        job.waiter = waiter = make_future()
        if job.paused:
            self._worker.post(self._worker.resume, job)
        return None if job.unread or job.ended else waiter

    def _pop(self, stop: type[Exception]) -> Token:
        if self._closed:
            raise stop
        if not (unread := self._job.unread):
            raise self._job.error or stop
        first: Any = unread.popleft()
        if type(first) is not PackedTokens:
            return first
        if first.left > 1:
            unread.appendleft(first)
            self._job.unpacked += 1
        return first.pop()

"""The one thread that calls the runtime. Other threads only leave it messages.

A round reads the messages, gives slots to waiting lanes in order of arrival, runs every job that needs one
step, and then one block of the longer inputs. Only a lane's first job ever runs, which keeps its order.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from mamba3_runtime.errors import NonFiniteError, StreamError
from mamba3_runtime.scheduling.jobs import ALL, LAST, SAMPLE, SNAPSHOT, GenerationJob, Job, Lane
from mamba3_runtime.scheduling.quota import Quota
from mamba3_runtime.scheduling.slots import Slots
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.tensors import size_in_bytes

MAX_UNREAD = 256  # tokens; a generation whose reader is this far behind waits, and may lose its slot
_BLOCK_RESULT_BYTES = 32 << 20
_SWAP_SECONDS = 0.005  # a round stops filling slots after this long, as others are waiting for a step
_QUIET_SECONDS = 1.0  # with no single step for this long, nobody is there to be stalled
_QUIET_BLOCKS = 8
_FAILURES, _FAILING_SECONDS = 3, 60.0  # so many in a row, the last so recent, mean a broken back end
_log = logging.getLogger("mamba3_runtime")


class Worker:
    def __init__(self, runtime: Runtime, quota: Quota, block_tokens: int) -> None:
        self._runtime, self._quota, self._block_tokens = runtime, quota, block_tokens
        manifest = runtime._bundle.manifest
        self._can_cut = not manifest.whole_calls
        # Of a block's budget, what a token costs if its outputs are wanted.
        self._output_cost = math.ceil(block_tokens * size_in_bytes(manifest.outputs, 1) / _BLOCK_RESULT_BYTES)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # the one queue that __del__ may use
        self._lanes: set[Lane] = set()
        self._waiting: dict[Lane, None] = {}
        self._running: dict[Job, None] = {}
        self._news: list[GenerationJob] = []  # their readers have yet to be woken
        self._last_step = -math.inf
        self._failures, self._last_failure = 0, -math.inf
        self._stopping = False
        self.slots = Slots(runtime, quota.max_sessions, self._lose)
        self.batches = self.tokens = 0
        self.thread = threading.Thread(target=self._main, name="mamba3-scheduler", daemon=True)
        runtime._backend.on_launch = self._on_launch
        self.thread.start()

    # For any thread.

    @property
    def failing(self) -> bool:
        """As after most CUDA errors, which last until the process ends."""
        return self._failures >= _FAILURES and time.monotonic() - self._last_failure < _FAILING_SECONDS

    def adopt(self, lane: Lane) -> None:
        self._inbox.put(partial(self._adopt, lane))

    def submit(self, job: Job) -> None:
        self._inbox.put(partial(self._submit, job))

    def resume(self, job: Job) -> None:
        self._inbox.put(partial(self._resume, job))

    def close(self, lane: Lane) -> None:
        """End the lane after the jobs that it has."""
        lane.refusal = lane.refusal or "is closed"
        self._inbox.put(partial(self._close, lane))

    def abandon(self, lane: Lane, reason: str) -> None:
        """End the lane now."""
        lane.refusal = reason
        self._inbox.put(partial(self._lose, lane, refusal(reason)))

    def stop(self, cancel: bool) -> None:
        self._inbox.put(partial(self._stop, cancel))

    # For the worker's own.

    def _main(self) -> None:
        try:
            while self._running or self._waiting or not self._stopping:
                self._read_inbox()
                self._admit()
                self._round()
        except BaseException:
            _log.exception("the scheduler has failed")
        finally:
            self._quota.close()
            self._stop(cancel=True)
            while not self._inbox.empty():
                self._inbox.get()()
            self._stop(cancel=True)
            self._wake_readers()

    def _read_inbox(self) -> None:
        if not self._running:
            self._wake_readers()
            if not self._waiting:
                self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _adopt(self, lane: Lane) -> None:
        self._lanes.add(lane)
        if lane.parked is not None:
            self.slots.adopt(lane)

    def _submit(self, job: Job) -> None:
        lane = job.lane
        if lane.gone:
            return self._end(job, refusal(lane.refusal))
        self._lanes.add(lane)
        lane.jobs.append(job)
        if len(lane.jobs) == 1:
            self._waiting[lane] = None
            self.slots.rest(lane)
        else:
            self._resume(lane.jobs[0])

    def _resume(self, job: Job) -> None:
        if job.paused and not job.lane.gone:
            job.paused = False
            self._waiting[job.lane] = None

    def _close(self, lane: Lane) -> None:
        lane.closing = True
        if not lane.jobs:
            self._drop(lane)

    def _stop(self, cancel: bool) -> None:
        self._stopping = True
        for lane in list(self._lanes):
            if cancel:
                self._lose(lane, StreamError("the scheduler is closed"))
            elif lane.jobs:
                self._resume(lane.jobs[0])

    def _admit(self) -> None:
        if not self._waiting or self.slots.exhausted:
            return
        deadline = time.monotonic() + _SWAP_SECONDS
        while self._waiting and time.monotonic() < deadline:
            lane = next(iter(self._waiting))
            job = lane.jobs[0]
            if job.resets:
                self.slots.release(lane)
                lane.length = 0
            if lane.stream is None:
                self._wake_readers()
            try:
                if job.mode == SNAPSHOT and lane.parked is not None:
                    job.absorb(lane.parked)
                elif not self.slots.acquire(lane):
                    break
                elif job.mode == SNAPSHOT and lane.stream:
                    job.absorb(lane.stream.snapshot())
            except Exception as error:
                self._fail([lane], error)
                continue
            del self._waiting[lane]
            self._running[job] = None
            if job.mode == SNAPSHOT:
                self._finish(job)
        else:
            return
        if not self._running:  # other users of the runtime hold every slot, and won't say when they let go
            with contextlib.suppress(Empty):
                self._inbox.get(timeout=0.01)()

    def _round(self) -> None:
        short = [job for job in self._running if job.left <= 1]
        long = [job for job in self._running if job.left > 1] if len(short) < len(self._running) else []
        if short:
            self._run(short)
            self._last_step = time.monotonic()
        if long:
            self._wake_readers()
            self._run(self._share_block(long))

    def _share_block(self, jobs: list[Job]) -> list[Job]:
        quiet = time.monotonic() - self._last_step > _QUIET_SECONDS
        budget, chosen = self._block_tokens * (_QUIET_BLOCKS if quiet else 1), []
        for job in jobs:
            cost = self._output_cost if job.mode == ALL else 1
            job.size = min(job.left, math.ceil(budget / cost)) if self._can_cut else job.left
            self._running[job] = self._running.pop(job)  # to the back: long inputs take turns
            chosen.append(job)
            if (budget := budget - job.size * cost) <= 0:
                break
        return chosen

    def _run(self, jobs: list[Job]) -> None:
        groups = defaultdict(list)
        for job in jobs:
            groups[job.mode].append(job)
        for mode, group in groups.items():
            self._run_batch(mode, group)

    def _run_batch(self, mode: str, jobs: list[Job]) -> None:
        try:
            results = self._call(mode, jobs)
        except NonFiniteError as error:
            results = error.results
        except Exception as error:
            if isinstance(error, ValueError) and len(jobs) > 1:  # refused whole, for the sake of one
                for job in jobs:
                    self._run_batch(mode, [job])
                return
            return self._fail([job.lane for job in jobs], error)
        self._failures = 0
        self._wake_readers()
        self.batches += 1
        for job in jobs:
            lane, size = job.lane, job.size
            if (result := results.get(lane.stream)) is None:
                self._lose(lane, NonFiniteError("the model gave NaN or infinity, so the state is lost"))
                continue
            job.left -= size
            lane.length += size
            self.tokens += size
            if job.absorb(result):
                self._finish(job)
                continue
            job.size = 1
            if type(job) is GenerationJob:
                self._news.append(job)
                # Its reader may be waiting for a call that is queued behind it.
                if len(job.unread) >= MAX_UNREAD and len(lane.jobs) == 1 and not self._stopping:
                    self._pause(job)

    def _call(self, mode: str, jobs: list[Job]) -> dict[Any, Any]:
        inputs: dict[Any, Any] = {job.lane.stream: job.piece() for job in jobs}
        if mode != SAMPLE or self._runtime.device == "cpu":
            self._wake_readers()
        if mode != SAMPLE:
            return self._runtime.feed(inputs, last_only=True) if mode == LAST else self._runtime.feed(inputs)
        # Only a prompt's last piece may use up a random number, or a seed's text would depend on the cuts.
        samplers: dict[Any, Any] = {job.lane.stream: job.sampler for job in jobs if job.size == job.left}
        return self._runtime.sample(inputs, samplers)

    def _pause(self, job: GenerationJob) -> None:
        job.paused = True
        del self._running[job]
        self.slots.rest(job.lane)
        if not job.unread:  # the reader caught up before it could see `paused`
            self._resume(job)

    def _finish(self, job: Job) -> None:
        lane = job.lane
        del self._running[job]
        lane.jobs.popleft()
        self.slots.rest(lane)
        if lane.jobs:
            self._waiting[lane] = None
        elif lane.closing:
            self._drop(lane)
        self._end(job, None)

    def _fail(self, lanes: list[Lane], error: Exception) -> None:
        broken = not isinstance(error, ValueError)
        _log.error("the runtime has failed: %s", error, exc_info=broken)
        if broken:
            self._failures, self._last_failure = self._failures + 1, time.monotonic()
        for lane in lanes:
            self._lose(lane, error)

    def _lose(self, lane: Lane, error: Exception) -> None:
        lane.refusal = lane.refusal or f"has lost its state ({error})"
        self._waiting.pop(lane, None)
        self._drop(lane)
        while lane.jobs:
            job = lane.jobs.popleft()
            self._running.pop(job, None)
            self._end(job, error)
            error = refusal(lane.refusal)

    def _drop(self, lane: Lane) -> None:
        if not lane.gone:
            lane.gone = True
            self._lanes.discard(lane)
            self.slots.release(lane)
            if lane.kept:
                self._quota.end_session()

    def _end(self, job: Job, error: Exception | None) -> None:
        self._quota.end_job(job.weight)  # first, so that the caller's next job finds room
        job.end(error)
        if type(job) is GenerationJob:
            self._news.append(job)

    def _on_launch(self) -> None:
        """Woken any sooner, readers would hold the GIL while the GPU stands waiting for its next step."""
        if threading.current_thread() is self.thread:
            self._wake_readers()

    def _wake_readers(self) -> None:
        by_loop = defaultdict(list)
        for job in self._news:
            if (waiter := job.waiter) is None or waiter.done():
                continue
            if isinstance(waiter, asyncio.Future):
                by_loop[waiter.get_loop()].append(waiter)
            else:
                waiter.set_result(None)
        self._news.clear()
        for loop, waiters in by_loop.items():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(_wake, waiters)


def _wake(waiters: list[asyncio.Future]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def refusal(reason: str | None) -> StreamError:
    return StreamError(f"the session {reason}: open a new one")

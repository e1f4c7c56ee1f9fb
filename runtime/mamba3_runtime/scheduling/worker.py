"""The one thread that calls the runtime. Other threads only post messages to it.

Each round reads the messages, gives slots to waiting jobs, runs one decoding step, and then one prefill block
of the longer inputs. Only a session's first job ever runs, which keeps its calls in order.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from mamba3_runtime.errors import NonFiniteError, StreamError
from mamba3_runtime.scheduling.cache import PrefixCache
from mamba3_runtime.scheduling.draining import Drain
from mamba3_runtime.scheduling.jobs import (
    CallJob,
    GenerationJob,
    Group,
    Job,
    Mode,
    SessionState,
    StoppedError,
)
from mamba3_runtime.scheduling.policy import FairQueue
from mamba3_runtime.scheduling.prefill import Prefill
from mamba3_runtime.scheduling.quota import Quota
from mamba3_runtime.scheduling.readers import Readers
from mamba3_runtime.scheduling.slots import Slots
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.updating.changes import gates

MAX_UNREAD = 256  # tokens; a generation whose reader is this far behind pauses, and may lose its slot
DRAIN_SECONDS = 60.0  # that a change of weights waits for the requests in flight
_SWAP_SECONDS = 0.005  # a round stops filling slots after this long, since running jobs are waiting
_SLOT_POLL_SECONDS, _COPY_POLL_SECONDS = 0.01, 0.0005  # with nothing to run, while a job waits for these
_TURN_SPACING = 20  # in swap-out times, so that taking turns (out and in) costs about a tenth of the time
_FAILURES, _FAILING_SECONDS = 3, 60.0  # so many in a row, the last so recent, mean a broken back end
_log = logging.getLogger("mamba3_runtime")


class Worker:
    def __init__(self, runtime: Runtime, quota: Quota, block_tokens: int, cache_bytes: int) -> None:
        self._runtime, self.quota, self._prefill = runtime, quota, Prefill(runtime, block_tokens)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # reentrant, so __del__ may use it
        self._states: set[SessionState] = set()
        self._queue = FairQueue()
        self._readers = Readers()
        self._failures, self._last_failure = 0, -math.inf
        self._stopping = False
        self._drain: Drain | None = None
        self._groups: set[Group] = set()  # those that have had a job, and may get more
        gates(runtime).append(self.between_requests)
        self.cache = PrefixCache(runtime, cache_bytes, self._queue.add)
        self.slots = Slots(runtime, self.cache.checkpoints, quota.max_sessions, self._lose)
        self.batches = self.tokens = 0
        self.thread = threading.Thread(target=self._main, name="mamba3-scheduler", daemon=True)
        self.thread.start()

    # Any thread may call these.

    @property
    def failing(self) -> bool:
        """Whether the back end keeps failing, as after most CUDA errors."""
        return self._failures >= _FAILURES and time.monotonic() - self._last_failure < _FAILING_SECONDS

    def post(self, message: Callable[..., None], *arguments: Any) -> None:
        """Have the worker call `message` between two batches."""
        self._inbox.put(partial(message, *arguments))

    def abandon(self, state: SessionState) -> None:
        state.refusal = "had a call cancelled, so there is no telling how much it took in"
        self.post(self._lose, state, refusal(state))

    @contextlib.contextmanager
    def between_requests(self, resets: bool) -> Iterator[None]:
        """Inside this block no request is under way. If it `resets` the streams, the sessions follow."""
        drain = Drain()
        with self.quota.reserve():
            self.post(self._begin_drain, drain)
        try:
            drain.wait(DRAIN_SECONDS)
            yield
            drain.resets = resets
        finally:
            drain.over.set()
            self.post(lambda: None)  # the worker may be waiting for a message
        drain.finished.wait()

    # Other threads reach these through `post`.

    def end_group(self, group: Group) -> None:
        group.open = False
        self._groups.discard(group)

    def adopt(self, state: SessionState) -> None:
        self._states.add(state)
        self.slots.parked += state.parked is not None

    def submit(self, job: Job) -> None:
        state = job.state
        if state.freed:
            return self._end(job, refusal(state))
        self._states.add(state)
        state.jobs.append(job)
        if len(state.jobs) == 1:
            self._enqueue(job)
            self.slots.mark_idle(state)
        else:
            self.resume(state.jobs[0])

    def resume(self, job: Job) -> None:
        if job.paused and not job.state.freed:
            job.paused = False
            self._queue.add(job)

    def close(self, state: SessionState) -> None:
        """Free the state after the jobs that it has."""
        state.refusal, state.closing = state.refusal or "is closed", True
        if not state.jobs:
            self._free(state)

    def suspend(self, done: threading.Event) -> None:
        self._end_drain()
        for state in [state for state in self._states if state.jobs]:
            self._interrupt(state)
        while self._queue.running or self._queue.waiting:
            self._admit()
            self._round()
        self._readers.wake()
        done.set()

    def stop(self, cancel: bool) -> None:
        self._stopping = True
        self._end_drain()
        for state in list(self._states):
            if cancel:
                self._lose(state, StoppedError("the scheduler is closed"))
            elif state.jobs:
                self.resume(state.jobs[0])

    def _main(self) -> None:
        try:
            while self._queue.running or self._queue.waiting or not self._stopping:
                self._read_inbox()
                self._admit()
                if self.cache.checkpoints.crowded:
                    self.cache.checkpoints.tidy()
                self._round()
                if self._drain:
                    self._check_drain(self._drain)
        except BaseException:
            _log.exception("the scheduler has failed")
        finally:
            with self.quota.lock:
                self.quota.closed = True
            self.stop(cancel=True)  # first, so that no message runs another batch
            while not self._inbox.empty():
                self._inbox.get()()
            self.stop(cancel=True)
            self.cache.checkpoints.clear()
            self._readers.wake()
            gates(self._runtime).remove(self.between_requests)

    def _interrupt(self, state: SessionState) -> None:
        """Fail the session's jobs and undo them, but let a short input that has begun finish."""
        first, error = state.jobs[0], StoppedError("the scheduler has stopped, and this call changed nothing")
        if first.started and not (state.persistent and isinstance(first, CallJob)):
            return self._lose(
                state, StoppedError("the scheduler stopped during this call, so its state is lost")
            )
        if first.started and first.backup is None:
            while len(state.jobs) > 1:
                self._end(state.jobs.pop(), error)
            return
        if first.backup:
            self.slots.roll_back(state, first.backup)
        while state.jobs:
            self._finish(state, error)

    def _enqueue(self, job: Job) -> None:
        if (
            self._drain
            and job.group not in self._groups
            and self._drain.holds(job, self._prefill.block_tokens)
        ):
            return
        if job.group.open:
            self._groups.add(job.group)
        self.cache.enter(job)
        self._queue.add(job)

    def _begin_drain(self, drain: Drain) -> None:
        self._end_drain()  # one that has timed out
        self._drain, jobs = drain, [state.jobs[0] for state in self._states if state.jobs]
        drain.begin(jobs, self._groups)
        for job in jobs:
            self.resume(job)

    def _check_drain(self, drain: Drain) -> None:
        if not drain.over.is_set():
            if self._queue.running or self._queue.waiting or self._groups:
                return
            self._readers.wake()
            drain.reached.set()
            drain.over.wait()
        self.cache.check_weights()
        for state in list(self._states) if drain.resets else ():
            if state.ends_on_reset and state.length and not (state.jobs and state.jobs[0].resets):
                self._lose(state, StreamError("the model was reloaded without keep_state"))
            else:
                self.slots.release(state)
                state.length = 0
        self._end_drain()

    def _end_drain(self) -> None:
        if drain := self._drain:
            self._drain = None
            for job in drain.held:
                if job.is_first:
                    self._enqueue(job)
            drain.finished.set()
            drain.reached.set()

    def _read_inbox(self) -> None:
        if not self._queue.running:
            self._readers.wake()
            if not self._queue.waiting:
                with contextlib.suppress(Empty):
                    self._inbox.get(timeout=_COPY_POLL_SECONDS if self.cache.checkpoints.crowded else None)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _admit(self) -> None:
        queue, deadline = self._queue, time.monotonic() + _SWAP_SECONDS
        pause = _SLOT_POLL_SECONDS
        while queue.waiting and time.monotonic() < deadline:
            job = queue.next_waiting()
            if self.cache.must_wait(job):
                queue.remove(job)
                continue
            try:
                if not self._is_prepared(job):  # meanwhile, jobs that have a slot already may pass it
                    pause = _COPY_POLL_SECONDS
                    if not (passing := [x[0] for x in queue.waiting.values() if x[0].state.stream]):
                        break
                    job = passing[0]
                if not (self._start(job) or (self._preempt_for(job) and self._start(job))):
                    break
            except Exception as error:
                self._fail([job], error)
        else:
            return
        if not queue.running:  # neither a copy nor another user of the runtime will say when it is done
            with contextlib.suppress(Empty):
                self._inbox.get(timeout=pause)()

    def _is_prepared(self, job: Job) -> bool:
        if job.mode == "snapshot":
            return True
        return self.slots.prepare(job.state, job.resets and not job.started) and self.cache.prepare(job)

    def _start(self, job: Job) -> bool:
        state = job.state
        if state.stream is None and not self.slots.exhausted:
            self._readers.wake()  # before a copy that may be slow
        if not job.started and self._prefill.needs_backup(job):
            job.backup = self.slots.back_up(state)
        reads_parked = job.mode == "snapshot" and state.parked is not None
        if not (reads_parked or self.slots.acquire(state, job.resets and not job.started)):
            return False
        job.started |= job.resets
        self._queue.start(job)
        self.cache.start(job)
        if job.mode == "snapshot":
            job.advance(state.stream.snapshot() if state.stream else self._runtime.snapshot_of(state.parked))
            self._finish(state)
        return True

    def _preempt_for(self, job: Job) -> bool:
        victim = self._queue.victim(job.group)
        if victim is None or not self.slots.can_preempt(victim.state):
            return False
        self._readers.wake()
        self._queue.remove(victim)
        self._queue.add(victim)
        self.cache.stop(victim)
        start = time.monotonic()
        self.slots.park(victim.state)
        self._queue.next_turn = start + _TURN_SPACING * (time.monotonic() - start)
        return True

    def _round(self) -> None:
        steps = [job for job in self._queue.running if job.remaining <= 1]
        prefilling = len(steps) < len(self._queue.running)
        if steps:
            self._run(steps)
            self._prefill.last_step = time.monotonic()
        if prefilling:
            self._readers.wake()
            self.cache.update_claims()
            self._run(block := self._prefill.next_block(self._queue.prefill_order(self.cache.is_awaited)))
            for job in block:
                self.cache.fed(job)

    def _run(self, jobs: list[Job]) -> None:
        by_mode = defaultdict(list)
        for job in jobs:
            by_mode[job.mode].append(job)
        for mode, batch in by_mode.items():
            self._run_batch(mode, batch)

    def _run_batch(self, mode: Mode, jobs: list[Job]) -> None:
        try:
            results = self._call_runtime(mode, jobs)
        except NonFiniteError as error:
            results = error.results
        except Exception as error:
            if isinstance(error, ValueError) and len(jobs) > 1:  # one bad input had the whole batch refused
                for job in jobs:
                    self._run_batch(mode, [job])
                return
            return self._fail(jobs, error)
        self._failures = 0
        self._readers.wake()
        self.batches += 1
        due = self._readers.due
        for job in jobs:
            state = job.state
            if (result := results.get(state.stream)) is None:
                self.cache.distrust(job)
                self._lose(state, NonFiniteError("the model gave NaN or infinity, so the state is lost"))
                continue
            state.length += job.size
            self.tokens += job.size
            try:
                done = job.advance(result)
            except Exception as error:  # of a flush
                self._lose(state, error)
                continue
            if done:
                self.cache.keep_reply(job, partial(self.slots.take_stream, state))
                self._finish(state)
                continue
            job.size, job.started = 1, True
            if type(job) is GenerationJob:
                due.append(job)
                # With a call queued behind it, the reader may be waiting for that call instead of reading.
                if (
                    len(job.unread) >= MAX_UNREAD
                    and len(state.jobs) == 1
                    and not (self._stopping or self._drain)
                ):
                    self._pause(job)

    def _call_runtime(self, mode: Mode, jobs: list[Job]) -> dict[Any, Any]:
        inputs: dict[Any, Any] = {job.state.stream: job.next_inputs() for job in jobs}
        if mode != "sample" or self._runtime.device == "cpu":
            self._readers.wake()
        if mode != "sample":
            return (
                self._runtime.feed(inputs, last_only=True) if mode == "last" else self._runtime.feed(inputs)
            )
        # Only a prompt's last piece may use up a random number, or a seed's text would depend on the cuts.
        samplers: dict[Any, Any] = {
            job.state.stream: job.sampler for job in jobs if job.size == job.remaining
        }
        return self._runtime.sample(inputs, samplers, on_launch=self._readers.wake)

    def _pause(self, job: GenerationJob) -> None:
        job.paused = True
        self._queue.remove(job)
        self.cache.stop(job)
        self.slots.mark_idle(job.state)
        if not job.unread:  # the reader caught up before it could see `paused`
            self.resume(job)

    def _finish(self, state: SessionState, error: Exception | None = None) -> None:
        """End the session's first job, and queue its next."""
        job = state.jobs.popleft()
        self.cache.leave(job)
        self._queue.remove(job)
        self.slots.mark_idle(state)
        if state.jobs:
            self._enqueue(state.jobs[0])
        if state.closing or not state.persistent or (job.closes and not error):
            self.close(state)
        self._end(job, error)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        broken = not isinstance(error, ValueError)
        _log.error("the runtime has failed: %s", error, exc_info=broken)
        if broken:
            self._failures, self._last_failure = self._failures + 1, time.monotonic()
        for job in jobs:
            self.cache.distrust(job)
            self._lose(job.state, error)

    def _lose(self, state: SessionState, error: Exception) -> None:
        state.refusal = state.refusal or f"has lost its state ({error})"
        self._free(state)
        while state.jobs:
            self._finish(state, error)
            error = refusal(state)

    def _free(self, state: SessionState) -> None:
        if not state.freed:
            state.freed, state.adapter = True, None
            self._states.discard(state)
            self.slots.release(state)
            self.quota.release(sessions=int(state.persistent))

    def _end(self, job: Job, error: Exception | None) -> None:
        self.quota.release(**job.cost)  # first, so that the caller's next job finds room
        job.end(error)
        if type(job) is GenerationJob:
            self._readers.due.append(job)


def refusal(state: SessionState) -> StreamError:
    return StreamError(f"the session {state.refusal}: open a new one")

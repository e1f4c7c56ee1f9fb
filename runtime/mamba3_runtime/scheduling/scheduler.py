"""The scheduler and its sessions. A call is checked and queued at once, in the caller's thread."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, NamedTuple

from mamba3_runtime.bundle import snapshot as snapshots
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.scheduling.handles import Call, Generation
from mamba3_runtime.scheduling.jobs import ALL, LAST, SNAPSHOT, CallJob, GenerationJob, Job, Lane, Scorer
from mamba3_runtime.scheduling.quota import Quota
from mamba3_runtime.scheduling.worker import Worker, refusal
from mamba3_runtime.streams.inputs import Ids, check_ids
from mamba3_runtime.streams.runtime import MAX_RESULT_BYTES, Runtime
from mamba3_runtime.streams.tensors import check_inputs, size_in_bytes
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.sampling import Sampler, is_whole

_HOST_BYTES = 4 << 30  # for parked states, if `max_sessions` is not given
_MAX_DEFAULT_SESSIONS = 1 << 16
_CPU_BLOCK_TOKENS, _GPU_BLOCK_TOKENS = 64, 512


class Stats(NamedTuple):
    calls: int  # queued or running
    sessions: int
    slots_used: int
    parked: int  # states in host memory
    # Since the start:
    batches: int
    tokens: int
    swaps: int  # moves to host memory


class Scheduler:
    """Batches the calls of any number of tasks and threads onto one runtime."""

    def __init__(
        self,
        runtime: Runtime,
        *,
        max_queue: int = 1024,
        max_sessions: int | None = None,
        block_tokens: int | None = None,
    ) -> None:
        """`block_tokens` is how much of the long inputs runs between two steps of the decoding streams."""
        self.runtime = runtime
        self._manifest = runtime._bundle.manifest
        if max_sessions is None:
            state_bytes = 4 * sum(map(math.prod, self._manifest.state.values()))
            max_sessions = runtime.max_streams + min(_HOST_BYTES // (state_bytes or 1), _MAX_DEFAULT_SESSIONS)
        if block_tokens is None:
            block_tokens = _CPU_BLOCK_TOKENS if runtime.device == "cpu" else _GPU_BLOCK_TOKENS
        self.max_queue = _check_count("max_queue", max_queue, 1)
        self.max_sessions = _check_count("max_sessions", max_sessions, 1)
        self._quota = Quota(max_queue, max_sessions)
        self._worker = Worker(runtime, self._quota, _check_count("block_tokens", block_tokens, 1))

    @property
    def closed(self) -> bool:
        return self._quota.closed

    @property
    def healthy(self) -> bool:
        """False once closed, and while the back end keeps failing."""
        return not (self.closed or self._worker.failing)

    def stats(self) -> Stats:
        quota, worker, slots = self._quota, self._worker, self._worker.slots
        return Stats(
            quota.jobs, quota.sessions, slots.used, slots.parked, worker.batches, worker.tokens, slots.swaps
        )

    def open(self) -> Session:
        """A new session, with zero state. It takes no slot until it is fed."""
        return self._open(Lane(kept=True))

    def restore(self, snapshot: bytes) -> Session:
        """A new session that goes on from a session's or a stream's snapshot."""
        _, length = snapshots.decode(self._manifest, snapshot)
        return self._open(Lane(kept=True, parked=bytes(snapshot), length=length))

    def feed(self, inputs: Any, *, last_only: bool = False) -> Call:
        """`Session.feed` from zero state, which is then dropped."""
        return self._feed(Lane(kept=False), inputs, last_only)

    def generate(
        self,
        prompt: Ids,
        *,
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        stop_ids: Iterable[int] = (),
        logprobs: int | None = None,
        echo: bool = False,
    ) -> Generation:
        """The tokens that follow `prompt`, greedily if there is no sampler, up to and with one of `stop_ids`.

        With `logprobs`, each has its own and that many alternatives. `echo` then puts the prompt's first.
        """
        return self._generate(Lane(kept=False), prompt, max_tokens, sampler, stop_ids, logprobs, echo)

    def complete(
        self,
        prompt: str | Ids,
        *,
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        stop: str | Sequence[str] = (),
    ) -> AsyncIterator[str]:
        """The text that follows `prompt`, in pieces of whole characters, up to EOS or a `stop` text."""
        if (tokenizer := self.runtime.tokenizer) is None:
            raise ValueError(
                "the bundle has no tokenizer: export it with one, or use `generate` on token ids"
            )
        ids, _ = check_inputs(self._manifest, tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        completion = Completion(tokenizer, ids, max_tokens, stop)
        tokens = self.generate(ids, max_tokens=max_tokens, sampler=sampler, stop_ids=tokenizer.eos_ids)
        return _text(tokens, completion)

    def close(self, *, cancel: bool = False) -> None:
        """Refuse new calls, finish or cancel the queued ones, and end every session. The runtime stays."""
        self._quota.close()
        self._worker.stop(cancel)
        self._worker.thread.join()

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.close(cancel=kind is not None)

    async def __aenter__(self) -> Scheduler:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await asyncio.to_thread(self.close, cancel=kind is not None)

    def _open(self, lane: Lane) -> Session:
        with self._quota.session():
            self._worker.adopt(lane)
        return Session(self, lane)

    def _feed(self, lane: Lane, inputs: Any, last_only: bool, reset: bool = False) -> Call:
        inputs, time = check_inputs(self._manifest, inputs)
        size = size_in_bytes(self._manifest.outputs, min(time, 1) if last_only else time)
        if size > MAX_RESULT_BYTES:
            raise ValueError(
                f"the result would take {size / 2**30:.1f} GiB, and one call returns at most "
                f"{MAX_RESULT_BYTES >> 30}: pass last_only=True, or feed the input in parts"
            )
        weight = size + size_in_bytes(self._manifest.inputs, time)
        job = CallJob(lane, LAST if last_only else ALL, inputs, time, weight)
        job.resets, job.manifest = reset, self._manifest
        return self._call(job)

    def _call(self, job: CallJob) -> Call:
        call: Call = Call(self._worker, job.lane)
        job.future = call
        self._submit(job)
        return call

    def _generate(
        self,
        lane: Lane,
        prompt: Ids,
        max_tokens: int,
        sampler: Sampler | None,
        stop_ids: Iterable[int],
        logprobs: int | None,
        echo: bool = False,
    ) -> Generation:
        if self._manifest.kind != LANGUAGE_MODEL:
            raise ValueError("only a language model can generate: use `feed`")
        ids, time = check_inputs(self._manifest, prompt)
        if not time:
            raise ValueError("the prompt is empty: give at least one token to go on from")
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"sampler must be a Sampler, not {type(sampler).__name__}")
        if echo and logprobs is None:
            raise ValueError("echo gives the prompt's logprobs, so it needs `logprobs`")
        _check_count("max_tokens", max_tokens, 0)
        vocab_size = self.runtime.vocab_size
        scorer = None if logprobs is None else Scorer(vocab_size, _check_count("logprobs", logprobs, 0))
        stops = frozenset(map(int, check_ids(list(stop_ids), vocab_size)))
        job = GenerationJob(lane, ids, max_tokens, sampler or Sampler(0), stops, scorer, echo)
        self._submit(job)
        return Generation(self._worker, job)

    def _submit(self, job: Job) -> None:
        if job.lane.refusal:
            raise refusal(job.lane.refusal)
        with self._quota.job(job.weight):
            self._worker.submit(job)


class Session:
    """A stream that needs a slot only while it runs. Its calls run in the order that they were made."""

    def __init__(self, scheduler: Scheduler, lane: Lane) -> None:
        """Use `Scheduler.open`."""
        self._scheduler, self._lane = scheduler, lane

    @property
    def length(self) -> int:
        """How many tokens the state has taken in so far."""
        return self._lane.length

    @property
    def closed(self) -> bool:
        """Whether it was closed, or has lost its state to a cancelled or failed call."""
        return self._lane.refusal is not None

    def feed(self, inputs: Any, *, last_only: bool = False, reset: bool = False) -> Call:
        """Queue what `Stream.feed` does, from zero state with `reset`."""
        return self._scheduler._feed(self._lane, inputs, last_only, reset)

    def generate(
        self,
        prompt: Ids,
        *,
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        stop_ids: Iterable[int] = (),
        logprobs: int | None = None,
    ) -> Generation:
        """`Scheduler.generate` from this state. The last token is not fed: start the next call with it."""
        return self._scheduler._generate(self._lane, prompt, max_tokens, sampler, stop_ids, logprobs)

    def snapshot(self) -> Call[bytes]:
        """The state after the calls made so far, for `Scheduler.restore` or `Runtime.restore`."""
        return self._scheduler._call(CallJob(self._lane, SNAPSHOT))

    def close(self) -> None:
        """Free the state once the calls made so far have run."""
        if not self.closed:
            self._scheduler._worker.close(self._lane)

    __del__ = close

    def __reduce__(self) -> Any:
        raise TypeError("a session can't be copied or pickled: use `snapshot`")

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _text(tokens: Generation, completion: Completion) -> AsyncIterator[str]:
    try:
        async for token in tokens:
            if text := completion.push(token.id):
                yield text
            if completion.finish_reason:
                break
    finally:
        tokens.close()


def _check_count(name: str, value: int, least: int) -> int:
    if not is_whole(value) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    return value

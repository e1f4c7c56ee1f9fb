"""The scheduler and its sessions. A call is checked and queued at once, in the caller's thread."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.scheduling.cache import DEFAULT_BYTES, CacheStats, check_options
from mamba3_runtime.scheduling.handles import Call, Change, Generation
from mamba3_runtime.scheduling.jobs import CallJob, GenerationJob, Group, Job, SessionState
from mamba3_runtime.scheduling.quota import Quota
from mamba3_runtime.scheduling.scores import Scorer
from mamba3_runtime.scheduling.worker import Worker, refusal
from mamba3_runtime.streams.inputs import Ids, check_ids
from mamba3_runtime.streams.results import MAX_RESULT_BYTES
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.tensors import check_inputs, size_in_bytes
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.sampling import Sampler, is_whole
from mamba3_runtime.updating.adapters import Adapter

_HOST_BYTES, _MAX_DEFAULT_SESSIONS = 4 << 30, 1 << 16  # for parked states, if `max_sessions` is not given
_CPU_BLOCK_TOKENS, _GPU_BLOCK_TOKENS = 64, 512


class Stats(NamedTuple):
    calls: int  # queued or running
    sessions: int
    slots_used: int
    parked: int  # states in host memory
    batches: int  # this and the following are totals since the start
    tokens: int
    swaps: int  # moves to host memory


class Scheduler:
    """Batches the calls of any number of tasks and threads onto one runtime.

    Args:
        max_queue: How many calls, or groups of calls, may be queued or running.
        max_sessions: How many sessions may be open. By default, the slots and 4 GiB of host memory.
        block_tokens: How many tokens of long inputs run between two decoding steps.
        cache_bytes: The prefix cache's limit, in slots and host memory together. 0 switches it off.

    Raises:
        ValueError: From any call, for a bad argument. Like the two below, it leaves the session unchanged.
        OverloadedError: From any call that would exceed a limit.
        StreamError: From any call on a closed session or scheduler, or in a process forked after this.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        max_queue: int = 1024,
        max_sessions: int | None = None,
        block_tokens: int | None = None,
        cache_bytes: int = DEFAULT_BYTES,
    ) -> None:
        self.runtime = runtime
        self._manifest = runtime.manifest.public
        if max_sessions is None:
            fit = _HOST_BYTES // (self._manifest.state_bytes or 1)
            max_sessions = runtime.max_streams + min(fit, _MAX_DEFAULT_SESSIONS)
        if block_tokens is None:
            block_tokens = _CPU_BLOCK_TOKENS if runtime.device == "cpu" else _GPU_BLOCK_TOKENS
        self.max_queue = check_count("max_queue", max_queue, 1)
        self.max_sessions = check_count("max_sessions", max_sessions, 1)
        self._quota = Quota(max_queue, max_sessions)
        check_count("block_tokens", block_tokens, 1)
        self._worker = Worker(runtime, self._quota, block_tokens, check_count("cache_bytes", cache_bytes, 0))

    @property
    def closed(self) -> bool:
        """Whether it refuses new work: after `close` or `suspend`, and in a forked process."""
        return self._quota.closed or self._quota.suspended or self._quota.forked

    @property
    def healthy(self) -> bool:
        """False once closed, and while the back end keeps failing."""
        return not (self.closed or self._worker.failing)

    def stats(self) -> Stats:
        """The current load, and totals since the start."""
        used, worker, slots = self._quota.used, self._worker, self._worker.slots
        load = used["calls"], used["sessions"], slots.used, slots.parked
        return Stats(*load, worker.batches, worker.tokens, slots.swaps)

    def cache_stats(self) -> CacheStats:
        """The prefix cache's size, and its hits and evictions since the start."""
        return self._worker.cache.stats()

    def open(self, *, adapter: str | Adapter | None = None) -> Session:
        """A new session, with zero state, on a loaded `adapter` or none. It takes no slot until it is fed."""
        return self._session(adapter, persistent=True)

    def restore(self, snapshot: bytes, *, keep_state: bool = False) -> Session:
        """A new session that continues from a snapshot, as `Runtime.restore` says."""
        parked = self.runtime.parse_snapshot(snapshot, keep_state=keep_state)
        return self._session(parked.adapter, persistent=True, parked=parked, length=parked.length)

    def _session(self, adapter: str | Adapter | None, **state: Any) -> Session:
        return Session(self, SessionState(adapter=self.runtime.find_adapter(adapter), **state))

    def reload(self, bundle: str | os.PathLike[str], *, keep_state: bool) -> Change:
        """A future of `Runtime.reload`, which treats sessions as streams.

        Each call, generation and group runs wholly on the old weights or the new. If those in flight take
        over a minute to end, the future raises TimeoutError and nothing has changed.
        """
        return self._change(self.runtime.reload, bundle, keep_state=keep_state)

    def load_adapter(self, name: str, source: str | os.PathLike[str], *, keep_state: bool = False) -> Change:
        """A future of `Runtime.load_adapter`. With `keep_state` it waits as `reload` does."""
        return self._change(self.runtime.load_adapter, name, source, keep_state=keep_state)

    def unload_adapter(self, name: str) -> Change:
        """A future of `Runtime.unload_adapter`."""
        return self._change(self.runtime.unload_adapter, name)

    def _change(self, method: Any, *arguments: Any, **options: Any) -> Change:
        with self._quota.reserve():
            return Change(partial(method, *arguments, **options))

    @contextmanager
    def group(self) -> Iterator[Group]:
        """Reserve one place in the queue for several generations, which get one caller's share of the slots.

        Pass the group to `generate` inside the block. Those calls are not refused for load, so make only a
        bounded number at a time.
        """
        with self._quota.reserve(places=1):
            group = Group()
            group.open = True
        try:
            yield group
        finally:
            self._worker.post(self._worker.end_group, group)
            self._quota.release(places=1)

    def feed(self, inputs: Any, *, last_only: bool = False, adapter: str | Adapter | None = None) -> Call:
        """`Session.feed` from zero state, which is then dropped."""
        return self._session(adapter, persistent=False).feed(inputs, last_only=last_only)

    def generate(self, prompt: Ids, *, adapter: str | Adapter | None = None, **options: Any) -> Generation:
        """`Session.generate`, with the same options, from zero state or the longest cached prefix."""
        return self._session(adapter, persistent=False).generate(prompt, **options)

    def complete(
        self,
        prompt: str | Ids,
        *,
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        stop: str | Sequence[str] = (),
        stop_token_ids: Iterable[int] = (),
        ignore_eos: bool = False,
        adapter: str | None = None,
        cache_salt: str | None = None,
    ) -> AsyncIterator[str]:
        """The text that follows `prompt`, in pieces of whole characters. It ends as `generate`'s does."""
        if (tokenizer := self.runtime.tokenizer) is None:
            raise ValueError(
                "the bundle has no tokenizer: export it with one, or use `generate` on token ids"
            )
        ids, _ = check_inputs(self._manifest, tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
        schema = sampler.schema if isinstance(sampler, Sampler) else None
        completion = Completion(
            tokenizer,
            ids,
            max_tokens,
            stop,
            stop_token_ids=stop_token_ids,
            ignore_eos=ignore_eos,
            schema=schema,
        )
        completion.check(self.runtime.vocab_size)
        tokens = self.generate(
            ids,
            max_tokens=max_tokens,
            sampler=sampler,
            stop_ids=completion.stop_ids,
            adapter=adapter,
            cache_salt=cache_salt,
        )
        return _text(tokens, completion)

    def suspend(self) -> None:
        """Stop after the current batch, and from then on accept only `Session.snapshot`.

        A short input that has begun is finished. Other calls raise `StreamError` and leave their sessions as
        they were, except that a generation that has begun ends its session.
        """
        self._quota.check_process()
        with self._quota.lock:
            self._quota.suspended = True
        self._worker.post(self._worker.suspend, done := threading.Event())
        while self._worker.thread.is_alive() and not done.wait(0.1):
            pass

    def close(self, *, cancel: bool = False) -> None:
        """Refuse new calls, finish or cancel the queued ones, and end every session, but not the runtime."""
        if not self._quota.forked:
            with self._quota.lock:
                self._quota.closed = True
            self._worker.post(self._worker.stop, cancel)
            self._worker.thread.join()

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.close(cancel=kind is not None)

    async def __aenter__(self) -> Scheduler:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await asyncio.to_thread(self.close, cancel=kind is not None)


class Session:
    """A stream that needs a slot only while it runs. Its calls run in the order that they were made."""

    _open = False

    def __init__(self, scheduler: Scheduler, state: SessionState) -> None:
        """Use `Scheduler.open`."""
        self._manifest, self._worker, self._state = scheduler._manifest, scheduler._worker, state
        self._runtime = scheduler.runtime
        if state.persistent:
            with self._worker.quota.reserve(sessions=1):
                self._worker.post(self._worker.adopt, state)
            self._open = True

    @property
    def length(self) -> int:
        """How many tokens the state has taken in so far."""
        return self._state.length

    @property
    def adapter(self) -> str | None:
        """The name of its adapter, while it is open."""
        return adapter.name if (adapter := self._state.adapter) else None

    @property
    def closed(self) -> bool:
        """Whether it was closed, or has lost its state to a cancelled or failed call."""
        return self._state.refusal is not None

    def runs_on(self, adapter: Adapter | None) -> bool:
        """Whether it has this very adapter, and not other weights of the same name."""
        return self._state.adapter is adapter

    def end_on_reset(self) -> None:
        """From now on, a reload without `keep_state` ends the session instead of resetting it."""
        self._state.ends_on_reset = True

    def feed(self, inputs: Any, *, last_only: bool = False, reset: bool = False, close: bool = False) -> Call:
        """Queue `Stream.feed(inputs, last_only=last_only)`, and return a future of its outputs.

        With `reset` the call starts from zero state, and with `close` the session ends once it has run,
        and the outputs include what `Stream.flush` gives.
        """
        inputs, length = check_inputs(self._manifest, inputs)
        if self._manifest.whole_calls:  # the worker can't cut it to the back end's limit
            self._runtime.check_length(length)
        size = size_in_bytes(self._manifest.outputs, length, last_only)
        if size > MAX_RESULT_BYTES:
            raise ValueError(
                f"the result would take {size / 2**30:.1f} GiB, and one call returns at most "
                f"{MAX_RESULT_BYTES >> 30}: pass last_only=True, or feed the input in parts"
            )
        job = CallJob(self._state, "last" if last_only else "all", inputs, length)
        job.resets, job.closes, job.manifest = reset, close, self._manifest
        return self._call(job, size + size_in_bytes(self._manifest.inputs, length))

    def generate(
        self,
        prompt: Ids,
        *,
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        stop_ids: Iterable[int] = (),
        logprobs: int | None = None,
        echo: bool = False,
        group: Group | None = None,
        cache_salt: str | None = None,
        checkpoints: Iterable[int] = (),
        until: Callable[[int], bool] | None = None,
    ) -> Generation:
        """Return the tokens that follow `prompt`. The last one is not fed: start the next call with it.

        Args:
            sampler: How to choose tokens. Without one, the likeliest is chosen. Its penalties and schema
                start afresh, from this `prompt`.
            stop_ids: Tokens that end the generation, and are its last.
            logprobs: Give each token its logprob, and this many alternatives.
            echo: Give the prompt's tokens and logprobs first. It needs `logprobs`.
            group: From `Scheduler.group`.
            cache_salt: Share cached prefixes only with generations that have the same salt. Only
                `Scheduler.generate` uses the cache, since a session has a state of its own.
            checkpoints: Up to 16 lengths at which later prompts are likely to part from this one, such as the
                end of a system prompt. The ends of the prompt and of the reply need not be given.
            until: Called with each new id, in the scheduler's thread, so it must be quick. If it returns
                True, that token is the last.
        """
        if self._manifest.kind != LANGUAGE_MODEL:
            raise ValueError("only a language model can generate: use `feed`")
        ids, length = check_inputs(self._manifest, prompt)
        if not length:
            raise ValueError("the prompt is empty: give at least one token to go on from")
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"sampler must be a Sampler, not {type(sampler).__name__}")
        if not isinstance(group, Group | None):
            raise ValueError("group must come from `with scheduler.group() as group`")
        if not (until is None or callable(until)):
            raise ValueError(f"until must be a function of a token id, not {type(until).__name__}")
        cache_options = check_options(cache_salt, checkpoints, length)
        if echo and logprobs is None:
            raise ValueError("echo gives the prompt's logprobs, so it needs `logprobs`")
        check_count("max_tokens", max_tokens, 0)
        vocab_size = self._manifest.vocab_size or 0
        scorer = None if logprobs is None else Scorer(vocab_size, check_count("logprobs", logprobs, 0))
        stops = frozenset(map(int, check_ids(list(stop_ids), vocab_size)))
        (sampler := sampler or Sampler(0)).check(vocab_size)
        job = GenerationJob(self._state, ids, max_tokens, sampler.start(ids, stops), stops, scorer, echo)
        job.group, job.until = group or job.group, until
        job.cache_options = None if self._state.persistent else cache_options
        self._submit(job, **{} if group else {"places": 1, "nbytes": ids.nbytes})
        return Generation(self._worker, job)

    def snapshot(self) -> Call[bytes]:
        """A future of the state after the calls made so far, for `Scheduler.restore` or `Runtime.restore`."""
        return self._call(CallJob(self._state, "snapshot", None, 0), 0)

    def close(self) -> None:
        """Free the state once the calls made so far have run."""
        if self._open and not self.closed:
            self._state.refusal = "is closed"
            self._worker.post(self._worker.close, self._state)

    __del__ = close

    def __reduce__(self) -> Any:
        raise TypeError("a session can't be copied or pickled: use `snapshot`")

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, job: CallJob, nbytes: int) -> Call:
        call: Call = Call(self._worker, self._state)
        job.future = call
        self._submit(job, places=1, nbytes=nbytes)
        return call

    def _submit(self, job: Job, **cost: int) -> None:
        if self.closed:
            raise refusal(self._state)
        job.cost = {"calls": 1, **cost}
        with self._worker.quota.reserve(while_suspended=job.mode == "snapshot", **job.cost):
            self._worker.post(self._worker.submit, job)


async def _text(tokens: Generation, completion: Completion) -> AsyncIterator[str]:
    with closing(tokens):
        async for token in tokens:
            if text := completion.push(token.id, token.final):
                yield text
            if completion.finish_reason:
                break


def check_count(name: str, value: int, least: int) -> int:
    if not is_whole(value) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    return value

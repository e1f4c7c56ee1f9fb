"""Units of work. Once submitted, a job is changed only by the worker, except where a comment says so."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.errors import StreamError
from mamba3_runtime.streams.framing import join
from mamba3_runtime.streams.runtime import Stream
from mamba3_runtime.streams.tensors import cut, gather
from mamba3_runtime.text.sampling import Sampler
from mamba3_runtime.updating.adapters import Adapter

# What a job asks for: a token, the last outputs, all outputs, or its state. Jobs of one mode share a batch.
Mode = Literal["sample", "last", "all", "snapshot"]


class OverloadedError(RuntimeError):
    """The scheduler is at one of its limits. Try again later."""


class StoppedError(StreamError):
    """The scheduler is closed or suspended."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # the model's own, before penalties, temperature and filters
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids and their logprobs, best first

    @property
    def final(self) -> bool:
        """Whether it finishes a reply to a schema."""
        return type(self) is _FinalToken


class _FinalToken(Token):
    """A class of its own, so that a token still unpacks into three values."""


class Group:
    """The jobs of one request. Slots and prefill blocks are shared equally between groups."""

    open = False  # whether more jobs may join it
    running = 0  # how many of its jobs hold a slot
    last_block = 0.0  # when it last ran a prefill block, or began to wait for one


@dataclass(eq=False)
class SessionState:
    """A session's queued jobs and its recurrent state, which is in a slot, in host memory, or still zero."""

    persistent: bool  # false for the temporary state of a call without a session
    parked: Any = None  # the state while it is in host memory
    length: int = 0
    stream: Stream | None = None
    adapter: Adapter | None = None
    ends_on_reset: bool = False  # whether a reload that would reset it ends it instead
    jobs: deque[Job] = field(default_factory=deque)
    refusal: str | None = None  # why it accepts no more jobs; any thread may set it
    closing: bool = False  # whether to free it after its last job
    freed: bool = False


class Job:
    sampler: Sampler | None = None
    resets = closes = False  # whether it starts from zero state, and whether it ends its session
    started = False  # whether it has changed the state
    paused = False
    tokens_left = 0  # to generate

    def __init__(self, state: SessionState, mode: Mode, inputs: Any, length: int) -> None:
        self.state, self.mode, self.inputs = state, mode, inputs
        self.length = self.remaining = length  # tokens in `inputs`, and those that have not run
        self.size = min(length, 1)  # how many run next
        self.group = Group()
        self.cost: dict[str, int] = {}  # what it holds of the quota

    @property
    def is_first(self) -> bool:
        """Whether it is the next of its session's jobs, which it no longer is once it has ended."""
        return bool(self.state.jobs) and self.state.jobs[0] is self

    @property
    def span(self) -> slice:
        """The tokens that run next."""
        start = self.length - self.remaining
        return slice(start, start + self.size)

    def next_inputs(self) -> Any:
        return self.inputs if self.size == self.length else self.inputs[self.span]

    def advance(self, result: Any) -> bool:
        """Record the result of `next_inputs`, and return whether the job is done."""
        raise NotImplementedError

    def end(self, error: BaseException | None) -> None:
        raise NotImplementedError


class CallJob(Job):
    """A job with one result."""

    manifest: Manifest
    future: Future | None = None
    result: Any = None

    def next_inputs(self) -> Any:
        return self.inputs if self.size == self.length else cut(self.manifest.inputs, self.inputs, self.span)

    def advance(self, result: Any) -> bool:
        if self.mode != "snapshot" and self.manifest.framing:
            return self._collect(result)
        if self.mode == "all" and self.size < self.length:
            result = gather(self.manifest.outputs, self.result, result, self.span, self.length)
        self.result = result
        self.remaining -= self.size
        return not self.remaining

    def _collect(self, result: Any) -> bool:
        """The last call of a sequence also gives the frames that were held back."""
        pieces, last_only = self.result or [], self.mode == "last"
        pieces.append(result)
        self.remaining -= self.size
        if (
            not self.remaining
            and (self.closes or not self.state.persistent)
            and not self.manifest.whole_calls
        ):
            assert self.state.stream is not None
            pieces.append(self.state.stream.flush())
        if last_only or not self.remaining:
            pieces = [join(self.manifest.outputs, pieces, last_only)]
        self.result = pieces if self.remaining else pieces[0]
        return not self.remaining

    def end(self, error: BaseException | None) -> None:
        future, result, self.future, self.result = self.future, self.result, None, None
        assert future is not None
        with contextlib.suppress(InvalidStateError):  # cancelled
            future.set_exception(error) if error else future.set_result(result)


class GenerationJob(Job):
    """Feeds a prompt, and then its own tokens without waiting for their reader."""

    sampler: Sampler
    waiter: Any = None  # a future that the reader sets up when `unread` is empty
    complete = False  # set just before the last token appears
    ended = False
    error: BaseException | None = None

    def __init__(
        self,
        state: SessionState,
        prompt: np.ndarray,
        max_tokens: int,
        sampler: Sampler,
        stop_ids: Collection[int],
        scorer: Scorer | None,
        echo: bool,
    ) -> None:
        super().__init__(
            state, "sample" if scorer is None else "all" if echo else "last", prompt, len(prompt)
        )
        self.sampler, self.tokens_left, self._stop_ids, self._scorer = sampler, max_tokens, stop_ids, scorer
        self.unread: deque[Token] = deque([Token(int(prompt[0]))] if echo else [])  # the reader pops

    def advance(self, result: Any) -> bool:
        if self._scorer and self.mode == "all":
            self.unread.extend(map(self._scorer.score, result, self.inputs[1:][self.span]))
        self.remaining -= self.size
        if self.remaining or not self.tokens_left:
            return not self.remaining
        if self._scorer is None:
            token = Token(result)
        else:
            token, self.mode = self._scorer.choose(result[-1], self.sampler), "last"
        self.tokens_left -= 1
        if self.sampler.adjustment and self.sampler.finished:
            token, self.tokens_left = _FinalToken(*token), 0
        self.complete = not self.tokens_left or token.id in self._stop_ids
        self.unread.append(token)
        self.inputs = [token.id]
        self.remaining = self.length = 1
        return self.complete

    def end(self, error: BaseException | None) -> None:
        self.error, self.ended = error, True


class Scorer(NamedTuple):
    """Reduces each row of logits to its logprobs at once, so that a prompt's logits are never all held."""

    vocab_size: int
    top: int

    def choose(self, logits: np.ndarray, sampler: Sampler) -> Token:
        return self.score(logits, sampler.choose(logits, self.vocab_size))

    def score(self, logits: np.ndarray, token: int) -> Token:
        logits = logits[: self.vocab_size]
        best = logits.argmax()
        total = float(logits[best]) + float(np.log(np.exp(logits - logits[best]).sum(dtype=np.float64)))
        count = min(self.top, len(logits))
        ids = [best][:count] if count < 2 else np.argpartition(logits, -count)[-count:]
        top = sorted(((int(id), float(logits[id]) - total) for id in ids), key=lambda pair: -pair[1])
        return Token(int(token), float(logits[token]) - total, tuple(top))

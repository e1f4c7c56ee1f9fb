"""Units of work. Once submitted, a job is changed only by the worker, except where a comment says so."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, MutableSequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.bundle.snapshot import Parked
from mamba3_runtime.errors import StreamError
from mamba3_runtime.scheduling.scores import FinalToken, PackedTokens, PromptScores, Scorer, Token, pack
from mamba3_runtime.streams.framing import join
from mamba3_runtime.streams.stream import Stream
from mamba3_runtime.streams.tensors import cut, gather
from mamba3_runtime.text.sampling import Sampler
from mamba3_runtime.updating.adapters import Adapter

# What a job asks for: a token, the last outputs, all outputs, or its state. Jobs of one mode share a batch.
Mode = Literal["sample", "last", "all", "snapshot"]


class OverloadedError(RuntimeError):
    """The scheduler is at one of its limits. Try again later."""


class StoppedError(StreamError):
    """The scheduler is closed or suspended."""


class CacheOptions(NamedTuple):
    salt: bytes | None  # a digest
    checkpoints: tuple[int, ...]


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


class Backup(NamedTuple):
    """A session's state before a long input."""

    parked: Parked | None  # None for zero state
    length: int


class Job:
    sampler: Sampler | None = None
    resets = closes = False  # whether it starts from zero state, and whether it ends its session
    started = False  # whether it has changed the state
    backup: Backup | None = None  # to go back to, if the scheduler is suspended while it runs
    paused = False
    tokens_left = 0  # to generate
    cut = 0  # where a block of its input must end, so that the state can be cached; 0 for nowhere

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

    @property
    def before_cut(self) -> int:
        """How many tokens may run in one block."""
        return self.cut - self.span.start if self.cut else self.remaining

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
        self.backup = None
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
    until: Callable[[int], bool] | None = None
    cache_options: CacheOptions | None = None  # without them it doesn't use the prefix cache
    cached_tokens = 0
    packed = unpacked = (
        0  # tokens that share a place in `unread`: added by the worker, and taken by the reader
    )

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
        self.unread: deque[Token | PackedTokens] = deque([Token(int(prompt[0]))] if echo else [])
        self.prompt = prompt
        self.reply: MutableSequence[int] = deque(maxlen=0)  # the cache replaces it, if it needs the ids
        self.echoed_top = min(scorer.top, scorer.vocab_size) if scorer and echo else None
        self._scored: list[np.ndarray] | None = None  # the prompt's packed scores, while the cache needs them
        self._logits: np.ndarray | None = None  # after the last token that was fed, likewise

    def record_scores(self) -> None:
        """From now on, hold what `prompt_scores` needs."""
        self._scored = None if self.echoed_top is None else []

    def prompt_scores(self) -> PromptScores | None:
        if self._scored is None or self._logits is None:
            return None
        return PromptScores(np.concatenate(self._scored)[:-1], self._logits)

    def skip(self, count: int, scores: PromptScores | None) -> None:
        """The stream has been given the state that follows the prompt's first `count` tokens."""
        self.cached_tokens = self.state.length = count
        self.remaining -= count
        if scores is not None:
            self._echo_packed(scores.rows)
            self._echo(scores.logits[None], self.prompt[count : count + 1])

    def _echo(self, logits: np.ndarray, ids: np.ndarray) -> None:
        assert self._scorer is not None and self.echoed_top is not None
        tokens = map(self._scorer.score, logits, ids)
        if self._scored is None:
            return self.unread.extend(tokens)
        self._echo_packed(pack(tokens, self.echoed_top))
        self._logits = logits[-1].copy()

    def _echo_packed(self, rows: np.ndarray) -> None:
        """A block takes one place, so that a slow reader doesn't pause a job that others are waiting for."""
        if len(rows) and self._scored is not None:
            self._scored.append(rows)
            self.unread.append(PackedTokens(rows))
            self.packed += len(rows) - 1

    def advance(self, result: Any) -> bool:
        if self._scorer and self.mode == "all":
            self._echo(result, self.prompt[1:][self.span])
        self.remaining -= self.size
        if self.remaining or not self.tokens_left:
            return not self.remaining
        if self._scorer is None:
            token = Token(result)
        else:
            token, self.mode = self._scorer.choose(result[-1], self.sampler), "last"
            self._scored = self._logits = None
        self.tokens_left -= 1
        if self.sampler.adjustment and self.sampler.finished:
            token, self.tokens_left = FinalToken(*token), 0
        id = token.id
        self.complete = done = not self.tokens_left or id in self._stop_ids
        if self.until and self.until(id):
            self.complete = done = True
        self.unread.append(token)
        self.reply.append(id)
        self.inputs = [id]
        self.remaining = self.length = 1
        return done

    def end(self, error: BaseException | None) -> None:
        self.error, self.ended, self._scored, self._logits = error, True, None, None

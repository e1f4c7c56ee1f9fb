"""Units of work. Once submitted, a job is changed by the worker alone, except where a comment says so."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

import numpy as np

from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.streams.runtime import Stream
from mamba3_runtime.streams.tensors import cut, gather
from mamba3_runtime.text.sampling import Sampler, pick

# What a job asks of the runtime. Jobs of one mode share a batch.
SAMPLE, LAST, ALL, SNAPSHOT = "sample", "last", "all", "snapshot"


class OverloadedError(RuntimeError):
    """The scheduler is at one of its limits. Try again later."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # the model's own, before temperature and filters
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids and their logprobs, best first


class Lane:
    """One session's state, which is in a slot, parked as a snapshot, or still zero, and its jobs in order."""

    def __init__(self, *, kept: bool, parked: bytes | None = None, length: int = 0) -> None:
        self.kept = kept  # whether it outlives its first job
        self.stream: Stream | None = None
        self.parked = parked
        self.length = length
        self.jobs: deque[Job] = deque()
        self.refusal: str | None = None  # why it takes no more jobs; any thread may set it
        self.closing = not kept
        self.gone = False


class Job:
    mode: str
    sampler: Sampler | None = None
    resets = False  # whether it starts from zero state
    paused = False
    manifest: Manifest | None = None  # needed for inputs and outputs by name

    def __init__(self, lane: Lane, inputs: Any, time: int, weight: int) -> None:
        self.lane = lane
        self.inputs = inputs
        self.left = time  # tokens of `inputs` that have not run
        self.size = min(time, 1)  # of those, how many run next
        self.weight = weight  # bytes that it holds until it ends
        self._time = time

    def piece(self) -> Any:
        if self.size == self._time:
            return self.inputs
        start = self._time - self.left
        specs = self.manifest.inputs if self.manifest else ()
        return cut(specs, self.inputs, slice(start, start + self.size))

    def absorb(self, result: Any) -> bool:
        """Take the last piece's result, and say whether the job is done. `left` no longer counts it."""
        raise NotImplementedError

    def end(self, error: BaseException | None) -> None:
        raise NotImplementedError


class CallJob(Job):
    """A job with one result."""

    def __init__(self, lane: Lane, mode: str, inputs: Any = None, time: int = 0, weight: int = 0) -> None:
        super().__init__(lane, inputs, time, weight)
        self.mode = mode
        self.future: Future | None = None
        self._result: Any = None

    def absorb(self, result: Any) -> bool:
        if self.mode != ALL or self.size == self._time:
            self._result = result
        else:
            assert self.manifest
            span = slice(self._time - self.left - self.size, self._time - self.left)
            self._result = gather(self.manifest.outputs, self._result, result, span, self._time)
        return not self.left

    def end(self, error: BaseException | None) -> None:
        future, result, self.future, self._result = self.future, self._result, None, None
        assert future is not None
        with contextlib.suppress(InvalidStateError):  # cancelled
            future.set_exception(error) if error else future.set_result(result)


class GenerationJob(Job):
    """Feeds a prompt, and then its own tokens without waiting for their reader."""

    def __init__(
        self,
        lane: Lane,
        prompt: np.ndarray,
        max_tokens: int,
        sampler: Sampler,
        stop_ids: Collection[int],
        scorer: Scorer | None,
        echo: bool,
    ) -> None:
        super().__init__(lane, prompt, len(prompt), prompt.nbytes)
        self.mode = SAMPLE if scorer is None else ALL if echo else LAST
        self.sampler = sampler
        self.unread: deque[Token] = deque([Token(int(prompt[0]))] if echo else [])  # the reader pops
        self.waiter: Any = None  # a future that the reader sets up when `unread` is empty
        self.whole = False  # set just before the last token appears
        self.ended = False
        self.error: BaseException | None = None
        self._to_go = max_tokens
        self._stop_ids = stop_ids
        self._scorer = scorer

    def absorb(self, result: Any) -> bool:
        if self.mode == ALL:
            assert self._scorer
            start = self._time - self.left - self.size + 1
            self.unread.extend(map(self._scorer.score, result, self.inputs[start : start + self.size]))
        if self.left:
            return False
        if not self._to_go:
            return True
        if self._scorer is None:
            token = Token(result)
        else:
            assert self.sampler
            token, self.mode = self._scorer.choose(result[-1], self.sampler), LAST
        self._to_go -= 1
        self.whole = not self._to_go or token.id in self._stop_ids
        self.unread.append(token)
        self.inputs = [token.id]
        self.left = self.size = self._time = 1
        return self.whole

    def end(self, error: BaseException | None) -> None:
        self.error, self.ended = error, True


class Scorer(NamedTuple):
    """Turns a row of logits into a few numbers at once, so that a long prompt's logits are never all held."""

    vocab_size: int
    top: int

    def choose(self, logits: np.ndarray, sampler: Sampler) -> Token:
        return self.score(logits, pick(logits, sampler.draw(), self.vocab_size))

    def score(self, logits: np.ndarray, token: int) -> Token:
        logits = logits[: self.vocab_size]
        best = logits.argmax()
        total = float(logits[best]) + float(np.log(np.exp(logits - logits[best]).sum(dtype=np.float64)))
        count = min(self.top, len(logits))
        ids = [best][:count] if count < 2 else np.argpartition(logits, -count)[-count:]
        top = sorted(((int(id), float(logits[id]) - total) for id in ids), key=lambda pair: -pair[1])
        return Token(int(token), float(logits[token]) - total, tuple(top))

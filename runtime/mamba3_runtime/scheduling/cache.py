"""The prefix cache: where a generation starts, and where its prompt is cut so that a state can be kept.

A generation holds a node of the tree for each prefix that it wants kept. Whichever running generation passes
such a node first claims it, and others with that prefix wait for it without a slot. Only a running generation
has a claim, so nothing waits for work that is itself waiting. No decoding step comes here.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from mamba3_runtime.scheduling.checkpoints import Checkpoints
from mamba3_runtime.scheduling.jobs import CacheOptions, GenerationJob, Job
from mamba3_runtime.scheduling.prefixes import ID_TYPE, MIN_GAIN, Node, PrefixTree
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.stream import Stream
from mamba3_runtime.text.sampling import is_whole

DEFAULT_BYTES = 2 << 30
MAX_CHECKPOINTS = 16  # that a caller may ask for in one prompt
_MAX_SCORES = 1 << 18  # logprobs of one prompt; a longer echo is streamed without the cache, never held whole
_CONTINUATIONS = (64, 32, 16, 8, 4)  # guesses at how many tokens of a scored prompt follow its context


class CacheStats(NamedTuple):
    limit: int  # in bytes; 0 if the cache is off
    nbytes: int
    states: int
    slots: int  # the states that are in slots; the rest are in host memory
    lookups: int  # generations; this and the following are totals since the start
    hits: int  # generations that started from a cached state
    prompt_tokens: int
    cached_tokens: int
    evictions: int

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that did not have to be fed."""
        return self.cached_tokens / max(1, self.prompt_tokens)


def check_options(salt: str | None, checkpoints: Iterable[int], length: int) -> CacheOptions:
    if not isinstance(salt, str | None):
        raise ValueError(f"cache_salt must be a string, not {type(salt).__name__}")
    if not isinstance(checkpoints, Iterable):
        raise ValueError(f"checkpoints must be a list of prefix lengths, not {checkpoints!r}")
    if len(lengths := tuple(checkpoints)) > MAX_CHECKPOINTS:
        raise ValueError(f"a prompt may have {MAX_CHECKPOINTS} checkpoints, not {len(lengths)}")
    if bad := [x for x in lengths if not (is_whole(x) and 0 <= x <= length)]:
        raise ValueError(
            f"a checkpoint must be a whole number from 0 to the prompt's {length}, not {bad[0]!r}"
        )
    digest = None if salt is None else hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    return CacheOptions(digest, tuple(map(int, lengths)))


@dataclass(eq=False)
class _Plan:
    job: GenerationJob
    key: Hashable
    wanted: list[Node]  # held, longest first, until it has passed them
    started: bool = False
    claim: Node | None = None  # held too: where it stops next
    awaited: Node | None = None
    relied_on: list[Node] = field(default_factory=list)  # the checkpoints that it started from, or made


class PrefixCache:
    """For the worker's thread, except `stats`. It passes a job to `requeue` when that job's wait is over."""

    def __init__(self, runtime: Runtime, limit: int, requeue: Callable[[Job], None]) -> None:
        self._runtime, self._requeue = runtime, requeue
        self._tree = PrefixTree()
        self.checkpoints = Checkpoints(runtime, self._tree, limit)
        self._enabled = limit >= self.checkpoints.least_bytes
        self._weights = runtime.weights_version
        self._plans: dict[Job, _Plan] = {}
        self._feeding: dict[_Plan, None] = {}  # those that are running, and have prefixes ahead
        self._claimed: set[Node] = set()
        self._claims_are_stale = False  # whether a prefix has become wanted since they were made
        self._waiting: defaultdict[Node, dict[_Plan, None]] = defaultdict(dict)
        self._lookups = self._hits = self._prompt_tokens = self._cached_tokens = 0

    def stats(self) -> CacheStats:
        kept = self.checkpoints
        size = kept.limit * self._enabled, kept.nbytes, len(kept.all), len(kept.in_slots)
        totals = self._lookups, self._hits, self._prompt_tokens, self._cached_tokens
        return CacheStats(*size, *totals, kept.evictions)

    def check_weights(self) -> None:
        """Free what other weights computed. The keys alone already keep it from being used."""
        if self._weights != self._runtime.weights_version:
            self._weights = self._runtime.weights_version
            self.checkpoints.clear()

    def enter(self, job: Job) -> None:
        """Note which of a newly queued job's prefixes should be kept."""
        if not (self._enabled and isinstance(job, GenerationJob) and job.cache_options):
            return
        if job.echoed_top is not None and job.length * (1 + job.echoed_top) > _MAX_SCORES:
            return
        self.check_weights()
        # The last token is always fed, which gives the logits to choose from.
        key, ids, wanted = self._key(job), job.prompt[:-1].astype(ID_TYPE), []
        if len(ids):
            shared, end = self._tree.match(key, ids), self._tree.hold(key, ids)
            lengths = self._lengths_to_keep(job, end, shared)
            wanted = [end, *(self._tree.hold(key, ids[:length]) for length in lengths)]
        job.reply = array("I")
        self._plans[job] = _Plan(job, key, wanted)
        self._claims_are_stale = True

    def must_wait(self, job: Job) -> bool:
        """Whether a running job is feeding more of this prompt than is cached. If so, `requeue` follows."""
        if (plan := self._plans.get(job)) is None or plan.started:
            return False
        self.update_claims()
        for node in self._ahead(plan):
            if node in self.checkpoints.all:
                break
            if node in self._claimed:
                plan.awaited, self._waiting[node][plan] = node, None
                return True
        return False

    def is_awaited(self, job: Job) -> bool:
        return (plan := self._plans.get(job)) is not None and plan.claim in self._waiting

    def prepare(self, job: Job) -> bool:
        """Start the copy that `start` needs, if any. Whether it would now hold up no other stream."""
        plan = self._plans.get(job)
        node = self._longest_cached(plan) if plan and not plan.started else None
        return node is None or self.checkpoints.prepare(node)

    def start(self, job: Job) -> None:
        """The job has got a slot. The first time, it skips to its longest cached prefix."""
        if (plan := self._plans.get(job)) is None:
            return
        if not plan.started:
            plan.started = True
            self._skip_cached(plan)
        self._proceed(plan)

    def update_claims(self) -> None:
        if self._claims_are_stale:
            self._claims_are_stale = False
            for plan in self._feeding:
                self._claim(plan, self._next_stop(plan))

    def fed(self, job: Job) -> None:
        """The job has run a block of its prompt."""
        if (plan := self._plans.get(job)) is None or plan not in self._feeding:
            return
        if (node := plan.claim) and node.depth == job.state.length:
            self._pass(plan)
            wanted = node.holds > 1  # by others, as the claim holds it too
            if (wanted or self._keeps_states) and self._key(plan.job) == plan.key:
                assert job.state.stream is not None
                if self.checkpoints.add(node, job.state.stream, plan.job.prompt_scores(), wanted):
                    plan.relied_on.append(node)
        self._proceed(plan)

    def stop(self, job: Job) -> None:
        """The job is no longer running, so others must not wait for it."""
        if plan := self._plans.get(job):
            self._feeding.pop(plan, None)
            self._claim(plan, None)

    def distrust(self, job: Job) -> None:
        """The job has failed, and a state that it had on the way may be the cause."""
        for node in plan.relied_on if (plan := self._plans.get(job)) else ():
            self.checkpoints.discard(node)

    def keep_reply(self, job: Job, take_stream: Callable[[], Stream]) -> None:
        """The job has finished. Its state is where the conversation's next turn is likely to start."""
        if (plan := self._plans.get(job)) is None or not self._keeps_states:
            return
        job = plan.job
        if len(job.reply) >= MIN_GAIN and job.echoed_top is None and self._key(job) == plan.key:
            node = self._tree.hold(plan.key, np.append(job.prompt, job.reply)[:-1].astype(ID_TYPE))
            self.checkpoints.adopt(node, take_stream())
            self._tree.release(node)

    def leave(self, job: Job) -> None:
        self.stop(job)
        if plan := self._plans.pop(job, None):
            if plan.awaited:
                del self._waiting[plan.awaited][plan]
                if not self._waiting[plan.awaited]:
                    del self._waiting[plan.awaited]
            while plan.wanted:
                self._release(plan.wanted.pop())

    @property
    def _keeps_states(self) -> bool:
        """A live module's weights can change unseen, so its states last only while they are wanted."""
        return self._weights is not None

    def _key(self, job: GenerationJob) -> Hashable:
        assert job.cache_options is not None
        weights = self._runtime.weights_version if self._keeps_states else job.group
        return weights, job.state.adapter and job.state.adapter.digest, job.cache_options.salt, job.echoed_top

    def _lengths_to_keep(self, job: GenerationJob, end: Node, shared: int) -> list[int]:
        """Those short of the prompt's `end`, longest first. It has `shared` ids in common with another."""
        assert job.cache_options is not None
        cached = next((node for node in end.lineage() if node in self.checkpoints.all), None)
        if cached:
            self.checkpoints.touch(cached)
        start = cached.depth if cached else 0
        lengths = {start, *(length for length in job.cache_options.checkpoints if length > start)}
        held = [node.depth for node in end.lineage() if node.holds and node is not end]
        if all(not 0 <= shared - length < MIN_GAIN for length in (*lengths, *held)):
            lengths.add(shared)
        if job.echoed_top is not None and self._keeps_states:
            unshared = end.depth - max(shared, *lengths)
            lengths.update(end.depth - count for count in _CONTINUATIONS if 2 * count <= unshared)
        return sorted((length for length in lengths if 0 < length < end.depth), reverse=True)

    def _ahead(self, plan: _Plan) -> Iterable[Node]:
        """The nodes of the prompt that the job has yet to reach, longest first."""
        fed = plan.job.state.length
        return takewhile(lambda node: node.depth > fed, plan.wanted[0].lineage()) if plan.wanted else ()

    def _longest_cached(self, plan: _Plan) -> Node | None:
        return next((node for node in self._ahead(plan) if node in self.checkpoints.all), None)

    def _skip_cached(self, plan: _Plan) -> None:
        job, node = plan.job, self._longest_cached(plan)
        assert job.state.stream is not None
        job.record_scores()
        if node and (checkpoint := self.checkpoints.load(node, job.state.stream)):
            job.skip(node.depth, checkpoint.scores)
            plan.relied_on.append(node)
        self._lookups += 1
        self._hits += bool(job.cached_tokens)
        self._prompt_tokens += job.length
        self._cached_tokens += job.cached_tokens

    def _proceed(self, plan: _Plan) -> None:
        self._pass(plan)
        if plan.wanted:
            self._feeding[plan] = None
            self._claim(plan, self._next_stop(plan))
        else:
            self.stop(plan.job)

    def _pass(self, plan: _Plan) -> None:
        while plan.wanted and plan.wanted[-1].depth <= plan.job.state.length:
            self._release(plan.wanted.pop())

    def _next_stop(self, plan: _Plan) -> Node | None:
        stops = [
            node
            for node in self._ahead(plan)
            if node.holds
            and node not in self.checkpoints.all
            and (node is plan.claim or node not in self._claimed)
        ]
        return stops[-1] if stops else None

    def _claim(self, plan: _Plan, node: Node | None) -> None:
        if node is (old := plan.claim):
            return
        plan.claim, plan.job.cut = node, node.depth if node else 0
        if node:
            node.holds += 1
            self._claimed.add(node)
        if old:
            self._claimed.remove(old)
            self._release(old)
            for waiter in self._waiting.pop(old, ()):
                waiter.awaited = None
                self._requeue(waiter.job)

    def _release(self, node: Node) -> None:
        self._tree.release(node)
        if not (self._keeps_states or self.checkpoints.is_wanted(node)):
            self.checkpoints.discard(node)

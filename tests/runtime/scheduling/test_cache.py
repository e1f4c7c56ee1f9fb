"""The prefix cache: what is fed, what is kept, and that no result changes."""

import contextlib
import gc
import random
import threading
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mamba3_model.inference.fused import FusedLM
from mamba3_runtime import NonFiniteError, Runtime, Sampler, Scheduler
from mamba3_runtime.backends import transfers
from mamba3_runtime.backends.pytorch.stored import load_language_model
from mamba3_runtime.scheduling import cache, checkpoints, policy, worker
from mamba3_runtime.scheduling.prefixes import MIN_GAIN, shared_prefixes
from tests.kernels import Bench
from tests.runtime import tuned
from tests.runtime.serving import TEXT_BUNDLE, load, log_softmax, solo, solo_tokens, until
from tests.runtime.targets import Target, reference, tokens
from tests.standin import cuda as standin
from tests.support import LOGITS_BOUND, error

SCORED = {"echo": True, "logprobs": 2, "max_tokens": 1}


def run(scheduler, prompt, max_tokens=1, **options):
    """The generated ids, and how many tokens were cached. The worker is then done with the generation."""
    generation = scheduler.generate(prompt, max_tokens=max_tokens, **options)
    return [token.id for token in generation], generation.cached_tokens


def cached(scheduler, prompt, **options):
    ids, count = run(scheduler, prompt, 3, **options)
    assert ids == solo_tokens(prompt, 3)
    return count


@contextlib.contextmanager
def together(scheduler, tap):
    """Calls made in this block reach the worker at once. It feeds one token of its own."""
    with tap.held():
        scheduler.feed([0])
        assert tap.entered.wait(20)
        yield


def room_for(states):
    with load(1) as runtime, Scheduler(runtime) as scheduler:
        return states * (scheduler._worker.cache.checkpoints.least_bytes + 1000)


def assert_same(got, want):
    assert [token.id for token in got] == [token.id for token in want]
    for a, b in zip(got, want, strict=True):
        assert a.logprob == pytest.approx(b.logprob, abs=1e-4)
        assert [x for _, x in a.top] == pytest.approx([x for _, x in b.top], abs=1e-4)


def assert_scores(got, prompt):
    want = log_softmax(solo(prompt)[:, :256])
    assert [token.id for token in got] == [*prompt, want[-1].argmax()] and got[0].logprob is None
    for token, row in zip(got[1:], want, strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=1e-4)
        assert dict(token.top) == pytest.approx({id: row[id] for id in np.argsort(-row)[:2]}, abs=1e-4)


@pytest.mark.parametrize("slots", [1, 4])
def test_a_later_turn_feeds_only_its_own_tokens(rig, slots):
    scheduler, _ = rig(slots)
    history = tokens(100)
    reply, _ = run(scheduler, history, 10)
    for turn in range(3):
        before, history = scheduler.stats().tokens, history + reply + tokens(5, turn)
        reply, count = run(scheduler, history, 10)
        assert reply == solo_tokens(history, 10) and count == len(history) - 6
        assert scheduler.stats().tokens - before == 6 + 9


@pytest.mark.parametrize("end", ["stop_ids", "until"])
def test_a_reply_that_ends_early_is_kept_without_its_last_token(rig, end):
    scheduler, _ = rig()
    prompt, sampler = tokens(20), lambda: Sampler(2.0, seed=1)
    want = solo_tokens(prompt, 9, sampler())
    stop = {"stop_ids": want[-1:], "until": lambda id: id == want[-1]}[end]
    assert run(scheduler, prompt, 99, sampler=sampler(), **{end: stop})[0] == want
    assert cached(scheduler, [*prompt, *want[:-1], 255, 1]) == 28


def test_the_end_of_the_prompt_catches_a_reply_that_was_rewritten_or_abandoned(rig):
    scheduler, _ = rig()
    with contextlib.closing(scheduler.generate(prompt := tokens(50), max_tokens=10**6)) as generation:
        next(generation)
    assert cached(scheduler, prompt) == 49
    assert cached(scheduler, [*prompt[:-1], 255, 254, 253]) == 49  # its last token merged with the reply
    assert cached(scheduler, prompt[:-1]) == 0


def test_a_system_prompt_is_kept_if_it_is_hinted_or_once_two_prompts_part_there(rig):
    scheduler, _ = rig()
    hinted, found = tokens(40, 1), tokens(40, 2)
    assert [cached(scheduler, hinted + [x] * 9, checkpoints=[40]) for x in range(3)] == [0, 40, 40]
    assert [cached(scheduler, found + [x] * 9) for x in range(3)] == [0, 0, 40]
    stats = scheduler.cache_stats()
    assert (stats.lookups, stats.hits, stats.hit_rate) == (6, 3, 120 / (6 * 49))


@pytest.mark.parametrize("slots", [1, 3, 16])
def test_choices_feed_their_prompt_once(rig, slots):
    scheduler, tap = rig(slots, block_tokens=4)
    prompt = tokens(100)

    def sampler(seed):
        return Sampler(seed=seed, repetition_penalty=1.5)

    with together(scheduler, tap), scheduler.group() as group:
        choices = [
            scheduler.generate(prompt, max_tokens=5, sampler=sampler(i), group=group) for i in range(8)
        ]
    for seed, choice in enumerate(choices):
        assert [token.id for token in choice] == solo_tokens(prompt, 5, sampler(seed))
    assert scheduler.stats().tokens == 1 + 99 + 8 * 5
    assert sorted(choice.cached_tokens for choice in choices) == [0] + [99] * 7


def test_requests_that_arrive_while_a_shared_prefix_is_being_fed_wait_for_it(rig):
    scheduler, tap = rig(block_tokens=2)
    system, context = tokens(60), tokens(30, 1)
    prompts = [system + context + [1] * 8, system + [255] * 8, system + context + [2] * 8]
    with tap.held():
        generations = [scheduler.generate(prompts[0], max_tokens=1)]
        assert tap.entered.wait(20)
        generations += [scheduler.generate(prompt, max_tokens=1) for prompt in prompts[1:]]
    assert [[token.id for token in x] for x in generations] == [solo_tokens(x, 1) for x in prompts]
    assert scheduler.stats().tokens == 60 + 30 + 3 * 8


@pytest.mark.parametrize("how", ["cancelled", "failed", "paused", "preempted"])
def test_nobody_waits_for_a_generation_that_has_stopped_running(rig, monkeypatch, how):
    monkeypatch.setattr(worker, "MAX_UNREAD", 3 if how == "paused" else 999)
    monkeypatch.setattr(policy, "_TURN_SECONDS", 0 if how == "preempted" else 600)
    scheduler, tap = rig(1 if how == "preempted" else 4, block_tokens=2)
    prompt = tokens(120)

    def interfere(batch, outputs):
        if len(tap.batches) == 3 and how == "cancelled":
            first.close()
        if how == "failed" and batch.positions.shape[1] > 1 and first._job.state.length:
            outputs["logits"][:], tap.spoil = np.nan, lambda *_: None

    with together(scheduler, tap):
        tap.spoil = interfere
        first, second, third, dropped = (scheduler.generate(prompt, **SCORED) for _ in range(4))
        rival = scheduler.generate(tokens(40, 1), max_tokens=9)
    dropped.close()
    assert_scores(list(third), prompt)
    assert_scores(list(second), prompt)
    assert len(list(rival)) == 9 and (first._job.error is None) == (how in ("paused", "preempted"))


def test_a_hit_gives_the_logprobs_of_the_prefix_and_of_whichever_token_follows(rig):
    scheduler, _ = rig(2)
    context = tokens(700)  # more than a reader may fall behind
    prompts = [context + tokens(length, length) for length in (9, 1, 30, 5, 2)]
    with scheduler.group() as group:
        hints = shared_prefixes(prompts)
        scored = [
            scheduler.generate(prompt, checkpoints=hint, group=group, **SCORED)
            for prompt, hint in zip(prompts, hints, strict=True)
        ]
    until(lambda: not scheduler.stats().calls)
    assert scheduler.stats().tokens == 700 + 47
    for generation, prompt in zip(scored, prompts, strict=True):
        got = []
        while generation.ready:
            assert generation.ready == len(prompt) + 1 - len(got)
            got.append(next(generation))
        assert_scores(got, prompt)


@pytest.mark.parametrize("length", [1, 3, 12, 40])
def test_continuations_that_come_one_by_one_feed_little_of_their_context_again(rig, length):
    scheduler, _ = rig()
    context = tokens(300)
    for first in range(4):
        prompt = [*context, first, *tokens(length - 1, first)]
        assert_scores(list(scheduler.generate(prompt, **SCORED)), prompt)
    assert scheduler.stats().tokens <= 300 + 4 * length + max(length, 3 * (MIN_GAIN - 1))


def test_an_echo_never_starts_from_a_state_without_its_logprobs(rig, monkeypatch):
    scheduler, _ = rig()
    run(scheduler, prompt := tokens(30))
    run(scheduler, prompt, echo=True, logprobs=0)
    assert_scores(list(scheduler.generate(prompt, **SCORED)), prompt)
    assert run(scheduler, prompt, logprobs=2)[1] == run(scheduler, prompt, **SCORED)[1] == 29
    monkeypatch.setattr(cache, "_MAX_SCORES", 89)
    assert run(scheduler, prompt, **SCORED)[1] == 0


def test_salts_keep_prefixes_apart(rig):
    scheduler, _ = rig()
    salts = [None, "", "a", "b", "\ud800"]
    assert [cached(scheduler, tokens(20), cache_salt=salt) for salt in salts * 2] == [0] * 5 + [19] * 5


def test_sessions_neither_use_nor_fill_the_cache(rig):
    scheduler, _ = rig()
    run(scheduler, prompt := tokens(20))
    with scheduler.open() as session:
        session.feed([1, 2])
        assert run(session, prompt, 9) == (solo_tokens([1, 2, *prompt], 9), 0)
    assert scheduler.cache_stats().states == 1


@pytest.mark.parametrize("limit", [0, 100])
def test_when_it_is_off_or_too_small_for_a_state_a_prompt_runs_whole(rig, limit):
    scheduler, tap = rig(cache_bytes=limit)
    assert [run(scheduler, tokens(20), checkpoints=[9])[1] for _ in range(2)] == [0, 0]
    assert tap.batches == [[20], [20]] and not any(scheduler.cache_stats())


@pytest.mark.parametrize(
    "options",
    [{"cache_salt": 1}, {"until": 1}, *({"checkpoints": x} for x in (3, [-1], [6], [1.0], "1", [1] * 17))],
    ids=str,
)
def test_bad_options_are_refused_by_name(rig, options):
    with pytest.raises(ValueError, match=next(iter(options))[:-1]):
        rig()[0].generate(tokens(5), **options)


def test_the_least_recently_used_states_go_to_the_host_and_then_away(rig):
    scheduler, _ = rig(3, cache_bytes=room_for(4))
    for seed in (0, 1, 2, 3, 0, 4):
        run(scheduler, tokens(20, seed))
    stats = scheduler.cache_stats()
    assert (stats.states, stats.slots, stats.evictions) == (4, 2, 1) and stats.nbytes <= stats.limit
    assert [cached(scheduler, tokens(20, seed)) for seed in (0, 2, 3, 4, 1)] == [19, 19, 19, 19, 0]


def test_the_limit_covers_all_the_memory_that_is_held(rig):
    scheduler, tap = rig(1, cache_bytes=(limit := room_for(12)))
    run(scheduler, tokens(300), **SCORED)
    tracemalloc.start()
    try:
        for seed in range(1, 13):
            run(scheduler, tokens(300, seed), echo=True, logprobs=5, cache_salt=str(seed) * 9999)
        tap.batches.clear()
        gc.collect()  # which also empties the free lists
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert scheduler.cache_stats().evictions and 0.5 * limit < held < limit


def test_it_gives_its_slots_to_sessions_and_to_other_users_of_the_runtime(rig):
    scheduler, _ = rig(4)
    for seed in range(4):
        run(scheduler, tokens(20, seed), 5)
    assert scheduler.cache_stats().slots == 4
    sessions = [scheduler.open() for _ in range(2)]
    for session in sessions:
        session.feed([1]).result()
    streams = [scheduler.runtime.open() for _ in range(2)]
    scheduler.runtime.feed({stream: [9] for stream in streams})
    assert not scheduler.stats().swaps
    assert [cached(scheduler, tokens(20, seed)) for seed in range(4)] == [19, 19, 19, 0]
    assert [stream.length for stream in streams] == [1, 1]


@pytest.mark.parametrize("fault", ["NaN", "error"])
def test_nothing_is_kept_of_a_generation_that_fails(rig, fault):
    def spoil(batch, outputs):
        if len(tap.batches) == 4:
            outputs["logits"][:] = np.nan if fault == "NaN" else 1 / 0

    scheduler, tap = rig()
    tap.spoil = spoil
    with pytest.raises(NonFiniteError if fault == "NaN" else ZeroDivisionError):
        run(scheduler, tokens(30), 9, checkpoints=[10])
    assert tap.batches == [[10], [19], [1], [1]] and not scheduler.cache_stats().nbytes


def test_a_state_whose_copy_has_failed_is_a_miss(rig, monkeypatch, caplog):
    scheduler, _ = rig(1)
    (copied := Future()).set_exception(OSError("the copy failed"))
    with monkeypatch.context() as patch:
        patch.setattr(
            scheduler.runtime._backend.pool, "read", lambda slot: transfers._Arriving([None], copied)
        )
        run(scheduler, tokens(20))
    assert [cached(scheduler, tokens(20)) for _ in range(2)] == [0, 19]
    assert "could not copy" in caplog.text


def test_on_a_gpu_it_frees_slots_in_the_background_and_never_waits_for_a_copy(stack, monkeypatch):
    monkeypatch.setattr(checkpoints, "_GPU_HOST_TOKENS", 15)
    runtime, busy = stack.enter_context(load(8)), True
    runtime.device = "cuda:0"
    monkeypatch.setattr(runtime._backend.transfers, "prepare", lambda _, outgoing: not (outgoing and busy))
    scheduler = stack.enter_context(Scheduler(runtime))
    for seed in range(9):
        run(scheduler, tokens(10 if seed == 2 else 20, seed))
    stats = scheduler.cache_stats()
    assert stats.states == stats.slots <= 7 and stats.states + stats.evictions == 9
    run(scheduler, tokens(20, 9))
    busy = False
    until(lambda: runtime.free_slots == 2)  # while the scheduler is idle
    assert scheduler.cache_stats()[2:4] == (7, 6)
    assert [cached(scheduler, tokens(20, seed)) for seed in (3, 0)] == [19, 0]


def test_every_back_end_resumes_from_a_slot_and_from_the_host(target, monkeypatch):
    monkeypatch.setattr(checkpoints, "_GPU_HOST_TOKENS", 0)
    monkeypatch.setattr(transfers, "THREADED_BYTES", 0)  # as for a real model's states
    context = tokens(37)
    with target.load(max_streams=2) as runtime, Scheduler(runtime) as scheduler:
        for seed, want in ((1, 0), (1, 39), (2, 37), (3, 37)):
            prompt = context + tokens(3, seed)
            generation = scheduler.generate(prompt, checkpoints=[37], max_tokens=1, logprobs=250)
            top = dict(next(generation).top)
            logits = reference(prompt)[-1, :250]
            got = np.array([top[id] for id in range(250)]) + (logits - log_softmax(logits))
            assert error(got, logits) < 2 * LOGITS_BOUND[target.dtype] and generation.cached_tokens == want


@pytest.mark.large
@pytest.mark.parametrize("state_dtype", ["f32", "f16"])
def test_on_the_twin_the_torch_back_end_resumes_with_its_rings(stack, monkeypatch, state_dtype):
    """The fused model, a pool with rings, and copies through pinned memory in threads, as on a GPU."""
    monkeypatch.setattr(checkpoints, "_GPU_HOST_TOKENS", 0)
    monkeypatch.setattr(transfers, "THREADED_BYTES", 0)
    runtime, rounds = stack.enter_context(Target("torch", "cpu").load(max_streams=4)), []
    with monkeypatch.context() as patch:
        standin.install(patch)
        bench, backend = Bench("twin", patch), runtime._backend
        backend.pool = backend._make_pool(state_dtype)
        backend._model, runtime.device = FusedLM(backend._module, backend.pool), "cuda:0"
        backend.transfers = transfers.PinnedTransfers(backend.pool, standin.PRIMARY)
        histories, on_host = [tokens(21) + tokens(2, seed) for seed in range(5)], 0
        with Scheduler(runtime) as scheduler:
            for turn in range(3):
                options = {"max_tokens": 5 + turn, "logprobs": 250, "checkpoints": [21]}
                started = [(x, scheduler.generate(x, **options)) for x in histories]
                rounds.append([(x, list(reply), reply.cached_tokens) for x, reply in started])
                histories = [x + [token.id for token in reply] + [turn] for x, reply, _ in rounds[-1]]
                on_host += (stats := scheduler.cache_stats()).states - stats.slots
        runtime.close()
        bench.check_guards()
    assert on_host and all(count >= 21 for turn in rounds[1:] for _, _, count in turn)
    assert any(count == len(prompt) - 2 for prompt, _, count in rounds[-1])
    for prompt, reply, _ in (x for turn in rounds for x in turn):
        logits = reference(prompt + [token.id for token in reply])[len(prompt) - 1 : -1, :250]
        got = np.array([[x for _, x in sorted(token.top)] for token in reply]) + logits - log_softmax(logits)
        assert error(got, logits) < 2 * LOGITS_BOUND[state_dtype]


def logprobs_after(scheduler, prompt, **options):
    generation = scheduler.generate(prompt, max_tokens=1, logprobs=256, **options)
    (token,) = generation
    return np.array([value for _, value in sorted(token.top)]), generation.cached_tokens


def assert_runs_on(kind, scheduler, count, **options):
    got, hit = logprobs_after(scheduler, prompt := tokens(20), **options)
    want = log_softmax(tuned.logits(TEXT_BUNDLE, (kind, prompt))[-1, :256])
    assert got == pytest.approx(want, abs=1e-3) and hit == count


@pytest.mark.parametrize("keep_state", [False, True])
def test_states_never_cross_weights(rig, keep_state):
    scheduler, _ = rig(2)
    for kind, count in (("a", 0), ("b", 0), ("a", 19)):
        scheduler.load_adapter("x", tuned.adapter(TEXT_BUNDLE, kind), keep_state=keep_state).result()
        assert_runs_on(kind, scheduler, count, adapter="x")
        assert_runs_on(kind, scheduler, 19, adapter="x")
    assert_runs_on(None, scheduler, 0)
    scheduler.unload_adapter("x").result()
    assert not scheduler.runtime._adapters._indices, "cached states must not keep an adapter loaded"
    straddling = scheduler.generate(tokens(20), max_tokens=300)
    scheduler.reload(tuned.merged_bundle(TEXT_BUNDLE, "a"), keep_state=keep_state).result()
    assert scheduler.cache_stats().nbytes == 0 and scheduler.runtime.free_slots == 2
    assert run(scheduler, tokens(20) + [token.id for token in straddling])[1] == 0
    assert_runs_on("a", scheduler, 0)


def test_a_live_module_shares_a_prompt_only_between_the_choices_that_are_in_flight(stack):
    model = load_language_model(TEXT_BUNDLE, torch.float32, None)
    scheduler = stack.enter_context(Scheduler(stack.enter_context(Runtime.from_module(model, max_streams=4))))
    with scheduler.group() as group:
        submitted = threading.Event()
        scheduler._worker.post(submitted.wait, 20)  # or the first choice could start before the others exist
        choices = [scheduler.generate(tokens(20), max_tokens=5, group=group) for _ in range(3)]
        submitted.set()
        assert [len(list(choice)) for choice in choices] == [5] * 3
        assert scheduler.stats().tokens == 19 + 3 * 5 and not scheduler.cache_stats().states
        trained = tuned.merged_model(TEXT_BUNDLE, "a")
        for own, new in zip(model.parameters(), trained.parameters(), strict=True):
            own.data.copy_(new)
        assert_runs_on("a", scheduler, 0, group=group)


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 8), *(pytest.param(seed, 60, marks=pytest.mark.large) for seed in range(1, 7))]
)
def test_under_a_random_load_every_result_is_that_of_a_run_with_the_cache_off(
    stack, monkeypatch, seed, count
):
    """Six clients run in three phases. Between those an adapter is replaced, and the base reloaded."""
    monkeypatch.setattr(policy, "_TURN_SECONDS", 0.002)
    monkeypatch.setattr(worker, "MAX_UNREAD", 8)
    limit, systems = room_for(7), [tokens(length, length) for length in (6, 25, 70)]
    on = stack.enter_context(
        Scheduler(stack.enter_context(load(2 + seed)), cache_bytes=limit, block_tokens=8)
    )
    off = stack.enter_context(Scheduler(stack.enter_context(load(8)), cache_bytes=0))
    kept, insert = on._worker.cache.checkpoints, checkpoints.Checkpoints._insert
    sizes = []
    monkeypatch.setattr(kept, "_insert", lambda *x: (insert(kept, *x), sizes.append(kept.nbytes)))

    def start(scheduler, prompt, options, draw):
        sampler = Sampler(0) if draw is None else Sampler(top_k=3, seed=draw)
        return scheduler.generate(prompt, sampler=sampler, **options)

    def client(number):
        rng, history, results = random.Random(number), [], []
        for _ in range(count):
            if not history or len(history) > 150 or rng.random() < 0.4:
                history = list(system := rng.choice(systems))
                options = {
                    "adapter": rng.choice([None, None, "x"]),
                    "cache_salt": rng.choice([None, None, "s"]),
                }
                options["checkpoints"] = rng.choice([[], [len(system)]])
            history = history[: len(history) - rng.choice([0, 0, 2])] + tokens(
                rng.randint(1, 9), rng.randrange(4)
            )
            asked = options | {"checkpoints": [min(x, len(history)) for x in options["checkpoints"]]}
            asked |= {"max_tokens": rng.randint(0, 12), "logprobs": rng.choice([None, 1])}
            asked["echo"] = asked["logprobs"] is not None and rng.random() < 0.4
            draws = [rng.choice([None, rng.randrange(99)]) for _ in range(rng.choice([1, 1, 3]))]
            reply = []
            for draw, generation in [(draw, start(on, history, asked, draw)) for draw in draws]:
                with contextlib.closing(generation):
                    if rng.random() < 0.8:
                        results.append(((history, asked, draw), got := list(generation)))
                        reply = got[len(history) * asked["echo"] :]
                    elif rng.random() < 0.5:
                        next(generation, None)
            history = history + [token.id for token in reply]
        return results

    changes = [
        lambda scheduler: scheduler.load_adapter("x", tuned.adapter(TEXT_BUNDLE, "a")),
        lambda scheduler: scheduler.load_adapter("x", tuned.adapter(TEXT_BUNDLE, "b")),
        lambda scheduler: scheduler.reload(tuned.merged_bundle(TEXT_BUNDLE, "a"), keep_state=True),
    ]
    with ThreadPoolExecutor(6) as pool, pytest.warns(UserWarning, match="adapter 'x'"):
        for change in changes:
            change(on).result(), change(off).result()
            results = [x for part in pool.map(client, range(6 * seed, 6 * seed + 6)) for x in part]
            for (_, got), want in zip(results, [start(off, *asked) for asked, _ in results], strict=True):
                assert_same(got, list(want))
    until(lambda: not on.stats().calls)
    stats = on.cache_stats()
    assert stats.hit_rate > 0.1 and stats.evictions > count and max(sizes) <= limit
    on.close()
    assert not on._worker.cache._tree.roots and on.runtime.free_slots == on.runtime.max_streams

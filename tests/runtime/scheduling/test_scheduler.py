import asyncio
import multiprocessing
import os
import random
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_runtime import (
    NonFiniteError,
    OverloadedError,
    Runtime,
    Sampler,
    Scheduler,
    SnapshotError,
    StreamError,
    generate,
)
from mamba3_runtime.scheduling import quota
from mamba3_runtime.scheduling.worker import MAX_UNREAD
from tests.bundles import golden_bundle
from tests.runtime.serving import (
    TEXT_BUNDLE,
    alone,
    assert_continues,
    load,
    log_softmax,
    solo,
    solo_tokens,
    until,
)
from tests.runtime.targets import nan_snapshot, reference, tokens
from tests.support import LOGITS_BOUND, error

ENDLESS = 10**6


def ids_of(generation):
    return [token.id for token in generation]


def occupy(scheduler, tap):
    """Under `tap.held`, keeps the worker in a batch, so that later calls queue up."""
    call = scheduler.feed([0])
    assert tap.entered.wait(20)
    return call


def test_whatever_is_waiting_shares_a_batch(rig):
    scheduler, tap = rig()
    with tap.held():
        occupy(scheduler, tap)
        calls = [scheduler.feed([id]) for id in range(4)]
    for id, call in enumerate(calls):
        assert_continues(call.result(), [id])
    assert tap.batches == [[1], [1, 1, 1, 1]]


def test_long_inputs_take_turns_between_the_steps_of_a_generation(rig):
    scheduler, tap = rig(block_tokens=16)
    with tap.held():
        occupy(scheduler, tap)
        generation = scheduler.generate([1], max_tokens=60)
        long, short = scheduler.feed(tokens(400)), scheduler.feed(tokens(32, 1), last_only=True)
        progress = []
        short.add_done_callback(lambda _: progress.append(len(tap.batches)))
    assert ids_of(generation) == solo_tokens([1], 60)
    assert long.result().shape == (400, 256)
    assert_continues(long.result(), tokens(400))
    assert_continues(short.result(), tokens(32, 1))
    assert tap.batches[1:55] == [[1], [16]] * 27
    assert progress[0] < 14


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 1, 2, 9, 30, None])), max_size=30))
def test_sessions_keep_their_order_and_state_on_too_few_slots(steps):
    """Calls are made without waiting. None stands for a move to a new session, through a snapshot."""
    with Scheduler(alone(), block_tokens=4) as scheduler:
        sessions, histories, calls = [scheduler.open() for _ in range(5)], [[]] * 5, []
        for seed, (which, count) in enumerate(steps):
            if count is None:
                sessions[which] = scheduler.restore(sessions[which].snapshot().result())
                assert sessions[which].length == len(histories[which])
            else:
                histories[which] = histories[which] + (ids := tokens(count, seed))
                calls.append((sessions[which].feed(ids), count, histories[which]))
    for call, count, history in calls:
        assert len(call.result(0)) == count
        if count:
            assert_continues(call.result(), history)


def test_a_reset_takes_its_turn(rig):
    scheduler, _ = rig()
    session = scheduler.open()
    calls = [session.feed([1]), session.feed([2]), session.feed([3], reset=True), session.feed([4])]
    for call, history in zip(calls, ([1], [1, 2], [3], [3, 4]), strict=True):
        assert_continues(call.result(), history)
    assert session.length == 2


def test_a_parked_state_comes_back_bit_for_bit(rig):
    scheduler, _ = rig(1)
    session = scheduler.open()
    session.feed(b"Mamba")
    before = session.snapshot().result()
    scheduler.feed([1]).result()
    assert scheduler.stats().parked == 1
    session.feed([]).result()
    assert (scheduler.stats().parked, scheduler.stats().slots_used) == (0, 1)
    assert session.snapshot().result() == before
    with pytest.raises(SnapshotError, match="cut short"):
        scheduler.restore(before[:-1])


def test_many_threads_and_event_loops_at_once(rig):
    scheduler, _ = rig(3)

    async def task(seed):
        ids, parts, rng = tokens(24, seed), [], random.Random(seed)
        with scheduler.open() as session:
            while session.length < len(ids):
                parts.append(await session.feed(ids[session.length : session.length + rng.randint(1, 8)]))
        made = [token.id async for token in scheduler.generate(ids, max_tokens=5, sampler=Sampler(seed=seed))]
        return seed, np.concatenate(parts), made

    async def loop(first):
        return await asyncio.gather(*map(task, range(first, first + 6)))

    with ThreadPoolExecutor(4) as pool:
        for results in list(pool.map(lambda first: asyncio.run(loop(first)), range(0, 24, 6))):
            for seed, logits, made in results:
                assert_continues(logits, tokens(24, seed))
                assert made == solo_tokens(tokens(24, seed), 5, Sampler(seed=seed))


def test_inputs_are_copied_when_they_are_queued(rig):
    scheduler, tap = rig()
    with tap.held():
        occupy(scheduler, tap)
        call = scheduler.feed(ids := np.int64([1, 2]))
        ids[:] = 3
    assert_continues(call.result(), [1, 2])


@pytest.mark.parametrize("block_tokens", [1, 7, 512])
def test_a_seeds_text_does_not_depend_on_how_the_prompt_is_cut(rig, block_tokens):
    scheduler, _ = rig(block_tokens=block_tokens)
    prompt = "A prompt of several blocks, and then some more of it, and then a little more. " * 2
    whole = "".join(generate(alone(), prompt, max_tokens=40, seed=3))
    stop = next(character for character in whole[15:] if character != "\ufffd")

    async def complete(**options):
        pieces = scheduler.complete(prompt, max_tokens=40, sampler=Sampler(seed=3), **options)
        return "".join([piece async for piece in pieces])

    assert asyncio.run(complete()) == whole
    assert asyncio.run(complete(stop=stop)) == whole.partition(stop)[0]


def test_a_session_goes_on_after_a_generation(rig):
    scheduler, _ = rig()
    session, want = scheduler.open(), solo_tokens(b"ab", 9, Sampler(seed=1))
    made = ids_of(session.generate(b"ab", sampler=Sampler(seed=1), stop_ids=want[5:6]))
    assert made == want[: want.index(want[5]) + 1]
    assert_continues(session.feed(made[-1:]).result(), [*b"ab", *made])


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("length", [1, 2, 41])
def test_logprobs_of_the_prompt_and_what_follows(rig, length, max_tokens):
    scheduler, _ = rig(block_tokens=1)
    options = {"max_tokens": max_tokens, "sampler": Sampler(0.5, seed=1), "logprobs": 3, "echo": True}
    first, *rest = scheduler.generate(prompt := tokens(length), **options)
    ids = ids_of([first, *rest])
    assert ids == prompt + solo_tokens(prompt, max_tokens, Sampler(0.5, seed=1))
    assert first.logprob is None
    for token, want in zip(rest, log_softmax(solo(ids))[:-1], strict=True):
        assert token.logprob == pytest.approx(want[token.id], abs=1e-4)
        assert [id for id, _ in token.top] == list(np.argsort(-want)[:3])
        assert [logprob for _, logprob in token.top] == pytest.approx(np.sort(want)[:-4:-1], abs=1e-4)


def test_a_cancelled_call_ends_its_session_and_frees_its_slot(rig):
    scheduler, tap = rig(1, block_tokens=2)
    session = scheduler.open()
    with tap.held():
        long, after = session.feed(tokens(4000)), session.feed([1])
        assert tap.entered.wait(20)
        assert long.cancel()
    with pytest.raises(CancelledError):
        long.result()
    with pytest.raises(StreamError, match="cancelled"):
        after.result()
    with pytest.raises(StreamError, match="cancelled"):
        session.feed([1])
    assert len(tap.batches) == 1
    assert_continues(scheduler.feed([5]).result(), [5])


def test_cancelled_tasks_and_dropped_handles_free_their_slots(rig):
    scheduler, _ = rig(1)

    async def read():
        async for _ in scheduler.generate([1], max_tokens=ENDLESS):
            pass

    async def cancel():
        for work in (read(), scheduler.feed(tokens(200_000), last_only=True)):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(work, 0.02)

    asyncio.run(cancel())
    next(scheduler.generate([1], max_tokens=ENDLESS))
    scheduler.open().feed([1]).result()
    until(lambda: scheduler.stats()[:4] == (0, 0, 0, 0))
    assert scheduler.stats().tokens < 200_000


def test_a_session_whose_generation_ran_ahead_of_its_reader_is_not_used_again(rig):
    scheduler, _ = rig()
    session = scheduler.open()
    generation = session.generate([1], max_tokens=5)
    until(lambda: generation.ready == 5)
    next(generation)
    generation.close()
    with pytest.raises(StreamError, match="no telling how much"):
        session.feed([1])


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(rig):
    scheduler, _ = rig(1, max_sessions=1)
    count = MAX_UNREAD + 20
    slow, slower = (scheduler.generate([1], max_tokens=count, sampler=Sampler(seed=1)) for _ in range(2))
    assert_continues(scheduler.feed([2]).result(), [2])
    assert slow.ready == MAX_UNREAD
    assert ids_of(slow) == solo_tokens([1], count, Sampler(seed=1))
    with pytest.raises(OverloadedError, match="not being read"):  # host memory had room for one
        list(slower)


@pytest.mark.parametrize("paused", [False, True])
def test_a_call_behind_an_unread_generation_does_not_wait_for_ever(rig, paused):
    session = rig()[0].open()
    generation = session.generate([1], max_tokens=MAX_UNREAD + 5)
    until(lambda: generation.ready == MAX_UNREAD or not paused)
    logits = session.feed([2]).result(5)
    assert_continues(logits, [1, *ids_of(generation)[:-1], 2])


def test_limits_refuse_at_once_and_change_nothing(rig, monkeypatch):
    scheduler, tap = rig(max_queue=3, max_sessions=1)
    session = scheduler.open()
    with pytest.raises(OverloadedError, match="1 sessions"):
        scheduler.open()
    monkeypatch.setattr(quota, "MAX_QUEUED_BYTES", 10_000)
    with tap.held():
        calls = [session.feed([1]), session.feed([2])]
        with pytest.raises(OverloadedError, match="tensors"):
            session.feed(tokens(100))
        calls.append(session.feed([3]))
        with pytest.raises(OverloadedError, match="queue is full"):
            session.feed([9])
    calls[-1].result()
    assert_continues(session.feed([4]).result(), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.feed([256]), "outside the vocabulary"),
        (lambda s: s.feed("text"), "token ids"),
        (lambda s: s.feed(np.zeros(1 << 24, np.uint8)), "GiB"),
        (lambda s: s.generate([]), "empty"),
        (lambda s: s.generate([1], max_tokens=-1), "max_tokens"),
        (lambda s: s.generate([1], sampler=0.7), "Sampler"),
        (lambda s: s.generate([1], stop_ids=["\n"]), "token ids"),
        (lambda s: s.generate([1], logprobs=1.5), "logprobs"),
    ],
)
def test_bad_calls_are_refused_in_the_caller(rig, call, message):
    session = rig()[0].open()
    with pytest.raises(ValueError, match=message):
        call(session)
    assert_continues(session.feed([1]).result(), [1])


def test_a_non_finite_session_harms_no_other_in_its_batch(rig):
    scheduler, tap = rig()
    bad, good = scheduler.restore(nan_snapshot(TEXT_BUNDLE)), scheduler.open()
    with tap.held():
        occupy(scheduler, tap)
        failing, sound = bad.feed([1]), good.feed([2])
    assert isinstance(failing.exception(), NonFiniteError)
    assert_continues(sound.result(), [2])
    with pytest.raises(StreamError, match="NaN"):
        bad.feed([1])


def test_a_failed_batch_loses_only_its_own_sessions(rig):
    scheduler, tap = rig()
    idle, unlucky = scheduler.open(), scheduler.open()
    idle.feed([1]).result()
    tap.spoil, harmless = lambda *_: 1 / 0, tap.spoil
    assert isinstance(unlucky.feed([1]).exception(), ZeroDivisionError)
    tap.spoil = harmless
    assert unlucky.closed
    assert_continues(idle.feed([2]).result(), [1, 2])


def test_it_waits_for_slots_that_others_hold(rig):
    scheduler, _ = rig(1)
    with scheduler.runtime.open():
        call = scheduler.feed([1])
        time.sleep(0.05)
        assert not call.done()
    assert_continues(call.result(20), [1])


def test_closing_finishes_the_work_or_fails_it():
    with load() as runtime:
        with Scheduler(runtime) as scheduler:
            unread = scheduler.generate([1], max_tokens=MAX_UNREAD + 9)
            until(lambda: unread.ready == MAX_UNREAD)
        assert len(list(unread)) == MAX_UNREAD + 9
        with pytest.raises(StreamError, match="closed"):
            scheduler.feed([1])
        with pytest.raises(KeyError), Scheduler(runtime) as scheduler:
            endless = scheduler.generate([1], max_tokens=ENDLESS)
            raise KeyError
        with pytest.raises(StreamError, match="closed"):
            list(endless)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_the_torch_back_end(device):
    async def run(scheduler, seed):
        with scheduler.open() as session:
            await session.feed(ids := tokens(20 + seed, seed), last_only=True)
            made = [token.id async for token in session.generate([7], max_tokens=6)]
            logits = await session.feed(made[-1:])
        want = reference([*ids, 7, *made])
        assert made == list(want[-7:-1, :250].argmax(1))
        assert error(logits, want[-1:]) < LOGITS_BOUND["f32"]

    async def main(runtime):
        async with Scheduler(runtime, block_tokens=16) as scheduler:
            await asyncio.gather(*(run(scheduler, seed) for seed in range(5)))
            assert scheduler.stats().swaps

    with Runtime.load(golden_bundle("siso"), "torch", 3, device=device) as runtime:
        asyncio.run(main(runtime))


def test_suspending_keeps_every_session_as_it_was(rig):
    scheduler, tap = rig(1, block_tokens=1)
    cut, queued, restarted, ending = sessions = [scheduler.open() for _ in range(4)]
    before = [session.feed([1]) and session.snapshot().result() for session in sessions]
    with ThreadPoolExecutor(1) as pool, tap.held():
        calls = [cut.feed(tokens(9999))]
        assert tap.entered.wait(20)
        calls += [
            queued.feed([2]),
            queued.feed([3]),
            restarted.feed([2], reset=True),
            ending.feed([], close=True),
        ]
        pool.submit(scheduler.suspend)
        until(lambda: scheduler.closed)
    assert all(isinstance(call.exception(0), StreamError) for call in calls)
    assert [session.snapshot().result() for session in sessions] == before
    with pytest.raises(StreamError, match="suspended"):
        queued.feed([2])


def suspend_in_batch(scheduler, tap, pool, number):
    def spoil(*_):
        if len(tap.batches) == number:
            suspended.append(pool.submit(scheduler.suspend))
            until(lambda: not scheduler._worker._inbox.empty())

    tap.batches.clear()
    tap.spoil, suspended = spoil, []
    return lambda: until(lambda: suspended)[0].result()


@pytest.mark.parametrize("flags", [{}, {"reset": True}, {"close": True}], ids=str)
@pytest.mark.parametrize("where", ["in a slot", "parked", "new"])
def test_suspending_undoes_a_long_input_that_has_partly_run(rig, where, flags):
    scheduler, tap = rig(1, block_tokens=2)
    session, history = scheduler.open(), [] if where == "new" else [5, 6]
    if history:
        session.feed(history).result()
    if where == "parked":
        scheduler.feed([1]).result()
    with ThreadPoolExecutor(1) as pool:
        wait = suspend_in_batch(scheduler, tap, pool, 2)
        calls = [session.feed(tokens(999), **flags), session.feed([1])]
        wait()
    assert all(isinstance(call.exception(0), StreamError) for call in calls)
    assert len(tap.batches) == 2 and session.length == len(history)
    with alone().restore(session.snapshot().result()) as stream:
        assert_continues(stream.feed([7]), [*history, 7])


def test_suspending_finishes_a_short_input_that_has_partly_run(rig):
    scheduler, tap = rig(block_tokens=4)
    first, cut = scheduler.open(), scheduler.open()
    with ThreadPoolExecutor(1) as pool:
        with tap.held():
            occupy(scheduler, tap)
            wait = suspend_in_batch(scheduler, tap, pool, 2)
            calls = [first.feed([1, 2, 3]), cut.feed([4, 5, 6, 7]), cut.feed([8])]
        wait()
    assert [length for batch in tap.batches for length in batch] == [1, 3, 1, 3]
    assert_continues(calls[1].result(0), [4, 5, 6, 7])
    assert isinstance(calls[2].exception(0), StreamError) and cut.length == 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_a_forked_process_everything_is_refused_at_once(rig):
    def child():
        assert not scheduler.healthy
        waits = (
            call.result,
            call.exception,
            lambda: next(generation),
            lambda: asyncio.run(generation.__anext__()),
        )
        for use in (*waits, scheduler.open, lambda: scheduler.feed([1]), session.snapshot):
            with pytest.raises(StreamError, match=r"before fork\(\)"):
                use()
        scheduler.close()

    scheduler, tap = rig()
    session = scheduler.open()
    with tap.held():
        call, generation = occupy(scheduler, tap), scheduler.generate([1], max_tokens=2)
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0
    assert scheduler.healthy and ids_of(generation) == solo_tokens([1], 2)


def test_a_call_that_cannot_be_cut_to_the_engines_limit_is_refused_and_costs_no_state():
    import torch

    from mamba3_model import Mamba3
    from mamba3_runtime import Runtime

    with Runtime.from_module(Mamba3(8, d_state=8, headdim=8), torch.zeros(2, 5, 8)) as runtime:
        object.__setattr__(runtime.manifest, "whole_calls", True)
        runtime._backend.max_time = 4
        with Scheduler(runtime) as scheduler:
            session = scheduler.open()
            session.feed(np.ones((4, 8))).result()
            with pytest.raises(ValueError, match="can't be cut"):
                session.feed(np.ones((5, 8))).result()
            session.feed(np.ones((1, 8))).result()
            assert session.length == 5

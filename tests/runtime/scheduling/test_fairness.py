"""One caller's many or long calls must not keep another's waiting."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mamba3_runtime import OverloadedError, Sampler
from mamba3_runtime.scheduling import policy, worker
from mamba3_runtime.scheduling.jobs import Group, Job, SessionState
from tests.runtime.scheduling.test_scheduler import ENDLESS, ids_of, occupy
from tests.runtime.serving import assert_continues, solo_tokens, until
from tests.runtime.targets import tokens


@pytest.fixture(autouse=True)
def readers_keep_up(monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNREAD", 10 * ENDLESS)


def test_a_group_gives_up_a_slot_and_its_generations_lose_nothing(rig):
    scheduler, tap = rig(2)
    with scheduler.group() as group:
        options = [{"max_tokens": 60, "sampler": Sampler(seed=seed), "group": group} for seed in range(5)]
        with tap.held():
            occupy(scheduler, tap)
            many = [scheduler.generate([1], **one) for one in options]
            late = []
            tap.spoil = lambda *_: len(tap.batches) == 4 and late.append(scheduler.feed([2]))
        assert_continues(until(lambda: late)[0].result(20), [2])
        for seed, generation in enumerate(many):
            assert ids_of(generation) == solo_tokens([1], 60, Sampler(seed=seed))
    assert scheduler.stats().swaps == 1
    assert tap.batches[3:7] == [[1, 1], [1], [1], [1, 1]]  # in the round after its arrival, beside one


def test_separate_long_calls_take_turns(rig, monkeypatch):
    monkeypatch.setattr(policy, "_TURN_SECONDS", 0.01)
    scheduler, _ = rig(2)
    endless = [scheduler.generate([1], max_tokens=ENDLESS, sampler=Sampler(seed=1)) for _ in range(3)]
    assert_continues(scheduler.feed([2]).result(10), [2])
    for generation in endless:
        assert [next(generation).id for _ in range(50)] == solo_tokens([1], 50, Sampler(seed=1))


def test_a_preempted_call_is_not_reset_again(rig, monkeypatch):
    monkeypatch.setattr(policy, "_TURN_SECONDS", 0)
    monkeypatch.setattr(worker, "_TURN_SPACING", 0)
    monkeypatch.setattr(worker, "_SWAP_SECONDS", 0.005)
    scheduler, tap = rig(1, block_tokens=1)
    sessions = [scheduler.open() for _ in range(2)]
    with tap.held():  # or the first call could end before the second is made
        calls = [session.feed(tokens(80, seed), reset=True) for seed, session in enumerate(sessions)]
    for seed, call in enumerate(calls):
        assert_continues(call.result(20), tokens(80, seed))
    assert scheduler.stats().swaps > 2


def test_prefill_blocks_are_shared_by_group(rig):
    scheduler, tap = rig(8, block_tokens=4)
    with scheduler.group() as group, tap.held():
        occupy(scheduler, tap)
        many = [scheduler.generate(tokens(4000), group=group) for _ in range(7)]
        short, progress = scheduler.feed(tokens(128), last_only=True), []
        short.add_done_callback(lambda _: progress.append(scheduler.stats().tokens))
    assert_continues(short.result(20), tokens(128))
    assert many and until(lambda: progress)[0] <= 2 * 128 + 33


def test_a_group_takes_one_place_in_the_queue(rig):
    scheduler, tap = rig(max_queue=2)
    with scheduler.group() as group, tap.held():
        many = [scheduler.generate([1], max_tokens=1, group=group) for _ in range(9)]
        call = scheduler.feed([2])
        with pytest.raises(OverloadedError, match="queue is full"), scheduler.group():
            pass
    assert_continues(call.result(20), [2])
    assert list(map(ids_of, many)) == [solo_tokens([1], 1)] * 9


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(4, 9))
def test_slots_settle_at_max_min_fair_shares(sizes, slots):
    queue, groups = policy.FairQueue(), [Group() for _ in sizes]
    for group, size in zip(groups, sizes, strict=True):
        for _ in range(size):
            job = Job(SessionState(False), "sample", [0], 1)
            job.group = group
            queue.add(job)
        while queue.waiting:
            job = queue.next_waiting()
            if len(queue.running) == slots:
                if not (victim := queue.victim(job.group)):
                    break
                queue.remove(victim)
                queue.add(victim)
            queue.start(job)
    shares = [group.running for group in groups]
    assert sum(shares) == min(slots, sum(sizes))
    assert all(share == size or share >= max(shares) - 1 for share, size in zip(shares, sizes, strict=True))

"""Reloads and adapters through a scheduler."""

import asyncio

import pytest

from mamba3_runtime import StreamError
from mamba3_runtime.scheduling import worker
from tests.runtime import tuned
from tests.runtime.serving import TEXT_BUNDLE, solo_tokens, until
from tests.support import error


def new():
    return tuned.merged_bundle(TEXT_BUNDLE, "a")


def assert_is(got, *stages):
    assert error(got, tuned.logits(TEXT_BUNDLE, *stages)[-len(got) :]) < 1e-4


def test_sessions_keep_their_adapter_in_and_out_of_slots(rig):
    async def main():
        for kind in "ab":
            await scheduler.load_adapter(kind, tuned.adapter(TEXT_BUNDLE, kind))
        sessions = [scheduler.open(adapter=kind) for kind in ("a", "b", None, "a")]
        await asyncio.gather(*(session.feed(b"Ma") for session in sessions))
        sessions += [scheduler.restore(await session.snapshot()) for session in sessions]
        assert_is(await scheduler.feed(b"Ma", adapter="b"), ("b", b"Ma"))
        await scheduler.unload_adapter("b")
        with pytest.raises(ValueError, match="no adapter"):
            scheduler.generate(b"Ma", adapter="b")
        await scheduler.load_adapter("a", tuned.adapter(TEXT_BUNDLE, "c"), keep_state=True)
        for session, kind in zip(sessions, ("a", "b", None, "a") * 2, strict=True):
            assert_is(await session.feed(b"m"), (kind, b"Ma"), ("c" if kind == "a" else kind, b"m"))

    scheduler, _ = rig(2)
    asyncio.run(main())
    assert scheduler.stats().swaps


@pytest.mark.parametrize("keep_state", [True, False])
@pytest.mark.parametrize("directly", [True, False])
def test_parked_sessions_are_treated_as_streams(rig, keep_state, directly):
    scheduler, _ = rig(1)
    sessions = [scheduler.open() for _ in range(3)]
    for session in sessions:
        session.feed(b"Ma").result()
    if directly:
        scheduler.runtime.reload(new(), keep_state=keep_state)
    else:
        scheduler.reload(new(), keep_state=keep_state).result()
    for session in sessions:
        assert session.length == 2 * keep_state
        assert_is(session.feed(b"m").result(), *[(None, b"Ma")] * keep_state, ("a", b"m"))


def test_work_in_flight_ends_on_the_old_model_and_only_longer_work_waits(rig):
    def arrive(*_):
        if scheduler._worker._drain and not calls:
            calls.extend(scheduler.feed(ids) for ids in (b"ab" * 20, b"ab" * 200))

    (scheduler, tap), calls = rig(block_tokens=4), []
    unread, tap.spoil = scheduler.generate(b"a", max_tokens=300), arrive
    until(lambda: unread.ready == worker.MAX_UNREAD)
    scheduler.reload(new(), keep_state=True).result()
    assert [token.id for token in unread] == solo_tokens(b"a", 300)
    assert_is(calls[0].result(), (None, b"ab" * 20))
    assert_is(calls[1].result(), ("a", b"ab" * 200))


def test_a_group_is_never_split_and_a_change_that_waits_too_long_changes_nothing(rig, monkeypatch):
    scheduler, _ = rig()
    monkeypatch.setattr(worker, "DRAIN_SECONDS", 0.3)
    with scheduler.group() as group:
        list(scheduler.generate(b"a", max_tokens=1, group=group))
        change = scheduler.reload(new(), keep_state=False)
        until(lambda: scheduler._worker._drain or change.done())
        held = scheduler.feed(b"ab" * 1000)
        assert [x.id for x in scheduler.generate(b"a", max_tokens=9, group=group)] == solo_tokens(b"a", 9)
        with pytest.raises(TimeoutError, match="nothing was changed"):
            change.result()
        assert_is(held.result(), (None, b"ab" * 1000))
    monkeypatch.undo()
    scheduler.reload(new(), keep_state=False).result()


@pytest.mark.parametrize("stop", ["suspend", "close"])
def test_stopping_ends_a_change_that_is_waiting(rig, stop):
    scheduler, _ = rig()
    before = scheduler.runtime.manifest
    with scheduler.group() as group:
        list(scheduler.generate(b"a", max_tokens=1, group=group))
        change = scheduler.reload(new(), keep_state=False)
        until(lambda: scheduler._worker._drain)
        getattr(scheduler, stop)()
        with pytest.raises(StreamError, match="nothing was changed"):
            change.result()
    assert scheduler.runtime.manifest is before

"""Parking and snapshots on a GPU: through a packed buffer, pinned memory and a thread."""

import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mamba3_runtime import Scheduler, StreamError
from mamba3_runtime.backends import transfers
from mamba3_runtime.bundle import snapshot
from tests.runtime.targets import PLUGIN_TARGETS, TORCH_TARGETS, tokens


@pytest.fixture(params=[*PLUGIN_TARGETS[:2], TORCH_TARGETS[1]])
def target(request, monkeypatch):
    monkeypatch.setattr(transfers, "PINNED_BYTES", 50_000)  # so that tensors straddle the pieces
    monkeypatch.setattr(transfers, "THREADED_BYTES", 10_000)
    return request.param


def random_parked(runtime, seed):
    random = np.random.default_rng(seed)
    state = [random.standard_normal(x).astype("f2").astype("f4") for x in runtime.manifest.state.values()]
    return snapshot.Parked(state, seed)


def hold_up(monkeypatch, name):
    """Make the lanes' `name` wait for the event."""
    go, real = threading.Event(), getattr(transfers._Lane, name)
    monkeypatch.setattr(transfers._Lane, name, lambda *arguments: go.wait(60) and real(*arguments))
    return go


@pytest.mark.parametrize("state_dtype", ["f32", "f16"])
def test_states_come_back_bit_for_bit_however_their_copies_interleave(target, state_dtype):
    with target.load(max_streams=1, state_dtype=state_dtype) as runtime:
        want = [runtime.snapshot_of(random_parked(runtime, seed)) for seed in range(3)]
        parked = [runtime.restore(data).park() for data in want]
        for prepared, resumed in [(0, 0), (1, 2), (0, 1), (2, 2), (2, 0)]:
            runtime.prepare_swap(parked[prepared], True)
            stream = runtime.resume(parked[resumed])
            assert stream.snapshot() == want[resumed]
            kept, parked[resumed] = parked[resumed].state[1], stream.park()
            assert np.array_equal(kept, runtime.parse_snapshot(want[resumed]).state[1])
        with pytest.raises(ValueError, match="another model"):
            runtime.resume(parked[0]._replace(state=parked[0].state[:-1]))
        last = runtime.resume(parked[1]).park()
    assert runtime.snapshot_of(pickle.loads(pickle.dumps(last))) == want[1]


def test_a_view_of_a_dropped_state_is_never_reused(runtime):
    view = runtime.resume(first := random_parked(runtime, 0)).park().state[1]
    for seed in (1, 2):
        runtime.resume(random_parked(runtime, seed)).park().state[0]
    assert np.array_equal(view, first.state[1])


def test_snapshots_work_after_python_has_stopped_its_thread_pools(runtime, monkeypatch):
    def refuse(*_):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    data = runtime.snapshot_of(random_parked(runtime, 0))
    assert runtime.resume(runtime.restore(data).park()).snapshot() == data


@pytest.mark.parametrize("held", ["download", "upload"])
def test_other_sessions_go_on_while_a_state_is_copied(target, judge, monkeypatch, held):
    with target.load(max_streams=2) as runtime, Scheduler(runtime) as scheduler:
        away, idle, busy = (scheduler.open() for _ in range(3))
        go = hold_up(monkeypatch, held)
        for session in (away, idle, busy):  # the last one has the first parked
            session.feed([1]).result(60)
        call = away.feed([2])
        for length in (2, 3):
            judge(busy.feed([1]).result(60), [1] * length)
        assert not call.done()
        go.set()
        judge(call.result(60), [1, 2])
        judge(idle.feed(tokens(1)).result(60), [1, *tokens(1)])


@pytest.mark.parametrize("target", PLUGIN_TARGETS[:1])
def test_a_forked_process_is_refused_a_gpu_runtime_even_in_mid_call(runtime):
    stream = runtime.open()
    with runtime._lock:  # as if another thread were in a call
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                stream.feed([1])
            except StreamError as error:
                os._exit("fork" not in str(error))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and len(stream.feed([1])) == 1

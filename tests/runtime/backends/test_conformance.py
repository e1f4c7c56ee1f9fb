"""What every back end must do, through the public interface."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mamba3_runtime import (
    BackendUnavailableError,
    NonFiniteError,
    PoolFullError,
    Sampler,
    SnapshotError,
    StreamError,
)
from mamba3_runtime.backends.base import Batch
from mamba3_runtime.text.sampling import pick
from tests.runtime.targets import (
    CASE,
    QUANTIZED_TARGETS,
    TARGETS,
    VOCAB,
    WIDTH,
    golden,
    nan_snapshot,
    reference,
    state_of,
    tokens,
)
from tests.support import CASES, LOGITS_BOUND, STATE_BOUND, error


@pytest.fixture(params=[*TARGETS, *QUANTIZED_TARGETS])
def target(request):
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_golden_cases_match_whole_and_in_pieces(target, case, request):
    if target.quantize and case != CASE and "large" not in request.config.option.markexpr:
        pytest.skip("run with -m large")  # each is one more export
    want = golden(case, target.quantize)
    ids = want["input_ids"]
    with target.load(case) as runtime:
        for cuts in ([], [1, 16, 17, 34]):
            streams = [runtime.open() for _ in ids]
            calls = [runtime.feed(dict(zip(streams, part, strict=True))) for part in np.split(ids, cuts, 1)]
            logits = [np.concatenate([call[stream] for call in calls]) for stream in streams]
            assert error(logits, want["logits"]) < LOGITS_BOUND[target.dtype]
            states = [state_of(stream, target.bundle(case)) for stream in streams]
            for name in states[0]:
                if target.dtype == "f32" or name.startswith("state.0."):
                    got = np.concatenate([state[name] for state in states])
                    assert error(got, want[name], circle="angle" in name) < STATE_BOUND[target.dtype], name


def test_a_ragged_batch_gives_each_row_its_solo_result(runtime, judge):
    rows = {runtime.open(): tokens(n, seed=n) for n in (3, 17, 0, 1, 64, 65, 2, 130)}
    for stream, logits in runtime.feed(rows).items():
        assert logits.shape == (len(rows[stream]), WIDTH)
        judge(logits, rows[stream])
    for stream, logits in runtime.feed(dict.fromkeys(rows, (7, 8)), last_only=True).items():
        assert logits.shape == (1, WIDTH)
        assert stream.length == len(rows[stream]) + 2
        judge(logits, [*rows[stream], 7, 8])


@pytest.mark.parametrize("last_only", [False, True])
def test_long_inputs_cross_blocks(runtime, judge, last_only):
    runtime._backend.block_tokens = 48
    rows = {runtime.open(): tokens(n, seed=n) for n in (47, 48, 49, 96, 150, 5)}
    results = runtime.feed(rows, last_only=last_only)
    assert list(results) == list(rows)
    for stream, ids in rows.items():
        assert len(results[stream]) == (1 if last_only else len(ids))
        judge(results[stream], ids)


def test_the_same_calls_give_the_same_bits_and_results_stay_put(runtime):
    def run():
        with runtime.open() as stream:
            results = [stream.feed(ids) for ids in (tokens(70), [1], [2], tokens(5))]
            return results, [result.copy() for result in results], stream.snapshot()

    (first, copies, state), (second, _, state_again) = run(), run()
    assert state == state_again
    for a, b, copy in zip(first, second, copies, strict=True):
        assert a.tobytes() == b.tobytes() == copy.tobytes()


def test_a_reused_slot_keeps_nothing(target):
    with target.load(max_streams=1) as runtime:
        with runtime.open() as stream:
            fresh = stream.feed([5])
        with runtime.restore(nan_snapshot(target.bundle())) as stream, pytest.raises(NonFiniteError):
            stream.feed([5])
        assert np.array_equal(runtime.open().feed([5]), fresh)


def test_padding_touches_no_state(runtime):
    def run(padding):
        streams = [runtime.open() for _ in range(4)]
        runtime.feed(dict.fromkeys(streams, tokens(4)))
        before = [stream.snapshot() for stream in streams]
        ids, lengths = np.array([tokens(17, seed) for seed in range(3)]), [3, 17, 0]
        ids[0, 3:] = ids[2] = padding
        slots = [stream._slot for stream in streams[1:]]
        logits = runtime._backend.run(Batch({"input_ids": ids}, slots, lengths, np.array([[2], [16], [0]])))
        result = logits["logits"][:2].tobytes()
        after = [stream.snapshot() for stream in streams]
        assert [a == b for a, b in zip(before, after, strict=True)] == [True, False, False, True]
        return result, after

    assert run(0) == run(VOCAB - 1)


def test_three_rows_leave_an_idle_fourth_alone(runtime):
    idle, *live = (runtime.open() for _ in range(4))
    runtime.feed(dict.fromkeys([idle, *live], (9,)))
    before = idle.snapshot()
    runtime.feed(dict.fromkeys(live, (3,)))
    runtime.sample(dict.fromkeys(live, (3,)))
    assert idle.snapshot() == before


def test_an_f16_state_stays_close_and_shares_snapshots(target, runtime, judge):
    if target.backend == "onnxruntime" or target.device == "cpu" or target.library != "tensorrt":
        with pytest.raises((ValueError, BackendUnavailableError), match=r"f16 state needs|state in f32"):
            target.load(state_dtype="f16")
        return
    ids, exact = tokens(32), runtime.open()
    exact.feed(ids[:10])
    with target.load(state_dtype="f16") as halved:
        stream = halved.restore(exact.snapshot())
        got = [stream.feed([token]) for token in ids[10:21]] + [stream.fork().feed(ids[21:26])]
        got.append(runtime.restore(stream.snapshot()).feed(ids[21:]))
    want = reference(ids, target.quantize)
    found = error(np.concatenate(got), np.concatenate([want[10:26], want[21:]]))
    assert 1e-5 < found < max(2e-3, LOGITS_BOUND[target.dtype])


def test_forks_share_nothing(runtime, judge):
    parent, other, ids = runtime.open(), runtime.open(), tokens(20)
    runtime.feed({other: tokens(20, seed=1), parent: ids})
    before = parent.snapshot()
    child, sibling = parent.fork(), parent.fork()
    child.feed([3])
    assert parent.snapshot() == sibling.snapshot() == before != child.snapshot()
    parent.reset()
    judge(sibling.feed(ids), ids + ids)
    judge(child.feed(ids), [*ids, 3, *ids])


def test_a_new_batch_size_in_mid_stream_advances_nothing(runtime, judge):
    streams = [runtime.open() for _ in range(5)]
    histories = {stream: tokens(70, seed) for seed, stream in enumerate(streams)}
    runtime.feed(histories)
    for step, count in enumerate((1, 1, 3, 2, 5, 5, 1, 3)):
        for stream, logits in runtime.feed(dict.fromkeys(streams[:count], (step,))).items():
            histories[stream].append(step)
            judge(logits, histories[stream])


def test_snapshots_move_to_another_process_and_back_end(target, runtime, judge, tmp_path):
    ids, stream, file = tokens(60), runtime.open(), tmp_path / "snapshot"
    stream.feed(ids[:20])
    file.write_bytes(stream.snapshot())
    script = """if True:
        import pathlib, sys
        from mamba3_runtime import Runtime
        file = pathlib.Path(sys.argv[2])
        stream = Runtime.load(sys.argv[1], "onnxruntime", device="cpu").restore(file.read_bytes())
        stream.feed([int(token) for token in sys.argv[3:]])
        file.write_bytes(stream.snapshot())
    """
    subprocess.run([sys.executable, "-c", script, target.bundle(), file, *map(str, ids[20:30])], check=True)
    restored = runtime.restore(file.read_bytes())
    assert restored.length == 30
    assert restored.snapshot() == file.read_bytes()
    judge(restored.feed(ids[30:]), ids)


def test_cut_and_foreign_snapshots_are_refused(target):
    foreign = target._replace(quantize=None).load(CASE if target.quantize else "siso-softplus")
    with target.load(max_streams=1) as runtime, foreign as other:
        with pytest.raises(SnapshotError, match="cut short"):
            runtime.restore(runtime.open().snapshot()[:-1])
        with pytest.raises(SnapshotError, match="other weights"):
            runtime.restore(other.open().snapshot())
        assert runtime.open().length == 0


def test_a_refused_call_moves_no_stream(target):
    with target.load(max_streams=2) as runtime:
        closed = runtime.open()
        closed.close()
        a, b = runtime.open(), runtime.open()
        runtime.feed({a: [1, 2], b: [3]})
        before = a.snapshot(), b.snapshot()
        for call in (runtime.feed, runtime.sample):
            for ids in ([VOCAB], [1, -1], [*tokens(600), VOCAB]):
                with pytest.raises(ValueError, match="outside the vocabulary"):
                    call({a: [1], b: ids})
            with pytest.raises(StreamError, match="closed"):
                call({a: [1], closed: [1]})
        for call in (runtime.open, a.fork, lambda: runtime.restore(before[0])):
            with pytest.raises(PoolFullError, match="max_streams"):
                call()
        assert (a.snapshot(), b.snapshot()) == before


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("method", ["feed", "greedy", "sampled"])
def test_a_non_finite_stream_is_reported_and_harms_no_other(target, runtime, method, length):
    def call(streams):
        inputs = dict.fromkeys(streams, tokens(length))
        samplers = {stream: Sampler(top_p=0.9, seed=1) for stream in streams} if method == "sampled" else None
        return runtime.feed(inputs) if method == "feed" else runtime.sample(inputs, samplers)

    sound = [runtime.open() for _ in range(3)]
    want = call(sound)
    streams = [runtime.open(), runtime.restore(nan_snapshot(target.bundle())), runtime.open()]
    with pytest.raises(NonFiniteError, match="NaN or infinity") as caught:
        call(streams)
    assert caught.value.streams == (streams[1],)
    assert list(caught.value.results) == streams[::2]
    for index in (0, 2):
        assert np.array_equal(caught.value.results[streams[index]], want[sound[index]])
        assert streams[index].snapshot() == sound[index].snapshot()
    with pytest.raises(StreamError, match="reset"):
        streams[1].feed([1])
    streams[1].reset()
    assert np.array_equal(streams[1].feed([1]), runtime.open().feed([1]))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_streams_in_a_failed_call_need_a_reset(runtime, judge, monkeypatch, failure):
    a, b, bystander = runtime.open(), runtime.open(), runtime.open()
    ids = tokens(40)
    bystander.feed(ids[:5])
    real, calls = runtime._backend.run, itertools.count()

    def run(batch):
        result = real(batch)
        if next(calls) == 1:
            raise failure
        return result

    monkeypatch.setattr(runtime._backend, "run", run)
    with pytest.raises(failure):
        runtime.feed({a: ids, b: [1]})
    for stream in (a, b):
        for use in (stream.fork, stream.snapshot, lambda s=stream: runtime.feed({bystander: [1], s: [1]})):
            with pytest.raises(StreamError, match=r"interrupted.*reset"):
                use()
        stream.reset()
        judge(stream.feed(ids), ids)
    judge(bystander.feed(ids[5:]), ids)


def test_threads_share_a_runtime(runtime, judge):
    def work(seed):
        with runtime.open() as stream:
            return np.concatenate(
                [stream.feed(part) for part in np.split(tokens(24, seed), [1, 2, 9, 10, 11])]
            )

    with ThreadPoolExecutor(4) as pool:
        for seed, logits in enumerate(list(pool.map(work, range(8)))):
            judge(logits, tokens(24, seed))


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize(
    "settings",
    [
        [{"temperature": 0}] * 3,
        [{"temperature": 0}, {"temperature": 0.7}, {"temperature": 50}],
        [{"temperature": 0}, {"temperature": 3}, {"top_k": 5, "top_p": 0.8, "temperature": 2}],
    ],
    ids=["greedy", "sampled", "filtered"],
)
def test_sample_picks_what_the_host_would_from_the_same_logits(runtime, settings, length):
    streams, twins = ([runtime.open() for _ in settings] for _ in range(2))
    samplers, copies = ([Sampler(**one, seed=3) for one in settings] for _ in range(2))
    rows = [tokens(length, seed) for seed in range(len(settings))]
    for _ in range(6):
        got = runtime.sample(dict(zip(streams, rows, strict=True)), dict(zip(streams, samplers, strict=True)))
        logits = runtime.feed(dict(zip(twins, rows, strict=True)), last_only=True).values()
        want = [pick(row[0], copy.draw(), VOCAB) for row, copy in zip(logits, copies, strict=True)]
        assert list(got.values()) == want
        rows = [[token] for token in want]


@pytest.mark.parametrize("last_only", [False, True])
def test_stacked_ids(runtime, judge, last_only):
    runtime._backend.block_tokens = 8
    # The 16-bit bound is for a mean, and one position alone can be off by three times as much.
    streams, ids = [runtime.open() for _ in range(8)], np.array([tokens(12, seed) for seed in range(8)])
    with pytest.raises(ValueError, match="from 0 to 249"):
        runtime.feed_stacked(streams[:3], [[1], [2], [250]])
    for start, stop in ((0, 11), (11, 11), (11, 12)):
        logits = runtime.feed_stacked(streams, ids[:, start:stop], last_only=last_only)
        assert logits.shape == (8, min(stop - start, 1) if last_only else stop - start, 256)
        for row in range(8 if stop > start else 0):
            judge(logits[row], ids[row, :stop].tolist())

"""Every way of running a module, held to what the module itself gives on a whole sequence."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_export import build, verify
from mamba3_plugins.cuda.arrays import View, empty_arrays
from mamba3_runtime import (
    BackendUnavailableError,
    DeviceArray,
    NonFiniteError,
    Runtime,
    StreamError,
    generate,
)
from tests import standin
from tests.kernels import Bench
from tests.modules import zoo
from tests.modules.zoo import assert_same, frames, offline, sequence

WAYS = [
    "onnxruntime",
    "reference",
    "twin",
    "tensorrt",
    "tensorrt_rtx",
    pytest.param("gpu", marks=pytest.mark.gpu),
]
LIMITS = {"max_batch": 3, "prefill_batch": 2, "prefill_tokens": 80}


@pytest.fixture(params=WAYS)
def load(request, monkeypatch, tmp_path):
    way, opened = request.param, []
    bench = Bench(way, monkeypatch) if way == "twin" else None

    def load(name):
        module = zoo.make(name)
        if way == "onnxruntime":
            runtime = Runtime.load(zoo.bundle(name), way, 5, device="cpu")
        elif way.startswith("tensorrt"):
            path = shutil.copytree(zoo.bundle(name), tmp_path / name)
            standin.install(monkeypatch, "twin", way)
            if way == "tensorrt":  # the twin is slow at the limits, so only the RTX way runs that check
                monkeypatch.setattr("mamba3_export.tensorrt.engine.fault_at_limits", lambda *_: "")
            build(path, **LIMITS, rtx=way == "tensorrt_rtx", timing_cache=tmp_path / "timings")
            runtime = Runtime.load(path, "tensorrt", 5)
        else:
            live = zoo.make(name).to("cuda" if way == "gpu" else "cpu")
            runtime = Runtime.from_module(live, module.example(1, 6), 5, **zoo.options(name))
        opened.append(runtime)
        return module, runtime

    yield load
    for runtime in opened:
        assert way not in ("twin", "gpu") or runtime._backend._recordings, "nothing was replayed"
        runtime.close()
    if bench:
        bench.check_guards()


def test_a_policy_whose_episodes_end_at_different_times(load):
    module, runtime = load("policy")
    episodes = {runtime.open(): sequence(module, 6) for _ in range(3)}
    idle = runtime.open()
    idle.feed(sequence(module, 2))
    before = idle.snapshot()
    for step in range(6):
        results = runtime.feed({s: frames(x, s.length, s.length + 1) for s, x in episodes.items()})
        for index, (stream, inputs) in enumerate(episodes.items()):
            assert_same(results[stream], offline(module, frames(inputs, 0, stream.length)))
            if step == index + 1:
                stream.reset()
                episodes[stream] = sequence(module, 6)
    assert [stream.length for stream in episodes] == [4, 3, 2]
    assert idle.snapshot() == before

    # The head must read each row's own last frame, however the call is cut and whoever shares it.
    runtime._backend.block_tokens = 32
    for last_only in (False, True):
        calls = {stream: sequence(module, time) for stream, time in zip(episodes, (3, 70, 9), strict=True)}
        for stream in calls:
            stream.reset()
        for stream, result in runtime.feed(calls, last_only=last_only).items():
            assert len(result["mean"]) == (1 if last_only else stream.length)
            assert_same(result, offline(module, calls[stream]))


@pytest.mark.parametrize("name", ["banded", "interleaved"])
def test_several_rows_or_steps_for_each_frame(load, name):
    module, runtime = load(name)
    inputs = [sequence(module, 12) for _ in range(3)]
    streams = [runtime.open() for _ in inputs]
    for order, sizes in (([2, 0, 1], [2, 7, 0]), ([1, 2], [1, 1]), ([0, 1, 2], [3, 4, 5])):
        spans = {
            i: (streams[i].length, streams[i].length + size) for i, size in zip(order, sizes, strict=True)
        }
        results = runtime.feed({streams[i]: frames(inputs[i], *span) for i, span in spans.items()})
        for i, (start, end) in spans.items():
            assert len(results[streams[i]]["output"]) == end - start
            if end > start:
                assert_same(results[streams[i]], offline(module, frames(inputs[i], 0, end)))
    for stream in (streams[1].fork(), runtime.restore(streams[1].snapshot()), streams[1]):
        assert_same(stream.feed(frames(inputs[1], 5)), offline(module, inputs[1]))


def test_a_bidirectional_model_carries_one_direction(load):
    module, runtime = load("bidirectional")
    runtime._backend.block_tokens = 16
    calls = {runtime.open(): sequence(module, time) for time in (40, 3, 5)}
    for stream, result in runtime.feed(calls).items():
        assert_same(result, offline(module, calls[stream]))
    more = sequence(module, 4)["x"]
    with torch.no_grad():
        ahead = module.mixer(torch.tensor(np.concatenate([calls[stream]["x"], more]))[None])[0, -4:]
        behind = module.back(torch.tensor(more).flip(0)[None])[0].flip(0)
    assert_same({"output": stream.feed(more)}, {"output": (ahead + behind).numpy()})


def test_a_whole_sequence_model_takes_each_call_by_itself(load):
    module, runtime = load("convolved")
    runtime._backend.block_tokens = 16
    streams = [runtime.open(), runtime.open()]
    for times in ((40, 3), (1, 6)):
        calls = {stream: sequence(module, time) for stream, time in zip(streams, times, strict=True)}
        for stream, result in runtime.feed(calls).items():
            assert_same(result, offline(module, calls[stream]))
    assert runtime.restore(stream.snapshot()).length == 9
    if runtime.backend == "tensorrt":
        with pytest.raises(ValueError, match="larger --prefill-tokens"):
            stream.feed(sequence(module, 81))
        assert stream.feed(sequence(module, 80))["frames"].shape == (80, 8)


@pytest.mark.parametrize("last_only", [False, True])
def test_stacked_inputs_on_the_host_and_on_the_device(load, last_only):
    module, runtime = load("policy")
    queue, streams = runtime._backend.queue, [runtime.open() for _ in range(3)]
    runtime._backend.block_tokens = 6  # so the last call is cut in time, and its tails share a block
    rows = [sequence(module, 12) for _ in range(3)]

    def to_device(array):
        (result,) = empty_arrays(queue, [array.shape], array.dtype)
        queue.upload(result.address, array)
        return result

    def to_host(array):
        return View.of(array, queue).download(queue) if isinstance(array, DeviceArray) else array

    for start, stop, from_device, on_device in [(0, 1, 0, 0), (1, 2, 1, 0), (2, 4, 1, 1), (4, 12, 1, 1)]:
        given = {name: np.stack([frames(row, start, stop)[name] for row in rows]) for name in rows[0]}
        given = {name: to_device(x) for name, x in given.items()} if queue and from_device else given
        got = runtime.feed_stacked(streams, given, last_only=last_only, on_device=bool(queue and on_device))
        assert all(isinstance(x, DeviceArray) == bool(queue and on_device) for x in got.values())
        for index, row in enumerate(rows):
            want = offline(module, frames(row, 0, stop))
            assert got["mean"].shape == (3, 1 if last_only else stop - start, 4)
            assert_same({name: to_host(x)[index] for name, x in got.items()}, want)
    assert [stream.length for stream in streams] == [12] * 3

    given = {name: np.stack([frames(row, 0, 1)[name] for row in rows]) for name in rows[0]}
    for bad in (1, 2):  # the second call must not see the first one's finding
        spoilt = given | {"goal": np.where(np.arange(3)[:, None] == bad, np.nan, given["goal"])}
        for stream in streams:
            stream.reset()
        with pytest.raises(NonFiniteError) as caught:
            runtime.feed_stacked(streams, spoilt, last_only=last_only, on_device=bool(queue))
        assert caught.value.streams == (streams[bad],) and len(caught.value.results) == 2
        got = {name: to_host(x) for name, x in caught.value.results[streams[0]].items()}
        assert_same(got, offline(module, frames(rows[0], 0, 1)))


@pytest.mark.parametrize("load", ["tensorrt", WAYS[-1]], indirect=True)
def test_a_result_on_the_device_is_reused_only_once_it_has_gone(load):
    module, runtime = load("policy")
    queue, row, stream = runtime._backend.queue, sequence(module, 4), runtime.open()

    def step(at):
        given = {name: x[None] for name, x in frames(row, at, at + 1).items()}
        return runtime.feed_stacked([stream], given, on_device=True)["mean"]

    (kept,), dropped = step(0).rows(), step(1).address
    assert step(2).address == dropped != kept.address
    step(3)
    assert_same({"mean": View.of(kept, queue).download(queue)}, {"mean": offline(module, row)["mean"][:1]})


@pytest.mark.gpu
def test_stacked_torch_tensors_are_read_in_stream_order():
    torch.manual_seed(0)
    layer, x = zoo.layer().cuda(), torch.randn(3, 5, 8, device="cuda")
    with Runtime.from_module(layer, x) as runtime, torch.no_grad():
        streams, want, got = [runtime.open() for _ in x], layer(x).cpu().numpy(), []
        for at in range(5):
            order = [2, 0, 1] if at == 3 else [0, 1, 2]  # so that the slots must be uploaded again
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(20_000_000)
                frame = torch.stack([x[row, at : at + 1] for row in order])
                result = runtime.feed_stacked([streams[row] for row in order], frame, on_device=True)
            got.append(torch.from_dlpack(result).cpu().numpy()[np.argsort(order)])
    assert_same({"output": np.concatenate(got, 1)}, {"output": want})


def test_a_refused_stacked_call_moves_no_stream():
    module, runtime = zoo.make("policy"), Runtime.load(zoo.bundle("policy"), device="cpu")
    streams, closed = [runtime.open(), runtime.open()], runtime.open()
    row = sequence(module, 2)
    good = {name: np.stack([x, x]) for name, x in row.items()}
    closed.close()
    for arguments, message in [
        ((streams[:1], good), r"'observation' must have shape \[1, 'time', 5\]"),
        ((streams[:1] * 2, good), "named twice"),
        ((streams[0], good), "a list of streams"),
        (([streams[0], closed], good), "closed"),
        (([streams[0], [1]], good), "not a stream"),
        ((streams, good["observation"]), "exactly the keys"),
        ((streams, good | {"previous": [[0, 1], [0, 4]]}), "from 0 to 3"),
        ((streams, good | {"previous": [[0], [1]]}), "one length in time"),
        ((streams, good | {"goal": np.full((2, 2), 1e300)}), "outside the range"),
    ]:
        with pytest.raises((ValueError, StreamError), match=message):
            runtime.feed_stacked(*arguments)
    with pytest.raises(ValueError, match="on_device needs"):
        runtime.feed_stacked(streams, good, on_device=True)
    assert runtime.feed_stacked([], {name: x[:0] for name, x in good.items()})["mean"].shape == (0, 2, 4)
    got = runtime.feed_stacked(streams, good)
    assert_same({name: x[1] for name, x in got.items()}, offline(module, row))


def test_any_cuts_in_any_company():
    module, runtime = zoo.make("policy"), Runtime.load(zoo.bundle("policy"), device="cpu")
    runtime._backend.block_tokens = 24
    inputs = [sequence(module, 120) for _ in range(3)]

    @settings(max_examples=15)
    @given(st.lists(st.dictionaries(st.integers(0, 2), st.integers(1, 30)), max_size=4))
    def check(calls):
        streams = [runtime.open() for _ in inputs]
        for call in calls:
            pieces = {
                streams[i]: frames(inputs[i], streams[i].length, streams[i].length + n)
                for i, n in call.items()
            }
            for i, result in zip(call, runtime.feed(pieces).values(), strict=True):
                assert_same(result, offline(module, frames(inputs[i], 0, streams[i].length)))

    check()


def test_a_refused_call_moves_no_stream_and_a_failed_stream_harms_no_other():
    module, runtime = zoo.make("policy"), Runtime.load(zoo.bundle("policy"), device="cpu")
    good, first, second = sequence(module, 2), runtime.open(), runtime.open()
    for bad, message in [
        (good["observation"], "exactly the keys"),
        (good | {"observation": good["observation"][0]}, r"'observation' must have shape \['time', 5\]"),
        (good | {"observation": [[1], [1, 2]]}, "'observation' must be an array"),
        (good | {"previous": [1]}, "one length in time"),
        (good | {"previous": [0.5, 1]}, "must hold int64"),
        (good | {"previous": [0, 4]}, "from 0 to 3"),
        (good | {"previous": [-1, 0]}, "from 0 to 3"),
        (frames(good, 0, 0), "'value' comes once a call"),
    ]:
        with pytest.raises(ValueError, match=message):
            runtime.feed({first: good, second: bad})
    for call in (
        lambda: runtime.sample({first: [1]}),
        lambda: generate(runtime, "a"),
        lambda: first.feed(good, on_device=True),
    ):
        with pytest.raises(ValueError, match="is for language models"):
            call()
    with pytest.raises(NonFiniteError) as caught:
        runtime.feed({first: good, second: good | {"goal": [np.nan, 0]}})
    assert caught.value.streams == (second,)
    second.reset()
    for result in (caught.value.results[first], second.feed(good)):
        assert_same(result, offline(module, good))


@pytest.mark.parametrize(("name", "dtype"), [*((name, "f32") for name in zoo.MAKERS), ("policy", "bf16")])
def test_verify(name, dtype):
    verdicts = {(v.backend, v.device): v for v in verify(zoo.bundle(name, dtype))}
    assert verdicts["onnxruntime", "cpu"].status == "passed"
    assert "Runtime.from_module" in verdicts["torch", "cpu"].reason
    with pytest.raises(BackendUnavailableError, match=r"Runtime\.from_module"):
        Runtime.load(zoo.bundle(name, dtype), "torch", device="cpu")


def test_verify_sees_a_wrong_head(monkeypatch):
    from mamba3_runtime.backends.ort import OrtBackend

    run = OrtBackend.run
    monkeypatch.setattr(OrtBackend, "run", lambda *call: (out := run(*call)) | {"value": 1.01 * out["value"]})
    assert [v.status for v in verify(zoo.bundle("policy")) if v.device == "cpu"] == ["failed", "skipped"]

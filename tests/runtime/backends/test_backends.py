"""What is particular to one back end."""

import contextlib
import ctypes
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba3_runtime import BackendUnavailableError, Runtime
from mamba3_runtime.backends import ort, ort_cuda, unavailable
from mamba3_runtime.backends.buckets import Buckets
from mamba3_runtime.backends.pytorch import graphs
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import Manifest, read_manifest
from tests.bundles import golden_bundle
from tests.runtime.targets import ORT, ORT_STANDARD, PLUGIN_TARGETS, TEXT_BUNDLE, TORCH_TARGETS, VOCAB, tokens


def buckets_of(width):
    return Buckets(Manifest.for_language_model({"d_model": width}, "bf16", (), 128256, 128256))


@given(st.integers(1, 1500), st.integers(1, 5000), st.booleans(), st.data())
def test_a_bucket_holds_its_call_and_is_its_own_bucket(rows, time, last_only, data):
    rows, time = data.draw(st.sampled_from([(rows, time % 80 + 1), (rows % 8 + 1, time)]))
    shape, buckets = Size(rows, time, 1 if last_only else time), buckets_of(768)
    if padded := buckets.padded(shape):
        assert all(size <= room < 2 * size for size, room in zip(shape, padded, strict=True))
        assert buckets.padded(padded) == padded and padded.rows * padded.positions <= 1024
    else:
        assert time > 64 or rows * time > 256


def test_a_quantised_model_has_graphs_for_longer_prompts():
    plain = Manifest.for_language_model({"d_model": 2048}, "bf16", (), 128256, 128256)
    quantised = replace(plain, quantization=read_manifest(golden_bundle("siso", "f32", "int4")).quantization)
    assert Buckets(plain).padded(Size(1, 4000, 1)) is None
    assert Buckets(quantised).padded(Size(1, 4000, 1)) == Size(1, 4096, 1)


def test_decoding_needs_few_graphs():
    assert len(set(map(buckets_of(768).padded, (Size(rows, 1, 1) for rows in range(1, 129))))) == 15


@pytest.mark.parametrize(("width", "longest"), [(768, 4096), (2048, 1536), (8192, 1024)])
def test_every_prompt_that_the_host_would_slow_has_a_graph_with_little_padding(width, longest):
    buckets = buckets_of(width)
    padded = {time: buckets.padded(Size(1, time, 1)) for time in range(1, longest + 1)}
    assert set(padded.values()) == set(buckets.prompts()) and len(buckets.prompts()) < 32
    assert all(size.time <= max(time + 31, 1.25 * time) for time, size in padded.items())
    assert buckets.padded(Size(1, longest + 1, 1)) is None


@pytest.mark.parametrize("target", [*TORCH_TARGETS, *PLUGIN_TARGETS])
def test_a_long_call_gives_the_same_bits_before_and_after_its_capture(target, runtime, judge):
    backend, counts, results = runtime._backend, [], []
    backend._buckets = Buckets(runtime.manifest)  # a CPU pads no long call otherwise
    recorded = backend._recorded if target.place else backend._recordings
    for _ in range(3):
        with runtime.open() as stream:
            results.append(stream.feed(tokens(67), last_only=True))
        counts.append(len(recorded))
    assert counts == [counts[0], counts[0] + 1, counts[0] + 1]
    assert all(np.array_equal(result, results[0]) for result in results)
    stream = runtime.open()
    judge(stream.feed(tokens(90), last_only=True), tokens(90))
    assert len(recorded) == counts[-1]
    judge(stream.feed(tokens(30)), tokens(90) + tokens(30))  # from a state that padding has not touched


@pytest.mark.gpu
@pytest.mark.parametrize("target", TORCH_TARGETS[1:])
def test_no_lone_prompt_waits_for_a_capture_or_runs_without_one(runtime, monkeypatch):
    prompts = [tokens(length) for length in (1, 5, 64, 65, 128, 129, 700, 4096)]
    want = [int(runtime.open().feed(ids, last_only=True)[0, :VOCAB].argmax()) for ids in prompts]
    monkeypatch.setattr(runtime._backend, "_forward", lambda *_: pytest.fail("the model was called"))
    for ids, token in zip(prompts, want, strict=True):
        with runtime.open() as stream:
            assert runtime.sample({stream: ids})[stream] == token


@pytest.mark.parametrize("target", TORCH_TARGETS)
@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_RECORDINGS", 2, 2), ("MAX_RECORDED_BYTES", 1, 1)])
def test_recordings_are_bounded_and_made_again(runtime, judge, monkeypatch, limit, value, kept):
    monkeypatch.setattr(graphs, limit, value)
    stream, history = runtime.open(), []
    for length in (1, 2, 3, 7, 1, 20, 2, 1, 1):
        history += tokens(length)
        judge(stream.feed(tokens(length)), history)
    assert len(runtime._backend._recordings) == kept


@pytest.mark.parametrize("target", TORCH_TARGETS)
def test_the_callers_torch_modes_change_nothing(target, runtime):
    def run(runtime):
        stream = runtime.open()
        return [stream.feed(ids).tobytes() for ids in (tokens(100), [1])]

    want, matmul = run(runtime), torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with torch.inference_mode(), torch.autocast(target.device, torch.float16):
            other = target.load()
            assert run(other) == want
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
    with other:
        assert run(other) == want


@pytest.mark.parametrize("target", [ORT_STANDARD])
def test_onnxruntime_copies_no_state_while_the_batch_stays_the_same(runtime, monkeypatch):
    streams, alone = [runtime.open() for _ in range(3)], runtime.open()
    runtime.feed(dict.fromkeys(streams, (1,)))
    with monkeypatch.context() as patch:
        patch.setattr(runtime._backend.pool, "_gather", lambda places: pytest.fail("state was copied"))
        for ids in ([2], [3, 4]):
            runtime.feed(dict.fromkeys(streams, ids))
            alone.feed(ids)
    old = weakref.ref(runtime._backend.pool._places[streams[0]._slot][0].tensors[1])
    runtime.feed(dict.fromkeys(streams[1:], (1,)))
    assert old() is None  # the idle stream keeps only its own rows


@pytest.mark.parametrize("target", [ORT_STANDARD])
def test_one_stream_of_a_large_model_gets_one_session(target, judge, monkeypatch):
    monkeypatch.setattr(ort, "LARGE_WEIGHTS_BYTES", 0)
    with target.load(max_streams=1) as alone, target.load(max_streams=2) as pool:
        assert alone._backend._step is alone._backend._scan
        assert pool._backend._step is not pool._backend._scan
        stream = alone.open()
        judge(np.concatenate([stream.feed([token]) for token in tokens(5)]), tokens(5))


class BoundOnTheHost(ort_cuda.OrtCudaBackend):
    """The CUDA provider's bindings and pointer arithmetic, with host memory in place of the device's."""

    _open, _session = ort.OrtBackend._open, ort.OrtBackend._session


def test_bound_state_gives_the_same_bits_as_plain_state(monkeypatch):
    monkeypatch.setattr(
        ort_cuda.CudaStackPool, "_copy", lambda _, copies: [ctypes.memmove(*x) for x in copies]
    )

    def run(runtime):
        a, b, c = (runtime.open() for _ in range(3))
        calls = [{a: [1, 2], b: [3, 4, 5], c: [6, 7]}, {c: [1], a: [2]}, {c: [3], a: [4]}, {b: [5]}]
        results = [logits for call in calls for logits in runtime.feed(call).values()]
        return np.concatenate([*results, a.fork().feed([1]), runtime.restore(a.snapshot()).feed([2])])

    bundle = Bundle(ORT.bundle())
    assert np.array_equal(run(Runtime(bundle, BoundOnTheHost(bundle, "cpu", 8))), run(ORT_STANDARD.load()))


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntimes_advice_stays_out_of_stdout(monkeypatch, capsys):
    monkeypatch.setattr(ort.onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn"))
    with contextlib.suppress(BackendUnavailableError):
        ort_cuda.OrtCudaBackend(Bundle(TEXT_BUNDLE), "cuda:0", 1)
    out, err = capsys.readouterr()
    assert not out and "libcudnn" in err


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(not unavailable("onnxruntime", "cuda"), reason="needs a machine with no CUDA provider")
def test_the_cuda_provider_never_falls_back_on_the_cpu():
    with pytest.raises(BackendUnavailableError, match="CUDA provider"):
        ort_cuda.OrtCudaBackend(Bundle(ORT.bundle()), "cuda:0", 1)

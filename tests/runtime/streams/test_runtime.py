"""What the runtime does alike for every back end: checks, limits, blocks, and choosing one."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba3_runtime import BackendUnavailableError, Runtime, Sampler, StreamError, backends
from mamba3_runtime.streams.blocks import plan_blocks
from tests.runtime.targets import CPU_TARGETS, ORT, WIDTH, tokens


@pytest.fixture
def target():
    return ORT


@given(
    st.lists(st.integers(0, 700) | st.integers(0, 3), max_size=40), st.integers(1, 300), st.integers(1, 20)
)
def test_blocks_cover_each_row_in_order_within_their_bounds(lengths, max_tokens, max_rows):
    done = [0] * len(lengths)
    for block in plan_blocks(lengths, max_tokens, max_rows):
        time = max(length for _, _, length in block)
        assert len(block) * time <= max_tokens
        assert len({row for row, _, _ in block}) == len(block) <= max_rows
        for row, start, length in block:
            assert start == done[row]
            assert time <= (1 if length == 1 else max(16, 2 * length))
            done[row] += length
    assert done == lengths


def test_one_long_row_does_not_pad_the_short_ones(monkeypatch):
    with ORT.load(max_streams=64) as runtime:
        real, sizes = runtime._backend.run, []
        monkeypatch.setattr(
            runtime._backend, "run", lambda b: sizes.append(b.inputs["input_ids"].size) or real(b)
        )
        runtime.feed({runtime.open(): tokens(n) for n in [1] * 63 + [1000]}, last_only=True)
    assert sizes == [512, 63, 488]


@pytest.mark.parametrize(
    "ids", [(1, 2), range(1, 3), b"\x01\x02", np.array([1, 9, 2], np.uint8)[::2], torch.tensor([1, 2])]
)
def test_ids_may_be_any_flat_sequence_of_integers(runtime, ids):
    assert np.array_equal(runtime.open().feed(ids), runtime.open().feed([1, 2]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("hi", "not text"),
        (5, "flat list"),
        (None, "flat list"),
        ([[1, 2]], r"shape \(1, 2\)"),
        ([1, [2]], "flat list"),
        ([1.0], "whole numbers"),
        ([True], "whole numbers"),
        ([2**70], "whole numbers"),
        ([3, 250], "id 250 at position 1"),
        (range(10**12), "in parts"),
        (np.zeros(9_000_000, np.uint8), "last_only"),
    ],
)
def test_bad_ids_are_refused_by_cause(runtime, ids, message):
    stream = runtime.open()
    with pytest.raises(ValueError, match=message):
        stream.feed(ids)
    assert stream.feed([]).shape == (0, WIDTH)
    assert stream.length == 0


def test_a_refused_sample_draws_no_random_number(runtime):
    a, b, sampler = runtime.open(), runtime.open(), Sampler(seed=1)
    with pytest.raises(ValueError, match="at least one token"):
        runtime.sample({a: [1], b: []}, {a: sampler})
    with pytest.raises(ValueError, match="must be a Sampler"):
        runtime.sample({a: [1], b: [1]}, {a: sampler, b: 0.5})
    assert sampler.draw() == Sampler(seed=1).draw()


def test_streams_belong_to_one_open_runtime(runtime):
    with ORT.load() as other:
        stream = other.open()
        with pytest.raises(StreamError, match="not a stream of this runtime"):
            runtime.feed({stream: [1]})
    for use in (other.open, stream.reset, stream.snapshot, lambda: stream.feed([1])):
        with pytest.raises(StreamError, match="runtime is closed"):
            use()
    stream.close()
    other.close()


def test_a_slot_comes_back_exactly_once():
    with ORT.load(max_streams=2) as runtime:
        for _ in range(3):
            runtime.open().feed([1])  # dropped, never closed
        stream = runtime.open()
        with pytest.raises(TypeError, match="fork"):
            copy.copy(stream)
        stream.close()
        stream.close()
        del stream
        assert sorted(runtime._free) == [0, 1]


@pytest.mark.parametrize(
    "arguments", [{"backend": "tvm"}, {"device": "tpu"}, {"max_streams": 0}, {"max_streams": 10**9}]
)
def test_bad_settings_are_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Runtime.load(ORT.bundle(), **arguments)


def test_auto_passes_over_what_is_missing_and_a_named_back_end_does_not(monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda name: None if name == "onnxruntime" else name)
    with Runtime.load(ORT.bundle(), device="cpu") as runtime:
        assert (runtime.backend, runtime.device) == ("torch", "cpu")
    with pytest.raises(BackendUnavailableError, match=r"pip install 'mamba3-runtime\[onnxruntime\]'"):
        Runtime.load(ORT.bundle(), "onnxruntime")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_cuda_is_an_error_and_auto_imports_no_torch():
    with pytest.raises(BackendUnavailableError, match=r"torch on cuda: .*onnxruntime on cuda: "):
        Runtime.load(ORT.bundle(), device="cuda")
    script = """if True:
        import sys
        import mamba3_cli
        from mamba3_runtime import Runtime
        runtime = Runtime.load(sys.argv[1])
        runtime.sample({runtime.restore(runtime.open().snapshot()): [1, 2]})
        print(runtime.backend, sorted({"torch", "mamba3_model", "onnx"} & set(sys.modules)))
    """
    assert (
        subprocess.check_output([sys.executable, "-c", script, ORT.bundle()], text=True) == "onnxruntime []\n"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("target", CPU_TARGETS)
def test_ten_times_the_tokens_take_ten_times_the_time_and_no_more_memory(target, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # idle threads spin, which counts as CPU time
    script = """if True:
        import json, pathlib, re, sys, time
        import numpy as np
        from mamba3_runtime import Runtime
        stream = Runtime.load(sys.argv[1], sys.argv[2], 1, device="cpu").open()
        ids = np.arange(30720) % 250
        def seconds(count):
            start = time.process_time()
            stream.feed(ids[:count], last_only=True)
            return time.process_time() - start
        def measure(count, runs):
            best = min(seconds(count) for _ in range(runs))
            return best, int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
        print(json.dumps([measure(3072, 6), measure(30720, 2)]))
    """
    output = subprocess.check_output([sys.executable, "-c", script, target.bundle(), target.backend])
    (short_time, short_kib), (long_time, long_kib) = json.loads(output)
    assert 5 < long_time / short_time < 20
    assert long_kib - short_kib < 8 * 1024  # the long input's logits alone would take 30 MiB

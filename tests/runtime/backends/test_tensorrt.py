"""What is particular to the `tensorrt` back end. The conformance suite has the rest."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Plan
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime import StreamError
from mamba3_runtime.backends.trt.engine import Context
from tests import standin
from tests.runtime.backends import test_conformance as conformance
from tests.runtime.targets import PLUGIN_TARGETS, Target, tokens


def on_both(dtype, library="tensorrt"):
    twin, gpu = (Target("tensorrt", "cuda", dtype, place, library) for place in ("twin", "gpu"))
    return [
        pytest.param(twin, id=f"{dtype}-twin"),
        pytest.param(gpu, id=f"{dtype}-gpu", marks=pytest.mark.gpu),
    ]


@pytest.fixture(params=PLUGIN_TARGETS)
def target(request):
    return request.param


@pytest.mark.parametrize(
    ("target", "case"),
    [
        pytest.param(*target.values, case, id=f"{case}-{target.id}", marks=target.marks)
        for case, dtype in (("mimo", "bf16"), ("siso", "f16"))
        for target in on_both(dtype)
    ],
)
def test_golden_cases_in_16_bits(target, case, request):
    conformance.test_golden_cases_match_whole_and_in_pieces(target, case, request)


@pytest.mark.parametrize("target", on_both("f32", "tensorrt_rtx"))
def test_an_engine_without_plugins_has_its_state_moved_in_and_out(runtime, judge):
    assert runtime._backend._engine.is_rtx
    conformance.test_three_rows_leave_an_idle_fourth_alone(runtime)
    conformance.test_padding_touches_no_state(runtime)
    conformance.test_a_new_batch_size_in_mid_stream_advances_nothing(runtime, judge)


def test_decode_replays_one_graph_for_each_bucket(runtime, monkeypatch):
    streams = [runtime.open() for _ in range(8)]
    for count in range(1, 9):
        runtime.sample(dict.fromkeys(streams[:count], (count,)))
    assert {
        size.rows: bool(binding.graph) for size, binding in runtime._backend._recorded.items()
    } == dict.fromkeys((1, 2, 4, 6), True)
    runtime.feed({streams[0]: tokens(9)})
    monkeypatch.setattr(Context, "enqueue", lambda *_: pytest.fail("TensorRT was called"))
    for count in range(1, 9):
        runtime.sample(dict.fromkeys(streams[:count], (count,)))


def test_where_capture_fails_decode_warns_and_goes_on(runtime, judge, monkeypatch):
    def refuse(self, work):
        raise RuntimeError("no capture")

    monkeypatch.setattr(Queue, "capture", refuse)
    stream = runtime.open()
    with pytest.warns(UserWarning, match="without a CUDA graph.*no capture"):
        stream.feed([1])
    judge(stream.feed([2]), [1, 2])


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("ids", "after"), [([1, 2, 3], 1), ([1], 0), ([1], 3)], ids=["prefill", "warm-up", "capture"]
)
def test_an_exception_in_enqueue_comes_out_of_feed(runtime, judge, monkeypatch, failure, ids, after):
    stream, run, calls = runtime.open(), Plan.run, []

    def failing(*args, **values):
        calls.append(None)
        if len(calls) > after:
            raise failure
        run(*args, **values)

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(Plan, "run", failing)
        stream.feed(ids)
    with pytest.raises(StreamError, match="reset"):
        stream.feed(ids)
    stream.reset()
    judge(stream.feed(ids), ids)


def test_a_failure_of_tensorrt_itself_is_raised(runtime, monkeypatch):
    monkeypatch.setattr(standin.trt.IExecutionContext, "execute_async_v3", lambda *_: False)
    with pytest.raises(RuntimeError, match="failed to run the engine"):
        runtime.open().feed([1, 2])


@pytest.mark.parametrize("target", PLUGIN_TARGETS[:1])
def test_a_pool_that_does_not_fit_says_what_to_lower(target, cuda, monkeypatch):
    def allocate(self, size, real=Queue.allocate):
        if size > 1 << 30:
            raise RuntimeError("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY")
        return real(self, size)

    monkeypatch.setattr(Queue, "allocate", allocate)
    with pytest.raises(RuntimeError, match="lower max_streams"):
        target.load(max_streams=60000)


@pytest.mark.parametrize("target", PLUGIN_TARGETS[:1])
def test_blocks_cover_every_row_in_order_within_the_engines_limits(runtime):
    @given(st.lists(st.integers(0, 3) | st.integers(0, 400), max_size=20), st.booleans())
    def check(lengths, last_only):
        fed = [0] * len(lengths)
        for block in runtime._batcher.plan(lengths, last_only):
            time = max(length for _, _, length in block)
            assert time <= standin.LIMITS["prefill_tokens"]
            assert len(block) <= standin.LIMITS["max_batch" if time == 1 else "prefill_batch"]
            for row, start, length in block:
                assert start == fed[row]
                fed[row] += length
        assert fed == lengths

    check()


def test_nothing_compiles_or_allocates_once_a_shape_has_run(runtime, monkeypatch):
    stream = runtime.open()
    want = [stream.feed(ids) for ids in (tokens(70), [1])]
    stream.reset()
    monkeypatch.setattr(driver, "current", lambda *_: pytest.fail("the device was asked for"))
    for ids, logits in zip((tokens(70), [1]), want, strict=True):
        assert np.array_equal(stream.feed(ids), logits)

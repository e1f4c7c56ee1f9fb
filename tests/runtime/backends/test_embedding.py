"""Inside someone else's GPU program: their arrays, their stream and their context."""

import contextlib
import ctypes
import gc
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mamba3_plugins.cuda import arrays, driver
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.queues import Queue, stream_handle
from mamba3_runtime import BackendUnavailableError, NonFiniteError, Runtime, generate
from tests.runtime.targets import (
    ENGINE_TARGETS,
    ORT,
    TEXT_BUNDLE,
    TORCH_TARGETS,
    VOCAB,
    WIDTH,
    nan_snapshot,
    tokens,
)
from tests.support import ROOT

ON_A_GPU = [target for target in (*ENGINE_TARGETS, *TORCH_TARGETS[1:]) if target.values[0].place != "twin"]


@pytest.fixture(params=[*ENGINE_TARGETS, *TORCH_TARGETS[1:]])
def target(request):
    return request.param


def to_device(queue, ids, dtype=np.int64):
    """The copy is only queued."""
    (array,) = arrays.empty_arrays(queue, [np.shape(ids)], dtype)
    queue.upload(array.address, np.array(ids, dtype))
    return array


def interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array)


def to_host(array):
    """On a stream of its own, so the array must be finished."""
    queue = Queue()
    return arrays.View.of(array, queue).download(queue)


@pytest.mark.parametrize("last_only", [False, True])
def test_results_left_on_the_device_are_the_hosts_bit_for_bit(runtime, last_only):
    runtime._backend.block_tokens = 48
    rows = [tokens(n, seed=n) for n in (60, 0, 1, 7)]
    want = runtime.feed({runtime.open(): ids for ids in rows}, last_only=last_only)
    streams = [runtime.open() for _ in rows]
    got = runtime.feed(dict(zip(streams, rows, strict=True)), last_only=last_only, on_device=True)
    runtime.feed(dict.fromkeys(streams, (1, 2)), on_device=True)
    runtime.close()
    for array, logits in zip(got.values(), want.values(), strict=True):
        assert np.array_equal(to_host(array), logits) and np.array_equal(to_host(interface(array)), logits)
        assert (array.shape, array.dtype, len(array)) == (logits.shape, np.float32, len(logits))


def test_ids_come_by_either_protocol_in_any_layout(runtime):
    ids, other = tokens(6), Queue()
    want, wide = runtime.open().feed(ids), to_device(other, np.repeat(ids[::-1], 2), np.int32)
    backwards = {"shape": (6,), "strides": (-8,), "data": (wide.address + 40, False), "stream": other.stream}
    assert np.array_equal(runtime.open().feed(interface(wide, **backwards)), want)
    for dtype in (np.int64, np.uint8):
        array = to_device(other, ids, dtype)
        other.synchronize()
        for given in (array, interface(array)):
            assert np.array_equal(runtime.open().feed(given), want)


def test_bad_device_ids_are_refused_and_move_nothing(runtime):
    stream, queue = runtime.open(), runtime._backend.queue
    for ids, message in [
        (to_device(queue, [1, VOCAB]), "outside the vocabulary"),
        (to_device(queue, [[1, 2]]), "flat"),
        (to_device(queue, [1], np.float32), "whole numbers"),
        (interface(to_device(queue, [1]), shape=(1 << 40,)), "feed them in parts"),
        (interface(to_device(queue, [1]), mask=1), "mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.feed(ids)
    assert stream.length == 0


def test_non_finite_results_are_reported_from_the_device(target, runtime):
    sound, bad = runtime.open(), runtime.restore(nan_snapshot(target.bundle()))
    for ids in ([1], [1, 2, 3]):
        with pytest.raises(NonFiniteError) as caught:
            runtime.feed({sound: ids, bad: ids}, on_device=True)
        assert caught.value.streams == (bad,) and np.isfinite(to_host(caught.value.results[sound])).all()
        bad = runtime.restore(nan_snapshot(target.bundle()))


@contextlib.contextmanager
def context_of_the_callers_own(cuda):
    if cuda:
        yield 0x1100
        return
    parameters = [None] if driver.api().CUDA_VERSION >= 13000 else []
    context = int(driver.call("cuCtxCreate", *parameters, 0, driver.call("cuDeviceGet", 0)))
    driver.call("cuCtxPopCurrent")
    yield context  # and it is left alive, since kernels are loaded in it


def test_work_goes_on_the_callers_stream_in_the_callers_context(target, cuda, judge):
    if target.place == "gpu":
        pytest.skip("the stand-in's standard operators are torch's, which need the primary context")
    target.bundle()
    before = int(driver.call("cuCtxGetCurrent"))
    with context_of_the_callers_own(cuda) as context:
        with entered(context):
            theirs = Queue()
        with target.load(cuda_stream=theirs.stream) as runtime:
            stream, history = runtime.open(), []
            for ids in (tokens(20), [3], [4]):
                if cuda:
                    cuda.used.clear()
                logits = stream.feed(to_device(theirs, ids), on_device=True)
                history += ids
                judge(theirs.download(logits.address, logits.shape, np.float32), history)
                assert logits._memory.release.peek()[2][0] == context
            assert not cuda or cuda.used == {theirs.stream}
    assert int(driver.call("cuCtxGetCurrent")) == before


@pytest.mark.parametrize("target", ENGINE_TARGETS[:1])
def test_a_capsule_keeps_the_memory_until_it_goes(runtime, cuda):
    array = runtime.open().feed([1], on_device=True)
    address, capsule = array.address, array.__dlpack__(stream=1, max_version=(1, 0))
    with pytest.raises(TypeError, match="on a GPU"):
        np.asarray(array)
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(1, 0))
    device = array.__dlpack_device__()
    assert device == (2, 0)
    del array
    gc.collect()
    assert address in cuda.allocated
    made = SimpleNamespace(__dlpack__=lambda capsule=capsule, **_: capsule, __dlpack_device__=lambda: device)
    view = arrays._strided_view().from_dlpack(made, -1)
    assert (view.ptr, view.shape) == (address, (1, WIDTH))
    assert address in cuda.allocated
    del capsule, made, view
    assert address not in cuda.allocated


@pytest.mark.parametrize("target", ON_A_GPU)
@pytest.mark.parametrize("default", [False, True])
def test_torch_tensors_go_in_and_come_out_in_stream_order(target, judge, default):
    side, ids = torch.cuda.default_stream() if default else torch.cuda.Stream(), tokens(12)
    source, late = torch.tensor(ids, device="cuda"), torch.zeros(12, 2, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with target.load(cuda_stream=side) as runtime:
        stream = runtime.open()
        with torch.cuda.stream(torch.cuda.Stream()):  # a third stream, which is slow to give the ids
            torch.cuda._sleep(100_000_000)
            late[:, 1] = source
            first = stream.feed(late[:11, 1], on_device=True)
        second = stream.feed(late[11:, 1], on_device=True)
        views = torch.from_dlpack(first), torch.as_tensor(second, device="cuda")
        assert [view.data_ptr() for view in views] == [first.address, second.address]
        del first, second
        judge(torch.cat(views).cpu().numpy(), ids)


@pytest.mark.gpu
@pytest.mark.parametrize("target", TORCH_TARGETS[1:2])
def test_torch_runs_on_the_callers_stream(target, monkeypatch):
    side, seen = torch.cuda.Stream(), []
    with target.load(cuda_stream=side) as runtime:
        real = runtime._backend._launch
        monkeypatch.setattr(
            runtime._backend, "_launch", lambda *a: seen.append(torch.cuda.current_stream()) or real(*a)
        )
        runtime.open().feed([1])
    assert [stream.cuda_stream for stream in seen] == [side.cuda_stream]


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("pycuda"), reason="needs pycuda")
@pytest.mark.parametrize("target", [ORT])
@pytest.mark.parametrize("flags", [[], ["--own-context"]])
def test_the_pycuda_sample_writes_what_generate_does(target, flags):
    with Runtime.load(TEXT_BUNDLE, "torch", device="cuda") as runtime:
        want = "".join(generate(runtime, "Mamba", max_tokens=24, temperature=0))
    command = [sys.executable, "-X", "utf8", ROOT / "samples/pycuda/greedy.py", TEXT_BUNDLE, *flags]
    result = subprocess.run([*command, "--prompt=Mamba", "--max-tokens=24"], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == f"Mamba{want}\n"


@pytest.mark.parametrize("target", [ORT])
def test_other_back_ends_refuse_device_work_clearly(target, runtime):
    stream = runtime.open()
    with pytest.raises(ValueError, match="on_device needs tensorrt or torch"):
        stream.feed([1], on_device=True)
    with pytest.raises(ValueError, match="copy them to the host"):
        stream.feed(SimpleNamespace(__cuda_array_interface__={}))
    assert stream.feed(torch.tensor([1, 2])).shape == (2, WIDTH)
    with pytest.raises(ValueError, match="cuda_stream needs"):
        target.load(cuda_stream=0)
    with pytest.raises(ValueError, match="only on a GPU"):
        Runtime.load(target.bundle(), "tensorrt", device="cpu")


@pytest.mark.parametrize("target", ENGINE_TARGETS[:1])
def test_a_gpu_that_is_not_there_is_named(target):
    with pytest.raises(BackendUnavailableError, match="there is no cuda:7"):
        Runtime.load(target.bundle(), "tensorrt", device="cuda:7")


@pytest.mark.parametrize("target", [ORT])
def test_a_stream_is_taken_as_each_library_gives_it(target):
    given = [9, np.uint64(9), *(SimpleNamespace(**{name: 9}) for name in ("cuda_stream", "ptr", "handle"))]
    assert {stream_handle(s) for s in [*given, SimpleNamespace(__cuda_stream__=lambda: (0, 9))]} == {9}
    for bad in ("9", -1, 1.5, True, ctypes):
        with pytest.raises(ValueError, match="cuda_stream must be"):
            stream_handle(bad)

"""A module gives its own result, or an error, at lengths and batch sizes that it was not traced at."""

import functools
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mamba3_export import ExportError, build, export, verify
from mamba3_export.tensorrt.engine import profiles
from mamba3_export.trace import translations
from mamba3_model.streaming.analysis import ModuleAnalysis
from mamba3_runtime import Runtime, Scheduler
from mamba3_runtime.bundle.engines import GRAPH, Limits
from mamba3_runtime.bundle.folder import Bundle
from tests import standin
from tests.bundles import _root
from tests.modules import zoo
from tests.modules.zoo import Chain, over_time
from tests.support import ROOT, error

X = torch.zeros(1, 6, 8)


def resampled():
    def function(m, x):
        h = m.mixer(over_time(m.down, x))
        return {
            "halved": h,
            "tripled": over_time(m.up, h),
            "bins": F.adaptive_avg_pool1d(h.mT, 4),
            "grid": F.adaptive_avg_pool2d(h[:, None], (3, 5)),
        }

    torch.manual_seed(0)
    return Chain(
        function, down=nn.Conv1d(8, 32, 2, stride=2), mixer=zoo.layer(32), up=nn.ConvTranspose1d(32, 2, 7, 3)
    )


@functools.cache
def bundle():
    return export(resampled(), _root() / "resampled", X, whole_sequence=True)


@pytest.mark.parametrize("way", ["bundle", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_outputs_at_another_rate(way):
    module = resampled()
    if way == "bundle":
        runtime = Runtime.load(bundle(), device="cpu")
        assert {verdict.status for verdict in verify(bundle())} == {"passed", "skipped"}
    else:
        runtime = Runtime.from_module(resampled().to(way), X, whole_sequence=True)
    with runtime:
        calls = {runtime.open(): zoo.sequence(module, time) for time in (2, 3, 3, 9, 75, 100, 301)}
        for last_only in (False, True):
            results = runtime.feed(calls, last_only=last_only)
            for stream, inputs in calls.items():
                for name, want in zoo.offline(module, inputs).items():
                    assert results[stream][name].shape == want.shape
                    assert error(results[stream][name], want) < 1e-4
        first = next(iter(calls))
        assert results[first]["halved"].shape == (1, 32)
        with pytest.raises(ValueError, match="at least 2 frames"):
            first.feed(zoo.sequence(module, 1))


def test_an_engines_profiles_start_at_the_shortest_call():
    own = profiles(Bundle(bundle()).manifest, GRAPH, Limits())
    assert [least["x"] for least, _, _ in own] == [(1, 2, 8)] * 2


@pytest.mark.large
def test_an_engine_takes_the_shortest_call(tmp_path, monkeypatch):
    path, module = shutil.copytree(bundle(), tmp_path / "bundle"), resampled()
    standin.install(monkeypatch, "twin", "tensorrt_rtx")
    build(path, max_batch=3, prefill_batch=2, prefill_tokens=80, rtx=True, timing_cache=tmp_path / "timings")
    with Runtime.load(path, "tensorrt", 1) as runtime:
        inputs = zoo.sequence(module, 2)
        zoo.assert_same(runtime.open().feed(inputs), zoo.offline(module, inputs))


def test_kserve_counts_a_resampled_output_whole_under_last_only():
    pytest.importorskip("fastapi")
    from mamba3_runtime.server import Limits as ServerLimits
    from mamba3_runtime.server import create_app
    from tests.runtime.serving import INFER, NAME, in_thread

    def infer(time):
        x = {"name": "x", "datatype": "FP32", "shape": [1, time, 8], "data": [1.0] * (8 * time)}
        return server.send(INFER, {"inputs": [x], "parameters": {"last_only": True}})

    limits = ServerLimits(response_bytes=8000)
    with (
        Scheduler(Runtime.load(bundle(), device="cpu")) as scheduler,
        in_thread(create_app(scheduler, NAME, limits=limits)) as server,
    ):
        status, reply = infer(20)
        assert (status, reply["outputs"][0]["shape"]) == (200, [1, 10, 32])
        assert infer(200)[0] == 413


@settings(max_examples=12, deadline=None)
@given(st.integers(1, 9), st.integers(1, 90), st.integers(1, 4), st.integers(1, 2000))
def test_the_rate_of_any_convolutions_is_found(kernel, stride, factor, time):
    down, up = nn.Conv1d(8, 8, kernel, stride), nn.ConvTranspose1d(8, 8, 3, factor)
    module = Chain(lambda m, x: over_time(m.up, m.mixer(over_time(m.down, x))), down=down, up=up)
    analysis, time = ModuleAnalysis(module, X, None, True), max(time, kernel)
    analysis.describe()
    assert analysis.min_frames == kernel
    assert analysis.outputs[0].batched(1, time) == up(down(torch.zeros(1, 8, time))).mT.shape


def test_a_call_shorter_than_a_fixed_output_is_refused():
    with Runtime.from_module(Chain(lambda m, x: m.mixer(x)[:, -20:]), X, whole_sequence=True) as runtime:
        assert runtime.open().feed(np.ones((20, 8))).shape == (20, 8)
        with pytest.raises(ValueError, match="at least 20 frames"):
            runtime.open().feed(np.ones((1, 8)))


@pytest.mark.parametrize(
    ("function", "whole", "message"),
    [
        (lambda m, x: m.mixer(x) @ x.mT, True, r"must be \(batch, time, \.\.\.\)"),
        (
            lambda m, x: m.mixer(x).flip(1)[:, 1::2],
            False,
            "another length than the input: pass whole_sequence",
        ),
    ],
)
def test_other_lengths_that_cannot_be_described_or_streamed(function, whole, message):
    with pytest.raises(ValueError, match=message):
        Runtime.from_module(Chain(function), X, whole_sequence=whole)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.mixer(x).squeeze(1).softmax(1).reshape(x.shape),
        lambda m, x: F.adaptive_avg_pool1d(m.mixer(x).mT, 4),
    ],
    ids=["size 1", "frozen windows"],
)
def test_a_graph_that_is_wrong_at_another_size_is_refused(function, tmp_path, monkeypatch):
    monkeypatch.setattr(translations, "_REWRITES", {})
    with pytest.raises(ExportError, match=r"model\.onnx.* at \(batch, time\) = \(\d+, \d+\)"):
        export(Chain(function), tmp_path / "bundle", X, whole_sequence=True)
    assert os.listdir(tmp_path) == []


def test_a_released_bundle_that_recorded_one_length_gives_an_error_at_others():
    with Runtime.load(ROOT / "tests/data/format-v1/strided-bundle", device="cpu") as runtime:
        assert runtime.open().feed(np.ones((75, 8))).shape == (37, 8)
        for time in (2, 3, 40):
            with pytest.raises((ValueError, RuntimeError), match="export"):
                runtime.open().feed(np.ones((time, 8)))

"""The kernels that run before and after an engine."""

from unittest import mock

import numpy as np
import pytest
import torch

from mamba3_model.ops import gpu
from mamba3_plugins.cuda import compiler
from mamba3_plugins.pools import PackedForm, PlainLayout, copy_bytes, find_non_finite, move_state
from mamba3_plugins.sampling import pick as pick_plan
from mamba3_plugins.state import StateSpec
from mamba3_runtime.text.sampling import GREEDY, Draw, pick
from tests.kernels import bench  # noqa: F401


def picked(bench, logits, draws, vocab_size):  # noqa: F811
    plan = pick_plan(len(logits), logits.shape[1], vocab_size, draws is not None)
    bench.device.load(*plan.kernels)
    rows, tokens = bench.empty(logits.shape, torch.float32), bench.empty((len(logits),), torch.int32)
    rows.copy_(torch.from_numpy(logits))
    draws = draws and torch.tensor(draws, dtype=torch.float64, device=bench.torch_device)
    gpu.run(bench.device, plan, logits=rows, draws=draws, tokens=tokens)
    return tokens.tolist()


@pytest.mark.parametrize(
    ("width", "vocab_size"), [(256, 250), (5008, 5003), pytest.param(128256, 128256, marks=pytest.mark.gpu)]
)
def test_pick_takes_the_token_that_the_host_does(bench, width, vocab_size):  # noqa: F811
    if width > 10000 and bench.torch_device == "cpu":
        pytest.skip("too slow on the twin")
    random = np.random.default_rng(0)
    draws = [GREEDY] + [
        Draw(temperature, top_k, top_p, uniform)
        for temperature in (0.01, 0.3, 5)
        for top_k, top_p in ((0, 1), (7, 1), (0, 0.8), (40, 0.5), (2**31, 1e-9), (200, 0.99))
        for uniform in (0, random.random())
    ]
    logits = random.normal(0, 3, (2 * len(draws), width)).astype(np.float32)
    logits[len(draws) :] = logits[len(draws) :].round() - 20  # many ties, all below zero
    logits[::5] *= 1e-3  # nearly flat, so that the last bits decide
    logits[:, vocab_size:] = 100
    want = [pick(row, draw, vocab_size) for row, draw in zip(logits, draws * 2, strict=True)]
    assert picked(bench, logits, draws * 2, vocab_size) == want


def test_pick_reports_any_logit_that_is_not_finite(bench):  # noqa: F811
    logits = np.zeros((5, 256), np.float32)
    logits[0, 3], logits[1, 255], logits[2, 0], logits[3, 0], logits[4, 9] = (
        np.nan,
        np.inf,
        -np.inf,
        -0.0,
        3e38,
    )
    assert picked(bench, logits, None, 250) == [-1, -1, -1, 0, 9]


@pytest.mark.parametrize("arch", [75, 87, 120])
def test_they_compile(arch):
    packing = PackedForm([PlainLayout((StateSpec("history", (3,)),))]).plan
    copies = move_state(1, 1, False), copy_bytes(1), find_non_finite("float32", 1, 1), packing
    for plan in (pick_plan(1, 128256, 128256), *copies):
        for kernel in plan.kernels:
            code, report = compiler.compile_kernel(kernel, arch)
            assert code and "0 bytes spill stores" in report


def test_the_workspace_goes_with_the_logits_and_not_with_tokens_on_the_host(monkeypatch):
    places = []
    monkeypatch.setattr(gpu, "empty", lambda size, dtype, like: places.append(like.device.type) or like)
    logits, tokens = torch.empty(1, 256, device="meta"), torch.empty(1, dtype=torch.int32)
    gpu.run(mock.Mock(), pick_plan(1, 256, 256), logits=logits, tokens=tokens)
    assert places == ["meta"]

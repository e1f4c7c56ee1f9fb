"""Decisions on a size, which a trace would freeze, and checks of a size, which it may leave out."""

import math
import os

import pytest
import torch

from mamba3_export import ExportError, export
from mamba3_runtime import Runtime
from tests.modules import zoo
from tests.modules.zoo import Chain

X = torch.zeros(1, 6, 8)
FROZEN = {
    "batch": ("batch > 5", lambda m, x: m.mixer(x) * (2 if x.shape[0] > 5 else 1)),
    "length": ("time > 300", lambda m, x: m.mixer(x) * (2 if x.shape[1] > 300 else 1)),
    "one frame": ("time == 1", lambda m, x: m.mixer(x) * (2 if x.size(1) == 1 else 1)),
    "both": (r"batch\*time", lambda m, x: m.mixer(x) * (2 if x.numel() > 1e6 else 1)),
    "truth of a number": ("time//300", lambda m, x: m.mixer(x) * (2 if x.shape[1] // 300 else 1)),
    "loop": ("time", lambda m, x: m.mixer(x) + sum(x for _ in range(math.ceil(x.shape[1] / 300)))),
    "len": ("batch", lambda m, x: m.mixer(x) * (2 if len(x) > 5 else 1)),
    "max of three": ("time", lambda m, x: m.mixer(x) / max(x.shape[1], 300, 2)),
    "split": ("time", lambda m, x: sum(part.sum(1) for part in m.mixer(x).split(300, 1))),
    "another layer": ("time > 300", lambda m, x: m.mixer(m.mixer(x) if x.shape[1] > 300 else x)),
}


@pytest.mark.parametrize("case", FROZEN)
def test_python_that_depends_on_a_size_is_refused(case, tmp_path):
    torch.manual_seed(0)
    condition, function = FROZEN[case]
    place = rf"test_size_guards\.py, line {function.__code__.co_firstlineno}"
    with pytest.raises(ExportError, match=rf"batch size or length \(.*{condition}.*, in .*{place}\)"):
        export(Chain(function), tmp_path / "bundle", X, whole_sequence=case != "batch")
    assert os.listdir(tmp_path) == []


def checked(m, x):
    batch, time, width = x.shape
    assert time <= 4096
    if batch > 1000 or width != 8:
        raise ValueError("too large")
    if time > 2000 and batch > 100:
        raise ValueError(f"{batch} rows of {time} frames are too many")
    if time == 0 or batch * time < 1:
        return x
    h = m.mixer(x)
    h = h + x if h.shape == x.shape else h
    return h * min(time, 300) + h[:, -280:].mean(1, keepdim=True)


def test_checks_and_arithmetic_on_sizes_are_exported(tmp_path):
    torch.manual_seed(0)
    module = Chain(checked)
    with Runtime.load(export(module, tmp_path, X, whole_sequence=True), device="cpu") as runtime:
        for time in (1, 2, 400):
            inputs = zoo.sequence(module, time)
            zoo.assert_same(runtime.open().feed(inputs), zoo.offline(module, inputs))


def nested(x):
    return torch.cond(x.shape[1] > 300, lambda y: y.sin(), lambda y: y.cos(), (x,))


def test_the_guards_of_a_nested_trace_are_let_through(tmp_path):
    torch.manual_seed(0)
    module = Chain(lambda m, x: m.mixer(nested(x)))
    with Runtime.load(export(module, tmp_path, X, whole_sequence=True), device="cpu") as runtime:
        for time in (9, 400):
            inputs = zoo.sequence(module, time)
            zoo.assert_same(runtime.open().feed(inputs), zoo.offline(module, inputs))


def caught(m, x):
    try:
        assert x.shape[1] < 1000
    except AssertionError:
        x = 2 * x
    return m.mixer(x)


def test_a_check_whose_error_is_caught_is_a_decision(tmp_path):
    with pytest.raises(ExportError, match="time < 1000"):
        export(Chain(caught), tmp_path / "bundle", X, whole_sequence=True)


def test_a_check_needs_no_source_file(tmp_path):
    exec("def function(m, x):\n assert x.shape[1] < 1000\n return m.mixer(x)", scope := {})
    export(Chain(scope["function"]), tmp_path, X, whole_sequence=True)

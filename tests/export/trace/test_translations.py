"""Operators that PyTorch exports wrongly or not at all, and its own exporters on our layer."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mamba3_export import ExportError, export
from mamba3_runtime import Runtime
from tests.modules import zoo
from tests.modules.zoo import Chain
from tests.support import error

X = torch.zeros(1, 6, 8)


def test_atan2_on_the_axes(tmp_path):
    def function(m, x):
        y, along = x[..., 0], x[..., 1]
        angles = {"angle": torch.atan2(y, along), "sign": y.arctan2(along.sign())}
        return {"h": m.mixer(x.clamp(-1, 1)), "phase": torch.complex(along, y).angle(), **angles}

    torch.manual_seed(0)
    module = Chain(function)
    pairs = list(itertools.product([0.0, -0.0, 2.0, -0.5, 1e-30, -1e30], repeat=2))
    inputs = {"x": np.tile(np.float32(pairs), 4)}
    with Runtime.load(export(module, tmp_path, X, whole_sequence=True), device="cpu") as runtime:
        got, want = runtime.open().feed(inputs), zoo.offline(module, inputs)
    for name in ("angle", "sign", "phase"):
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=1e-6)


def test_operations_that_are_wrong_at_a_few_lengths_by_default(tmp_path):
    def function(m, x):
        h, time = x.mT, x.shape[1]
        return {
            "h": m.mixer(x[:, :2])[:, -1],
            "restored": F.interpolate(h[..., ::3], size=time).mT,
            "resized": F.interpolate(h, size=50),
            "centred": F.interpolate(h[:, None], size=(3, 50), mode="nearest-exact"),
            "tripled": F.interpolate(h, scale_factor=3).mT,
            "scaled": F.interpolate(h, scale_factor=1.75).mean(-1),
            "area": F.interpolate(h, size=5, mode="area"),
            "pooled": F.max_pool1d(h, 3, 2, 1).mT,
            "ceiling": x * -(-time // 100),
            "negative": x * ((400 - time) // 100),
        }

    module = Chain(function)
    with Runtime.load(export(module, tmp_path, X, whole_sequence=True), device="cpu") as runtime:
        stream = runtime.open()
        for time in (1, 2, 45, 85, 94, 100, 101, 166, 450, 604):
            inputs = zoo.sequence(module, time)
            got = stream.feed(inputs)
            for name, want in zoo.offline(module, inputs).items():
                assert error(got[name], want) < 1e-4, (name, time)


def waveform(m, x, **options):
    spectrum = torch.view_as_complex(m.mixer(x).unflatten(2, (4, 2))).transpose(1, 2)
    return torch.istft(spectrum, 4, **options)[:, : x.shape[1]]  # two-sided, which we leave to PyTorch


CAUSES = {
    r"scale_factor=1.4 .* at 45 frames": lambda m, x: F.interpolate(m.mixer(x).mT, scale_factor=1.4).mean(-1),
    r"torch\S*\.istft depends on .* length": lambda m, x: waveform(m, x, hop_length=2, length=x.shape[1]),
    r"linspace depends on .* length": lambda m, x: m.mixer(x) * torch.linspace(0, 1, x.shape[1])[:, None],
    r"can't export .*aten\.kthvalue": lambda m, x: m.mixer(x).kthvalue(2).values,
    r"can't export .*data-dependent": lambda m, x: m.mixer(x if x.sum() < 1e9 else -x),
    r"can't run .* comes from .*self\.function": lambda m, x: waveform(m, x, hop_length=1, center=False),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_an_error_names_its_cause(cause, tmp_path):
    with pytest.raises(ExportError, match=cause) as caught:
        export(Chain(CAUSES[cause]), tmp_path / "bundle", X, whole_sequence=True)
    assert not str(caught.value).endswith(":") and "\n" not in str(caught.value)


@pytest.mark.parametrize("way", ["dynamo", "program", "torchscript"])
def test_plain_onnx_export_points_to_ours(way, tmp_path):
    module = Chain(lambda m, x: m.mixer(x)).eval()
    given = torch.export.export(module, (X,)) if way == "program" else module
    with pytest.raises(RuntimeError, match=r"use mamba3_export\.export"):
        torch.onnx.export(given, (X,), tmp_path / "model.onnx", dynamo=way != "torchscript")
    assert not any(tmp_path.iterdir())


@torch.no_grad()
def test_a_torchscript_trace_holds_for_other_lengths():
    layer, x = zoo.layer().eval(), torch.randn(2, 150, 8)
    assert error(torch.jit.trace(layer, torch.randn(1, 6, 8))(x), layer(x)) < 1e-6

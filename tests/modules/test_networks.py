"""Networks export as they are: at fixed shapes, with casts, and with directions stacked in the batch."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mamba3_export import ExportError, build, export, load_weights, save_weights, verify
from mamba3_runtime import Runtime
from mamba3_runtime.backends.pytorch.stored import stored_weights
from mamba3_runtime.bundle.engines import GRAPH, Limits, input_shapes
from mamba3_runtime.bundle.folder import Bundle
from tests import standin
from tests.modules import networks
from tests.modules.causal import Net, offline
from tests.modules.networks import CASES
from tests.modules.zoo import Chain
from tests.support import ROOT, error

QUICK = "vision", "control"


def assert_gives_its_own_results(runtime, name):
    module, inputs = networks.make(name), networks.example(name, 3)
    with torch.no_grad():
        want = module(**inputs)
    want = vars(want) if isinstance(want, SimpleNamespace) else {"output": want}
    calls = {runtime.open(): {key: x[row].numpy() for key, x in inputs.items()} for row in range(3)}
    results = runtime.feed(calls, last_only=runtime.manifest.fixed_shapes)  # which cuts no fixed output
    for spec in runtime.outputs:
        got = np.stack([results[stream][spec.name] for stream in calls])
        assert got.shape == want[spec.name].shape
        assert error(got, want[spec.name].float().numpy()) < CASES[name].bound
    assert [spec.name for spec in runtime.outputs] == [key for key, x in want.items() if x is not None]


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.large) for x in CASES]
)
def test_a_bundle(name):
    with Runtime.load(networks.bundle(name), device="cpu") as runtime:
        assert_gives_its_own_results(runtime, name)
    assert {verdict.status for verdict in verify(networks.bundle(name))} <= {"passed", "skipped"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_a_live_module(name, device):
    module = networks.make(name).to(device)
    with Runtime.from_module(module, networks.example(name), **CASES[name].options) as runtime:
        assert_gives_its_own_results(runtime, name)


@pytest.mark.parametrize("shape", [(4, 12, 14), (2, 12, 14), (0, 12, 14), (3, 12, 16), (12, 14), ()])
def test_another_shape_is_refused_by_name(shape):
    refusal = pytest.raises(ValueError, match=r"input 'image' must have shape \[3, 12, 14\]")
    with Runtime.load(networks.bundle("vision"), device="cpu") as runtime, refusal:
        runtime.open().feed(np.zeros(shape))


def test_an_engines_profiles_hold_the_fixed_shape():
    manifest = Bundle(networks.bundle("vision")).manifest
    sizes = [size for profile in Limits(prefill_tokens=2).profiles(manifest).values() for size in profile]
    assert {size.time for size in sizes} == {3}
    assert {input_shapes(manifest, GRAPH, size)["image"][1:] for size in sizes} == {(3, 12, 14)}


@pytest.mark.large
@pytest.mark.parametrize("name", ["vision", "vibration", "table", "activity"])
def test_an_engine(name, tmp_path, monkeypatch):
    path = shutil.copytree(networks.bundle(name), tmp_path / name)
    standin.install(monkeypatch, "twin", "tensorrt_rtx")
    build(path, max_batch=3, prefill_batch=2, prefill_tokens=80, rtx=True, timing_cache=tmp_path / "timings")
    with Runtime.load(path, "tensorrt", 3) as runtime:
        assert_gives_its_own_results(runtime, name)


@pytest.mark.large
@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx-cu13")
@pytest.mark.parametrize("name", ["vision", "activity"])
def test_the_real_builder(name, tmp_path):
    script = ROOT / "tests/export/tensorrt/with_rtx.py"
    printed = subprocess.check_output([sys.executable, script, "standard", tmp_path, networks.bundle(name)])
    assert b"passed" in printed


def tagged(m, x):
    h, last = m.gru(m.mixer(x + m.positions[: x.shape[1]]))
    start = m.start.expand(2, x.shape[0], 4).contiguous()
    y, (hidden, cell) = m.lstm(h.transpose(0, 1), (start, -start))
    y = m.rnn(y)[0].transpose(0, 1)
    return y, (y * y.softmax(1)).sum(1), torch.cat([last, hidden, cell]).transpose(0, 1)


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [("f32", 1e-4), *(pytest.param(x, 3e-2, marks=pytest.mark.large) for x in ("f16", "bf16"))],
)
def test_recurrent_layers_and_a_table_of_positions_on_whole_sequences(dtype, bound, tmp_path):
    torch.manual_seed(0)
    layers = {
        "gru": nn.GRU(8, 4, 2, batch_first=True, bidirectional=True),
        "lstm": nn.LSTM(8, 4, bias=False, bidirectional=True),
        "rnn": nn.RNN(8, 8),
    }
    module = Net(tagged, (-1, 8), positions=torch.randn(512, 8), start=torch.randn(2, 1, 4), **layers).eval()
    bundle = export(module, tmp_path / "bundle", module.example(1, 16), whole_sequence=True, dtype=dtype)
    with Runtime.load(bundle, device="cpu") as runtime:
        for time in (1, 37, 512):
            got = runtime.open().feed({"x": (x := module.example(1, time)[0].numpy())})
            assert all(error(got[name], want) < bound for name, want in offline(module, x).items())
        with pytest.raises(RuntimeError, match=r"failed on input 'x' of 513 frames: .*512"):
            runtime.open().feed(np.ones((513, 8)))


def test_float32_around_a_narrow_layer_is_not_rounded():
    weights, module = stored_weights(Bundle(networks.bundle("control"))), networks.make("control")
    assert weights["mixer.in_proj.weight"].dtype == torch.bfloat16
    assert weights["head.weight"].equal(module.head.weight)


@pytest.mark.parametrize("name", ["vision", "control"])
def test_new_weights(name, tmp_path):
    load_weights(module := CASES[name].make(), networks.bundle(name))
    with Runtime.load(save_weights(module, networks.bundle(name), tmp_path / "new"), device="cpu") as runtime:
        assert_gives_its_own_results(runtime, name)


@pytest.mark.parametrize("name", ["vision", "forecast"])
def test_fixed_shapes_are_suggested(name, tmp_path):
    with pytest.raises(ExportError, match="fixed_shapes=True"):
        export(networks.make(name), tmp_path / "bundle", networks.example(name), whole_sequence=True)


def test_a_loop_over_step_is_told_what_to_write(tmp_path):
    def function(m, x):
        cache = m.mixer.allocate_inference_cache(x.shape[0], x.shape[1])
        return torch.stack([m.mixer.step(frame, *cache)[0] for frame in x.unbind(1)], 1)

    with pytest.raises(ExportError, match=r"loop over `step`, write `y = layer\(x\)`"):
        export(Chain(function), tmp_path / "bundle", torch.randn(1, 6, 8))


def test_a_bfloat16_tensor_is_fed_like_any_other_float():
    x = torch.randn(4, 5).bfloat16()
    with Runtime.load(networks.bundle("control"), device="cpu") as runtime:
        got, want = (runtime.open().feed({"observation": y})["action"] for y in (x, x.float()))
    assert np.array_equal(got, want)


@pytest.mark.parametrize("kind", [torch.BFloat16Tensor, "torch.BFloat16Tensor"])
def test_a_cast_to_a_tensor_type_is_left_out(kind):
    module = Chain(lambda m, x: m.mixer(x.type(kind)).float()).bfloat16()
    with Runtime.from_module(module, x := torch.randn(1, 6, 8)) as runtime, torch.no_grad():
        assert error(runtime.open().feed(x[0]), module(x)[0]) < 3e-2


def test_a_squeezed_batch_is_named():
    module = Chain(lambda m, x: m.mixer(x).mean((1, 2)).squeeze())
    with pytest.raises(ValueError, match=r"batch of 1 it is \(\).*squeeze"):
        Runtime.from_module(module, torch.randn(2, 6, 8), fixed_shapes=True)


def test_a_misspelt_input_in_time_axis_is_named():
    module = Chain(lambda m, x: m.mixer(m.front(x).mT), front=torch.nn.Conv1d(3, 8, 1))
    with pytest.raises(ValueError, match=r"time_axis names none of the inputs, \['x'\]"):
        Runtime.from_module(module, torch.randn(1, 3, 6), time_axis={"X": 2})

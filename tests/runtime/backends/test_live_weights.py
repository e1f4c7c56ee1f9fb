"""A live module's calls and snapshots follow its weights, however they were changed."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from mamba3_model import Mamba3, Mamba3Config, Mamba3LM
from mamba3_model.ops import gpu
from mamba3_runtime import Runtime, Scheduler, SnapshotError
from mamba3_runtime.bundle.manifest import WEIGHTS, read_manifest
from tests.kernels import bench  # noqa: F401
from tests.runtime.targets import FORMAT_V1, TEXT_BUNDLE
from tests.support import error


def language_model():
    config = Mamba3Config.from_dict(read_manifest(TEXT_BUNDLE).config)
    return Mamba3LM.from_weights(
        config, {name: x.clone() for name, x in load_file(TEXT_BUNDLE / WEIGHTS).items()}
    )


def small_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), Mamba3(8, d_state=16, headdim=8, a_activation="heavy_tail"))


def training_step(layer):
    layer.D.grad = torch.ones_like(layer.D)
    torch.optim.SGD([layer.D], 0.1).step()


def swap_two_values(layer):
    values = layer.in_proj.weight.data.view(-1)
    values[:2] = values[:2].flip(0)


CHANGES = {
    "step": training_step,
    "data": lambda layer: layer.dt_bias.data.add_(1),  # which, like a raw kernel, bumps no version counter
    "swap": swap_two_values,
    "parameter": lambda layer: setattr(layer, "D", nn.Parameter(layer.D + 1)),
    "submodule": lambda layer: setattr(layer, "out_proj", nn.Linear(16, 8, False, layer.D.device)),
    "setting": lambda layer: setattr(layer, "A_floor", 2.0),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_calls_and_snapshots_follow_each_kind_of_change(device):
    module, x = small_module().to(device), torch.randn(1, 4, 3, generator=torch.Generator().manual_seed(0))
    runtime = Runtime.from_module(module, x)
    stream = runtime.open()
    stream.feed(x[0])
    for name, change in CHANGES.items():
        before = stream.snapshot()
        change(module[1])
        with pytest.raises(SnapshotError, match="other weights"):
            runtime.restore(before)
        assert Runtime.from_module(module, x).restore(stream.snapshot()).length == 4, name
        with torch.no_grad():
            assert error(runtime.open().feed(x[0]), module(x.to(device))[0]) < 1e-4, name


def test_a_language_model_shares_snapshots_with_its_export_until_it_is_trained():
    model = language_model()
    stream = Runtime.from_module(model).restore((FORMAT_V1 / "snapshot.bin").read_bytes())
    exported = Runtime.load(TEXT_BUNDLE, device="cpu")
    assert exported.restore(stream.snapshot()).length == 5
    training_step(model.backbone.layers[0].mixer)
    with pytest.raises(SnapshotError, match="other weights"):
        exported.restore(stream.snapshot())
    assert Runtime.from_module(model).restore(stream.snapshot()).length == 5


def test_a_language_model_on_the_kernels_follows_training(bench):  # noqa: F811
    model, ids = language_model().to(bench.torch_device), [1, 2, 3]
    runtime = Runtime.from_module(model, max_streams=1)
    for name in ("step", "data", "parameter", None):
        with runtime.open() as stream, torch.no_grad():
            want = model(torch.tensor([ids], device=bench.torch_device)).logits[0]
            assert error(stream.feed(ids[:2]), want[:2]) < 1e-4
            assert error(stream.feed(ids[2:]), want[2:]) < 1e-4
        if name:
            CHANGES[name](model.backbone.layers[0].mixer)


def test_a_layer_with_another_size_of_state_is_refused():
    module, x = small_module(), torch.ones(1, 4, 3)
    stream = Runtime.from_module(module, x).open()
    module[1] = Mamba3(8, d_state=32, headdim=8, a_activation="heavy_tail")
    with pytest.raises(ValueError, match="layer '1' now has a state of another size"):
        stream.feed(x[0])


def test_a_parked_session_outlives_a_training_step():
    model = language_model()
    with Scheduler(Runtime.from_module(model, max_streams=1)) as scheduler:
        first, second = scheduler.open(), scheduler.open()
        first.feed([1, 2]).result()
        second.feed([3]).result()
        assert scheduler.stats().parked == 1
        training_step(model.backbone.layers[0].mixer)
        assert Runtime.from_module(model).restore(first.snapshot().result()).length == 2
        assert first.feed([4]).result().shape == (1, 256)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.extras = small_module(), nn.Sequential()
        self.gain, self.offset = 1.0, torch.zeros(8)

    def forward(self, x):
        self.last = self.extras(self.inner(x)) * self.gain + self.offset
        return self.last


def test_graphs_follow_attributes_hooks_and_containers(bench):  # noqa: F811
    module, x = Scaled().to(bench.torch_device), torch.ones(1, 1, 3)
    module.offset = module.offset.to(bench.torch_device)
    runtime = Runtime.from_module(module, torch.randn(1, 4, 3))
    recordings = runtime._backend._recordings
    for change in (
        lambda: setattr(module, "gain", 2.0),
        lambda: setattr(module, "offset", module.offset + 1),
        lambda: setattr(module.offset, "data", module.offset + 1),
        lambda: module.extras.append(nn.Linear(8, 8, device=bench.torch_device)),
        lambda: setattr(module.extras[0].weight, "data", module.extras[0].weight.data.T),
        lambda: setattr(module.offset, "data", module.offset[:1]),
        lambda: module.extras.append(nn.Tanh()),
        lambda: module.inner.register_forward_hook(lambda _, given, output: -output),
        lambda: module.train(False),
    ):
        runtime.open().feed(x[0])
        (before,) = recordings.values()
        runtime.open().feed(x[0])
        assert next(iter(recordings.values())) is before  # what forward itself sets is no change
        result = change()
        got = runtime.open().feed(x[0])
        assert (next(iter(recordings.values())) is before) == (result is module)
        with torch.no_grad():
            assert error(got, copy.deepcopy(module)(x.to(bench.torch_device))[0]) < 1e-4


def test_a_single_frame_runs_on_our_overlapping_kernels(bench, monkeypatch):  # noqa: F811
    module, launched, real = small_module().to(bench.torch_device), [], gpu.run
    x = torch.randn(1, 4, 3, device=bench.torch_device)
    stream = Runtime.from_module(module, x).open()
    monkeypatch.setattr(
        gpu, "run", lambda at, plan, **x: launched.extend(plan.launches) or real(at, plan, **x)
    )
    got = [torch.tensor(stream.feed(frame.cpu().numpy())) for frame in x[0].split(1)]
    names = [(launch.kernel.name, launch.overlap) for launch in launched[-4:-1]]
    assert names == [("matvec", False), ("step", True), ("matvec", True)]
    with torch.no_grad():
        assert error(torch.cat(got), module(x)[0]) < 1e-4


def test_a_call_that_a_changed_module_refuses_costs_no_state(bench):  # noqa: F811
    module, model = small_module().to(bench.torch_device), language_model().to(bench.torch_device)
    frames = Runtime.from_module(module, torch.ones(1, 4, 3)).open()
    tokens = Runtime.from_module(model, max_streams=1).open()
    layer, module[1] = module[1], Mamba3(8, d_state=32, headdim=8, a_activation="heavy_tail")
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    for stream, given, message in ((frames, torch.ones(1, 3), "another size"), (tokens, [1], "has a hook")):
        with pytest.raises(ValueError, match=message):
            stream.feed(given)
    module[1] = copy.deepcopy(layer).to("meta")
    with pytest.raises(ValueError, match="is now on meta"):
        frames.feed(torch.ones(1, 3))
    module[1] = layer
    hook.remove()
    frames.feed(torch.ones(1, 3))
    tokens.feed([1])
    assert frames.length == tokens.length == 1

"""What is particular to `Runtime.from_module`."""

import numpy as np
import pytest
import torch

from mamba3_model import Mamba3, Mamba3LM
from mamba3_runtime import Runtime, SnapshotError
from tests.kernels import bench  # noqa: F401
from tests.modules import zoo
from tests.modules.zoo import assert_same, frames, offline, sequence
from tests.support import GOLDEN, LOGITS_BOUND, error, expected

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_snapshots_pass_between_a_module_and_its_bundle():
    module = zoo.make("banded")
    inputs, stream = sequence(module, 9), Runtime.from_module(module, module.example(1, 2)).open()
    stream.feed(frames(inputs, 0, 5))
    assert all(part.training for part in module.modules())
    restored = Runtime.load(zoo.bundle("banded"), device="cpu").restore(stream.snapshot())
    assert_same(restored.feed(frames(inputs, 5)), offline(module, inputs))
    before = stream.snapshot()
    module.along.D.data += 1
    with pytest.raises(SnapshotError, match="other weights"):
        Runtime.from_module(module, module.example(1, 2)).restore(before)


def test_changed_weights_are_used_at_once(bench):  # noqa: F811
    module, live = zoo.make("interleaved"), zoo.make("interleaved").to(bench.torch_device)
    inputs, stream = sequence(module, 2), Runtime.from_module(live, module.example(1, 2)).open()
    for change in (lambda p: None, lambda p: p.data.mul_(2), lambda p: setattr(p, "data", p.data + 1)):
        for own in (module, live):
            change(own.mixer.D)
        stream.reset()
        assert_same(stream.feed(inputs), offline(module, inputs))


def test_weights_changed_in_mid_stream_leave_the_past_alone(bench):  # noqa: F811
    torch.manual_seed(0)
    layer = zoo.layer(is_mimo=True, mimo_rank=2).to(bench.torch_device)
    x = torch.randn(1, 5, 8, device=bench.torch_device)
    stream, state = Runtime.from_module(layer, x).open(), None
    for frame in x.split(1, 1):
        layer.mimo_x.data *= 1.5
        with torch.no_grad():
            want, state = layer.stream(frame, state)
        assert error(stream.feed(frame[0].cpu().numpy()), want[0]) < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.mixer(x if x.sum() < 1e9 else -x),
        lambda m, x: m.mixer(x * torch.tensor([2.0], device=x.device)),
        lambda m, x: m.mixer(x.index_put((x > 0.5,), x[x > 0.5].sqrt())),
    ],
    ids=["branch", "upload", "mask"],
)
def test_a_forward_that_a_graph_could_not_replay_runs_without_one(bench, function):  # noqa: F811
    module = zoo.Chain(function)
    inputs = sequence(module, 2)
    want = offline(module, inputs)
    runtime = Runtime.from_module(module.to(bench.torch_device), module.example(1, 2))
    stream = runtime.open()
    stream.feed(frames(inputs, 0, 1))
    assert_same(stream.feed(frames(inputs, 1)), want)
    assert not runtime._backend._recordings


@pytest.mark.parametrize("device", DEVICES)
def test_a_bare_layer_in_half_precision(device):
    torch.manual_seed(0)
    layer, x = zoo.layer(64, d_state=64, headdim=64).bfloat16(), torch.randn(1, 9, 64).bfloat16()
    with torch.no_grad():
        want = layer.float()(x.float())[0]
    stream = Runtime.from_module(layer.to(device, torch.bfloat16), x.to(device)).open()
    got = [stream.feed(piece.to(device)) for piece in x[0].float().split([1, 7, 1])]
    assert error(np.concatenate(got), want) < LOGITS_BOUND["bf16"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_language_model(device):
    tensors, form = expected("siso-groups-norm")
    ids, want = tensors["input_ids"][0], tensors["logits"][0]
    model = Mamba3LM.from_pretrained(GOLDEN / "siso-groups-norm", a_activation=form).to(device)
    for example in (None, torch.tensor(ids)[None, :4]):  # as itself, and as any other module
        stream = Runtime.from_module(model, example, 2).open()
        assert error(np.concatenate([stream.feed(ids[:-1]), stream.feed(ids[-1:])]), want) < 1e-4


def test_a_forward_that_writes_to_its_weights_or_its_input(bench):  # noqa: F811
    def function(m, x):
        m.mixer.D.data.clamp_(max=0.5)
        return m.mixer(x.mul_(2))

    module = zoo.Chain(function).to(bench.torch_device)
    stream, x = Runtime.from_module(module, module.example(1, 2)).open(), np.ones((1, 8), np.float32)
    module.mixer.D.data.fill_(0.5)
    clamped = stream.feed(x)
    module.mixer.D.data.fill_(9)
    stream.reset()
    assert np.array_equal(stream.feed(x), clamped) and (x == 1).all()


def test_single_frames_of_layers_with_mixed_types_and_unaligned_parameters(bench):  # noqa: F811
    torch.manual_seed(0)
    layers = [zoo.layer(12, dtype=torch.float16) for _ in range(2)]  # three heads, and float32 biases
    module, x = torch.nn.Sequential(*layers).to(bench.torch_device), torch.randn(1, 3, 12).half()
    for parameter in (layers[0].B_norm.weight, layers[1].C_norm.weight, layers[1].D):
        parameter.data.uniform_(0.5, 2)
    stream = Runtime.from_module(module, x).open()
    got = np.concatenate([stream.feed(frame.numpy()) for frame in x[0].split(1)])
    with torch.no_grad():
        assert error(got, module(x.to(bench.torch_device))[0].float()) < 1e-2


@pytest.mark.parametrize("own, example", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_an_example_of_another_dtype_than_the_weights_is_named_as_the_cause(bench, own, example):  # noqa: F811
    layer = Mamba3(8, d_state=8, headdim=8, dtype=own)  # whose scan parameters stay float32
    module = torch.nn.Sequential(torch.nn.Linear(4, 8, dtype=own), layer).to(bench.torch_device)
    stream = Runtime.from_module(module, torch.randn(1, 3, 4, dtype=example)).open()
    with pytest.raises(RuntimeError, match=f"example_inputs has 'input' as {example}, .* weights are {own}"):
        stream.feed(np.ones((2, 4), np.float32))

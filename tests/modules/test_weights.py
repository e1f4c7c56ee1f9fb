"""A module's weights, from its bundle into its class and back."""

import pytest
import torch

from mamba3_export import ExportError, load_weights, save_weights
from mamba3_finetune import Schedule, Trainer, evaluate
from mamba3_runtime import Runtime
from mamba3_runtime.backends.pytorch.stored import stored_weights
from mamba3_runtime.bundle.folder import Bundle
from tests.modules import networks, zoo


@pytest.mark.parametrize("name", ["policy", "convolved"])
def test_a_module_is_trained_from_its_bundle_and_written_back_without_tracing(tmp_path, monkeypatch, name):
    bundle, module = zoo.bundle(name), zoo.MAKERS[name]()
    monkeypatch.setattr("mamba3_export.exporter.trace", lambda source: pytest.fail("the module was traced"))
    load_weights(module, bundle)
    inputs = zoo.sequence(module, 9)
    before = zoo.offline(module, inputs)
    zoo.assert_same(before, zoo.offline(zoo.make(name), inputs), 1e-6)

    def loss(module, _):
        return sum(p.square().sum() for p in module.parameters())

    Trainer(module, loss, Schedule(1, 0.05)).step(())
    with (
        Runtime.load(save_weights(module, bundle, tmp_path), device="cpu") as runtime,
        runtime.open() as stream,
    ):
        zoo.assert_same(got := stream.feed(inputs), zoo.offline(module, inputs))
    with pytest.raises(AssertionError):
        zoo.assert_same(got, before)


def test_a_module_of_mixed_widths_is_trained_in_float32_and_written_back(tmp_path):
    bundle, module = networks.bundle("control"), networks.Control(torch.float32)
    load_weights(module, bundle)
    module.head.weight.data *= 1.001
    stored = stored_weights(Bundle(save_weights(module, bundle, tmp_path)))
    assert torch.equal(stored["head.weight"], module.head.weight)
    assert stored["mixer.in_proj.weight"].dtype == torch.bfloat16


def test_another_class_or_setting_is_refused_in_both_directions(tmp_path):
    bundle, module = zoo.bundle("policy"), zoo.MAKERS["policy"]()
    with pytest.raises(ValueError, match="absent in"):
        load_weights(zoo.make("convolved"), bundle)
    linear = next(m for m in module.modules() if isinstance(m, torch.nn.Linear))
    linear.register_forward_hook(lambda _, args, out: out * 1.1)
    before = linear.weight.detach().clone()
    with pytest.raises(ValueError, match="its code or settings differ"):
        load_weights(module, bundle)
    assert torch.equal(linear.weight, before)
    with pytest.raises(ExportError, match="export without reusing graphs"):
        save_weights(module, bundle, tmp_path / "new")
    with pytest.raises(ValueError, match="load_weights"):
        evaluate(bundle, __file__)

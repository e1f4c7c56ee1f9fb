"""What PyTorch's tools expect of a module: hooks, sharding, late initialisation and pickling."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from mamba3_model import Mamba3, Mamba3Config, Mamba3LM
from tests.support import ROOT, error

IDS = torch.arange(12).view(2, 6)
LAYER = {"d_state": 8, "headdim": 8, "is_mimo": True, "is_outproj_norm": True, "dt_max": 0.5}


def small(device=None, **options):
    torch.manual_seed(0)
    return Mamba3LM(Mamba3Config(16, 2, 32, 16, LAYER, **options), device)


def gradients(model):
    torch.manual_seed(1)
    return torch.autograd.grad(model(IDS).logits.square().sum(), list(model.parameters()))


def test_the_declared_state_is_what_a_call_returns():
    layer = Mamba3(16, **LAYER)
    _, state = layer(torch.randn(3, 2, 16), return_state=True)
    found = [(name, part.shape, part.dtype) for name, part in state._asdict().items()]
    assert found == [(x.name, (3, *x.shape), {"f32": torch.float32}[x.dtype]) for x in layer.state_spec]


def test_hooks_on_mixers_run_and_can_change_the_result():
    model, seen = small(), []
    want = model(IDS).logits
    for block in model.backbone.layers:
        block.mixer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    assert torch.equal(model(IDS).logits, want) and seen == [(2, 6, 16)] * 2
    block.mixer.register_forward_hook(lambda _, args, out: (0 * out[0], out[1]))
    assert error(model(IDS).logits, want) > 1e-2


def test_checkpointing_keeps_the_gradients_also_with_dropout():
    model, calls = small(), []
    block = model.backbone.layers[0]
    block.mlp = nn.Sequential(nn.Dropout(), block.mlp)
    block.register_forward_pre_hook(lambda *_: calls.append(1))
    want = gradients(model)
    model.backbone.checkpointing = True
    assert all(map(torch.equal, gradients(model), want)) and len(calls) == 3


@pytest.mark.parametrize(
    "build",
    [
        lambda device: Mamba3(16, **LAYER, projection_bias=True, device=device),
        small,
        lambda device: small(device, tie_embeddings=False, rms_norm=False),
    ],
    ids=["layer", "tied", "untied"],
)
def test_a_module_built_on_the_meta_device_is_initialised_as_the_constructor_does(build):
    late = build("meta").to_empty(device="cpu")
    for parameter in late.parameters():
        nn.init.constant_(parameter, torch.nan)
    torch.manual_seed(0)
    late.reset_parameters()
    torch.manual_seed(0)
    for (name, got), want in zip(late.named_parameters(), build("cpu").parameters(), strict=True):
        assert torch.equal(got, want) and vars(got) == vars(want), name


def sharded_rank(rank, store):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    plain = small()
    model, late = copy.deepcopy(plain), small("meta")
    for each in (model, late):
        for block in each.backbone.layers:
            fully_shard(block.mixer, mesh=mesh)
        fully_shard(each, mesh=mesh)
    model(IDS[rank : rank + 1]).logits.square().sum().backward()
    for got, want in zip(model.parameters(), gradients(plain), strict=True):
        assert error(2 * got.grad.full_tensor(), want) < 1e-4
    late.to_empty(device="cpu").reset_parameters()
    assert late.lm_head.weight is late.backbone.embedding.weight
    assert (late.backbone.layers[0].mixer.mimo_x.full_tensor() == 0.25).all()
    assert late(IDS).logits.isfinite().all()
    dist.destroy_process_group()


def test_mixers_can_be_sharded_over_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(sharded_rank, (tmp_path / "store",), nprocs=2)


def test_modules_that_the_first_release_pickled_whole():
    saved = torch.load(ROOT / "tests/data/format-v1/modules.pt", weights_only=False)
    for model, want in saved["language"]:
        got = model(saved["ids"])
        assert error(got.logits, want.logits) < 1e-5 and error(got.state[0].ssm, want.state[0].ssm) < 1e-5
        assert model.tokenizer_files.under(model.config) == {}
        model.reset_parameters()
    for module, want in saved["features"]:
        assert error(module(saved["x"]), want) < 1e-5

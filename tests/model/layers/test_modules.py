import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mamba3_model import Mamba3, Mamba3Config, Mamba3LM
from tests.model.helpers import golden
from tests.support import error


@pytest.fixture(scope="module")
def model():
    return golden("mimo-norm")[0].requires_grad_(False)


@pytest.fixture
def layer(model):
    return model.backbone.layers[0].mixer


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("d_model", "n_layer", "d_intermediate", "is_mimo", "count"),
    [
        (768, 12, 1536, False, 186_849_600),
        (768, 12, 1264, True, 187_291_968),
        (2048, 24, 4096, False, 1_494_723_584),
        (2048, 24, 3824, True, 1_497_082_880),
    ],
)
def test_official_sizes(d_model, n_layer, d_intermediate, is_mimo, count):
    config = Mamba3Config(d_model, n_layer, 128256, d_intermediate, {"is_mimo": is_mimo, "mimo_rank": 4})
    assert sum(p.numel() for p in Mamba3LM(config, device="meta").parameters()) == count


def test_initial_values():
    model = Mamba3LM(Mamba3Config(128, 4, 256, 128, {"is_mimo": True, "d_state": 8}), dtype=torch.bfloat16)
    mixer = model.backbone.layers[0].mixer
    dt = F.softplus(mixer.dt_bias)
    assert 0.001 <= dt.min() < dt.max() <= 0.1
    for name, value in {
        "B_bias": 1,
        "C_bias": 1,
        "D": 1,
        "mimo_x": 0.25,
        "mimo_z": 1,
        "mimo_o": 0.25,
    }.items():
        assert getattr(mixer, name).dtype == torch.float32
        assert (getattr(mixer, name) == value).all()
    assert mixer.out_proj.weight.max().item() == pytest.approx(1 / math.sqrt(256 * 4), rel=0.01)
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.03)


def test_constructor_refuses_a_misspelling_and_absorbs_the_rest(caplog):
    with pytest.raises(ValueError, match="did you mean 'a_activation'"):
        Mamba3(32, a_activaton="softplus")
    assert Mamba3(32, d_conv=4).shape == Mamba3(32).shape
    assert "d_conv" in caplog.text


def test_seq_idx_and_cu_seqlens_separate_sequences(layer):
    u = torch.randn(2, 6, 64)
    want = torch.cat([layer(u[:1, :2]), layer(u[:1, 2:]), layer(u[1:])], 1)
    assert error(layer(u.view(1, 12, 64), cu_seqlens=torch.tensor([0, 2, 6, 12])), want) < 1e-5
    assert error(layer(u, torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])), want.view(2, 6, 64)) < 1e-5


def test_inference_params_carry_state(layer):
    u = torch.randn(2, 6, 64)
    cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
    head = layer(u[:, :5], inference_params=cache)
    cache.seqlen_offset = 5
    assert error(torch.cat([head, layer(u[:, 5:], inference_params=cache)], 1), layer(u)) < 1e-5


def test_nan_padding_reaches_no_gradient():
    layer, u = Mamba3(32, d_state=8), torch.randn(2, 4, 32)
    u[1, 2:] = math.nan
    layer.stream(u, lengths=torch.tensor([4, 2]))[0].sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


IDS = torch.zeros(2, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": IDS + 250}, "input_ids holds 250, outside the range 0 to 249"),
        ({"input_ids": IDS - 1}, "input_ids holds -1"),
        ({"input_ids": IDS.float()}, "input_ids must be an int32 or int64 tensor"),
        ({"input_ids": IDS[0]}, r"input_ids must have shape \(batch, time\)"),
        ({"lengths": torch.tensor([5, 1])}, "lengths holds 5"),
        ({"lengths": torch.tensor([1])}, "lengths must have shape"),
        ({"positions": torch.tensor([[0], [4]])}, "positions holds 4"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "batch of 1"),
        ({"input_ids": IDS[:1], "cu_seqlens": torch.tensor([0, 3, 2, 4])}, "cu_seqlens must run from 0"),
        ({"state": []}, "the state has 0 layers"),
    ],
)
def test_bad_calls(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": IDS, **arguments})


def test_state_of_another_batch_is_not_broadcast(model):
    with pytest.raises(ValueError, match=r"state\.angle must have shape \(2, "):
        model(IDS, model(IDS[:1]).state)

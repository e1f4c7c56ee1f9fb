import math

import pytest
import torch
from torch import nn

from mamba3_finetune import GradientClipper, LossScaler, Region, add_lora, dt_region
from tests.finetune.helpers import gradients, small_model


def holder(sizes, device="cpu", spread=0.0):
    """A module with random gradients, whose magnitudes range over `spread` powers of e."""
    torch.manual_seed(1)
    module = nn.ParameterList(torch.zeros(size, device=device) for size in sizes)
    for p in module:
        p.grad = (torch.randn(p.shape) * (spread * torch.rand(p.shape)).exp()).to(device)
    return module


@pytest.mark.parametrize("sizes", [[(9, 3), ()], [(700, 33), (5,), (1023,)], [(1100, 1001), (77,)]])
def test_the_kernels_give_the_cpus_bits(kernels, sizes):
    def clip(device):
        module = holder(sizes, device, spread=12)
        regions = {"odd": Region([("0", slice(1, 8)), "1"], 0.3)}
        clipper = GradientClipper(module, 0.7, regions)
        norm = clipper.clip(LossScaler(initial_scale=3.0))
        return norm.item(), clipper.region_norms["odd"].item(), gradients(module)

    exact = math.sqrt(math.fsum(gradients(holder(sizes, spread=12)).double().square().tolist())) / 3
    want = clip("cpu")
    got = clip(kernels())
    assert got[:2] == want[:2] and torch.equal(got[2], want[2])
    assert got[0] == pytest.approx(exact, rel=1e-14)


@pytest.mark.parametrize("max_norm", [0.5, 1e3, None])
def test_it_clips_as_torch_does_and_a_coefficient_of_one_changes_no_bit(anywhere, max_norm):
    ours, theirs = holder([(50, 7), (3,)], anywhere), holder([(50, 7), (3,)])
    ours[1].grad[:2] = theirs[1].grad[:2] = torch.tensor([-0.0, 1e-42])
    before = gradients(ours)
    norm = GradientClipper(ours, max_norm).clip()
    want = nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or math.inf)
    assert norm.item() == pytest.approx(want.item(), rel=1e-6)
    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=1e-6, atol=1e-12)
    assert torch.equal(gradients(ours).view(torch.int32), before.view(torch.int32)) == (max_norm != 0.5)


@pytest.mark.parametrize(("value", "overflow"), [(3e38, 0), (math.inf, 1), (math.nan, 1)])
def test_only_non_finite_values_overflow_and_they_stay_where_they_are(anywhere, value, overflow):
    module = holder([(2000,), (3,)], anywhere)
    module[1].grad[:] = value
    clipper = GradientClipper(module, 1e3, {"all": Region(["0", "1"], 1e4)})
    assert clipper.clip().isfinite().item() != overflow
    assert clipper.overflow.item() == overflow
    assert module[0].grad.isfinite().all()


@pytest.mark.parametrize("lora", [False, True])
def test_the_dt_region_is_clipped_first_and_alone(lora):
    model = small_model()
    if lora:
        add_lora(model, 2)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for p in trained.values():
        p.grad = torch.ones_like(p)
    clipper = GradientClipper(model, None, {"dt": dt_region(model, 0.5)})
    count = 2 * 4 * (2 if lora else 16 + 1)
    assert clipper.clip().item() == math.sqrt(len(gradients(model)))
    assert clipper.region_norms["dt"].item() == math.sqrt(count)
    clipped = gradients(model)[gradients(model) != 1]
    assert len(clipped) == count and clipped.norm().item() == pytest.approx(0.5)
    projection = trained[f"backbone.layers.1.mixer.in_proj.{'lora_B.' if lora else ''}weight"]
    assert (projection.grad.split(model.config.layer_shape.splits)[4] < 1).all()


def test_a_gradient_that_was_dropped_does_not_count():
    module = holder([(4,), (4,)])
    clipper = GradientClipper(module, None)
    clipper.clip()
    module[0].grad, module[1].grad = None, torch.ones(4)
    assert clipper.clip().item() == 2 and module[0].grad is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": 0}, "max_norm must be above 0"),
        ({"max_norm": math.nan}, "max_norm"),
        ({"regions": {"r": Region(["2"], 1)}}, "'2', which is not a trained parameter"),
        ({"regions": {"r": Region([("0", slice(2, 9))], 1)}}, "not a run of the 4 rows"),
        ({"regions": {"r": Region(["0", ("0", slice(1, 2))], 1)}}, "twice"),
        ({"regions": {"r": Region([], 1)}}, "holds no trained parameter"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        GradientClipper(holder([(4, 2)]), **options)


def test_it_asks_for_float32_weights_with_names():
    with pytest.raises(ValueError, match=r"weight is torch\.float16"):
        GradientClipper(nn.Linear(2, 2).half())
    with pytest.raises(ValueError, match="named_parameters"):
        GradientClipper(nn.Linear(2, 2).parameters())

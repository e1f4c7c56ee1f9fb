import copy
import math
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mamba3_finetune import Batch, LossScaler, Schedule, Trainer, add_lora, dt_region, fit
from mamba3_finetune.language import blocks
from mamba3_finetune.optim.adamw import decays
from mamba3_finetune.optim.gradients import GradientSlot, gradient_slot
from mamba3_model.ops.reference import scan_chunked
from tests.finetune.helpers import digest, gradients, lm_trainer, small_model, text_batch, weights
from tests.support import error


def regression(device="cpu", schedule=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 50), nn.LayerNorm(50), nn.Linear(50, 1)).to(device)
    return Trainer(model, squared, schedule or Schedule(10, 1e-2, 3), **{"precision": "f32"} | options)


def squared(model, x):
    return (model(x).float() - 1).square().mean()


def points(number):
    return torch.randn(8, 30, generator=torch.Generator().manual_seed(number))


@pytest.mark.parametrize("decay", ["cosine", "linear", "constant"])
def test_updates_match_torchs_adamw(anywhere, decay):
    schedule = Schedule(9, 1e-2, 3, decay, 0.2)
    trainer = regression(anywhere, schedule, weight_decay=0.5, max_norm=0.3)
    plain = copy.deepcopy(trainer.module).cpu()
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim == 2)} for p in plain.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(11):
        trainer.step(points(step))
        optimizer.zero_grad()
        (loss := squared(plain, points(step))).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        for group in optimizer.param_groups:
            group["lr"] = schedule.rate(step)
        optimizer.step()
        want = step + 1, loss.item(), norm.item(), schedule.rate(step), 1, False
        assert tuple(trainer.report()) == pytest.approx(want, rel=1e-3)
    assert error(weights(trainer.module), weights(plain)) < 1e-5


def test_the_schedule():
    rates = {
        decay: [Schedule(6, 1, 2, decay, 0.2).rate(i) for i in range(8)] for decay in ("linear", "cosine")
    }
    assert rates["linear"] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert rates["cosine"] == pytest.approx([0.5, 1, 1, 0.88284, 0.6, 0.31716, 0.2, 0.2], rel=1e-4)
    assert [Schedule(steps).warmup for steps in (5, 200, 5000)] == [0, 20, 100]


def test_dt_bias_d_biases_and_norms_do_not_decay():
    model = small_model(rms_norm=False, ssm_cfg={"layer": "Mamba3", "headdim": 8, "is_mimo": True})
    decayed = {
        name.removesuffix(".weight").split(".")[-1] for name, p in model.named_parameters() if decays(name, p)
    }
    assert decayed == {"embedding", "in_proj", "out_proj", "fc1", "fc2", "mimo_x", "mimo_z", "mimo_o"}


def test_rows_give_one_gradient_however_they_are_batched(device):
    ids = text_batch(0, 4, 45)
    lengths, counts = [9, 20, 45, 6], [1, 3, 40, 0]
    labels = torch.full_like(ids.labels, -100)
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        labels[row, length - count : length] = ids.labels[row, length - count : length]
    live = torch.arange(45) < torch.tensor(lengths)[:, None]
    edges = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    ways = [[Batch(*pair) for pair in zip(ids[0].split(n), labels.split(n), strict=True)] for n in (1, 2, 4)]
    ways.append([Batch(ids[0][live][None], labels[live][None], edges)])

    plain = small_model()
    (loss := F.cross_entropy(plain(ids[0]).logits.flatten(0, 1), labels.flatten())).backward()
    for batches in ways:
        trainer = lm_trainer(small_model().to(device), precision="f32")
        trainer.step(*batches)
        assert error(gradients(trainer.module), gradients(plain)) < 1e-4
        assert trainer.report().loss == pytest.approx(loss.item(), rel=1e-5)


def test_the_scale_does_not_change_a_clipped_update_even_as_it_grows(anywhere):
    results = []
    for scale in (2**4, 2**12):
        scaler = LossScaler(initial_scale=scale, growth_interval=2)
        trainer = regression(anywhere, scaler=scaler, max_norm=0.05)
        for step in range(5):
            trainer.step(points(step))
            assert trainer.report().norm > 0.05
        assert scaler.value == 4 * scale
        results.append((trainer.report().norm, digest(trainer.module)))
    assert results[0] == results[1]


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_an_overflow_changes_nothing_but_the_scale(anywhere, precision):
    def run(overflow):
        trainer = regression(anywhere, scaler=LossScaler(precision))
        for step in range(4):
            trainer.step(points(step))
            if overflow and step == 1:
                trainer.step(points(0) * math.inf)
                assert trainer.report().skipped and trainer.updates == 2
        state = trainer.state_dict()
        return state.pop("scaler")["scale"], state

    (scale, state), (lowered, after) = run(False), run(True)
    assert lowered == (scale / 2 if precision == "f16" else 1)
    torch.testing.assert_close(after, state, rtol=0, atol=0)


def test_small_updates_of_a_bf16_weight_add_up(anywhere):
    module = nn.Linear(1, 1, bias=False, device=anywhere, dtype=torch.bfloat16)
    nn.init.ones_(module.weight)
    schedule = Schedule(100, 1e-4, 0, "constant")
    trainer = Trainer(module, lambda m, x: m(x).sum(), schedule, precision="bf16", weight_decay=0)
    fit(trainer, [torch.ones(1, 1)], progress=False)
    assert module.weight.item() == pytest.approx(0.99, abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("precision", ["f32", "f16", "bf16"])
def test_checkpointing_changes_no_bit_and_every_precision_follows_f32(device, precision, lora):
    def run(precision, checkpointing=False):
        model = small_model().to(device)
        if lora:
            add_lora(model, 4)
        scaler = LossScaler(precision, initial_scale=2**10)
        trainer = lm_trainer(model, precision=precision, checkpointing=checkpointing, scaler=scaler, lr=1e-3)
        for step in range(2):
            trainer.step(text_batch(step))
        assert trainer.updates == 2
        return gradients(model) / scaler.value

    got = run(precision)
    assert torch.equal(run(precision, checkpointing=True), got)
    assert error(got, run("f32")) < 7e-2


def test_a_run_that_stays_non_finite_stops_and_names_a_tensor():
    with pytest.raises(RuntimeError, match=r"10 steps in a row .* gradient of 0\.weight"):
        fit(regression(), [points(0) * math.nan], progress=False)


def test_a_step_without_labels_makes_no_update():
    trainer = lm_trainer(small_model())
    trainer.step(text_batch(0))
    before = digest(trainer.module)
    trainer.step(text_batch(1)._replace(labels=torch.full((2, 24), -100)))
    assert trainer.report().skipped and trainer.updates == 1 and digest(trainer.module) == before


def test_any_module_resumes_with_its_buffers_and_random_state(tmp_path, device):
    def run(folder, stop=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(30, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 1)).to(device)

        def crash(report):
            if report.updates == stop:
                raise InterruptedError

        trainer = Trainer(model, squared, Schedule(8, 1e-2))
        data = [points(i) for i in range(5)]
        fit(trainer, data, folder, accumulate=2, save_every=3, resume=folder.exists(), on_step=crash)
        return model.state_dict()

    with pytest.raises(InterruptedError):
        run(tmp_path / "cut", stop=5)
    torch.testing.assert_close(run(tmp_path / "cut"), run(tmp_path / "whole"), rtol=0, atol=0)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="nothing to train"):
        Trainer(nn.Linear(1, 1).requires_grad_(False), squared, Schedule(1))
    with pytest.raises(ValueError, match="cuda_graph needs"):
        regression(cuda_graph=True)
    with pytest.raises(ValueError, match=r"no axes, not shape \(1,\)"):
        Trainer(nn.Linear(1, 1), lambda m, x: m(x), Schedule(1)).step(torch.ones(1))
    with pytest.raises(ValueError, match="ran out after 1 of 10"):
        fit(regression(), lambda start: [points(0)], progress=False)
    with pytest.raises(ValueError, match="another module"):
        regression().load_state_dict(lm_trainer(small_model()).state_dict())
    trainer = regression()
    trainer.module.half()
    with pytest.raises(RuntimeError, match=r"0\.weight was moved or cast"):
        trainer.step(points(0))


@pytest.mark.parametrize(
    "change", [lambda model: add_lora(model, 2), lambda model: model.backbone.norm_f.requires_grad_(True)]
)
def test_changing_what_is_trained_needs_a_new_trainer(change):
    (model := small_model()).backbone.norm_f.requires_grad_(False)
    trainer = lm_trainer(model)
    change(model)
    with pytest.raises(RuntimeError, match=r"weight was added, .* make a new trainer"):
        trainer.step(text_batch(0))


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_whole_step_is_one_cuda_graph_with_the_same_bits(checkpointing):
    def run(cuda_graph):
        model = small_model().cuda()
        scaler = LossScaler(initial_scale=2**24, growth_interval=3)
        options = {"precision": "f16", "scaler": scaler, "regions": {"dt": dt_region(model, 1e-3)}}
        trainer = lm_trainer(model, 30, checkpointing=checkpointing, cuda_graph=cuda_graph, **options)
        reports = []
        for step in range(30):
            trainer.step(text_batch(step, time=24 + step % 2), text_batch(100 + step))
            reports.append(repr(trainer.report()))
        assert 5 < trainer.updates < 27
        assert not cuda_graph or len(trainer._graphed.graphs) == 3  # two first batches and a last
        return reports, digest(model)

    assert run(True) == run(False)


def test_gradients_computed_in_the_buffer_equal_those_added_to_it(kernels, monkeypatch):
    device = kernels()
    monkeypatch.setattr("mamba3_model.layers.mixer.scan", lambda *args: scan_chunked(*args[:4]))

    def run():
        model, in_place = small_model().to(device), []
        first, second = model.backbone.layers
        second.mlp.fc2.weight = first.mlp.fc2.weight  # so that one weight gets two gradients in a pass
        trainer = lm_trainer(model, precision="f32")
        view = trainer._gradients.views["backbone.layers.0.mixer.in_proj.weight"]
        first.mixer.in_proj.weight.register_hook(lambda g: in_place.append(g.data_ptr() == view.data_ptr()))
        for step in range(3):
            trainer.step(text_batch(step, 1, 6), text_batch(step + 9, 1, 6))
        return weights(model), in_place

    got, in_place = run()
    assert in_place == [False, False, True, False, True, False]
    monkeypatch.setattr(blocks, "gradient_slot", lambda weight: GradientSlot())
    assert torch.equal(got, run()[0])


def test_a_failed_step_offers_the_buffer_to_nobody():
    def loss(model, x):
        gradient_slot(model.weight)
        return model(x).sum()

    trainer = Trainer(model := nn.Linear(30, 1), loss, Schedule(3))
    trainer.step(points(0))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer.step(torch.zeros(1, 2))
    assert gradient_slot(model.weight).take() is None

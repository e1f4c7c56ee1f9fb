import copy
import json
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from mamba3_finetune import GradientClipper, LossScaler
from tests.finetune.helpers import weights


class Loop:
    """A user's own training loop."""

    def __init__(self, scaler, device="cpu", fused=False):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)).to(device)
        self.x = torch.randn(5, 3).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=fused)
        self.scaler, self.clipper = scaler, GradientClipper(self.model, 0.1)

    def step(self, overflow=False):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(self.x).square().mean()).backward()
        if overflow:
            self.model[1].weight.grad[0, 2] = math.inf
        self.clipper.clip(self.scaler)
        self.scaler.step(self.optimizer)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(overflows=st.lists(st.sampled_from([False, False, True]), min_size=8, max_size=20))
def test_the_scale_follows_its_rules(anywhere, overflows):
    options = {"initial_scale": 8, "min_scale": 2, "max_scale": 32, "growth_interval": 2, "growth_factor": 4}
    loop, scale, clean = Loop(LossScaler(**options, patience=99), anywhere), 8, 0
    for overflow in overflows:
        loop.step(overflow)
        scale, clean = (max(scale / 2, 2), 0) if overflow else (scale, clean + 1)
        scale, clean = (min(scale * 4, 32), 0) if clean == 2 else (scale, clean)
        assert (loop.scaler.value, loop.scaler.state_dict()["clean"]) == (scale, clean)


def test_the_defaults():
    loop = Loop(LossScaler())
    assert loop.scaler.value == 2**16
    loop.scaler.load_state_dict(loop.scaler.state_dict() | {"clean": 1998})
    assert [loop.step(bad) or loop.scaler.value for bad in (False, False, True)] == [2**16, 2**17, 2**16]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["f16", "bf16", "f32"])
def test_a_users_optimizer_skips_an_overflow_and_otherwise_steps_as_without_us(device, fused, precision):
    loop = Loop(LossScaler(precision), device, fused)
    plain = copy.deepcopy(loop.model)
    optimizer = torch.optim.AdamW(plain.parameters())
    for _ in range(3):
        loop.step()
        loop.step(overflow=True)
        optimizer.zero_grad()
        plain(loop.x).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
    torch.testing.assert_close(weights(loop.model), weights(plain))
    assert loop.scaler.value == (2**13 if precision == "f16" else 1)


def test_overflowing_at_the_floor_stops_and_names_the_tensor(anywhere):
    loop = Loop(LossScaler(initial_scale=4, patience=3), anywhere)
    for overflow in (True, True, True, True, False, True, True):
        loop.step(overflow)
    with pytest.raises(RuntimeError, match=r"3 steps in a row .* lowest loss scale, 1, .* of 1\.weight"):
        loop.step(overflow=True)


def test_a_restored_scale_is_clamped():
    state = json.loads(json.dumps(LossScaler().state_dict()))
    for scaler, saved, want in [
        (LossScaler(), 2**9, 2**9),
        (LossScaler(), 2**30, 2**24),
        (LossScaler(), 0.25, 1),
        (LossScaler("bf16"), 2**9, 1),
    ]:
        scaler.load_state_dict(state | {"scale": saved})
        assert scaler.value == want
    for change, message in [({"scale": math.nan}, "saved scale"), ({"format_version": 2}, "upgrade")]:
        with pytest.raises(ValueError, match=message):
            LossScaler().load_state_dict(state | change)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("precision", "fp16"),
        ("initial_scale", 2.0**25),
        ("initial_scale", math.nan),
        ("min_scale", 0),
        ("max_scale", 0.5),
        ("growth_factor", 0.9),
        ("backoff_factor", 1),
        ("growth_interval", 2.5),
        ("patience", 0),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        LossScaler(**{name: value})


def test_unscaling_never_or_twice_is_an_error():
    loop = Loop(LossScaler())
    with pytest.raises(RuntimeError, match="still scaled"):
        loop.scaler.step(loop.optimizer)
    loop.clipper.clip(loop.scaler)
    with pytest.raises(RuntimeError, match="unscaled already"):
        loop.clipper.clip(loop.scaler)


def test_a_gradient_that_the_clipper_does_not_know_is_never_applied_scaled():
    loop = Loop(LossScaler())
    loop.clipper = GradientClipper(loop.model[0])
    before = weights(loop.model)
    with pytest.raises(ValueError, match=r"shape \(1, 4\) that the clipper does not"):
        loop.step()
    assert torch.equal(weights(loop.model), before)

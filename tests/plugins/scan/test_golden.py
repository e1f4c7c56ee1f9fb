"""Whole models on the kernels, against upstream's results."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from mamba3_model import Mamba3LM
from mamba3_model.inference.fused import FusedLM
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan.shape import STATE_PARTS, LayerShape
from tests.kernels import TORCH_DTYPES, pool_for, settled
from tests.support import CASES, GOLDEN, GRADIENT_BOUND, LOGITS_BOUND, ROOT, STATE_BOUND, error, expected

REAL_SCANS = Path(os.environ.get("MAMBA3_REAL_SCANS", ROOT.parent / "shared" / "real-scans"))
RUNS = [(case, "general", dtype) for case in CASES for dtype in TORCH_DTYPES]
RUNS += [
    (case, route, dtype) for case in CASES[:2] for route in ("mma", "wgmma") for dtype in ("f16", "bf16")
]


def load(bench, case, route, dtype):
    want, a_activation = expected(case)
    model = Mamba3LM.from_pretrained(GOLDEN / case, TORCH_DTYPES[dtype], a_activation).to(bench.torch_device)
    bench.use(route, model.config.layer_shape, dtype)
    return model, torch.tensor(want["input_ids"], device=bench.torch_device), want


def check(logits, state, want, dtype):
    assert error(logits, want["logits"]) < LOGITS_BOUND[dtype]
    for layer, parts in enumerate(state if dtype == "f32" else state[:1]):
        for name, part in zip(STATE_PARTS, parts, strict=True):
            assert error(part, want[f"state.{layer}.{name}"], circle=name == "angle") < STATE_BOUND[dtype]


@pytest.mark.parametrize("case, route, dtype", RUNS)
@torch.no_grad()
def test_the_module(bench, case, route, dtype):
    model, ids, want = load(bench, case, route, dtype)
    check(*model(ids), want, dtype)


@pytest.mark.parametrize("case, route, dtype", RUNS)
def test_gradients(bench, case, route, dtype):
    model, ids, want = load(bench, case, route, dtype)
    scale = 1024 if dtype == "f16" else 1
    loss = torch.nn.functional.cross_entropy(
        model(ids).logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten()
    )
    (scale * loss).backward()
    errors = {
        name: error(value.grad.float() / scale, want[f"grad.{name}"])
        for name, value in model.named_parameters()
    }
    median = np.median([*errors.values()])
    print(f"{case} {route} {dtype}: median {median:.1e}, worst {max(errors.values()):.1e}")
    if dtype == "f32":
        assert all(value < GRADIENT_BOUND for value in errors.values()), errors
    else:
        assert median <= 7e-2, errors


@pytest.mark.parametrize("case, dtype", list(zip(CASES, ["bf16", "f16", "f32", "bf16", "f32"], strict=True)))
def test_the_fused_model_by_blocks_steps_and_single_tokens(bench, case, dtype):
    model, ids, want = load(bench, case, "general", dtype)
    fused = FusedLM(model, pool_for(model, 3, "f32"))

    def feed(rows, first, last):
        slots = torch.tensor([2, 0], dtype=torch.int32, device=ids.device)[rows]
        positions = torch.arange(last - first, device=ids.device).expand(len(slots), -1)
        return fused(ids[rows, first:last], slots, torch.full_like(slots, last - first), positions)

    pieces = [feed([0, 1], 0, 100), feed([0, 1], 100, 101)]
    pieces += [torch.cat([feed([0], t, t + 1), feed([1], t, t + 1)]) for t in range(101, 104)]
    assert error(torch.cat(pieces[2:], 1), want["logits"][:, 101:104]) < LOGITS_BOUND[dtype]
    pieces.append(feed([0, 1], 104, 150))
    check(torch.cat(pieces, 1), [settled(pool, 2, 0) for pool in fused.pool.layers], want, dtype)
    assert not any(part[1].any() for layer in fused.pool.layers for part in layer.parts.values())
    slots, positions = (torch.tensor(x, device=ids.device) for x in ([1, 0], [[8, 2], [0, 5]]))
    for slot in range(3):
        fused.pool.clear(slot)
    for count in (2, 0):
        got = fused(ids[:, :9], slots.int(), torch.full_like(slots.int(), 9), positions[:, :count])
        assert got.shape == (2, count, want["logits"].shape[2])
        if count:
            assert error(got, want["logits"][[[0], [1]], positions.tolist()]) < LOGITS_BOUND[dtype]


def norm_weight(normed):
    """A weight with which an RMS norm could have given these rows: each over it has mean square 1."""
    log_weight = normed.square().mean(0).log().div(2).requires_grad_()
    optimizer = torch.optim.LBFGS([log_weight], max_iter=500, line_search_fn="strong_wolfe")

    def misfit():
        optimizer.zero_grad()
        loss = (normed / log_weight.exp()).square().mean(1).log().square().sum()
        loss.backward()
        return loss

    optimizer.step(misfit)
    return log_weight.detach().exp()


@pytest.mark.parametrize("route", ["mma", "wgmma"])
@pytest.mark.parametrize("kind", ["siso", "mimo"])
def test_scans_captured_from_the_official_models(bench, kind, route):
    if not (path := REAL_SCANS / f"{kind}-187m-layer0.npz").exists():
        pytest.skip(f"{path.name} is not here")
    data = {name.removeprefix("kw_"): torch.tensor(value) for name, value in np.load(path).items()}
    rank = 4 if kind == "mimo" else 1
    shape = LayerShape(24, 64, 128, 32, rank=rank, is_mimo=rank > 1, a_floor=0.0)
    bench.use(route, shape, "bf16")

    # The files hold values after their activations and norms, so those are undone.
    params = {"B_bias": data["K_bias"], "C_bias": data["Q_bias"], "D": data["D"]}
    raw = {}
    for name, key in (("B", "K"), ("C", "Q")):
        normed = data[key].reshape(-1, 128).double()
        weight = norm_weight(normed)
        params[f"{name}_norm.weight"], raw[name] = weight, (normed / weight).reshape(1, 256, -1)
    dt, rate = data["DT"].mT.double(), (-data["ADT"] / data["DT"]).mT
    params["dt_bias"] = dt.expm1().log().mean((0, 1))
    if rank > 1:
        params |= {"mimo_x": data["MIMO_V"], "mimo_z": data["MIMO_Z"], "mimo_o": data["MIMO_Out"]}
    params = {
        name: value.float().view(shape.parameters[name]).to(bench.torch_device)
        for name, value in params.items()
    }
    parts = [
        data["Z"].flatten(2),
        data["V"].flatten(2),
        raw["B"],
        raw["C"],
        dt.expm1().log() - params["dt_bias"].cpu(),
    ]
    parts += [torch.where(rate >= 1, rate - 1, 1 - 1 / rate), data["Trap"].mT, data["Angles"][:, :, 0]]
    proj = torch.cat([part.bfloat16() for part in parts], -1).to(bench.torch_device)
    measured = error(scan(proj, params, shape)[0], data["out"].flatten(2))
    print(f"{kind} by {route}: {measured:.2e}")
    assert measured < 2e-2

"""The tensor-core routes over their whole range of sizes, which only a GPU's host compiles in good time."""

import itertools
import random

import pytest
import torch

from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan.shape import LayerShape
from tests.kernels import assert_close
from tests.plugins.scan.test_backward import compare, gradients
from tests.plugins.shapes import SISO, SMALL, cases
from tests.support import error


def layers():
    """Every pair of tile sizes on both routes, with the other settings drawn at random."""
    draw = random.Random(0)
    widths = [(2, 8, 16, 16), (18, 24, 32, 32), (34, 48, 64, 64), (66, 96, 128, 128)]
    for route, ps, ns in itertools.product(("wgmma", "mma"), widths, widths):
        p, n, rank, groups = (
            draw.choice(ps[1:] if draw.random() < 0.9 else ps),
            draw.choice(ns),
            draw.choice((1, 1, 2, 4)),
            draw.choice((1, 2)),
        )
        shape = LayerShape(
            groups * draw.choice((1, 3, 5)),
            p,
            n,
            draw.choice((n // 4, n // 2)),
            groups,
            rank,
            rank > 1,
            draw.random() < 0.4,
        )
        yield (
            f"P{p}N{n}R{rank}",
            route,
            shape,
            draw.choice(("bf16", "f16", "f32") if min(p, n) <= 32 else ("bf16", "f16")),
        )


@pytest.mark.gpu
@cases(*layers())
def test_every_size_forward_and_backward(gpu_bench, route, shape, dtype):
    gpu_bench.use(route, shape, dtype)
    proj, params, state = gpu_bench.inputs(shape, dtype, 3, 600)
    for rows in ((proj, params, state, torch.tensor([600, 70, 257])), (proj[:, :70], params, None)):
        gpu_bench.compare(shape, dtype, *rows)
    compare(shape, dtype, proj, params, state, torch.tensor([600, 70, 257]))
    compare(shape, dtype, proj[:, :70], params, None, through=[0])


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "name, least, most", [("highest", 0, 2e-6), ("high", 2e-6, 1e-4), ("medium", 1e-4, 2e-2)]
)
def test_float32_follows_torchs_matmul_precision(bench, precision, name, least, most):
    shape = SISO if bench.torch_device == "cuda" else SMALL
    proj, params, state = bench.inputs(shape, "f32", 1, 150)
    want, want_gradients = (
        scan_chunked(proj.double(), params, shape, state),
        gradients(scan_chunked, shape, proj.double(), params, state),
    )
    precision(name)
    got = scan(proj, params, shape, state)
    assert gpu.scan_for(proj, shape).route.name != "general"
    assert least < error(got[0], want[0]) < most
    assert_close(got, want, 4 * most)
    for part, gradient in gradients(scan, shape, proj, params, state).items():
        assert error(gradient, want_gradients[part]) < 10 * most, part


@cases(("small", "wgmma", SMALL, "f32"))
def test_float32_keeps_its_digits_after_tokens_that_wipe_the_state(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, _ = bench.inputs(shape, dtype, 1, 64 // shape.rank)
    *_, dt, a, _, angles = proj[:, :20].split(shape.splits, -1)
    dt.fill_(12), a.fill_(10), angles.zero_()
    got, want = scan(proj, params, shape)[0], scan_chunked(proj.double(), params, shape)[0]
    assert error(got[:, 20:], want[:, 20:]) < 2e-6

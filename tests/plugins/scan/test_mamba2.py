"""Mamba-2's scan: both plain forms and every route against its definition, written out here."""

import pytest
import torch

from mamba3_model import mamba2_scan
from mamba3_plugins.scan import qualify
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.scan.shape import Mamba2Shape
from tests.kernels import SCAN_BOUND, TORCH_DTYPES
from tests.plugins.scan.test_backward import BOUND
from tests.plugins.shapes import cases
from tests.support import error

NARROW, WIDE = Mamba2Shape(6, 5, 12, groups=2), Mamba2Shape(4, 64, 64, groups=2)


def definition(x, dt, A, B, C, D, state):
    group = torch.arange(x.shape[2]) // (x.shape[2] // B.shape[2])
    outputs = []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = (step * A[:, None, None]).exp() * state + step * x[:, t, ..., None] * B[:, t, group, None]
        outputs.append((state * C[:, t, group, None]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1), state


def inputs(shape, time, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    h, p, n, g = shape.heads, shape.head_dim, shape.state_size, shape.groups
    x, B, C = (torch.randn(2, time, *size).to(dtype) for size in ((h, p), (g, n), (g, n)))
    dt = 0.1 * torch.rand(2, time, h)
    dt[:, 1::7] = 0
    tensors = x, dt, -torch.logspace(-1, 1, h), B, C, torch.randn(h), torch.randn(2, h, p, n)
    return [tensor.to(device).requires_grad_() for tensor in tensors]


def check(tensors, dtype, **options):
    got, want = mamba2_scan(*tensors, **options), definition(*(tensor.double() for tensor in tensors))
    assert got[0].dtype == tensors[0].dtype and got[1].dtype == torch.float32
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < SCAN_BOUND[dtype]
    weights = [torch.randn_like(result) for result in got]
    for a, b in zip(
        *(torch.autograd.grad(results, tensors, weights) for results in (got, want)), strict=True
    ):
        assert error(a, b) < BOUND[dtype]


@pytest.mark.parametrize("form", ["sequential", "chunked"])
def test_the_plain_forms(form):
    check(inputs(NARROW, 70), "f32", form=form)


@cases(("narrow", "general", NARROW, "f32"), ("wide", "wgmma", WIDE, "bf16"))
@pytest.mark.parametrize("time", [1, 70])
def test_the_kernels(bench, route, shape, dtype, time):
    bench.use(route, shape, dtype)
    check(inputs(shape, time, TORCH_DTYPES[dtype], bench.torch_device), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True])
def test_the_first_use_check(gpu_bench, training):
    assert qualify._compare(gpu_bench.device, Route("mma", WIDE, "f16"), training) == ""


def test_pieces_defaults_and_a_skip_for_each_channel():
    x, dt, A, B, C, D, _ = inputs(NARROW, 9)
    whole, end = mamba2_scan(x, dt, A, B, C)
    state, pieces = None, []
    for cut in (slice(0, 4), slice(4, 4), slice(4, 9)):
        y, state = mamba2_scan(
            x[:, cut], dt[:, cut], A, B[:, cut], C[:, cut], D[:, None].expand(-1, 5), state
        )
        pieces.append(y)
    assert error(torch.cat(pieces, 1), whole + D[:, None] * x) < 1e-6 and error(state, end) < 1e-6


@pytest.mark.parametrize(
    "index, change, message",
    [
        (0, lambda x: x[0], "x must be"),
        (1, lambda dt: -dt, "dt must not be negative"),
        (2, lambda A: -A, "nor A positive"),
        (4, lambda C: C[..., 1:], "C must have shape"),
        (6, lambda state: state.long(), "state must hold floats"),
    ],
)
def test_bad_input_is_named(index, change, message):
    tensors = inputs(NARROW, 3)
    tensors[index] = change(tensors[index])
    with pytest.raises(ValueError, match=message):
        mamba2_scan(*tensors)

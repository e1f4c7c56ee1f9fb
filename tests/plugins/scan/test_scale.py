"""Faults that show only at sizes past the host twin's reach."""

import math

import pytest
import torch

from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan.loader import load_scan
from mamba3_plugins.scan.shape import LayerShape
from tests.kernels import SCAN_BOUND, TORCH_DTYPES, assert_close
from tests.plugins.scan.test_scan import rows_of
from tests.plugins.shapes import SISO, cases, each_route
from tests.support import error

pytestmark = pytest.mark.gpu
WIDE = LayerShape(64, 64, 128, 32)


@pytest.mark.huge
@cases(*(("wide", route, WIDE, "bf16") for route in ("general", "wgmma")))
def test_tensors_past_two_to_the_31_elements(gpu_bench, route, shape, dtype):
    gpu_bench.use(route, shape, dtype)
    proj, params, _ = gpu_bench.inputs(shape, dtype, 1, 128)
    many = proj.repeat(4100, 1, 1)
    out, end = scan(many, params, shape)
    assert min(many.numel(), out.numel(), end.ssm.numel()) > 2**31
    assert_close(
        (out[-1:], rows_of(end, 4099)), scan_chunked(proj.double(), params, shape), SCAN_BOUND[dtype]
    )
    assert torch.equal(out[0], out[-1])


@pytest.mark.huge
@each_route
@pytest.mark.parametrize("time", [1, 3])
def test_a_batch_of_65537(gpu_bench, route, shape, dtype, time):
    gpu_bench.use(route, shape, dtype)
    proj, params, _ = gpu_bench.inputs(shape, dtype, 1, time)
    solo = gpu_bench.compare(shape, dtype, proj, params)
    out, end = scan(proj.expand(65537, -1, -1), params, shape)
    assert (out == solo[0]).all() and torch.equal(end.ssm[-1], solo[1].ssm[0])


@cases(("siso", "general", SISO, "f32"), ("siso", "wgmma", SISO, "bf16"), ("step", "general", SISO, "f16"))
def test_a_million_tokens_do_not_drift(gpu_bench, route, shape, dtype):
    gpu_bench.use(route, shape, dtype)
    block, params, _ = gpu_bench.inputs(shape, dtype, 1, 1000)
    *_, dt, a, _, angles = block.split(shape.splits, -1)
    params["dt_bias"].fill_(math.log(math.e - 1))
    (
        dt.zero_(),
        a.fill_(-1000),
        angles.copy_(20 * angles[:, :1].sign()),
    )  # dt 1, decay 0.999, half a turn a token
    dt.uniform_(-0.1, 0.1)
    block[..., shape.inner : 2 * shape.inner] *= 0.01
    if dtype == "f16":  # by the step kernel, a block to a graph
        _, state = scan(block[:, :0], params, shape)
        loaded, flat = load_scan(gpu_bench.device, shape, dtype), gpu.flatten_parameters(params, shape)
        tokens = [token.clone() for token in block[0]]
        out, graph = (
            torch.empty(1, 1000, shape.inner, dtype=TORCH_DTYPES[dtype], device="cuda"),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.graph(graph):
            for token, row in zip(tokens, out[0], strict=True):
                gpu.run(
                    loaded.device,
                    loaded.forward(1, 1),
                    proj=token,
                    params=flat,
                    out=row,
                    capacity=1,
                    **state._asdict(),
                )
        for _ in range(1000):
            graph.replay()
    else:
        out, state = scan(block.repeat(1, 1000, 1), params, shape)
    # Outputs depend on angles only through their differences, and 30 blocks outlast the memory by e^30.
    want = scan_chunked(block.double().repeat(1, 30, 1), params, shape)[0]
    assert error(out[:, -1000:], want[:, -1000:]) < max(SCAN_BOUND[dtype], 1e-3)
    assert state.angle.abs().max() <= math.pi + 1e-6


@cases(*(("wide", route, WIDE, "bf16") for route in ("general", "mma", "wgmma")))
@pytest.mark.parametrize("batch, time", [(8, 1024), (1, 4096), (128, 1)])
def test_a_full_device_gives_the_same_bits_every_time(gpu_bench, route, shape, dtype, batch, time):
    gpu_bench.use(route, shape, dtype)
    proj, params, state = gpu_bench.inputs(shape, dtype, batch, time)
    out, end = gpu_bench.compare(shape, dtype, proj, params, state)
    for _ in range(10):
        again, end_again = scan(proj, params, shape, state)
        assert torch.equal(out, again) and all(map(torch.equal, end, end_again))


@pytest.mark.huge
@cases(("wide", "wgmma", WIDE, "bf16"))
def test_gradients_past_two_to_the_31_elements(gpu_bench, route, shape, dtype):
    gpu_bench.use(route, shape, dtype)
    proj, params, _ = gpu_bench.inputs(shape, dtype, 1, 1024)

    def gradient(proj):
        return torch.autograd.grad(out := scan(proj.requires_grad_(), params, shape)[0], proj, out)[0]

    many = gradient(proj.repeat(256, 1, 1))
    assert many.numel() > 2**31 and torch.equal(many[0], many[-1])
    assert error(many[-1:], gradient(proj)) < SCAN_BOUND[dtype]

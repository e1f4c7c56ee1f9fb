"""The backward kernels against autograd through the reference in float64."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mamba3_model import LayerState, Mamba3
from mamba3_model.ops.reference import scan_chunked, scan_packed
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan import backward, routes
from tests.plugins.shapes import SISO, cases, each_route, each_shape, each_tensor_route
from tests.support import error

BOUND = {"f32": 1e-4, "f16": 1e-2, "bf16": 7e-2}
PARTS = ("z", "x", "B", "C", "dt", "A", "trap", "angles")


def gradients(function, shape, proj, params, state, *rows, through=range(5)):
    """Of a random weighting of the output and the outgoing state, by part of proj, parameter and state."""
    proj = proj.detach().requires_grad_()
    named = {
        name: value.detach().requires_grad_()
        for name, value in (params | (state._asdict() if state else {})).items()
    }
    start = state and LayerState(*(named[part] for part in state._fields))
    out, end = function(proj, {name: named[name] for name in params}, shape, start, *rows)
    generator = torch.Generator().manual_seed(1)
    results = [(out, *end)[i] for i in through]
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    d_proj, *rest = torch.autograd.grad(results, [proj, *named.values()], weights, materialize_grads=True)
    return dict(zip([*PARTS, *named], [*d_proj.split(shape.splits, -1), *rest], strict=True))


def compare(shape, dtype, proj, params, state, lengths=None, edges=None, through=range(5)):
    got = gradients(scan, shape, proj, params, state, lengths, edges, through=through)
    reference, rows = (scan_chunked, lengths) if edges is None else (scan_packed, edges)
    want = gradients(reference, shape, proj.double(), params, state, rows, through=through)
    errors = {name: error(got[name], want[name]) for name in want}
    assert all(value <= BOUND[dtype] for value in errors.values()), errors
    return got


@each_shape
def test_unusual_shapes_and_sliced_inputs(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, 2, 50)
    compare(shape, dtype, torch.cat([proj[..., :1], proj], -1)[..., 1:], params, state)


@each_route
def test_ragged_rows_with_garbage_for_padding(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    chunk = 16 if route == "general" else 64 // shape.rank
    lengths = [0, 1, 2, *(n * chunk + off for n in (1, 2) for off in (-1, 0, 1))]
    proj, params, state = bench.inputs(shape, dtype, len(lengths), max(lengths))
    for row, length in enumerate(lengths):
        proj[row, length:] = torch.nan
    compare(shape, dtype, proj, params, state, torch.tensor(lengths))


@each_route
def test_a_loss_on_the_output_alone_or_on_the_state_alone(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, 2, 70)
    compare(shape, dtype, proj, params, None, through=[0])
    compare(shape, dtype, proj, params, state, through=[1, 2, 3, 4])
    compare(shape, dtype, proj[:, :1], params, state)
    compare(shape, dtype, proj[:, :0], params, state, through=[2])


@each_route
def test_a_large_batch_goes_in_slices_that_share_a_workspace(bench, route, shape, dtype, monkeypatch):
    bench.use(route, shape, dtype)
    size, inputs = (
        (routes.Route(route, shape, dtype), bench.device.target, 5, 70),
        bench.inputs(shape, dtype, 5, 70),
    )
    whole = backward.plan(*size)
    monkeypatch.setattr(backward, "plan", backward.plan.__wrapped__)
    monkeypatch.setattr(backward, "SLICED_FROM_BYTES", 0)
    monkeypatch.setattr(backward, "_rows_at_once", lambda *_: 2)
    assert backward.plan(*size).workspace_bytes < whole.workspace_bytes / 2
    for lengths in (None, torch.tensor([70, 3, 0, 64, 69])):
        compare(shape, dtype, *inputs, lengths)


@each_tensor_route
def test_long_rows_are_cut_into_segments(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    chunk = 64 // shape.rank
    time = 12 * chunk - 5
    plan = backward.plan(routes.Route(route, shape, dtype), bench.device.target, 2, time)
    assert plan.launches[0].values["segments"] == 3
    proj, params, state = bench.inputs(shape, dtype, 2, time)
    compare(shape, dtype, proj, params, state, torch.tensor([time, 4 * chunk]))
    compare(shape, dtype, proj[:1], params, None, edges=torch.tensor([0, 4 * chunk + 1, time]), through=[0])


@each_route
def test_packed_sequences_do_not_leak(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    edges = torch.tensor([0, *itertools.accumulate([5, 1, 0, 17, 16, 70, 0])])
    proj, params, state = bench.inputs(shape, dtype, 7, int(edges[-1]))
    before = compare(shape, dtype, proj[:1], params, state, edges=edges)
    proj[0, 6:23] = torch.nan
    after = gradients(scan, shape, proj[:1], params, state, None, edges)
    others = [*range(6), *range(23, 109)]
    assert all(torch.equal(before[part][:, others], after[part][:, others]) for part in PARTS)


@cases(("siso", "wgmma", SISO, "bf16"), ("siso", "general", SISO, "f32"))
def test_rounding_does_not_pile_up_along_a_row(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    time = 4096 if bench.torch_device == "cuda" else 1024
    proj, params, _ = bench.inputs(shape, dtype, 1, time)
    got = gradients(scan, shape, proj, params, None, through=[0])
    want = gradients(scan_chunked, shape, proj.double(), params, None, through=[0])
    for name in want:
        assert error(got[name], want[name]) < (1e-3 if dtype == "f32" else BOUND[dtype]), name


def test_the_module_under_autocast_and_checkpointing(bench):
    torch.manual_seed(0)
    layer = Mamba3(64, device=bench.torch_device)
    x = torch.randn(2, 70, 64, device=bench.torch_device)

    def run(call, low_precision):
        with torch.autocast(bench.torch_device, torch.bfloat16, enabled=low_precision):
            y = call(x)
        return torch.autograd.grad(y.float().square().sum(), list(layer.parameters()))

    plain = run(layer, True)
    assert all(map(torch.equal, plain, run(lambda x: checkpoint(layer, x, use_reentrant=False), True)))
    for got, want in zip(plain, run(layer, False), strict=True):
        assert got.dtype == torch.float32 and error(got, want) < BOUND["bf16"]


@pytest.mark.gpu
@cases(*(("siso", route, SISO, "bf16") for route in routes.ROUTES))
def test_a_full_device_gives_the_same_bits_every_time(gpu_bench, route, shape, dtype):
    gpu_bench.use(route, shape, dtype)
    inputs = gpu_bench.inputs(shape, dtype, 200, 256)
    first = compare(shape, dtype, *inputs)
    for _ in range(3):
        assert all(map(torch.equal, first.values(), gradients(scan, shape, *inputs).values()))

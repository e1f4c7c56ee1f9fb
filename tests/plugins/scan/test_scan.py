"""The forward kernels against the reference, with the faults that scans are known for."""

import itertools

import pytest
import torch

from mamba3_model import LayerState
from mamba3_model.ops import gpu
from mamba3_model.ops.scan import scan
from mamba3_plugins.cuda import compiler
from mamba3_plugins.pools import PLAIN_TAG
from mamba3_plugins.scan import forward
from mamba3_plugins.scan.loader import load_scan
from tests.kernels import SCAN_BOUND, assert_close
from tests.plugins.shapes import SISO, SMALL, cases, each_route, each_shape
from tests.support import error


def rows_of(state, *rows):
    return LayerState(*(part[list(rows)] for part in state))


def in_pieces(proj, params, shape, state, sizes):
    outputs = []
    for piece in proj.split(sizes, 1):
        out, state = scan(piece, params, shape, state)
        outputs.append(out)
    return torch.cat(outputs, 1), state


@each_shape
def test_unusual_shapes_and_sliced_inputs(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, 2, 50)
    whole = bench.compare(shape, dtype, proj, params, state)
    shifted = torch.cat([proj.new_zeros(1), proj.flatten()])[1:].view_as(proj)
    strided = torch.cat([proj[..., :3], proj], -1)[..., 3:]
    for view in (shifted, strided):
        assert torch.equal(scan(view, params, shape, state)[0], whole[0])


@each_route
def test_any_cut_matches_the_whole(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, 1, 50)
    whole = bench.compare(shape, dtype, proj, params, state)
    assert_close(in_pieces(proj, params, shape, state, [1, 15, 1, 17, 16]), whole, SCAN_BOUND[dtype])

    # Row i is cut after i tokens.
    cuts = torch.arange(1, 50, device=proj.device)
    heads, middle = scan(proj.expand(49, -1, -1), params, shape, rows_of(state, *[0] * 49), cuts)
    rolled = torch.cat([proj.roll(-cut, 1) for cut in range(1, 50)])
    tails, end = scan(rolled, params, shape, middle, 50 - cuts)
    for row, cut in enumerate(range(1, 50)):
        out = torch.cat([heads[row, :cut], tails[row, : 50 - cut]])[None]
        assert_close((out, rows_of(end, row)), whole, SCAN_BOUND[dtype])


@each_route
def test_degenerate_lengths(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    chunk = 16 if route == "general" else 64 // shape.rank
    for time in [0, 1, 2, *(n * chunk + off for n in (1, 2) for off in (-1, 0, 1))]:
        bench.compare(shape, dtype, *bench.inputs(shape, dtype, 1, time, seed=time))


@each_route
def test_a_call_that_wants_no_state_gives_the_same_output(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, _ = bench.inputs(shape, dtype, 2, 8 * 64 // shape.rank + 3)
    for time, lengths in ((1, None), (proj.shape[1], torch.tensor([proj.shape[1], 0]))):
        out, state = scan(proj[:, :time], params, shape, None, lengths, keep_state=False)
        want = bench.compare(shape, dtype, proj[:, :time], params, None, lengths)[0]
        assert state is None and error(out, want) <= (SCAN_BOUND[dtype] if time == 1 else 0)


@each_route
def test_long_rows_are_cut_into_segments(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    chunk = 64 // shape.rank
    time = 12 * chunk - 5
    if route != "general":
        assert load_scan(bench.device, shape, dtype).forward(2, time).launches[-1].values["segments"] == 3
    proj, params, state = bench.inputs(shape, dtype, 2, time)
    for lengths in ([time, 4 * chunk], [0, 4 * chunk + 1]):
        bench.compare(shape, dtype, proj, params, state, torch.tensor(lengths))


@each_route
def test_packed_rows_equal_their_solo_runs(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    edges = [0, *itertools.accumulate([5, 1, 0, 17, 16])]
    proj, params, state = bench.inputs(shape, dtype, 5, edges[-1])
    out, end = scan(proj[:1], params, shape, state, cu_seqlens=torch.tensor(edges))
    for row, (first, last) in enumerate(itertools.pairwise(edges)):
        solo = bench.compare(shape, dtype, proj[:1, first:last], params, rows_of(state, row))
        assert_close((out[:, first:last], rows_of(end, row)), solo, SCAN_BOUND[dtype])
        assert torch.allclose(end.angle[row].cos(), solo[1].angle[0].cos(), atol=1e-5)


@each_route
def test_a_row_does_not_depend_on_padding_or_on_other_rows(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, 4, 20)
    lengths = torch.tensor([3, 17, 0, 20])
    out, end = bench.compare(shape, dtype, proj, params, state, lengths)
    proj[0, 3:] = proj[1, 17:] = proj[2:] = state.ssm[3] = torch.nan
    again, end_again = scan(proj, params, shape, state, lengths)
    assert torch.equal(out[:3], again[:3]) and again[3].isnan().all()
    for before, first, second in zip(state, end, end_again, strict=True):
        assert torch.equal(first[:3], second[:3]) and torch.equal(second[2], before[2])


@each_route
@pytest.mark.parametrize("time", [1, 9])
def test_the_pool_is_indexed_by_slot_and_unsound_rows_touch_nothing(bench, route, shape, dtype, time):
    bench.use(route, shape, dtype)
    proj, params, before = bench.inputs(shape, dtype, 5, time)
    want = scan(proj[:1], params, shape, rows_of(before, 3))
    pool = [bench.empty(part.shape, part.dtype).copy_(part) for part in before]

    def run(tag):
        out = bench.empty((5, time, shape.inner), proj.dtype).zero_()
        gpu.run(
            bench.device,
            load_scan(bench.device, shape, dtype).forward(5, time),
            proj=proj,
            params=gpu.flatten_parameters(params, shape),
            out=out,
            slots=torch.tensor([3, 5, -1, 0, 1], dtype=torch.int32, device=proj.device),
            lengths=torch.tensor([time, time, time, time + 1, -1], dtype=torch.int32, device=proj.device),
            table=torch.tensor([tag, 5, *(part.data_ptr() for part in pool)], device=proj.device),
        )
        return out

    assert run(PLAIN_TAG + 1).isnan().all()
    assert all(map(torch.equal, pool, before))
    out = run(PLAIN_TAG)
    assert torch.equal(out[:1], want[0]) and out[1:].isnan().all()
    assert all(map(torch.equal, rows_of(pool, 3), want[1]))
    assert all(map(torch.equal, rows_of(pool, 0, 1, 2, 4), rows_of(before, 0, 1, 2, 4)))


@cases(("small", "general", SMALL, "f16"), ("siso", "mma", SISO, "f16"), ("siso", "wgmma", SISO, "f16"))
def test_extreme_f16_inputs_stay_finite_and_right(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, 1, 40)
    _, x, b, c, dt, *_ = proj.split(shape.splits, -1)
    b.copy_(300 * b.sign()), c.copy_(300 * c.sign())
    dt[:, 5:8], dt[:, 20:23], proj[:, 30] = 30, -30, 0
    if shape.out_norm:
        x.copy_(300 * x.sign())
    bench.compare(shape, dtype, proj, params, state)


@each_route
def test_a_nan_in_any_input_reaches_the_output(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    proj, params, state = bench.inputs(shape, dtype, len(shape.splits), 3)
    for row, part in enumerate(proj.split(shape.splits, -1)):
        part[row, 1, 0] = torch.nan
    assert scan(proj, params, shape, state)[0].isnan().flatten(1).any(1).all()


@each_route
def test_no_length_compiles_anything(bench, route, shape, dtype, monkeypatch):
    bench.use(route, shape, dtype)
    loaded = load_scan(bench.device, shape, dtype)
    monkeypatch.setattr(compiler, "cubin", lambda *_: pytest.fail("compiled on the hot path"))
    proj, params, state = bench.inputs(shape, dtype, 1, 200)
    for time in range(1, 201):
        assert {launch.kernel for launch in loaded.forward(1, time).launches} <= {
            *forward.kernels(loaded.route)
        }
        if proj.is_cuda:
            assert scan(proj[:, :time], params, shape, state)[0].isfinite().all()

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mamba3_model import LayerState
from mamba3_model.ops.reference import scan_chunked, scan_sequential
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan.shape import LayerShape
from tests.model.helpers import SHAPES, assert_states_close, row, scan_inputs
from tests.support import error

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
each_form = pytest.mark.parametrize("form", [scan_sequential, scan_chunked])


def in_float64(form, proj, params, shape):
    return form(proj.double(), {name: value.double() for name, value in params.items()}, shape)


@each_shape
@pytest.mark.parametrize("time", [0, 1, 2, 7, 8, 9, 15, 16, 17])
def test_the_forms_agree(shape, time):
    proj, params, state = scan_inputs(shape, 2, time, torch.float64)
    want, want_state = scan_sequential(proj, params, shape, state)
    got, got_state = scan_chunked(proj, params, shape, state, chunk=8)
    assert got.shape == (2, time, shape.inner)
    assert error(got, want) < 1e-13
    assert_states_close(got_state, want_state, 1e-13)


@each_shape
def test_gradients_through_state_and_padding_match_finite_differences(shape):
    proj, params, state = scan_inputs(shape, 3, 5, torch.float64)

    def run(proj, *rest):
        named = dict(zip(params, rest[4:], strict=True))
        out, after = scan_chunked(proj, named, shape, LayerState(*rest[:4]), torch.tensor([5, 0, 3]), chunk=2)
        return out, *after

    inputs = [x.requires_grad_() for x in (proj, *state, *params.values())]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@each_shape
def test_a_cut_anywhere_changes_nothing(shape):
    proj, params, _ = scan_inputs(shape, 1, 50)
    want, want_state = scan_sequential(proj, params, shape)
    for cut in range(51):
        head, state = scan_chunked(proj[:, :cut], params, shape, chunk=16)
        tail, state = scan_chunked(proj[:, cut:], params, shape, state, chunk=16)
        assert error(torch.cat([head, tail], 1), want) < 1e-5
        assert_states_close(state, want_state, 1e-5)


@each_shape
@each_form
def test_padding_touches_nothing(shape, form):
    proj, params, state = scan_inputs(shape, 3, 17)
    state.angle[2], state.ssm[2] = 100.0, -0.0
    lengths = torch.tensor([3, 17, 0], dtype=torch.int32)
    proj[0, 3:] = proj[2] = math.nan
    leaves = [x.requires_grad_() for x in (proj, *params.values())]
    out, after = form(proj, params, shape, state, lengths)
    for index, length in enumerate(lengths):
        want, want_state = form(proj[index : index + 1, :length], params, shape, row(state, index))
        assert error(out[index, :length], want[0]) < 1e-5
        assert not out[index, length:].any()
        assert_states_close(row(after, index), want_state, 1e-5)
    for new, old in zip(after, state, strict=True):
        assert torch.equal(new[2].view(torch.int32), old[2].view(torch.int32))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), leaves))


@each_shape
def test_packed_sequences_equal_their_solo_runs(shape):
    edges = [0, 5, 6, 6, 23, 39]
    proj, params, state = scan_inputs(shape, 5, 39)
    out, after = scan(proj[:1], params, shape, state, cu_seqlens=torch.tensor(edges))
    for index in range(5):
        span = slice(edges[index], edges[index + 1])
        want, want_state = scan_sequential(proj[:1, span], params, shape, row(state, index))
        assert error(out[:, span], want) < 1e-5
        assert_states_close(row(after, index), want_state, 1e-5)


@each_form
def test_autocast_changes_nothing(form):
    shape = SHAPES["mimo"]
    proj, params, state = scan_inputs(shape, 1, 9)
    want, _ = form(proj, params, shape, state)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(form(proj, params, shape, state)[0], want)


def test_a_long_saturated_stream_does_not_drift():
    shape = LayerShape(heads=1, head_dim=2, state_size=2, angles=1)
    proj, params, _ = scan_inputs(shape, 1, 50_000)
    *_, dt, a, _, turn = proj.split(shape.splits, -1)
    dt[:], a[:], turn[:], params["dt_bias"][:] = 0.5, -999, 20, 0  # 3 rad a token, and a decay of 0.999
    want, _ = in_float64(scan_chunked, proj, params, shape)
    got, state = scan_chunked(proj, params, shape)
    assert error(got[:, -1000:], want[:, -1000:]) < 2e-4
    assert state.angle.abs().max() <= math.pi


def test_a_strong_decay_costs_later_tokens_no_precision():
    shape = SHAPES["siso"]
    proj, params, _ = scan_inputs(shape, 1, 64)
    proj.split(shape.splits, -1)[5][:, 3] = 1e7
    want, _ = in_float64(scan_sequential, proj, params, shape)
    assert error(scan_chunked(proj, params, shape)[0], want) < 1e-6


@each_shape
def test_extreme_f16_inputs(shape):
    proj, params, _ = scan_inputs(shape, 1, 20)
    _, _, b, c, dt, *_ = proj.split(shape.splits, -1)
    b[:], c[:], dt[:], proj[:, 7] = 300 * b.sign(), 300 * c.sign(), 30 * dt.sign(), 0
    want, _ = in_float64(scan_sequential, proj.half(), params, shape)
    assert error(scan_chunked(proj.half(), params, shape)[0], want) < 1e-3


def test_memory_is_linear_in_length():
    class Tally(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    def elements(time):
        proj, params, _ = scan_inputs(SHAPES["siso"], 1, time)
        with Tally() as tally:
            scan_chunked(proj, params, SHAPES["siso"], chunk=4)
        return tally.elements

    assert 9 < elements(640) / elements(64) < 10.1

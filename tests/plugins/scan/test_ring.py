"""Pools that keep a ring of recent tokens, and so write S only now and then."""

import random

import numpy as np
import pytest
import torch

from mamba3_model import LayerState
from mamba3_model.inference.state_pool import StatePool
from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_plugins.pools import PackedForm, RingLayout
from mamba3_plugins.scan import sizes
from mamba3_plugins.scan.shape import LayerShape
from tests.kernels import SCAN_BOUND, assert_close, matrices_in, settled
from tests.plugins.shapes import SISO, SMALL, cases, each_route
from tests.support import error

F16_STATE_BOUND = 2e-3  # S is rounded to 5e-4 a few times within a head's memory


class Streams:
    """A pool, and the reference's state in float64 beside it."""

    def __init__(self, bench, shape, dtype, state_dtype="f32", slots=3):
        self.bench, self.shape, self.dtype, self.calls = bench, shape, dtype, 0
        proj, self.params, state = bench.inputs(shape, dtype, slots, 1)
        layout = RingLayout(shape, state_dtype)
        (self.pool,) = StatePool([layout], slots, proj).layers
        for name, value in state._asdict().items():
            part = self.pool.parts[name]
            matrices_in(layout, part).copy_(value.flatten(2)) if name == "ssm" else part.copy_(value)
        self.state = LayerState(*(part.double() for part in state))
        self.got, self.want = [], []

    def feed(self, slots, lengths):
        self.calls += 1
        proj = self.bench.inputs(self.shape, self.dtype, len(slots), max(*lengths, 1), self.calls)[0]
        slots, lengths = (torch.tensor(x, dtype=torch.int32, device=proj.device) for x in (slots, lengths))
        got = self.pool.scan(
            self.shape, proj, gpu.flatten_parameters(self.params, self.shape), slots, lengths
        )
        before = LayerState(*(part[slots] for part in self.state))
        want, after = scan_chunked(proj.double(), self.params, self.shape, before, lengths)
        for part, value in zip(self.state, after, strict=True):
            part[slots] = value.double()
        self.got.append(got.flatten()), self.want.append(want.flatten())

    def check(self, bound):
        got = torch.cat(self.got), settled(self.pool, *range(len(self.state.ssm)))
        assert_close(got, (torch.cat(self.want), self.state), bound)


@each_route
@pytest.mark.parametrize("state_dtype", ["f32", "f16"])
def test_any_mix_of_steps_scans_and_settling(bench, route, shape, dtype, state_dtype):
    bench.use(route, shape, dtype)
    streams, choose = Streams(bench, shape, dtype, state_dtype), random.Random(0)
    for _ in range(45):
        slots, action = choose.sample(range(3), choose.randint(1, 3)), choose.random()
        if action < 0.08:
            settled(streams.pool, slots[0])
        else:
            streams.feed(slots, [choose.choice([0, 1, 5] if action < 0.2 else [1] * 9 + [0]) for _ in slots])
    streams.check(max(SCAN_BOUND[dtype], F16_STATE_BOUND * (state_dtype == "f16")))


@cases(
    ("siso", "general", SISO, "f32"),
    ("P5N7", "general", LayerShape(3, 5, 7, 1, rank=2, is_mimo=True), "f32"),
    ("P48N24", "general", LayerShape(2, 48, 24, 6, rank=3, is_mimo=True, out_norm=True), "f32"),
    ("P288N33", "general", LayerShape(2, 288, 33, 16, out_norm=True), "f32"),
)
def test_steps_go_round_the_ring_and_settle_from_every_place(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    places = 2 * sizes.ring_tokens(shape) + 1
    streams = Streams(bench, shape, dtype, slots=places)
    for first in range(places):
        streams.feed(list(range(first, places)), [1] * (places - first))
    streams.check(SCAN_BOUND[dtype])


@cases(("siso", "wgmma", SISO, "bf16"))
def test_a_head_writes_its_state_every_eighth_step_and_heads_take_turns(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    streams, written = Streams(bench, shape, dtype, slots=1), []
    ssm = streams.pool.parts["ssm"][0, :, : 64 * 128]
    for step in range(16):
        before = ssm.clone()
        streams.feed([0], [1])
        written += [(step, head) for head in range(2) if not torch.equal(before[head], ssm[head])]
    assert written == [(0, 0), (7, 1), (8, 0), (15, 1)]


@cases(("small", "general", SMALL, "f32"), ("siso", "wgmma", SISO, "bf16"))
def test_idle_rows_keep_their_bytes_and_garbage_stays_within_its_slot(bench, route, shape, dtype):
    bench.use(route, shape, dtype)
    streams = Streams(bench, shape, dtype)
    for _ in range(2):
        streams.feed([0, 1, 2], [1, 1, 1])
    streams.pool.parts["ssm"][2].view(torch.int32).fill_(0x7F7F7F7F)
    before = [part[1].clone() for part in streams.pool.parts.values()]
    for length in (1, 1, 4):
        streams.feed([2, 1, 0], [length, 0, length])
        got, want = (outputs[-1].view(3, -1)[1:] for outputs in (streams.got, streams.want))
        assert error(got, want) < SCAN_BOUND[dtype]
    assert all(
        torch.equal(part[1], old) for part, old in zip(streams.pool.parts.values(), before, strict=True)
    )


@cases(("small", "general", SMALL, "f32"))
@pytest.mark.parametrize("time, calls", [(1, 900), (2, 450)])
def test_an_f16_state_takes_in_what_is_far_below_its_last_place(bench, route, shape, dtype, time, calls):
    bench.use(route, shape, dtype)
    streams = Streams(bench, shape, dtype, "f16", slots=1)
    streams.params["dt_bias"].fill_(-11)
    token = bench.inputs(shape, dtype, 1, 1)[0]
    token[..., -shape.angles :] = 0  # no turning, so that every token adds the same
    slots = torch.zeros(1, dtype=torch.int32, device=token.device)
    proj, flat = token.repeat(1, time, 1), gpu.flatten_parameters(streams.params, shape)
    before = settled(streams.pool, 0)
    for _ in range(calls):
        streams.pool.scan(shape, proj, flat, slots, slots + time)
    want = scan_chunked(token.repeat(1, time * calls, 1).double(), streams.params, shape, before)[1]
    assert error(settled(streams.pool, 0).ssm - before.ssm, want.ssm - before.ssm) < 0.1


def test_a_state_past_the_range_of_f16_is_refused():
    form = PackedForm([RingLayout(SMALL, "f16")])
    for value in (65519, np.inf):
        form.check(form.split(np.full(form.size, value, np.float32)))
    with pytest.raises(ValueError, match="65,504"):
        form.check(form.split(np.full(form.size, -65520, np.float32)))

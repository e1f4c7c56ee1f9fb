"""The CPU operators, one node at a time, on the real ONNX Runtime."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException

from mamba3_plugins.native.cpu import library
from mamba3_plugins.scan.shape import A_ACTIVATIONS, STATE_PARTS, LayerShape
from mamba3_plugins.tensorrt.fields import Layer
from tests.plugins.native.cpu.graphs import (
    BOUND,
    INTEGERS,
    WEIGHT_TYPES,
    flat,
    linear_node,
    model,
    pool_row,
    random_blocks,
    random_params,
    reference_scan,
    scan_node,
    session,
)
from tests.plugins.shapes import MIMO, SISO, SMALL
from tests.support import error

# Each set costs a compilation, so only the one that this processor would use runs by default.
WIDEST, *NARROWER = library.supported_instructions()
each_instruction_set = pytest.mark.parametrize(
    "instructions", [WIDEST, *(pytest.param(name, marks=pytest.mark.large) for name in NARROWER)]
)


@st.composite
def shapes(draw):
    groups, state_size, is_mimo = draw(st.integers(1, 3)), draw(st.integers(1, 70)), draw(st.booleans())
    return LayerShape(
        heads=groups * draw(st.integers(1, 6)),
        head_dim=draw(st.integers(1, 70)),
        state_size=state_size,
        angles=draw(st.integers(0, state_size // 2)),
        groups=groups,
        rank=draw(st.sampled_from([1, 2, 3, 4, 17])) if is_mimo else 1,
        is_mimo=is_mimo,
        out_norm=draw(st.booleans()),
        a_activation=draw(st.sampled_from(A_ACTIVATIONS)),
        a_floor=draw(st.sampled_from([1e-4, 0.5])),
    )


class Call:
    """Rows of these lengths, with NaN for padding, in every other slot of a pool of random state."""

    def __init__(self, shape, lengths, threads=1, instructions=None):
        random, batch = np.random.default_rng(0), len(lengths)
        self.shape, self.params = shape, random_params(shape, random)
        self.state = [
            random.standard_normal((2 * batch + 1, *size), np.float32) for size in shape.state.values()
        ]
        proj = random.standard_normal((batch, max(lengths), shape.width), np.float32)
        proj[np.arange(max(lengths)) >= np.array(lengths)[:, None]] = np.nan
        self.feeds = {
            "x": proj,
            "slots": np.arange(2 * batch - 1, 0, -2, np.int32),
            "lengths": np.array(lengths, np.int32),
            "pools": np.array([pool_row(self.state)]),
            "params": flat(self.params),
        }
        self.session = session(model([scan_node(shape)], self.feeds), threads, instructions)

    def run(self, **changes):
        return self.session.run(None, self.feeds | changes)[0]

    def check(self, bound=BOUND):
        proj, slots, lengths = (self.feeds[name] for name in ("x", "slots", "lengths"))
        before, padding = [part.copy() for part in self.state], np.isnan(proj[..., 0])
        want, after = reference_scan(
            np.nan_to_num(proj), self.params, self.shape, [x[slots] for x in before], lengths
        )
        got = self.run()
        assert error(got, want) < bound and not got[padding].any()
        idle = np.setdiff1d(np.arange(len(before[0])), slots[lengths > 0])
        for name, part, old, new in zip(STATE_PARTS, self.state, before, after, strict=True):
            assert error(part[slots], new, circle=name == "angle") < bound, name
            assert part[idle].tobytes() == old[idle].tobytes(), name


@each_instruction_set
@settings(max_examples=40)
@given(shape=shapes(), lengths=st.lists(st.integers(0, 40), min_size=1, max_size=3).filter(any))
@example(shape=SISO, lengths=[0, 1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65])
@example(shape=MIMO, lengths=[1, 3, 7, 8, 9, 17])
@example(shape=LayerShape(1, 128, 256, 128), lengths=[1, 20])
def test_a_scan_of_any_size_matches_float64_and_touches_only_its_slots(instructions, shape, lengths):
    Call(shape, lengths, instructions=instructions).check()


@each_instruction_set
@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("form", A_ACTIVATIONS)
def test_extreme_inputs_stay_right(instructions, form, length):
    shape = dataclasses.replace(SMALL, a_activation=form)
    call = Call(shape, [length] * 2, instructions=instructions)
    proj, dt = call.feeds["x"], sum(shape.splits[:4])
    proj *= 100  # far into the tails of every activation
    proj[..., dt : dt + shape.heads] = np.where(proj[..., dt : dt + shape.heads] > 0, 30, -30)
    proj[:, 1] = 0
    call.check(bound=2e-4)  # float32 resolves a turn of 30 pi to 8e-6


@pytest.mark.parametrize("length", [1, 20])
def test_a_nan_in_any_input_reaches_its_own_row_and_no_other(length):
    for column in np.cumsum([0, *SMALL.splits[:-1]]):
        call = Call(SMALL, [length] * 3)
        call.feeds["x"][1, 0, column] = np.nan
        assert np.isnan(call.run()).any((1, 2)).tolist() == [False, True, False], column


@pytest.mark.parametrize("time", [pytest.param(7, marks=pytest.mark.large), 1000])
def test_a_million_tokens_do_not_drift(time):
    """A saturated angle input and a decay of 0.999, against the closed form, in steps and in chunks."""
    shape = LayerShape(1, 1, 2, 1)
    call, calls = Call(shape, [time]), 1_000_000 // time
    for part in call.state:
        part[:] = 0
    dt, params = 1e-3, call.params | {"dt_bias": np.zeros(1, np.float32)}
    token = np.float32([1, 1, 1, 1, 1, 1, math.log(math.expm1(dt)), 0, 0, 20])
    proj = np.tile(token, (1, time, 1))
    feeds = call.feeds | {"x": proj, "params": flat(params)}
    for _ in range(calls):
        (got,) = call.session.run(None, feeds)
    angle = calls * time * math.pi * math.log1p(math.exp(token[6]))
    # Each step rounds the angle by up to 1.2e-7. Only differences of nearby angles reach the output.
    assert error(call.state[0][1], [[angle]], circle=True) < 1.2e-7 * calls * time
    dt = math.log1p(math.exp(token[6]))
    k, q = (
        complex(*(params[f"{c}_norm.weight"] / math.sqrt(1 + 1e-5) + params[f"{c}_bias"][0, 0])) for c in "BC"
    )
    ratio = np.exp(-dt * (1 + 1j * math.pi))
    read = (dt / 2 * (1 + ratio) / (1 - ratio) * k * q.conjugate()).real
    assert error(got[0, -1], (read + params["D"]) / (1 + math.exp(-1))) < 1e-3


@pytest.mark.parametrize(("shape", "lengths"), [(SISO, [1] * 12), (SISO, [70, 3, 33]), (MIMO, [20, 1])])
def test_a_scan_gives_the_same_bits_on_any_number_of_threads(shape, lengths):
    results = set()
    for threads in (1, 2, 5):
        call = Call(dataclasses.replace(shape, heads=6), lengths, threads)
        results.add(b"".join(x.tobytes() for x in [call.run(), *call.state]))
    assert len(results) == 1


def test_one_session_runs_on_several_threads_at_once():
    alone, shared = (Call(SISO, [40] * 4, threads=2) for _ in range(2))

    def run(call, row):
        own = {name: call.feeds[name][row : row + 1] for name in ("x", "slots", "lengths")}
        return [call.run(**own) for _ in range(10)]

    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(run, [shared] * 4, range(4)))
    assert np.array_equal(got, [run(alone, row) for row in range(4)])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("slots", lambda _: [1, 5], "slot is outside"),
        ("slots", lambda _: [1, -1], "slot is outside"),
        ("slots", lambda _: [1, 1], "same slot"),
        ("slots", lambda _: [1], "one entry a row"),
        ("lengths", lambda _: [1, 4], "length is outside"),
        ("lengths", lambda _: [1, -1], "length is outside"),
        ("pools", lambda x: x * [0, 1, 1, 1, 1, 1], "tag"),
        ("pools", lambda x: x * [1, 1, 1, 0, 1, 1], "null address"),
        ("pools", lambda x: x[:0], "for each layer"),
        ("params", lambda x: x[1:], "parameters"),
        ("x", lambda x: x[..., 1:], "in_proj's output"),
        ("x", lambda x: x[0], "in_proj's output"),
    ],
)
def test_a_bad_call_is_refused_before_any_state_changes(name, change, message):
    call = Call(SMALL, [3, 2])
    before, given = [part.tobytes() for part in call.state], call.feeds[name]
    with pytest.raises(InvalidArgument, match=message):
        call.run(**{name: np.array(change(given), given.dtype)})
    assert [part.tobytes() for part in call.state] == before


def test_empty_calls_and_rows_need_no_slot():
    call = Call(SMALL, [3, 0])
    call.check()
    assert not call.run(slots=np.int32([1, -1]))[1].any()
    assert call.run(x=call.feeds["x"][:, :0], lengths=np.int32([0, 0])).shape == (2, 0, SMALL.inner)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"kernel_version": 1', '"kernel_version": 2', "kernel version 2"),
        ('"f32"', '"bf16"', "mamba3 native onnxruntime"),
        ('"heads": 2', '"heads": 0', "'heads'"),
        ('"heads": 2', '"heads": 2.5', "'heads'"),
        ('"heads": 2', f'"heads": {2**64}', "'heads'"),
        ('"angles": 4', '"angles": 9', "'angles'"),
        ('"groups": 1', '"groups": 3', "'groups'"),
        ('"is_mimo": true', '"is_mimo": false', "'rank'"),
        ("heavy_tail", "relu", "'a_activation'"),
        ("1e-05", "NaN", "'norm_eps'"),
        ('"pool": 0', '"pool": null', "'pool'"),
        (', "workspace": []}', "", "'pool'"),
    ],
)
def test_a_damaged_field_is_refused_by_name(old, new, message):
    field = Layer(SMALL, "f32", 0).encode()
    assert old in field
    with pytest.raises(RuntimeException, match=message):
        session(model([scan_node(SMALL, field=field.replace(old, new))], ["x", "params", *INTEGERS]))


@each_instruction_set
@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(0, 70), st.integers(1, 150), st.integers(1, 70)),
    dtype=st.sampled_from(WEIGHT_TYPES),
    biased=st.booleans(),
)
@example(sizes=(1, 300, 1100), dtype=WEIGHT_TYPES[2], biased=False)
@example(sizes=(38, 300, 1100), dtype=WEIGHT_TYPES[1], biased=True)
def test_a_linear_layer_of_any_size_matches_float64_on_any_threads(instructions, sizes, dtype, biased):
    (rows, columns, depth), random = sizes, np.random.default_rng(0)
    x, bias = random.uniform(0, 1, (1, rows, depth)).astype(np.float32), random.uniform(0, 1, columns)
    constants = {"w": random.uniform(-0.2, 1, (columns, depth)).astype(dtype)}
    constants |= {"b": bias.astype(np.float32)} if biased else {}
    graph = model([linear_node(["x", *constants])], ["x"], constants)
    one, three = (session(graph, threads, instructions).run(None, {"x": x})[0] for threads in (1, 3))
    assert error(one, x @ constants["w"].astype(np.float64).T + biased * bias) < 1e-6
    assert one.tobytes() == three.tobytes()


@each_instruction_set
@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(0, 40), st.integers(1, 150), st.integers(1, 300), st.integers(0, 3)),
    packing=st.tuples(
        st.sampled_from([4, 8]), st.sampled_from([32, 64, 128, 256]), st.sampled_from(WEIGHT_TYPES)
    ),
    biased=st.booleans(),
)
@example(sizes=(1, 300, 1100, 70), packing=(4, 64, WEIGHT_TYPES[2]), biased=False)
@example(sizes=(7, 300, 1100, 0), packing=(8, 64, WEIGHT_TYPES[0]), biased=True)
@example(sizes=(38, 300, 1101, 70), packing=(4, 32, WEIGHT_TYPES[1]), biased=True)
@example(sizes=(38, 300, 2101, 0), packing=(8, 128, WEIGHT_TYPES[2]), biased=False)
def test_a_quantised_layer_of_any_size_matches_float64_on_any_threads(instructions, sizes, packing, biased):
    (rows, columns, depth, more), (bits, _, dtype), random = sizes, packing, np.random.default_rng(0)
    codes, scales, weight = random_blocks(random, columns, depth, *packing)
    tail, bias = random.uniform(-1, 1, (more, depth)).astype(dtype), random.random(columns + more, np.float32)
    constants = {"codes": codes, "bias": bias, "scales": scales, "tail": tail}
    node = linear_node(["x", "codes", "bias" * biased, "scales", "tail" * bool(more)], bits=bits)
    x, weight = random.standard_normal((1, rows, depth), np.float32), np.vstack([weight, tail.astype(float)])
    graph = model([node], ["x"], constants)
    one, three = (session(graph, threads, instructions).run(None, {"x": x})[0] for threads in (1, 3))
    assert one.shape == (1, rows, columns + more) and one.tobytes() == three.tobytes()
    assert (
        abs(one - (x @ weight.T + biased * bias)) <= 1e-6 * (abs(x) @ abs(weight.T) + biased * bias)
    ).all()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_layers_row_is_the_same_within_rounding_in_any_company(bits):
    random = np.random.default_rng(0)
    codes, scales, _ = random_blocks(random, 70, 200, bits, 64, np.float32)
    node = linear_node(["x", "codes", "", "scales"], bits=bits)
    layer = session(model([node], ["x"], {"codes": codes, "scales": scales}))
    x = random.standard_normal((40, 200), np.float32)
    x[3, 0] = np.nan
    alone = np.stack([layer.run(None, {"x": row})[0] for row in x])
    assert np.isnan(alone).any(1).tolist() == [row == 3 for row in range(40)]
    for rows in (2, 3, 5, 9, 40):
        (got,) = layer.run(None, {"x": x[:rows]})
        assert np.array_equal(np.isnan(got), np.isnan(alone[:rows]))
        assert error(np.nan_to_num(got), np.nan_to_num(alone[:rows])) < 1e-6


@pytest.mark.parametrize(
    ("change", "bits", "message"),
    [
        ({}, None, "needs its bits"),
        ({}, 2, "needs its bits"),
        ({}, 4, "just cover"),
        ({"codes": np.ones((3, 2, 32), np.int8)}, 8, "must be uint8"),
        ({"codes": np.ones((3, 64), np.uint8)}, 8, "must be uint8"),
        ({"codes": np.ones((3, 2, 48), np.uint8)}, 8, "power of two"),
        ({"codes": np.ones((3, 4, 16), np.uint8)}, 8, "power of two"),
        ({"scales": np.ones((2, 2), np.float32)}, 8, "scales must be"),
        ({"scales": np.ones((3, 2), np.int8)}, 8, "scales must be"),
        ({"tail": np.ones((1, 63), np.float32)}, 8, r"must be \(out, in\)"),
        ({"bias": np.ones(3, np.float32)}, 8, "wrong size"),
    ],
)
def test_a_quantised_layer_refuses_what_does_not_fit(change, bits, message):
    constants = {"codes": np.ones((3, 2, 32), np.uint8), "bias": np.ones(4, np.float32)}
    constants |= {"scales": np.ones((3, 2), np.float32), "tail": np.ones((1, 64), np.float32)} | change
    layer = session(model([linear_node(["x", *constants], bits=bits)], ["x"], constants))
    with pytest.raises(InvalidArgument, match=message):
        layer.run(None, {"x": np.ones(64, np.float32)})


@each_instruction_set
def test_every_f16_weight_is_widened_exactly(instructions):
    weight = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[:, None]
    graph = model([linear_node(["x", "w"])], ["x"], {"w": weight})
    (got,) = session(graph, 1, instructions).run(None, {"x": np.ones(1, np.float32)})
    assert np.array_equal(got, weight[:, 0].astype(np.float32), equal_nan=True)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"w": np.ones((3, 5), np.float32)}, r"must be \(out, in\)"),
        ({"w": np.ones((3, 4), np.int8)}, "f32, f16 or bf16"),
        ({"w": np.ones((3, 4), np.float32), "b": np.ones(4, np.float32)}, "wrong size"),
    ],
)
def test_a_linear_layer_refuses_what_does_not_fit(constants, message):
    with pytest.raises(InvalidArgument, match=message):
        session(model([linear_node(["x", *constants])], ["x"], constants)).run(
            None, {"x": np.ones(4, np.float32)}
        )

"""The lowered scan alone, against the sequential reference in float64."""

import math

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from mamba3_export.onnx import scan
from mamba3_export.onnx.builder import Builder
from mamba3_model import LayerState
from mamba3_model.ops.reference import scan_sequential
from mamba3_plugins.scan.shape import LayerShape
from tests.model.helpers import SHAPES, assert_states_close, scan_inputs
from tests.support import error

SHAPES = SHAPES | {
    "no angles": LayerShape(2, 3, 2, 0),
    "one head, rank 1, odd state": LayerShape(1, 1, 7, 3, is_mimo=True, a_floor=0.5),
}


def lowered(lower, shape, params):
    g = Builder("layer")
    state = scan.State(*(ir.val(part, scan.FLOAT, ("b", *size)) for part, size in shape.state.items()))
    proj = ir.val("proj", scan.FLOAT, ("b", "t", shape.width))
    lengths = ir.val("lengths", ir.DataType.INT32, ("b",))
    constants = {name: g.constant(value.numpy()) for name, value in params.items()}
    out, after = lower(g, scan.Operands(shape, proj, lengths, state, constants))
    for value in (out, *after):
        value.dtype = scan.FLOAT
    graph = g.graph([proj, lengths, *state], [out, *after])
    graph.opset_imports[""] = 18
    session = onnxruntime.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())

    def run(proj, state, lengths):
        feeds = {part: np.asarray(x) for part, x in zip(shape.state, state, strict=True)}
        out, *after = session.run(None, feeds | {"proj": proj.numpy(), "lengths": np.int32(lengths)})
        return out, LayerState(*after)

    return run


def compare(run, shape, params, proj, state, lengths):
    want, want_state = scan_sequential(proj.double(), params, shape, state, torch.tensor(lengths))
    out, after = run(proj, state, lengths)
    assert error(out, want) < 2e-5
    assert_states_close(after, want_state, 2e-5)
    return after


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("lower", "times"), [(scan.step, [1]), (scan.chunked, [0, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65])]
)
def test_ragged_rows_with_nan_padding_from_a_random_state(name, lower, times):
    shape = SHAPES[name]
    for time in times:
        proj, params, state = scan_inputs(shape, 3, time)
        lengths = [time, time // 2, 0]
        proj[torch.arange(time) >= torch.tensor(lengths)[:, None]] = math.nan
        after = compare(lowered(lower, shape, params), shape, params, proj, state, lengths)
        for new, old in zip(after, state, strict=True):
            assert new[2].tobytes() == old[2].numpy().tobytes()


@pytest.mark.parametrize("name", ["siso", "mimo"])
def test_extreme_inputs(name):
    shape = SHAPES[name]
    proj, params, state = scan_inputs(shape, 2, 70)
    _, x, b, _, dt, a, _, turn = proj.split(list(shape.splits), -1)
    x *= 300
    b *= 300
    a *= 30
    turn *= 0.02
    dt.copy_(dt.sign() * 30)
    proj[:, 9] = 0
    compare(lowered(scan.chunked, shape, params), shape, params, proj, state, [70, 41])


def test_the_end_of_a_long_call_is_as_accurate_as_its_start():
    shape = SHAPES["siso"]
    proj, params, state = scan_inputs(shape, 1, 20_000)
    proj[..., -shape.angles :] = 20  # saturated, so the angle grows by radians a token
    params["dt_bias"] = torch.zeros(shape.heads)
    out, after = lowered(scan.chunked, shape, params)(proj, state, [20_000])
    # The state forgets within 300 tokens, and outputs depend only on differences of angles.
    want, _ = scan_sequential(proj[:, -400:].double(), params, shape)
    assert error(out[:, -100:], want[:, -100:]) < 2e-5
    assert np.abs(after.angle).max() <= np.float32(math.pi)

"""One Mamba-3 layer, from `in_proj`'s output to `out_proj`'s input, in standard ONNX operators.

`chunked` takes any length and `step` one token. All arithmetic is float32. A padded token gets a zero input
and dt = 0, so it neither decays the state nor adds to it, and its output is zero.
"""

from __future__ import annotations

import json
import math
from typing import NamedTuple

import onnx_ir as ir

from mamba3_export.onnx.builder import Builder, Value
from mamba3_export.onnx.pointwise import Pointwise, slices, wrap
from mamba3_plugins.scan.shape import LayerShape

CHUNK = 32  # tokens; MIMO layers take half, since their work within a chunk grows with the rank squared
LOG_DECAY_FLOOR = -60.0  # far below rounding, and it keeps denormal numbers, which are slow, out of products
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class State(NamedTuple):
    angle: Value  # (batch, H, K)
    ssm: Value  # (batch, H, P, N)
    k: Value  # (batch, R, H, N)
    v: Value  # (batch, H, P)


class Operands(NamedTuple):
    """What one layer's scan reads."""

    shape: LayerShape
    proj: Value  # (batch, time, width)
    lengths: Value  # (batch,) int32
    state: State
    params: dict[str, Value]  # named as `shape.parameters`

    @classmethod
    def of(cls, node: ir.Node) -> Operands:
        """The inputs of a traced layer node."""
        shape = LayerShape(**json.loads(node.attributes["shape"].as_string()))
        proj, lengths, *rest = (value for value in node.inputs if value is not None)
        named = dict(zip([*shape.state, *shape.parameters], rest, strict=True))
        return cls(shape, proj, lengths, State(**{name: named.pop(name) for name in shape.state}), named)


class _Chunk(NamedTuple):
    """What one iteration of the loop reads."""

    z: Value  # (time, batch, H·P)
    x: Value  # (time, batch, H·P)
    bc: Value  # (time, batch, 2R·G·N)
    turn: Value  # (time, batch, K): radians for a dt of 1
    dt: Value  # (batch, H, time), as are the next three
    log_decay: Value
    now: Value  # the weight of a token's update, at that token
    later: Value  # what the next token adds to that weight
    filled: Value  # (batch, 1, 1): how many tokens are real


class _Masks(NamedTuple):
    token: Value  # (time,): s
    up_to: Value  # (time, time): s <= t
    below: Value  # (time, time): s < t


def step(g: Builder, operands: Operands) -> tuple[Value, State]:
    """The recurrence for a single token, in few nodes, since most cost more to start than to run."""
    s, proj, lengths, state, params = operands
    layer = Pointwise(g, s, params, timed=False)
    live = g.Greater(g.Cast(g.Reshape(lengths, [-1, 1, 1]), to=INT64), 0)
    live_4d = g.Unsqueeze(live, [3])
    proj = g.Reshape(g.Where(live, proj, 0.0), [0, s.width, 1, 1])
    z, x, bc, dt, a, trap, turn = g.Split(proj, layer.widths, axis=1, outputs=7)
    dt = g.Add(dt, g.Reshape(params["dt_bias"], [-1, 1, 1]))
    dt, log_decay, now, before = layer.rates(g, dt, a, trap, g.Cast(live_4d, to=FLOAT))

    angle = g.Unsqueeze(state.angle, [2])
    if s.angles:
        angle = g.Add(angle, g.Mul(g.Reshape(g.Mul(g.Tanh(turn), math.pi), [0, 1, 1, s.angles]), dt))
    k, q = layer.keys(g, _swap_12(g, bc, 2 * s.rank, s.groups, s.state_size), angle)
    z, x, x_before = (g.Reshape(part, [0, s.heads, 1, s.head_dim]) for part in (z, x, state.v))
    v, decay = layer.values(g, x), g.Exp(log_decay)

    values = g.Concat(g.Mul(layer.values(g, x_before), g.Mul(decay, before)), g.Mul(v, now), axis=2)
    keys = g.Concat(_swap_12(g, state.k, s.rank, s.heads, s.state_size), k, axis=2)
    ssm = g.Add(g.Mul(state.ssm, decay), g.MatMul(_swap(g, values), keys))
    out = g.Reshape(layer.gate(g, g.MatMul(q, _swap(g, ssm)), v, z), [0, 1, s.inner])
    return out, _next_state(g, s, state, live, State(angle, ssm, k, x))


def chunked(g: Builder, operands: Operands) -> tuple[Value, State]:
    """A `Scan` over chunks, so that work and memory grow with the length, and the graph does not."""
    s, proj, lengths, state, params = operands
    layer = Pointwise(g, s, params, timed=True)
    batch, time = g.Shape(proj, start=0, end=1), g.Shape(proj, start=1, end=2)
    size = g.Max(g.Min(time, [CHUNK // 2 if s.rank > 1 else CHUNK]), [1])  # a short input is one short chunk
    count = g.Max(g.Div(g.Add(time, g.Sub(size, [1])), size), [1])
    padded = g.Mul(count, size)
    lengths = g.Min(g.Cast(lengths, to=INT64), time)

    # One gather puts time first, fills the last chunk, and reads a row of zeros in place of any padding.
    token = g.Reshape(_count_to(g, padded), [-1, 1])
    real = g.Less(token, lengths)
    rows = g.Pad(g.Reshape(proj, [-1, s.width]), [0, 0, 1, 0])
    index = g.Where(real, g.Add(token, g.Mul(_count_to(g, batch), time)), g.Mul(batch, time))
    z, x, bc, dt, a, trap, turn = slices(g, g.Gather(rows, index, axis=0), layer.widths)
    dt, real = g.Add(dt, params["dt_bias"]), g.Unsqueeze(g.Cast(real, to=FLOAT), [2])
    dt, log_decay, now, before = layer.rates(g, dt, a, trap, real)

    # Each update enters the state with its total weight, so no term crosses from one chunk to the next.
    first = g.Reshape(g.Gather(before, 0, axis=0), [-1, s.heads, 1, 1, 1])
    later = g.Slice(g.Pad(before, [0, 0, 0, 1, 0, 0]), [1], g.Add(padded, 1), [0])
    carried = layer.values(g, g.Mul(g.Reshape(state.v, [-1, s.heads, 1, 1, s.head_dim]), first))
    k_before = _swap_12(g, state.k, s.rank, s.heads, s.state_size)
    start = state._replace(ssm=g.Add(state.ssm, g.MatMul(_swap(g, g.Squeeze(carried, [3])), k_before)))

    def cut(tokens: Value, width: int) -> Value:
        return g.Reshape(tokens, g.dims(count, size, batch, width))

    dt, log_decay, now, later = (
        g.Transpose(cut(rate, s.heads), perm=[0, 2, 3, 1]) for rate in (dt, log_decay, now, later)
    )
    starts = g.Mul(g.Unsqueeze(_count_to(g, count), [1]), size)
    chunks = _Chunk(
        cut(z, s.inner),
        cut(x, s.inner),
        cut(bc, layer.widths[2]),
        cut(g.Mul(g.Tanh(turn), math.pi), s.angles) if s.angles else dt,  # unused without rotation
        dt,
        log_decay,
        now,
        later,
        g.Reshape(g.Min(g.Sub(lengths, starts), size), g.dims(count, batch, 1, 1)),
    )
    across = _count_to(g, size)
    down = g.Unsqueeze(across, [1])
    masks = _Masks(across, *(g.Cast(g.node(op, across, down), to=FLOAT) for op in ("LessOrEqual", "Less")))
    body = _loop_body(Builder(f"{g.prefix}/chunk"), layer, masks)
    *final, outs = g.Scan(*start, *chunks, outputs=5, body=body, num_scan_inputs=len(chunks))
    outs = g.Slice(g.Reshape(outs, g.dims(padded, batch, s.inner)), [0], time, [0])
    return g.Transpose(outs, perm=[1, 0, 2]), State(*final)


def _loop_body(g: Builder, layer: Pointwise, masks: _Masks) -> ir.Graph:
    s = layer.shape
    state = State(*(ir.val(f"{g.prefix}/{part}", FLOAT, (None, *s.state[part])) for part in State._fields))
    chunk = _Chunk(*(ir.val(f"{g.prefix}/{part}", FLOAT, (None,) * 3) for part in _Chunk._fields))
    chunk.filled.dtype = INT64
    out, after = _chunk(g, layer, chunk, state, masks)
    for value, before in zip((*after, out), (*state, chunk.x), strict=True):
        value.dtype, value.shape = FLOAT, before.shape
    return g.graph([*state, *chunk], [*after, out])


def _chunk(g: Builder, layer: Pointwise, chunk: _Chunk, state: State, masks: _Masks) -> tuple[Value, State]:
    """One chunk, as gated linear attention. Within the products, ranks and time are one axis."""
    s = layer.shape

    def heads_first(x: Value, ranks: int, heads: int, width: int) -> Value:
        return g.Transpose(g.Reshape(x, [0, 0, ranks, heads, width]), perm=[1, 3, 2, 0, 4])

    def decay(log_terms: Value) -> Value:
        return g.Exp(g.Clip(g.MatMul(masks.up_to, log_terms), LOG_DECAY_FLOOR))

    def last(x: Value, axis: int = 2) -> Value:
        return g.Gather(x, [-1], axis=axis)

    def per_rank(x: Value, rows: bool, columns: bool) -> Value:
        return g.Tile(x, [1, 1, s.rank if rows else 1, s.rank if columns else 1]) if s.rank > 1 else x

    angle = g.Unsqueeze(state.angle, [2, 3])
    if s.angles:
        turn = g.Mul(heads_first(chunk.turn, 1, 1, s.angles), g.Unsqueeze(chunk.dt, [2, 4]))
        angle = g.Add(angle, g.CumSum(wrap(g, turn), 3))
    keys, queries = layer.keys(g, heads_first(chunk.bc, 2 * s.rank, s.groups, s.state_size), angle)
    z, x = (heads_first(part, 1, s.heads, s.head_dim) for part in (chunk.z, chunk.x))
    values = layer.values(g, x)
    k, q = (g.Reshape(part, [0, 0, -1, s.state_size]) for part in (keys, queries))
    v = g.Reshape(values, [0, 0, -1, s.head_dim])

    # Each span's log-decay is summed on its own: a difference of running sums would cancel.
    log_decay = g.Unsqueeze(chunk.log_decay, [3])
    from_start, between = decay(log_decay), decay(g.Mul(log_decay, masks.below))
    now, later = g.Unsqueeze(chunk.now, [2]), g.Unsqueeze(chunk.later, [2])
    weights = g.Mul(between, g.Add(g.Mul(now, masks.up_to), g.Mul(later, masks.below)))  # of token s, at t
    scores = g.Mul(g.MatMul(q, _swap(g, k)), per_rank(weights, True, True))
    y = g.Mul(g.MatMul(q, _swap(g, state.ssm)), per_rank(from_start, True, False))
    y = g.Reshape(g.Add(y, g.MatMul(scores, v)), [0, 0, s.rank, -1, s.head_dim])
    kept = g.Reshape(per_rank(g.Mul(last(between), g.Add(now, later)), False, True), [0, 0, -1, 1])
    ssm = g.Add(g.Mul(state.ssm, last(from_start)), g.MatMul(_swap(g, g.Mul(v, kept)), k))

    is_last = g.Unsqueeze(g.Cast(g.Equal(masks.token, g.Sub(chunk.filled, 1)), to=FLOAT), [1, 2])
    after = State(last(angle, 3), ssm, g.MatMul(is_last, keys), g.MatMul(is_last, x))
    out = g.Reshape(g.Transpose(layer.gate(g, y, values, z), perm=[3, 0, 1, 2, 4]), [0, 0, s.inner])
    return out, _next_state(g, s, state, g.Greater(chunk.filled, 0), after)


def _next_state(g: Builder, s: LayerShape, before: State, live: Value, after: State) -> State:
    """`after`, which has heads first, in the state's layout. Rows that are not `live` had no token."""
    angle = g.Identity(before.angle)
    if s.angles:
        angle = g.Where(live, wrap(g, g.Reshape(after.angle, [0, s.heads, s.angles])), before.angle)
    k = g.Where(g.Unsqueeze(live, [3]), _swap_12(g, after.k, s.heads, s.rank, s.state_size), before.k)
    return State(angle, after.ssm, k, g.Where(live, g.Reshape(after.v, [0, s.heads, s.head_dim]), before.v))


def _swap(g: Builder, x: Value) -> Value:
    return g.Transpose(x, perm=[0, 1, 3, 2])


def _swap_12(g: Builder, x: Value, first: int, second: int, width: int) -> Value:
    """The numbers of a (batch, first, second, width) tensor as (batch, second, first, width)."""
    if 1 in (first, second):
        return g.Reshape(x, [-1, second, first, width])
    return g.Transpose(g.Reshape(x, [-1, first, second, width]), perm=[0, 2, 1, 3])


def _count_to(g: Builder, size: Value) -> Value:
    return g.Range(0, g.Squeeze(size), 1)

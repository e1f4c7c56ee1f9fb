"""Rules for layers with state of their own: PyTorch's recurrent layers, and a user's `Stateful` modules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mamba3_model.streaming.replay.timeline import Layout, Piece, Summary, Timed, Unsupported
from mamba3_model.streaming.replay.totals import last_frame
from mamba3_model.streaming.stateful import Stateful

# Garbage must leave the state alone. One more input feature, which is 1 on garbage, saturates each gate in
# this direction. The gates are in PyTorch's order.
_HOLD = {"gru": (0, 1, 0), "lstm": (-1, 1, 0, 0)}
_SATURATED = 1e3


def _steps(kind: str, x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One layer over (time, batch, features): every hidden state, and the last cell state of an LSTM."""
    cell, hidden = getattr(torch, f"{kind}_cell"), []
    for frame in x:
        h, c = cell(frame, (h, c), *weights) if kind == "lstm" else (cell(frame, h, *weights), c)
        hidden.append(h)
    return torch.stack(hidden), c.clone()


# PyTorch traces its own recurrent layers for one length. Export translates this operator to ONNX's.
_operator = torch.library.custom_op("mamba3::recurrent", _steps, mutates_args=())
_operator.register_fake(
    lambda kind, x, h, c, weights: (h.new_empty(x.shape[0], *h.shape), torch.empty_like(c))
)
OPERATOR = torch.ops.mamba3.recurrent.default


def _recurrent(
    kind: str,
    piece: Piece,
    out: Layout,
    input: Timed,
    initial: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if input.layout.axis != int(batch_first):
        return NotImplemented
    initial, count = list(initial) if kind == "lstm" else [initial], len(weights) // layers
    if bidirectional or not all(isinstance(x, Tensor) for x in initial):
        raise Unsupported("a recurrent layer that is bidirectional, or starts from a result over time")
    input = piece.delayed(input)
    x, within = piece.clean(input), piece.within(input.span)
    x = x.transpose(0, 1) if batch_first else x
    width = initial[-1].shape[2]
    layout = replace(out, shape=(1, out.shape[1 - out.axis], width), axis=0, batch=1)
    outputs = replace(layout, shape=(*layout.shape[:2], out.shape[2]))
    if count % 2:
        # An LSTM with proj_size carries its state before the projection, and so can start only from zeros.
        initial[0] = torch.zeros_like(initial[1])
    finals: list[list[Summary]] = [[], []]
    for layer in range(layers):
        own = list(weights[layer * count : (layer + 1) * count])
        if (projection := own.pop() if count % 2 else None) is not None:
            own[1] = own[1] @ projection
        own += [] if has_biases else [own[0].new_zeros(len(own[0]))] * 2
        if within is not None and kind in _HOLD:
            gates = torch.cat([own[0].new_full((width, 1), _SATURATED * sign) for sign in _HOLD[kind]])
            own[0] = torch.cat([own[0], gates], 1)
            x = torch.cat([x, layout.along((~within).float()).expand(*x.shape[:2], 1)], 2)
        # The state is kept relative to the initial one, so that a new stream's is zero.
        names, stored = zip(*(piece.read(kind, layout.shape) for _ in initial), strict=True)
        state = [layout.spread(kept)[0] + start[layer] for kept, start in zip(stored, initial, strict=True)]
        x, cell = (_operator if torch.compiler.is_exporting() else _steps)(kind, x, state[0], state[-1], own)
        for name, after, start in zip(names, (x[-1], cell), initial, strict=False):
            piece.write(name, layout.collect((after - start[layer])[None], piece.streams))
        x = x if projection is None else x @ projection.T
        if piece.wanted[1]:
            finals[0].append(last_frame(piece, Timed(x, outputs, input.delay)))
        finals[1].append(Summary(cell[None], frozenset([input.span])))
    results = [replace(own[0], x=torch.cat([one.x for one in own])) if own else None for own in finals]
    return [Timed(x.transpose(0, 1) if batch_first else x, out, input.delay), *results[: len(initial)]]


def _declared(piece: Piece, out: Layout, x: Timed, module: Stateful) -> Any:
    if x.layout.axis != 1:
        return NotImplemented
    x, rows = piece.delayed(x), x.layout.shape[0]
    layouts = {name: replace(x.layout, shape=(rows, *shape)) for name, shape in module.state_shapes.items()}
    slots = [(layout, *piece.read(f"{name}_", layout.shape)) for name, layout in layouts.items()]
    before = [layout.spread(kept) for layout, _, kept in slots]
    y, *after = module.advance(piece.clean(x), *before)
    if (found := [one.shape[1:] for one in after]) != [one.shape[1:] for one in before]:
        raise Unsupported(f"a next state of shapes {[*map(tuple, found)]}, which are not the declared ones")
    for (layout, name, _), state in zip(slots, after, strict=True):
        piece.write(name, layout.collect(state, piece.streams))
    return Timed(y, out, x.delay * out.frames // x.layout.frames)


RULES: dict[str, Callable[..., Any]] = {
    "declared_state": _declared,
    **{kind: partial(_recurrent, kind) for kind in ("gru", "lstm", "rnn_tanh", "rnn_relu")},
}

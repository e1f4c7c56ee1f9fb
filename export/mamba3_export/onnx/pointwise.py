"""What a Mamba-3 layer does to each token alone, before and after its recurrence, in standard operators.

Tensors are laid out as (batch, head, rank, time, feature), with 1 on the axes they don't have. A single step
has no time axis. Work on weights alone is built once, outside any loop, and ONNX Runtime folds it.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from mamba3_export.onnx.builder import Builder, Value
from mamba3_plugins.scan.shape import LayerShape


class Rates(NamedTuple):
    dt: Value
    log_decay: Value
    now: Value  # λ·dt, the weight of a token's own update
    before: Value  # (1 − λ)·dt, the weight of the update before it


class Pointwise:
    def __init__(self, g: Builder, shape: LayerShape, params: dict[str, Value], timed: bool) -> None:
        self.shape = shape
        h, p, n, r, k = shape.heads, shape.head_dim, shape.state_size, shape.rank, shape.angles
        time = [1] * timed
        # Of in_proj's output: z, x, B and C together, dt, A, trap and the angles.
        self.widths = [shape.inner, shape.inner, 2 * r * shape.groups * n, h, h, h, k]
        self.d = g.Reshape(params["D"], [h, 1, *time, 1])
        self.mimo = {c: g.Reshape(params[f"mimo_{c}"], [h, r, *time, p]) for c in "xzo" if shape.is_mimo}
        self.norm = g.Reshape(params["norm.weight"], [h, 1, *time, p]) if shape.out_norm else None
        # B and C go through the same steps, so they travel as one tensor of 2R ranks.
        self.bc_norm = g.Concat(*(g.Expand(params[f"{c}_norm.weight"], [r, *time, n]) for c in "BC"), axis=0)
        bias = g.Reshape(g.Concat(params["B_bias"], params["C_bias"], axis=1), [h, 2 * r, *time, n])
        # The features in runs, so that those which don't rotate take no part in the rotation.
        runs = {"u": k, "gap": n // 2 - k, "w": k, "rest": n - n // 2 - k}
        runs = runs if shape.is_mimo else {"pairs": 2 * k, "rest": n - 2 * k}
        self.runs = {name: size for name, size in runs.items() if size}
        self.bias = dict(zip(self.runs, slices(g, bias, list(self.runs.values())), strict=True))
        if "pairs" in self.runs:
            self.partner_bias = self._partners(g, self.bias["pairs"])

    def rates(self, g: Builder, dt: Value, a: Value, trap: Value, real: Value) -> Rates:
        """In any layout. `dt` has its bias, and `real` is 1 for a token and 0 for padding."""
        dt, floor = g.Mul(g.Softplus(dt), real), -float(self.shape.a_floor)
        if self.shape.a_activation == "softplus":
            a = g.Min(g.Neg(g.Softplus(a)), floor)
        else:  # on either side of 0, the heavy tail is the larger of 1 + a and 1 / (1 + |a|)
            a = g.Min(g.Sub(-1.0, a), g.Reciprocal(g.Sub(-1.0, g.Abs(a))), floor)
        return Rates(dt, g.Mul(a, dt), g.Mul(g.Sigmoid(trap), dt), g.Mul(g.Sigmoid(g.Neg(trap)), dt))

    def keys(self, g: Builder, bc: Value, angle: Value) -> tuple[Value, Value]:
        """k and q, from B and C as (batch, G, 2R, time, N)."""
        s = self.shape
        bc = g.Mul(self._unit_rms(g, bc, s.state_size), self.bc_norm)
        if s.groups > 1:
            bc = g.Gather(bc, np.arange(s.heads) // (s.heads // s.groups), axis=1)
        shared = self._cut(g, bc)
        runs = {name: g.Add(x, self.bias[name]) for name, x in shared.items()}
        if s.angles:
            cos, sin = g.Cos(angle), g.Sin(angle)
            if s.is_mimo:
                u, w = runs["u"], runs["w"]
                runs["u"], runs["w"] = (
                    g.Sub(g.Mul(u, cos), g.Mul(w, sin)),
                    g.Add(g.Mul(u, sin), g.Mul(w, cos)),
                )
            else:
                twice = np.eye(s.angles).repeat(2, axis=1)
                partners = g.Add(self._partners(g, shared["pairs"]), self.partner_bias)
                runs["pairs"] = g.Add(
                    g.Mul(runs["pairs"], g.MatMul(cos, twice)), g.Mul(partners, g.MatMul(sin, twice))
                )
        return g.Split(g.Concat(*runs.values(), axis=-1), [s.rank, s.rank], axis=2, outputs=2)

    def values(self, g: Builder, x: Value) -> Value:
        return g.Mul(x, self.mimo["x"]) if self.shape.is_mimo else x

    def gate(self, g: Builder, y: Value, v: Value, z: Value) -> Value:
        """From S·q to the layer's output, with one rank."""
        s = self.shape
        y = g.Add(y, g.Mul(v, self.d))
        if self.norm is not None:
            y = g.Mul(self._unit_rms(g, y, s.head_dim), self.norm)
        z = g.Mul(z, self.mimo["z"]) if s.is_mimo else z
        y = g.Mul(y, g.Mul(z, g.Sigmoid(z)))
        return g.ReduceSum(g.Mul(y, self.mimo["o"]), [2]) if s.is_mimo else y

    def _cut(self, g: Builder, x: Value) -> dict[str, Value]:
        sizes = list(self.runs.values())
        pieces = g.Split(x, sizes, axis=-1, outputs=len(sizes)) if len(sizes) > 1 else [x]
        return dict(zip(self.runs, pieces, strict=True))

    def _partners(self, g: Builder, pairs: Value) -> Value:
        """Each pair (u, w) as (−w, u). A product is faster than a `Gather` of single numbers."""
        return g.MatMul(pairs, np.kron(np.eye(self.shape.angles), [[0, 1], [-1, 0]]))

    def _unit_rms(self, g: Builder, x: Value, width: int) -> Value:
        """In the form that ONNX Runtime fuses into one node, which must end in a weight."""
        mean = g.ReduceMean(g.Pow(x, 2.0), [-1])
        return g.Mul(g.Div(x, g.Sqrt(g.Add(mean, float(self.shape.norm_eps)))), np.ones(width))


def slices(g: Builder, x: Value, sizes: list[int]) -> list[Value]:
    """Consecutive pieces of the last axis."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [g.Slice(x, [start], [end], [-1]) for start, end in edges]


def wrap(g: Builder, angle: Value) -> Value:
    return g.Sub(angle, g.Mul(g.Round(g.Div(angle, math.tau)), math.tau))

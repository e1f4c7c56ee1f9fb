"""ONNX translations of PyTorch operators: our scan, and those that the exporter gets wrong or slow."""

from __future__ import annotations

import dataclasses
import json
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx.defs import OpSchema
from onnxscript import opset18, values
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from mamba3_export.trace.size_guards import Untraceable
from mamba3_model.streaming.replay import recurrent
from mamba3_model.streaming.replay.spellings import SPELLINGS
from mamba3_plugins.scan.shape import LayerShape

op: Any = opset18  # its annotations describe run-time tensors, not the symbolic ones of a trace
OPSET = 18
_MOST_PIECES = 64
DOMAIN, LAYER = "mamba3", "Layer"  # the node that stands for one scan until a graph's lowering replaces it


def _scan(proj: Any, params: Any, state: Any, lengths: Any, cu_seqlens: None, _: bool, *settings: Any) -> Any:
    """onnxscript makes a node only from a schema, of which it reads just the names."""
    shape = LayerShape(*settings)
    names = ("proj", "lengths", *shape.state, *shape.parameters), ("out", *shape.state)
    inputs, outputs = ([OpSchema.FormalParameter(name, "tensor(float)") for name in own] for own in names)
    attributes = [OpSchema.Attribute("shape", OpSchema.AttrType.STRING)]
    schema = OpSchema(LAYER, DOMAIN, 1, inputs=inputs, outputs=outputs, attributes=attributes)
    layer = values.Op(values.Opset(DOMAIN, 1), LAYER, schema)
    return layer(proj, lengths, *state, *params, shape=json.dumps(dataclasses.asdict(shape)))


def _recurrent(kind: str, x: Any, h: Any, c: Any, weights: Any) -> Any:
    """ONNX's recurrent operators order their gates differently, and have an axis for the direction."""
    order, first = {"gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}.get(kind, (0,)), op.Constant(value_ints=[0])
    size = weights[1].shape[1]
    rows = op.Constant(value_ints=[gate * size + row for gate in order for row in range(size)])
    w, r, *biases = (op.Unsqueeze(op.Gather(weight, rows, axis=0), first) for weight in weights)
    given = x, w, r, op.Concat(*biases, axis=1), None, op.Unsqueeze(h, first)
    if kind == "lstm":
        y, _, last = op.LSTM(*given, op.Unsqueeze(c, first), hidden_size=size)
        c = op.Squeeze(last, first)
    elif kind == "gru":
        y, _ = op.GRU(*given, hidden_size=size, linear_before_reset=1)
    else:
        y, _ = op.RNN(*given, hidden_size=size, activations=[kind.removeprefix("rnn_").title()])
    return op.Squeeze(y, op.Constant(value_ints=[1])), op.Identity(c)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """A Gemm reads the weight as it is stored. The default translation transposes it first."""
    rows, columns = weight.shape
    y = op.Gemm(op.Reshape(x, op.Constant(value_ints=[-1, columns])), weight, bias, transB=1)
    return op.Reshape(y, op.Concat(op.Shape(x, end=-1), op.Constant(value_ints=[rows]), axis=0), allowzero=1)


def _rms_norm(x: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    """In the form that ONNX Runtime and TensorRT fuse."""
    axes = op.Constant(value_ints=list(range(-len(normalized_shape), 0)))
    mean = op.ReduceMean(op.Pow(x, op.Constant(value_float=2.0)), axes)
    floor = op.Constant(value_float=torch.finfo(torch.float32).eps if eps is None else eps)
    y = op.Div(x, op.Sqrt(op.Add(mean, floor)))
    return y if weight is None else op.Mul(y, weight)


def _atan2(y: Any, x: Any) -> Any:
    """The default translation is off by pi or 2 pi where either is zero, and turns NaN into zero."""
    zero, one, pi = (op.Cast(op.Constant(value_float=c), to=y.dtype) for c in (0.0, 1.0, math.pi))

    def negative(value: Any) -> Any:  # true of -0 too, whose reciprocal is -infinity
        return op.Or(op.Less(value, zero), op.Less(op.Div(one, value), zero))

    rise, run = op.Abs(y), op.Abs(x)
    angle = op.Atan(op.Where(op.Equal(rise, run), op.Sign(rise), op.Div(rise, run)))  # no 0/0 or inf/inf
    angle = op.Where(negative(x), op.Sub(pi, angle), angle)
    return op.Where(negative(y), op.Neg(angle), angle)


def _floor_divide(a: Any, b: Any) -> Any:
    """Of sizes. The default rounds towards zero, which breaks the ceiling -(-a // b)."""
    a, b = (op.Constant(value_int=x) if isinstance(x, int) else x for x in (a, b))
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _angle(input: Any) -> Any:
    """A complex angle's translation has atan2's fault, and the table takes none for complex inputs."""
    return torch.atan2(*torch.view_as_real(input).unbind(-1)[::-1]) if input.is_complex() else input.angle()


def _adaptive_avg_pool(input: Any, output_size: Any, axes: int) -> Any:
    """As products with averaging matrices. The default freezes the windows of the traced length."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    for axis, count in enumerate(sizes, -axes):
        if count is not None:
            length = input.shape[axis]
            at, edge = torch.arange(length)[:, None] * count, torch.arange(count) * length
            windows = ((at + count > edge) & (at < edge + length)).to(input.dtype)
            input = (input.movedim(axis, -1) @ (windows / windows.sum(0))).movedim(-1, axis)
    return input


def _interpolate(input: Any, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    """Resize rounds otherwise than PyTorch, and so picks a neighbouring frame at some lengths."""
    result, mode = F.interpolate(input, size, scale_factor, **options), options.get("mode", "nearest")
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * (input.ndim - 2)
    for length, factor in zip(input.shape[2:], factors, strict=True):
        if factor is not None and not isinstance(length, int):
            _check_factor(factor)
    if mode == "area":
        return _adaptive_avg_pool(input, result.shape[2:], input.ndim - 2)
    if mode not in ("nearest", "nearest-exact") or all(factor in (1, 2, 4, 8) for factor in factors):
        return result
    for axis, factor in enumerate(factors, 2):
        before, after = (torch.full((), x.shape[axis]).float() for x in (input, result))
        step = before / after if factor is None or options.get("recompute_scale_factor") else 1 / factor
        at = torch.arange(result.shape[axis]).float() + 0.5 * (mode == "nearest-exact")
        input = input.index_select(axis, (at * step).minimum(before - 1).long())
    return input


def _check_factor(factor: float) -> None:
    """PyTorch scales a length in float64, and a graph in float32."""
    lengths = np.arange(1 << 16)
    if (
        wrong := lengths[np.floor(lengths * factor) != np.floor(np.float32(lengths) * np.float32(factor))]
    ).size:
        raise Untraceable(
            f"a graph would round interpolate's scale_factor={factor} to another length than PyTorch does, "
            f"first at {wrong[0]} frames: give size= in whole numbers, such as time * 7 // 5"
        )


def _max_pool1d(
    input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **options: Any
) -> Any:
    """In two dimensions, since the default freezes the length."""

    def pair(first: int, size: Any) -> tuple[int, int]:
        return first, size[0] if isinstance(size, Sequence) else size

    sizes = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return F.max_pool2d(input.unsqueeze(-2), *sizes, **options).squeeze(-2)


def _chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    """As slices. The default would freeze the size of the axis, as when two directions share the batch."""
    size = input.shape[dim]
    if isinstance(size, int) or not _divides(chunks, size):
        return torch.chunk(input, chunks, dim)
    return tuple(input.narrow(dim, index * (size // chunks), size // chunks) for index in range(chunks))


def _split(tensor: Any, split_size: Any = None, dim: int = 0, split_size_or_sections: Any = None) -> Any:
    """As `_chunk`, where the size of a piece is itself traced, as in `both.split(batch)`."""
    piece = split_size_or_sections if split_size is None else split_size
    if isinstance(piece, torch.SymInt):
        for count in range(1, _MOST_PIECES + 1):
            if statically_known_true(tensor.shape[dim] == count * piece):
                return _chunk(tensor, count, dim)
    return torch.split(tensor, piece, dim)


def _divides(count: int, size: Any) -> bool:
    return statically_known_true(size % count == 0)


def _recurrent_layers(kind: str, input: Any, initial: Any, weights: Any, *options: Any) -> Any:
    """Each layer and direction as our operator, since the default freezes the length of some."""
    if not isinstance(options[0], bool) or len(weights) // options[1] // (1 + options[4]) % 2:
        return getattr(torch, kind)(input, initial, weights, *options)  # a packed sequence, or proj_size
    has_biases, layers, _, _, bidirectional, batch_first = options
    h, c = initial if kind == "lstm" else (initial, initial)
    x, count, finals = input.transpose(0, 1) if batch_first else input, 4 if has_biases else 2, list[Any]()
    for _ in range(layers):
        directions = []
        for backwards in range(1 + bidirectional):
            own = list(weights[(index := len(finals)) * count :][:count])
            own += [] if has_biases else [own[0].new_zeros(len(own[0]))] * 2
            y, cell = recurrent.OPERATOR(kind, x.flip(0) if backwards else x, h[index], c[index], own)
            directions.append(y.flip(0) if backwards else y)
            finals.append((y[-1], cell))
        x = torch.cat(directions, 2)
    states = [torch.stack(parts) for parts in zip(*finals, strict=True)]
    return x.transpose(0, 1) if batch_first else x, *states[: 1 + (kind == "lstm")]


def _spelt_out(func: Any, *args: Any, **kwargs: Any) -> Any:
    """With Fourier transforms as matrix products, as when streaming. The default `istft` does not load."""
    result = SPELLINGS[func.__name__](*args, **kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


class Rewrites(TorchFunctionMode):
    """Replaces functions before they are traced, where a translation would come too late."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return _REWRITES.get(func, func)(*args, **kwargs or {})


_REWRITES: dict[Any, Any] = {
    torch.chunk: _chunk,
    torch.Tensor.chunk: _chunk,
    torch.split: _split,
    torch.Tensor.split: _split,
    torch.stft: partial(_spelt_out, torch.stft),
    torch.istft: partial(_spelt_out, torch.istft),
    torch.angle: _angle,
    torch.Tensor.angle: _angle,
    **{getattr(torch, x): partial(_recurrent_layers, x) for x in ("gru", "lstm", "rnn_tanh", "rnn_relu")},
    F.interpolate: _interpolate,
    F.max_pool1d: _max_pool1d,
    F.adaptive_avg_pool1d: partial(_adaptive_avg_pool, axes=1),
    F.adaptive_avg_pool2d: partial(_adaptive_avg_pool, axes=2),
}
TRANSLATIONS: dict[Any, Any] = {
    torch.ops.mamba3.scan.default: _scan,
    operator.floordiv: _floor_divide,
    recurrent.OPERATOR: _recurrent,
    torch.ops.aten.atan2.default: _atan2,
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.rms_norm.default: _rms_norm,
}

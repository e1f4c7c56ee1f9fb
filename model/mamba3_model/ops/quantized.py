"""Products with a quantised weight, none of which keeps a widened copy or saves one for the backward pass.

On a GPU, a kernel reads the codes, unless the tokens are very many. Otherwise the weight is dequantised
a piece of rows at a time, into memory that the allocator hands out again for the next piece.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba3_model.ops import gpu
from mamba3_plugins.cuda.launch import Device, Plan
from mamba3_plugins.dense import qualify
from mamba3_plugins.dense.quantized import LINEAR_TOKENS

if TYPE_CHECKING:
    from mamba3_model.layers.quantized import QuantizedWeight

# On a GPU, any matrix of the official sizes but the head is one piece. On a CPU, a piece stays in the cache.
PIECE_WEIGHTS = {"cuda": 1 << 25, "cpu": 1 << 19}


def operands(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The weight's tensors, as fields of the kernels' Args."""
    tensors = {"codes": weight.codes, "scales": weight.scales, "weight": weight.tail}
    return {name: gpu.readable(x) for name, x in tensors.items() if x is not None}


def lookup(weight: QuantizedWeight, ids: Tensor) -> Tensor:
    """`weight.lookup(ids)` in one launch, for ids that have been checked."""
    out = _dequantized(weight, True, ids.numel(), ids.numel(), ids=ids.long().contiguous())
    return weight.lookup(ids) if out is None else out.view(*ids.shape, weight.packing.columns)


def pieces(
    weight: QuantizedWeight, dtype: torch.dtype, overlap: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    """Each piece's rows, and their weights. Drop a piece before you ask for the next."""
    rows, columns = weight.shape
    step = max(PIECE_WEIGHTS.get(weight.device.type, 1 << 25) // columns // 64, 1) * 64
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield slice(start, stop), _rows(weight, start, stop, dtype, overlap)


def _rows(weight: QuantizedWeight, start: int, stop: int, dtype: torch.dtype, overlap: bool) -> Tensor:
    coded = len(weight.codes)
    count = max(min(stop, coded) - start, 0)
    out = _dequantized(weight, dtype != weight.dtype, stop - start, count, overlap, first=start)
    if out is None:
        return weight.dequantize(start, stop, dtype)
    if weight.tail is not None and stop > coded:
        out[count:] = weight.tail[max(start - coded, 0) : stop - coded]
    return out.to(dtype)


def _dequantized(
    weight: QuantizedWeight, wide: bool, rows: int, count: int, overlap: bool = False, **which: Any
) -> Tensor | None:
    """A matrix of `rows` rows, whose first `count` the kernel has filled. None if the kernel can't run."""
    codes, scales = weight.codes, weight.scales
    device = gpu.device_of(codes) if count and scales.dtype in gpu.DTYPES else None
    plan = device and qualify.dequantize(
        device, gpu.DTYPES[scales.dtype], weight.packing, count, wide, overlap
    )
    if not (device and plan):
        return None
    out = gpu.empty((rows, weight.packing.columns), torch.float32 if wide else scales.dtype, codes)
    gpu.run(device, plan, out=out, codes=gpu.readable(codes), scales=scales.contiguous(), **which)
    return out


def linear_plan(device: Device, weight: QuantizedWeight, tokens: int, overlap: bool) -> Plan | None:
    """The launches that read the codes for this many tokens, if any do. Compiles and checks on first use."""
    sizes = gpu.DTYPES[weight.dtype], weight.packing
    if plan := qualify.matmul(device, *sizes, tokens, overlap):
        return plan
    plans = qualify.matvecs(device, "linear", *sizes, False, 0.0, overlap) if tokens <= LINEAR_TOKENS else ()
    return plans[tokens - 1] if tokens <= len(plans) else None


def product(
    x: Tensor,
    weight: QuantizedWeight,
    *,
    wide: bool = False,
    onto: Tensor | None = None,
    overlap: bool = False,
) -> Tensor:
    """(tokens, columns) times the weight's transpose, in the dtype of `x`. It has no gradient.

    Args:
        wide: Give the sums as float32, unrounded.
        onto: Add the result to this contiguous matrix, and return that.
        overlap: Read the weight while the launch before this one runs, which must not be writing it.
    """
    out = (
        gpu.empty((len(x), weight.shape[0]), torch.float32 if wide else x.dtype, x) if onto is None else onto
    )
    if not len(x):
        return out
    device = gpu.device_of(x) if x.dtype == weight.dtype and x.dtype in gpu.DTYPES else None
    if device and (plan := linear_plan(device, weight, len(x), overlap)):
        result = {"logits" if wide else "out": out}
        fields = {"input": gpu.readable(x), **result, **operands(weight)}
        gpu.run(device, plan, **fields, accumulate=int(onto is not None))
        return out
    with torch.autocast(x.device.type, enabled=False):
        for rows, piece in pieces(weight, x.dtype, overlap):
            if onto is not None:
                out[:, rows].addmm_(x, piece.T)
            elif wide:
                gpu.matmul_f32(x, piece.T, out[:, rows])
            else:
                torch.mm(x, piece.T, out=out[:, rows])
            del piece
    return out


def input_gradient(d_out: Tensor, weight: QuantizedWeight, wide: bool = False) -> Tensor:
    """(tokens, rows) times the weight, in the dtype of `d_out` or, if `wide`, as float32."""
    total: Any = None
    with torch.autocast(d_out.device.type, enabled=False):
        for rows, piece in pieces(weight, d_out.dtype):
            if len(piece) == weight.shape[0] and not wide:
                return d_out @ piece
            part = gpu.matmul_f32(d_out[:, rows], piece)
            total = part if total is None else total.add_(part)
            del piece, part
    return total if wide else total.to(d_out.dtype)


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """`F.linear`, with a gradient for `x` and the bias. It follows autocast."""
    if torch.is_autocast_enabled(kind := x.device.type):
        x = x.to(torch.get_autocast_dtype(kind))
    out = _Product.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias.to(out.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return product(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return input_gradient(d_out, ctx.weight), None

"""Adapting a quantised bundle's graphs to TensorRT, whose weight-only products take signed 4-bit codes.

Given 8-bit codes with scales by block, its builder would widen the whole matrix on every call. So such a code
becomes two of 4 bits, 16 * high + low, in a row of twice the length that multiplies the input twice over.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mamba3_export.onnx import quantized
from mamba3_export.onnx.builder import Builder, Value
from mamba3_plugins.quantized import CODES, SCALES, Packing
from mamba3_runtime.bundle.manifest import WEIGHTS, Manifest

_FLOAT = ir.DataType.FLOAT
_ROWS = 1024  # repacked at a time


def repack(path: Path, manifest: Manifest, has_bf16: bool) -> None:
    """Rewrite a graph, and the weights file beside it, in place. Both must be private copies."""
    model, weights = ir.load(path), np.memmap(path.with_name(WEIGHTS))
    multiplies = (ir.DataType.FLOAT16, *[ir.DataType.BFLOAT16] * has_bf16)
    quantized.dequantize_products(model, multiplies)
    for name, packing in manifest.packings.items():
        codes, scales = (model.graph.initializers[f"{name}.{part}"] for part in (CODES, SCALES))
        _sign(quantized.content(codes, weights).reshape(packing.rows - packing.tail, -1), packing.bits)
        _replace_readers(codes, _scales(scales, weights, packing, multiplies), packing)
    weights.flush()
    RemoveUnusedNodesPass()(model)
    ir.save(model, path)


def _sign(codes: np.ndarray, bits: int) -> None:
    if bits == 4:
        codes ^= 0x88
        return
    for start in range(0, len(codes), _ROWS):
        shifted = codes[start : start + _ROWS] + 8  # which no code overflows: see Packing.highest
        halves = np.concatenate([shifted >> 4, shifted & 15], 1) ^ 8
        codes[start : start + _ROWS] = halves[:, ::2] | halves[:, 1::2] << 4


def _scales(stored: Any, weights: np.ndarray, packing: Packing, multiplies: tuple[ir.DataType, ...]) -> Value:
    scales = quantized.content(stored, weights).view(stored.dtype.numpy()).reshape(-1, packing.blocks)
    scales = scales.astype(np.float32)
    scales = np.concatenate([16 * scales, scales], 1) if packing.bits == 8 else scales
    dtype, name = stored.dtype if stored.dtype in multiplies else _FLOAT, f"{stored.name}/repacked"
    value = ir.val(name, const_value=ir.tensor(scales.astype(dtype.numpy()), name=name))
    stored.graph.register_initializer(value)
    return value


def _replace_readers(codes: Value, scales: Value, packing: Packing) -> None:
    halves, width = packing.bits // 4, packing.blocks * packing.block
    quantized.reinterpret(codes, ir.DataType.INT4, [packing.rows - packing.tail, halves * width])
    for reader in codes.consumers():
        g = Builder(f"{reader.name}/signed")
        weight = g.DequantizeLinear(codes, scales, axis=1, block_size=packing.block)
        if reader.op_type == "Gather":  # the builder fuses the two, and widens only the rows that are picked
            rows = g.Cast(g.Gather(weight, reader.inputs[1]), to=_FLOAT)
            total = g.Add(*g.Split(rows, axis=1, num_outputs=2, outputs=2))
            g.replace(quantized.follow(reader, "Mul"), [total])
        else:
            x = (product := quantized.follow(reader, "Gemm")).inputs[0]
            g.replace(product, [g.Gemm(g.Concat(x, x, axis=1) if halves == 2 else x, weight, transB=1)])

"""The kinds of linear layer that the fused model runs: on a float weight, and on a quantised one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mamba3_model.layers.quantized import QuantizedWeight
from mamba3_model.ops import gpu, quantized
from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Device, Plan
from mamba3_plugins.dense import qualify


class FusedLinear:
    """A layer on a float weight. `kind` and `norm` say what its kernel folds in: see `dense.matvec`."""

    matvecs: Sequence[Plan]  # its kernel for one token, two and so on, as far as that takes its sizes
    operands: dict[str, Tensor]  # of that kernel

    def __init__(
        self, name: str, kind: str, weight: Any, bias: Tensor | None, device: Device, norm: tuple[bool, float]
    ) -> None:
        self.name, self.weight, self.rows, self.dtype = name, weight, weight.shape[0], weight.dtype
        self.width = self.rows // (2 if kind == "gate" else 1)  # of the kernel's output
        self.bias = None if bias is None else bias.detach()
        self._read(weight, kind, device, norm)

    def _read(self, weight: Any, kind: str, device: Device, norm: tuple[bool, float]) -> None:
        weight = gpu.readable(weight.detach())
        self.operands, self._transposed = {"weight": weight}, weight.T  # a view, kept to save the host's time
        sizes = kind, gpu.DTYPES[self.dtype], self.width, weight.shape[1], *norm
        counts = range(1, dense.MATVEC_TOKENS + 1)
        self.matvecs = [plan for n in counts if (plan := dense.matvec(*sizes, n, device.target.arch))]

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return torch.mm(x, self._transposed)
        return torch.addmm(self.bias, x, self._transposed)

    def onto(self, out: Tensor, x: Tensor) -> Tensor:
        """Add the layer's output to `out`."""
        return self.biased(out.addmm_(x, self._transposed))

    def wide(self, x: Tensor) -> Tensor:
        """The output as float32, of a layer without a bias."""
        narrow = x.is_cuda and x.dtype != torch.float32 and x.numel()  # then take cuBLAS's float32 sums
        return torch.mm(x, self._transposed, torch.float32) if narrow else self(x).float()

    def biased(self, out: Tensor) -> Tensor:
        return out if self.bias is None else out.add_(self.bias)


class FusedQuantizedLinear(FusedLinear):
    """Compiles and checks every kernel that it may launch."""

    def _read(self, weight: QuantizedWeight, kind: str, device: Device, norm: tuple[bool, float]) -> None:
        self.operands, dtype = quantized.operands(weight), gpu.DTYPES[self.dtype]
        self.matvecs = qualify.matvecs(device, kind, dtype, weight.packing, *norm)
        quantized.linear_plan(device, weight, 1, overlap=True)
        qualify.tilings(device, dtype, weight.packing)
        qualify.dequantize(device, dtype, weight.packing, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.biased(quantized.product(x, self.weight, overlap=True))

    def onto(self, out: Tensor, x: Tensor) -> Tensor:
        return self.biased(quantized.product(x, self.weight, onto=out, overlap=True))

    def wide(self, x: Tensor) -> Tensor:
        return quantized.product(x, self.weight, wide=True, overlap=True)

"""Linear and embedding layers whose frozen weights are stored in 8 or 4 bits."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mamba3_model.ops import quantized
from mamba3_plugins.quantized import CODES, Packing

_PIECE = 1 << 22  # the most weights that are unpacked at a time


class QuantizedWeight(nn.Module):
    """A quantised matrix, in the place of a layer's `weight`. Its buffers are the stored tensors."""

    codes: Tensor
    scales: Tensor
    tail: Tensor | None

    def __init__(self, packing: Packing, codes: Tensor, scales: Tensor, tail: Tensor | None = None) -> None:
        super().__init__()
        self.packing = packing
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("tail", tail)

    @classmethod
    def from_stored(cls, name: str, packing: Packing, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        """The matrix `name` of a weights file. Raises ValueError if its tensors do not fit `packing`."""
        parts = {}
        for part, shape in packing.shapes.items():
            x = tensors.get(f"{name}.{part}")
            if x is None or x.shape != shape or (x.dtype == torch.uint8) != (part == CODES):
                raise ValueError(f"tensor '{name}.{part}' is missing, or does not fit {packing}")
            parts[part] = x
        return cls(packing, **parts)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.packing.rows, self.packing.columns))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the scales, and of the activations that the layer takes."""
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self, start: int = 0, stop: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Rows `start` to `stop` as floats, computed in float32 and rounded once to `dtype`."""
        rows, dtype, packed = range(self.packing.rows)[start:stop], dtype or self.dtype, len(self.codes)
        out = torch.empty(len(rows), self.packing.columns, dtype=dtype, device=self.device)
        for piece in self._pieces(rows.start, min(rows.stop, packed)):
            out[piece.start - rows.start : piece.stop - rows.start] = self._unpack(piece)
        if self.tail is not None and rows.stop > packed:
            first = max(rows.start, packed)
            out[first - rows.start :] = self.tail[first - packed : rows.stop - packed]
        return out

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows `ids` of a matrix that has no tail, in float32, which holds them exactly."""
        return self._unpack(ids)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear` with this matrix, of which only a piece is widened at a time."""
        return quantized.linear(x, self, bias)

    def _pieces(self, start: int, stop: int) -> list[slice]:
        step = max(1, _PIECE // self.packing.columns)
        return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]

    def _unpack(self, rows: slice | Tensor) -> Tensor:
        codes = self.codes[rows]
        if self.packing.bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
        values = codes.float().sub_(self.packing.zero).mul_(self.scales[rows].float()[..., None])
        return values.flatten(-2)[..., : self.packing.columns]

    def extra_repr(self) -> str:
        return str(self.packing)


class QuantizedLinear(nn.Module):
    """`nn.Linear` with a quantised weight."""

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.linear(x, self.bias)


class QuantizedEmbedding(nn.Module):
    """`nn.Embedding` with a quantised table, which a tied head shares."""

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = weight.shape
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.lookup(ids).to(self.weight.dtype)


QUANTIZED_LAYERS = QuantizedLinear, QuantizedEmbedding
LINEARS = nn.Linear, QuantizedLinear


def put_weight(model: nn.Module, name: str, weight: QuantizedWeight) -> None:
    """Replace the layer that holds the matrix `name` by a quantised one, with the same bias."""
    owner = name.removesuffix(".weight")
    layer = dict(model.named_modules()).get(owner)
    if not isinstance(layer, nn.Linear | nn.Embedding) or layer.weight.shape != weight.shape:
        raise ValueError(f"the weights do not match the config: it has no {name!r} of {tuple(weight.shape)}")
    if isinstance(layer, nn.Linear):
        model.set_submodule(owner, QuantizedLinear(weight, layer.bias))
    else:
        model.set_submodule(owner, QuantizedEmbedding(weight))


def quantized_weights(model: nn.Module) -> dict[str, QuantizedWeight]:
    """A model's quantised matrices, each under its first name."""
    return {name: x for name, x in model.named_modules() if isinstance(x, QuantizedWeight)}


def quantized_tensors(model: nn.Module) -> list[Tensor]:
    """The buffers that hold a model's quantised matrices. Unlike other buffers, they never change."""
    return [x for weight in quantized_weights(model).values() for x in weight.buffers()]


def quantization_of(model: nn.Module) -> str:
    """The mode of a model's fewest bits, such as "int4", or "" if it is not quantised."""
    bits = [weight.packing.bits for weight in quantized_weights(model).values()]
    return f"int{min(bits)}" if bits else ""

"""Quantising weights without calibration data: which bits each matrix gets, and its scales and codes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_model.checkpoint.weights import EMBEDDING, HEAD
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.layers.quantized import QuantizedWeight, quantized_weights
from mamba3_plugins.quantized import MODES, Packing

# Weights at a time. On a CPU the search for scales then stays in the cache, and on a GPU it has few launches.
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 22
# At 4 bits, clipping a block's largest weight a little is often repaid by finer steps for the others.
_CLIPS = {8: (1.0,), 4: (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.76, 0.72)}


def check_mode(mode: str | None) -> None:
    if mode not in (None, *MODES):
        raise ValueError(f"quantize must be one of {', '.join(map(repr, MODES))}, not {mode!r}")


def choose_packings(
    module: nn.Module, names: Collection[str], mode: str, tables: Collection[str]
) -> dict[str, Packing]:
    """How to store the matrices `names`. docs/quantization.md has the measurements behind these choices.

    `tables`, an embedding or a head, keep 8 bits. The rows of `in_proj` for dt, A, trap and the angles stay
    as they are: they are few, and a weight among the first three costs several times what others do.
    """
    tensors, packings = module.state_dict(keep_vars=True), {}
    mixers = (part for part in module.modules() if isinstance(part, Mamba3))
    tails = {
        id(x): sum(m.shape.splits[4:]) for m in mixers for x in m.in_proj.parameters() if _is_in_proj(m, x)
    }
    for name in names:
        (rows, columns), bits = tensors[name].shape, 8 if name in tables else MODES[mode]
        block = 128 if bits == 8 and columns % 128 == 0 else 64
        packings[name] = Packing(bits, block, rows, columns, tails.get(id(tensors[name]), 0))
    return packings


def _is_in_proj(mixer: Mamba3, weight: Tensor) -> bool:
    """By its shape, since an adapter may have wrapped the layer."""
    return weight.ndim == 2 and len(weight) == mixer.shape.width


def language_packings(model: Mamba3LM, mode: str) -> dict[str, Packing]:
    """Every matrix of a language model is quantised."""
    matrices = [name for name, x in model.named_parameters() if x.ndim == 2]
    return choose_packings(model, matrices, mode, (EMBEDDING, HEAD))


@torch.no_grad()
def quantize(weight: Tensor, packing: Packing) -> QuantizedWeight:
    """Round each weight to the nearest code. The scales and the tail keep the type of `weight`."""
    packed, piece = packing.rows - packing.tail, _GPU_PIECE if weight.is_cuda else _CPU_PIECE
    pieces = [_quantize_rows(x, packing) for x in weight[:packed].split(max(1, piece // packing.columns))]
    codes, scales = (torch.cat(part) for part in zip(*pieces, strict=True))
    return QuantizedWeight(packing, codes, scales, weight[packed:].clone() if packing.tail else None)


def least_scale(dtype: torch.dtype) -> float:
    """The scale of a block of zeros, since TensorRT refuses a scale of 0."""
    return 2.0**-24 if dtype == torch.float16 else 2.0**-100


def _quantize_rows(rows: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    zero, top = packing.zero, packing.highest - packing.zero
    padding = packing.blocks * packing.block - packing.columns
    blocks = F.pad(rows.float(), (0, padding)).unflatten(1, (packing.blocks, packing.block))
    unclipped = torch.maximum(blocks.amax(-1, keepdim=True) / top, blocks.amin(-1, keepdim=True) / -zero)
    least = least_scale(rows.dtype)

    def steps(scales: Tensor) -> Tensor:
        return (blocks / scales).round_().clamp_(-zero, top)

    # Codes are chosen for the scales as stored. Those are bfloat16 values in every type, so all types agree.
    rounded = ((unclipped * clip).clamp(min=least).bfloat16() for clip in _CLIPS[packing.bits])
    tried = [x.to(rows.dtype).float() for x in rounded]
    scales = tried[0]
    if len(tried) > 1:
        errors = torch.stack([steps(s).mul_(s).sub_(blocks).norm(dim=-1, keepdim=True) for s in tried])
        scales = torch.stack(tried).gather(0, errors.argmin(0, keepdim=True))[0]
    codes = steps(scales).add_(zero).to(torch.uint8)
    if packing.bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes, scales[..., 0].to(rows.dtype)


def stored_tensors(weights: Mapping[str, QuantizedWeight]) -> dict[str, Tensor]:
    """The tensors of these matrices, under their names in a weights file."""
    return {f"{name}.{part}": x for name, weight in weights.items() for part, x in weight.named_buffers()}


def quantize_language_model(model: Mamba3LM, mode: str) -> Mamba3LM:
    """A quantised model, as its bundle would hold it. It shares the small parameters of `model`."""
    check_mode(mode)
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    packings = language_packings(model, mode)
    matrices = {name: quantize(tensors.pop(name), packing) for name, packing in packings.items()}
    result = Mamba3LM.from_weights(model.config, tensors | stored_tensors(matrices), packings=packings)
    result.tokenizer_files = model.tokenizer_files
    return result


def float_weights(model: nn.Module) -> dict[str, Tensor]:
    """A model's parameters, and its quantised matrices widened to float32, which holds them exactly."""
    matrices = {name: x.dequantize(dtype=torch.float32) for name, x in quantized_weights(model).items()}
    return {name: x.detach() for name, x in model.named_parameters()} | matrices


def dequantize_language_model(model: Mamba3LM) -> Mamba3LM:
    """A plain float32 model with exactly the values of a quantised one."""
    result = Mamba3LM.from_weights(model.config, float_weights(model), torch.float32)
    result.tokenizer_files = model.tokenizer_files
    return result

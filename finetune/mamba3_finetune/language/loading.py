"""Loading a command's model, on the CPU: to train all of it, to freeze it, or to merge an adapter into it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from mamba3_files.sources import open_source
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.adapters import merge_adapter
from mamba3_model.checkpoint.files import read_config
from mamba3_model.checkpoint.quantizer import dequantize_language_model, quantize_language_model
from mamba3_model.checkpoint.tokenizer_files import read_tokenizer_files
from mamba3_model.layers.quantized import quantization_of, quantized_weights
from mamba3_plugins.quantized import Packing
from mamba3_runtime.backends.pytorch.stored import is_bundle, load_language_model
from mamba3_runtime.bundle.manifest import read_manifest

StrPath = str | os.PathLike[str]


def load_for_training(
    source: StrPath, frozen_dtype: torch.dtype | None, a_activation: str | None, quantize: str | None
) -> Mamba3LM:
    """A base for LoRA in `frozen_dtype` or, for None, a float32 model. A config file gives random weights."""
    if quantize and not frozen_dtype:
        raise ValueError("quantised weights can't be trained: add --lora-rank, or leave out --quantize")
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".json":
        if frozen_dtype:
            raise ValueError(
                f"{path} gives random weights, which LoRA would freeze; give the checkpoint's folder"
            )
        model = Mamba3LM(read_config(path, a_activation))
        model.tokenizer_files = read_tokenizer_files(open_source(path.parent), model.config)
        return model
    model = load_frozen(source, frozen_dtype or torch.float32, a_activation, quantize)
    if not frozen_dtype and quantization_of(model):
        raise ValueError(
            f"{source} is quantised, and its weights can't be trained: add --lora-rank, or train the "
            "checkpoint that it was exported from, or one that `mamba3 merge` makes of it"
        )
    return model


def load_frozen(
    source: StrPath, dtype: torch.dtype, a_activation: str | None, quantize: str | None
) -> Mamba3LM:
    """With `quantize`, the weights are those that export would store, whatever `dtype` they then run in."""
    if not quantize:
        return load_language_model(source, dtype, a_activation)
    model = load_language_model(source, None, a_activation)
    if (mode := quantization_of(model)) not in ("", quantize):
        raise ValueError(
            f"{source} is quantised to {mode} already: leave out --quantize, or give its checkpoint"
        )
    model = model if mode else quantize_language_model(model, quantize)
    packings = {name: weight.packing for name, weight in quantized_weights(model).items()}
    return _rebuilt(model, model.state_dict(), dtype, packings)


def load_merged(
    source: StrPath, dtype: torch.dtype | None, a_activation: str | None, adapter: StrPath | None
) -> Mamba3LM:
    """A float model. Quantised weights are widened to float32 first, so that they are rounded only once."""
    if not (is_bundle(source) and read_manifest(Path(source).expanduser()).quantization):
        model = load_language_model(source, dtype, a_activation)
        if adapter is not None:
            merge_adapter(model, adapter)
        return model
    packed = load_language_model(source, None, a_activation)
    model = dequantize_language_model(packed)
    if adapter is not None:
        merge_adapter(model, adapter)
    warnings.warn(
        f"{source} is quantised to {quantization_of(packed)}, so the checkpoint has its rounded weights, not "
        "the original ones. Quantising that again would round a second time",
        stacklevel=3,
    )
    return _rebuilt(model, model.state_dict(), dtype or packed.lm_head.weight.dtype)


def _rebuilt(
    model: Mamba3LM,
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype,
    packings: Mapping[str, Packing] | None = None,
) -> Mamba3LM:
    result = Mamba3LM.from_weights(model.config, tensors, dtype, packings)
    result.tokenizer_files = model.tokenizer_files
    return result

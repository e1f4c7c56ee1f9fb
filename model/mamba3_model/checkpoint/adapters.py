"""LoRA adapters and torch modules: what an adapter records of its base, and merging one into the weights."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from mamba3_files.adapters import (
    BASE,
    FORMAT_VERSION,
    QUANTIZATION,
    STAMP,
    TENSOR,
    TOKENIZER,
    Base,
    Contents,
    LowRank,
    read_layers,
    sample_places,
)
from mamba3_files.adapters import CONFIG as CONFIG
from mamba3_files.adapters import PREFIX as PREFIX
from mamba3_files.adapters import WEIGHTS as WEIGHTS
from mamba3_files.sources import open_source
from mamba3_files.tokenizer_files import VOCABULARY, read_files
from mamba3_model.checkpoint.files import read_tensors
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles, merge_tokenizer_files
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.layers.quantized import LINEARS, QuantizedWeight, quantization_of, quantized_weights


def metadata(module: nn.Module) -> dict[str, str]:
    """What an adapter records of the module that it was trained on."""
    weights = dict(module.named_parameters()) | quantized_weights(module)
    base = {name: _sample(x) for name, x in weights.items() if not TENSOR.fullmatch(name)}
    record = {STAMP: f"{FORMAT_VERSION} {_a_activations(module)}", BASE: json.dumps(base)}
    if isinstance(module, Mamba3LM) and module.config.tokenizer == "bytes":
        record[TOKENIZER] = "bytes"  # which has no file of its own
    if mode := quantization_of(module):
        record[QUANTIZATION] = mode
    return record


def _a_activations(module: nn.Module) -> str:
    return "+".join(sorted({m.shape.a_activation for m in module.modules() if isinstance(m, Mamba3)}))


def _sample(weight: Tensor | QuantizedWeight) -> list[float]:
    if isinstance(weight, QuantizedWeight):
        places = (divmod(place, weight.shape[1]) for place in sample_places(weight.shape.numel()))
        values = torch.stack([weight.dequantize(row, row + 1, torch.float32)[0, at] for row, at in places])
    else:
        values = weight.detach().flatten()[sample_places(weight.numel())]
    return [float(f"{value.real:.5g}") for value in values.tolist()]


def weights_of(module: nn.Module) -> dict[str, Tensor | QuantizedWeight]:
    """Parameters and quantised matrices, under each of their names."""
    parts = module.named_modules(remove_duplicate=False)
    quantized = {name: x for name, x in parts if isinstance(x, QuantizedWeight)}
    return {**dict(module.named_parameters(remove_duplicate=False)), **quantized}


def describe(module: nn.Module) -> Base:
    weights = weights_of(module)
    uses, parts = Counter(map(id, weights.values())), module.named_modules(remove_duplicate=False)
    return Base(
        {name: (x.out_features, x.in_features) for name, x in parts if isinstance(x, LINEARS)},
        {name for name, weight in weights.items() if uses[id(weight)] > 1},
        _a_activations(module),
        lambda name: _sample(weights[name]) if name in weights else [],
        quantization_of(module),
    )


@torch.no_grad()
def merge_adapter(module: nn.Module, source: str | os.PathLike[str]) -> None:
    """Add a LoRA adapter, from a folder or a Hugging Face id, to the weights. An error changes nothing.

    A language model also takes the tokenizer that the adapter was trained with, if the adapter records one.
    Warns if the adapter records other base weights. Raises OSError if it cannot be read, and ValueError if
    it is damaged, does not fit the module or is a variant that we do not merge, and for a quantised module.
    """
    check_mergeable(module)
    layers = read_adapter(module, source)
    adopt_tokenizer(module, source)
    for name, (a, b, alpha) in layers.items():
        add_low_rank(module.get_parameter(f"{name}.weight"), a, b, alpha / len(a))


def check_mergeable(module: nn.Module) -> None:
    if quantized_weights(module):
        raise ValueError(
            "an adapter can't be merged into quantised weights, whose steps would round most of it away: "
            "serve it beside the bundle with --adapter or load_adapter, or make a float checkpoint "
            "of the two with `mamba3 merge`"
        )


def read_adapter(module: nn.Module, source: str | os.PathLike[str]) -> dict[str, LowRank]:
    """An adapter's layers by name, checked against `module` as `merge_adapter` says. Changes nothing."""
    layers, _ = read_layers(source, describe(module), _read_contents)
    return {name: LowRank(torch.tensor(a), torch.tensor(b), alpha) for name, (a, b, alpha) in layers.items()}


def _read_contents(path: Path) -> Contents:
    tensors = {
        name: x.detach().float().numpy() if x.is_floating_point() else np.zeros(0, int)
        for name, x in read_tensors(path).items()
    }
    return tensors, _read_record(path if path.name == WEIGHTS[0] else None)


def _read_record(path: Path | None) -> dict[str, str]:
    if path is None:
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def adopt_tokenizer(model: nn.Module, source: str | os.PathLike[str]) -> None:
    """Give a language model the tokenizer that an adapter was trained with, if the adapter records one."""
    if not isinstance(model, Mamba3LM):
        return
    find = open_source(source)
    if VOCABULARY in (files := read_files(find)):
        files = merge_tokenizer_files(model.tokenizer_files.under(model.config), files)
        model.config = replace(model.config, tokenizer=None)
        model.tokenizer_files = TokenizerFiles(files, None)
    elif _read_record(find(WEIGHTS[0])).get(TOKENIZER) == "bytes":
        model.config = replace(model.config, tokenizer="bytes")


@torch.no_grad()
def add_low_rank(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    """weight += scaling * b @ a, in float32 and rounded once."""
    with torch.autocast(weight.device.type, enabled=False):
        a, b = (x.to(weight.device, torch.float32) for x in (a, b))
        weight.copy_(torch.addmm(weight.float(), b, a, alpha=scaling))

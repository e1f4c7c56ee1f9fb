"""LoRA adapters in PEFT's layout: reading one, and merging it into a module's weights."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from mamba3_files import read_json
from mamba3_files.sources import Finder, open_source
from mamba3_files.tokenizer_files import VOCABULARY, read_files
from mamba3_model.checkpoint.files import read_tensors
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles, merge_tokenizer_files
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.mixer import Mamba3

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PREFIX = "base_model.model."
# PEFT warns of keys that it does not know, so what we add goes in the weights' metadata, under this key.
STAMP, FORMAT_VERSION = "mamba3", 1
TOKENIZER = "mamba3_tokenizer"  # there too: "bytes", which has no file of its own
_TENSOR = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
# Options that may be set without changing what a merge computes. The tensors say which layers are adapted.
_UNDERSTOOD = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern"),
    *("alpha_pattern", "use_rslora", "init_lora_weights", "inference_mode", "auto_mapping", "eva_config"),
)


def stamp(module: nn.Module) -> str:
    """The format version, and the form of A under which the adapter is trained."""
    forms = sorted({layer.shape.a_activation for layer in module.modules() if isinstance(layer, Mamba3)})
    return f"{FORMAT_VERSION} {'+'.join(forms)}"


@torch.no_grad()
def merge_adapter(module: nn.Module, source: str | os.PathLike[str]) -> None:
    """Add a LoRA adapter, from a folder or a Hugging Face id, to the weights. An error changes nothing.

    A language model also takes the tokenizer that the adapter was trained with, if the adapter says.
    """
    find = open_source(source)
    if (path := find(CONFIG)) is None:
        raise FileNotFoundError(f"{source} has no {CONFIG}, so it is not an adapter")
    config = _read_config(path)
    if (path := next(filter(None, map(find, WEIGHTS)), None)) is None:
        raise FileNotFoundError(f"{source} has no weights: expected {' or '.join(WEIGHTS)}")
    tensors = read_tensors(path)
    try:
        _check_stamp(path, module)
        updates = [_update(module, name, pair, config) for name, pair in _pairs(tensors).items()]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if isinstance(module, Mamba3LM):
        _adopt_tokenizer(module, find, path)
    for weight, a, b, scaling in updates:
        add_low_rank(weight, a, b, scaling)


def _adopt_tokenizer(model: Mamba3LM, find: Finder, weights: Path) -> None:
    """Give the model the tokenizer that an adapter was trained with, if the adapter records one."""
    if VOCABULARY in (files := read_files(find)):
        files = merge_tokenizer_files(model.tokenizer_files.under(model.config), files)
        model.config = replace(model.config, tokenizer=None)
        model.tokenizer_files = TokenizerFiles(files, None)
    elif weights.suffix == ".safetensors":
        with safe_open(weights, "pt") as file:
            if (file.metadata() or {}).get(TOKENIZER) == "bytes":
                model.config = replace(model.config, tokenizer="bytes")


@torch.no_grad()
def add_low_rank(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    """weight += scaling * b @ a, in float32 and rounded once."""
    with torch.autocast(weight.device.type, enabled=False):
        a, b = (x.to(weight.device, torch.float32) for x in (a, b))
        weight.copy_(torch.addmm(weight.float(), b, a, alpha=scaling))


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError(f"{path}: peft_type must be 'LORA'; merge other kinds of adapter with PEFT")
    unsupported = [
        key
        for key, value in config.items()
        if key not in _UNDERSTOOD and value and isinstance(value, bool | list | dict)
    ]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append("init_lora_weights")  # such ways of starting alter the base weights
    if unsupported:
        raise ValueError(
            f"{path}: this value of {unsupported[0]} is not supported; merge the adapter with PEFT"
        )
    for key in ("rank_pattern", "alpha_pattern"):
        if not isinstance(config.get(key) or {}, dict):
            raise ValueError(f"{path}: {key} must be a JSON object")
    return config


def _check_stamp(path: Path, module: nn.Module) -> None:
    if path.suffix != ".safetensors":
        return
    with safe_open(path, "pt") as file:
        found = (file.metadata() or {}).get(STAMP, stamp(module))
    version, _, form = found.partition(" ")
    if version != str(FORMAT_VERSION):
        raise ValueError(f"its format version is {version}, not {FORMAT_VERSION}; upgrade mamba3-runtime")
    if found != stamp(module):
        raise ValueError(f"it was trained with a_activation {form}; load the model with the same")


def _pairs(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(key)):
            raise ValueError(f"tensor {key!r} is not a linear layer's lora_A or lora_B; merge it with PEFT")
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise ValueError(f"tensor {key!r} must hold finite floats: it is damaged, or training diverged")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    if not pairs:
        raise ValueError("it holds no tensors")
    return pairs


def _update(
    module: nn.Module, name: str, pair: Mapping[str, Tensor], config: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor, float]:
    try:
        layer = module.get_submodule(name)
    except AttributeError:
        layer = None
    if not isinstance(layer, nn.Linear):
        raise ValueError(
            f"the model has no linear layer {name}; give the model that the adapter was made for"
        )
    if sum(p is layer.weight for _, p in module.named_parameters(remove_duplicate=False)) > 1:
        raise ValueError(f"{name} shares its weight with another layer, which a merge would change too")
    rank, alpha = (
        _option(config, name, "r", "rank_pattern"),
        _option(config, name, "lora_alpha", "alpha_pattern"),
    )
    for half, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
        if half not in pair or pair[half].shape != shape:
            found = f"has shape {tuple(pair[half].shape)}" if half in pair else "is missing"
            raise ValueError(f"{name}.lora_{half} {found}, and this model and {CONFIG} imply {shape}")
    return layer.weight, pair["A"], pair["B"], alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _option(config: Mapping[str, Any], name: str, key: str, exceptions: str) -> float:
    """A layer's rank or alpha: that of the first pattern that matches the end of its name, else the usual."""
    try:
        patterns = (config.get(exceptions) or {}).items()
        value = next((x for p, x in patterns if re.fullmatch(rf"(.*\.)?({p})", name)), config.get(key))
    except re.error as error:
        raise ValueError(f"{exceptions} in {CONFIG} holds a broken pattern: {error}") from None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise ValueError(f"{key} in {CONFIG} must be a positive number, not {value!r}")
    return value

"""LoRA adapters in PEFT's layout: reading one, and merging it into a module's weights."""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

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
# PEFT warns of config keys that it does not know, so what we add goes in the weights' metadata.
_STAMP, _TOKENIZER, _BASE = "mamba3", "mamba3_tokenizer", "mamba3_base"
FORMAT_VERSION = 1
MAX_PATTERN_SECONDS = 10  # to match all of an option's patterns against all layers
_SAMPLES = 16  # recorded of each base weight
_TENSOR = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
# Patterns are matched in a child process, since `re` has no timeout. RE2 lacks some of the syntax that PEFT
# allows, and `regex` can take exponential memory to compile a pattern.
_MATCHER = r"""
import contextlib, json, re, sys
with contextlib.suppress(ImportError, ValueError):
    import resource
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_AS, (1 << 28, 1 << 28))
patterns, names = json.load(sys.stdin)
print(json.dumps([next((p for p in patterns if re.fullmatch(rf"(.*\.)?({p})", n)), None) for n in names]))
"""
# Options that may be set without changing what a merge computes. The tensors say which layers are adapted.
_UNDERSTOOD = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern"),
    *("alpha_pattern", "use_rslora", "init_lora_weights", "inference_mode", "auto_mapping", "eva_config"),
)


class LowRank(NamedTuple):
    """What an adapter adds to one layer's weight: `alpha / rank * b @ a`."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    alpha: float  # for rsLoRA, the config's times the root of the rank


def metadata(module: nn.Module) -> dict[str, str]:
    """What an adapter records of the module that it was trained on."""
    base = {name: _sample(p) for name, p in module.named_parameters() if not _TENSOR.fullmatch(name)}
    record = {_STAMP: f"{FORMAT_VERSION} {_a_activations(module)}", _BASE: json.dumps(base)}
    if isinstance(module, Mamba3LM) and module.config.tokenizer == "bytes":
        record[_TOKENIZER] = "bytes"  # which has no file of its own
    return record


def _a_activations(module: nn.Module) -> str:
    return "+".join(sorted({m.shape.a_activation for m in module.modules() if isinstance(m, Mamba3)}))


def _sample(weight: Tensor) -> list[float]:
    """Values spread over a weight. Unlike a hash, they still identify it after rounding to another dtype."""
    places = [i * 2654435761 % weight.numel() for i in range(min(_SAMPLES, weight.numel()))]  # a prime
    return [float(f"{value.real:.5g}") for value in weight.detach().flatten()[places].tolist()]


@torch.no_grad()
def merge_adapter(module: nn.Module, source: str | os.PathLike[str]) -> None:
    """Add a LoRA adapter, from a folder or a Hugging Face id, to the weights. An error changes nothing.

    A language model also takes the tokenizer that the adapter was trained with, if the adapter records one.
    Warns if the adapter records other base weights. Raises OSError if it cannot be read, and ValueError if
    it is damaged, does not fit the module or is a variant that we do not merge.
    """
    layers = read_adapter(module, source)
    adopt_tokenizer(module, source)
    for name, (a, b, alpha) in layers.items():
        add_low_rank(module.get_parameter(f"{name}.weight"), a, b, alpha / len(a))


def read_adapter(module: nn.Module, source: str | os.PathLike[str]) -> dict[str, LowRank]:
    """An adapter's layers by name, checked against `module` as `merge_adapter` says. Changes nothing."""
    find = open_source(source)
    if (path := find(CONFIG)) is None:
        raise FileNotFoundError(f"{source} has no {CONFIG}, so it is not an adapter")
    config = _read_config(path, module)
    if (path := next(filter(None, map(find, WEIGHTS)), None)) is None:
        raise FileNotFoundError(f"{source} has no weights: expected {' or '.join(WEIGHTS)}")
    tensors, record = read_tensors(path), _read_record(find)
    try:
        _check_stamp(record, module)
        pairs = _pairs(tensors, module)
        ranks = _layer_values(config, list(pairs), "r", "rank_pattern")
        alphas = _layer_values(config, list(pairs), "lora_alpha", "alpha_pattern")
        for name, pair in pairs.items():
            _check_layer(module, name, pair, ranks[name])
        changed = _changed_weight(record, module)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if changed:
        warnings.warn(
            f"{source} was trained on other base weights: {changed} differs. Unless you mean to stack or "
            "transfer it, give the model that it was made for",
            stacklevel=4,
        )
    if config.get("use_rslora"):
        alphas = {name: alpha * math.sqrt(ranks[name]) for name, alpha in alphas.items()}
    return {name: LowRank(pair["A"], pair["B"], alphas[name]) for name, pair in pairs.items()}


def _read_record(find: Finder) -> dict[str, str]:
    if (path := find(WEIGHTS[0])) is None:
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
    elif _read_record(find).get(_TOKENIZER) == "bytes":
        model.config = replace(model.config, tokenizer="bytes")


@torch.no_grad()
def add_low_rank(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    """weight += scaling * b @ a, in float32 and rounded once."""
    with torch.autocast(weight.device.type, enabled=False):
        a, b = (x.to(weight.device, torch.float32) for x in (a, b))
        weight.copy_(torch.addmm(weight.float(), b, a, alpha=scaling))


def _use_peft(module: nn.Module) -> str:
    if len(list(module.parameters())) == len(list(module.named_parameters(remove_duplicate=False))):
        return "merge the adapter with PEFT"
    return (
        "merge the adapter with PEFT. If it adapts the embedding, the head or another tied weight, untie "
        "them first, or PEFT's merge changes both: see Adapters in docs/finetune.md"
    )


def _read_config(path: Path, module: nn.Module) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError(f"{path}: peft_type must be 'LORA'; {_use_peft(module)}")
    unsupported = [
        key
        for key, value in config.items()
        if key not in _UNDERSTOOD and value and isinstance(value, bool | list | dict)
    ]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append("init_lora_weights")  # other initialisations alter the base weights
    if unsupported:
        raise ValueError(f"{path}: this value of {unsupported[0]} is not supported; {_use_peft(module)}")
    return config


def _check_stamp(record: Mapping[str, str], module: nn.Module) -> None:
    version, _, form = record.get(_STAMP, f"{FORMAT_VERSION} {_a_activations(module)}").partition(" ")
    if version != str(FORMAT_VERSION):
        raise ValueError(f"its format version is {version}, not {FORMAT_VERSION}; upgrade mamba3-runtime")
    if form != _a_activations(module):
        raise ValueError(f"it was trained with a_activation {form}; load the model with the same")


def _changed_weight(record: Mapping[str, str], module: nn.Module) -> str | None:
    """The first weight that differs from the recorded base by more than rounding to bf16 and f16 explains."""
    weights = dict(module.named_parameters(remove_duplicate=False))
    try:
        for name, values in json.loads(record.get(_BASE, "{}")).items():
            found = zip_longest(_sample(weights[name]) if name in weights else (), values, fillvalue=math.nan)
            if not all(math.isclose(x, y, rel_tol=0.005, abs_tol=1e-7) for x, y in found):
                return name
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("its record of the base weights is damaged") from None
    return None


def _pairs(tensors: Mapping[str, Tensor], module: nn.Module) -> dict[str, dict[str, Tensor]]:
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(key)):
            raise ValueError(f"tensor {key!r} is not a linear layer's lora_A or lora_B; {_use_peft(module)}")
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise ValueError(f"tensor {key!r} must hold finite floats: it is damaged, or training diverged")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    if not pairs:
        raise ValueError("it holds no tensors")
    return pairs


def _check_layer(module: nn.Module, name: str, pair: Mapping[str, Tensor], rank: float) -> None:
    try:
        layer = module.get_submodule(name)
    except AttributeError:
        layer = None
    if not isinstance(layer, nn.Linear):
        raise ValueError(
            f"the model has no linear layer {name}; give the model that the adapter was made for"
        )
    if sum(p is layer.weight for _, p in module.named_parameters(remove_duplicate=False)) > 1:
        raise ValueError(f"{name} shares its weight with another layer; {_use_peft(module)}")
    for half, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
        if half not in pair or pair[half].shape != shape:
            found = f"has shape {tuple(pair[half].shape)}" if half in pair else "is missing"
            raise ValueError(f"{name}.lora_{half} {found}, and this model and {CONFIG} imply {shape}")


def _layer_values(config: Mapping[str, Any], names: list[str], key: str, option: str) -> dict[str, Any]:
    """Each layer's rank or alpha: that of the first pattern that matches the end of its name, else `key`."""
    if not isinstance(patterns := config.get(option) or {}, dict):
        raise ValueError(f"{option} in {CONFIG} must be a JSON object")
    matches = _first_matches(option, list(patterns), names) if patterns else [None] * len(names)
    values = {name: patterns.get(match, config.get(key)) for name, match in zip(names, matches, strict=True)}
    for value in values.values():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise ValueError(f"{key} in {CONFIG} must be a positive number, not {value!r}")
    return values


def _first_matches(option: str, patterns: list[str], names: list[str]) -> list[Any]:
    command, given = [sys.executable, "-ISc", _MATCHER], json.dumps([patterns, names])
    try:
        child = subprocess.run(
            command, input=given, capture_output=True, text=True, timeout=MAX_PATTERN_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"{option} in {CONFIG} holds a pattern that takes too long to match") from None
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2][:200]
        raise ValueError(f"{option} in {CONFIG} holds a broken pattern: {reason}")
    return json.loads(child.stdout)

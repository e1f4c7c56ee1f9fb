"""Reading a LoRA adapter in PEFT's layout, and checking it against its base model. It needs no torch."""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mamba3_files import read_json
from mamba3_files.sources import open_source

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PREFIX = "base_model.model."
# PEFT warns of config keys that it does not know, so what we add goes in the weights' metadata.
STAMP, TOKENIZER, BASE = "mamba3", "mamba3_tokenizer", "mamba3_base"
QUANTIZATION = "mamba3_quantization"  # of the base, if it was quantised
FORMAT_VERSION = 1
MAX_PATTERN_SECONDS = 10  # to match all of an option's patterns against all layers
MAX_LOADED = 1024  # in one runtime
_SAMPLES = 16  # recorded of each base weight
# The most that quantising moves a matrix's samples, as relative L2 error. Typical are 0.01 and 0.1.
_QUANTIZING_ERRORS = {"int8": 0.05, "int4": 0.5}
TENSOR = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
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

    a: Any  # (rank, inputs)
    b: Any  # (outputs, rank)
    alpha: float  # for rsLoRA, the config's times the root of the rank


class Factors(NamedTuple):
    """A `LowRank` as a runtime holds it, in float32: the layer's output gains `x @ down.T @ up`."""

    down: np.ndarray  # (rank, inputs)
    up: np.ndarray  # (rank, outputs), with the scale in it


class Base(NamedTuple):
    """The model that an adapter is checked against."""

    linears: Mapping[str, tuple[int, ...]]  # each linear layer's (outputs, inputs)
    tied: Collection[str]  # the names of the weights that several layers share
    a_activation: str  # "" if it is not known, as for a bundle whose layers carry no state
    sample: Callable[[str], list[float]]  # a weight's values at `sample_places`; none for an unknown name
    quantization: str = ""  # "int8" or "int4" if it is quantised; `sample` then gives dequantised values
    quantized: Collection[str] = ()  # the names of the matrices that are


Contents = tuple[dict[str, np.ndarray], dict[str, str]]  # of a weights file: tensors and metadata


def sample_places(size: int) -> list[int]:
    """Places spread over a weight. Unlike a hash, their values identify it after rounding to any dtype."""
    return [i * 2654435761 % size for i in range(min(_SAMPLES, size))]  # a prime


def read_layers(
    source: str | os.PathLike[str], base: Base, read: Callable[[Path], Contents]
) -> tuple[dict[str, LowRank], dict[str, str]]:
    """An adapter's checked layers by name, and its metadata. `read` must give floats as float32.

    Raises OSError if it cannot be read, and ValueError if it is damaged, does not fit or is a variant.
    """
    find = open_source(source)
    if (config_path := find(CONFIG)) is None:
        raise FileNotFoundError(f"{source} has no {CONFIG}, so it is not an adapter")
    config = _read_config(config_path, base)
    if (path := next(filter(None, map(find, WEIGHTS)), None)) is None:
        raise FileNotFoundError(f"{source} has no weights: expected {' or '.join(WEIGHTS)}")
    tensors, record = read(path)
    if repr(read_json(config_path)) != repr(config):
        raise ValueError(f"{source} was replaced while it was being read: try again")
    try:
        _check_stamp(record, base)
        pairs = _pairs(tensors, base)
        ranks = _layer_values(config, list(pairs), "r", "rank_pattern")
        alphas = _layer_values(config, list(pairs), "lora_alpha", "alpha_pattern")
        for name, pair in pairs.items():
            _check_layer(base, name, pair, ranks[name])
        warn_of_other_base(source, record, base)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if config.get("use_rslora"):
        alphas = {name: alpha * math.sqrt(ranks[name]) for name, alpha in alphas.items()}
    return {name: LowRank(pair["A"], pair["B"], alphas[name]) for name, pair in pairs.items()}, record


def warn_of_other_base(source: object, record: Mapping[str, str], base: Base) -> None:
    """A quantised model stands for its original, but an adapter that learnt its errors needs those."""
    if not (changed := _changed_weight(record, base)):
        return
    trained = record.get(QUANTIZATION, "")
    if slack := max(_QUANTIZING_ERRORS.get(mode, 0) for mode in (trained, base.quantization)):
        changed = _changed_weight(record, base, slack)
    if changed:
        warnings.warn(
            f"{source} was trained on other base weights: {changed} differs. Unless you mean to stack or "
            "transfer it, give the model that it was made for",
            stacklevel=6,
        )
    elif trained:
        found = f"quantised otherwise, to {base.quantization}" if base.quantization else "not quantised"
        warnings.warn(
            f"{source} was trained on these weights quantised to {trained}, and here they are {found}. It "
            "will give somewhat different results: measure them with `mamba3 eval`, or give the quantised "
            "bundle that it was made for",
            stacklevel=6,
        )


def _use_peft(base: Base) -> str:
    if not base.tied:
        return "merge the adapter with PEFT"
    return (
        "merge the adapter with PEFT. If it adapts the embedding, the head or another tied weight, untie "
        "them first, or PEFT's merge changes both: see Adapters in docs/finetune.md"
    )


def _read_config(path: Path, base: Base) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError(f"{path}: peft_type must be 'LORA'; {_use_peft(base)}")
    unsupported = [
        key
        for key, value in config.items()
        if key not in _UNDERSTOOD and value and isinstance(value, bool | list | dict)
    ]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append("init_lora_weights")  # other initialisations alter the base weights
    if unsupported:
        raise ValueError(f"{path}: this value of {unsupported[0]} is not supported; {_use_peft(base)}")
    return config


def _check_stamp(record: Mapping[str, str], base: Base) -> None:
    version, _, form = record.get(STAMP, f"{FORMAT_VERSION} {base.a_activation}").partition(" ")
    if version != str(FORMAT_VERSION):
        raise ValueError(f"its format version is {version}, not {FORMAT_VERSION}; upgrade mamba3-runtime")
    if base.a_activation not in (form, ""):
        raise ValueError(f"it was trained with a_activation {form}; load the model with the same")


def _changed_weight(record: Mapping[str, str], base: Base, slack: float = 0) -> str | None:
    """The first weight that differs from the recorded base by more than rounding to bf16 and f16 explains.

    A matrix that quantising may have changed can also differ by `slack`, as relative L2 error.
    """
    try:
        for name, values in json.loads(record.get(BASE, "{}")).items():
            found = list(zip_longest(own := base.sample(name), values, fillvalue=math.nan))
            is_matrix = name.removesuffix(".weight") in base.linears or name.endswith("embedding.weight")
            allowed = slack * math.hypot(*own) if is_matrix or name in base.quantized else 0
            if math.hypot(*(x - y for x, y in found)) < allowed:
                continue
            if not all(math.isclose(x, y, rel_tol=0.005, abs_tol=1e-7) for x, y in found):
                return name
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("its record of the base weights is damaged") from None
    return None


def _pairs(tensors: Mapping[str, np.ndarray], base: Base) -> dict[str, dict[str, np.ndarray]]:
    pairs: dict[str, dict[str, np.ndarray]] = {}
    for key, tensor in tensors.items():
        if not (match := TENSOR.fullmatch(key)):
            raise ValueError(f"tensor {key!r} is not a linear layer's lora_A or lora_B; {_use_peft(base)}")
        if tensor.dtype != np.float32 or not np.isfinite(tensor).all():
            raise ValueError(f"tensor {key!r} must hold finite floats: it is damaged, or training diverged")
        pairs.setdefault(match[1], {})[match[2]] = tensor
    if not pairs:
        raise ValueError("it holds no tensors")
    return pairs


def _check_layer(base: Base, name: str, pair: Mapping[str, np.ndarray], rank: float) -> None:
    if f"{name}.weight" in base.tied and name in base.linears:
        raise ValueError(f"{name} shares its weight with another layer; {_use_peft(base)}")
    if name not in base.linears:
        raise ValueError(
            f"the model has no linear layer {name}; give the model that the adapter was made for"
        )
    outputs, inputs = base.linears[name]
    for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
        if half not in pair or pair[half].shape != shape:
            found = f"has shape {pair[half].shape}" if half in pair else "is missing"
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

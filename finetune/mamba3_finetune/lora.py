"""Training low-rank adapters on a frozen module, and saving them in PEFT's layout."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_files import atomic_folder, recover
from mamba3_finetune.limits import MAX_FACTOR, check_number, check_whole
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint import adapters
from mamba3_model.checkpoint.files import write_tensors
from mamba3_model.checkpoint.tokenizer_files import files_to_add
from mamba3_model.layers.quantized import LINEARS, QuantizedLinear, QuantizedWeight

TARGETS = ("in_proj", "out_proj", "fc1", "fc2")


class LoraLinear(nn.Linear):
    """A linear layer's own weights, plus alpha / rank times B A. B starts at zero."""

    weight: Any  # a parameter, or a QuantizedWeight

    def __init__(self, base: nn.Linear | QuantizedLinear, rank: int, alpha: float) -> None:
        super().__init__(base.in_features, base.out_features, False, "meta")
        if isinstance(base.weight, QuantizedWeight):
            del self.weight  # a module can't take a parameter's place
        self.weight, self.bias, self.rank, self.alpha = base.weight, cast(Any, base.bias), rank, alpha
        # Drawn on the CPU, so that a seed gives the same start on every device.
        self.lora_A = nn.Linear(base.in_features, rank, False, "cpu", torch.float32).to(base.weight.device)
        self.lora_B = nn.Linear(rank, base.out_features, False, "cpu", torch.float32).to(base.weight.device)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        low = F.linear(x, self.lora_A.weight.to(x.dtype)) * (self.alpha / self.rank)
        quantized = isinstance(self.weight, QuantizedWeight)
        own = self.weight.linear(x, self.bias) if quantized else super().forward(x)
        return own + F.linear(low, self.lora_B.weight.to(low.dtype))


def add_lora(
    module: nn.Module, rank: int, *, alpha: float | None = None, targets: Sequence[str] | None = None
) -> None:
    """Freeze `module`, and adapt each linear layer whose name ends in one of `targets`.

    By default `alpha` is twice the rank, and the targets are in_proj, out_proj, fc1 and fc2. Raises
    ValueError for a target that names no layer, or if the module has an adapter already.
    """
    check_whole("the LoRA rank", rank, 1, 4096)
    alpha = 2 * rank if alpha is None else alpha
    check_number("the LoRA alpha", alpha, 0, MAX_FACTOR, "(]")
    if _adapted(module):
        raise ValueError("the module has an adapter already; call merge_lora first")
    linears: dict[str, Any] = {
        name: layer for name, layer in module.named_modules() if name and type(layer) in LINEARS
    }
    linears.pop("lm_head", None)  # usually tied to the embedding, and read directly by the loss
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else TARGETS if targets is None else targets:
        matches = {name for name in linears if f".{name}".endswith(f".{target}")}
        if not matches and targets is not None:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linears}))
            raise ValueError(f"unknown LoRA target {target!r}; choose from {known}")
        chosen |= matches
    if not chosen:
        raise ValueError("LoRA has no layer to adapt; name some linear layers as targets")
    module.requires_grad_(False)
    for name, layer in linears.items():
        if name in chosen:
            module.set_submodule(name, LoraLinear(layer, rank, alpha))


@torch.no_grad()
def load_lora(module: nn.Module, source: str | os.PathLike[str]) -> None:
    """`add_lora` with a saved adapter's layers, ranks and values, to train it further.

    It is checked, and its tokenizer taken, as by `merge_adapter`.
    """
    if _adapted(module):
        raise ValueError("the module has an adapter already; call merge_lora first")
    layers = adapters.read_adapter(module, source)
    adapters.adopt_tokenizer(module, source)
    module.requires_grad_(False)
    for name, (a, b, alpha) in layers.items():
        layer = LoraLinear(cast(nn.Linear, module.get_submodule(name)), len(a), alpha)
        layer.lora_A.weight.copy_(a)
        layer.lora_B.weight.copy_(b)
        module.set_submodule(name, layer)


def merge_lora(module: nn.Module) -> None:
    """Fold the adapter that `add_lora` made into the weights, leaving plain layers that can be exported.

    Raises ValueError if the module is quantised.
    """
    adapters.check_mergeable(module)
    for name, layer in _adapted(module).items():
        adapters.add_low_rank(
            layer.weight, layer.lora_A.weight, layer.lora_B.weight, layer.alpha / layer.rank
        )
        plain = nn.Linear(layer.in_features, layer.out_features, False, "meta")
        plain.weight, plain.bias = layer.weight, layer.bias
        module.set_submodule(name, plain)


def save_adapter(module: nn.Module, folder: str | os.PathLike[str], *, base: str | None = None) -> None:
    """Write the adapter in place of any earlier one in `folder`. `base` names the model that it adapts.

    Raises ValueError if `add_lora` has not been called on the module.
    """
    if not (layers := _adapted(module)):
        raise ValueError("the module has no adapter to save; call add_lora before training")
    first = next(iter(layers.values()))
    endings = {name.rpartition(".")[2] for name in layers}
    same_ending = {name for name, _ in module.named_modules() if name.rpartition(".")[2] in endings}
    config: dict[str, object] = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": int(first.rank),
        "lora_alpha": first.alpha if isinstance(first.alpha, int) else float(first.alpha),
        "target_modules": sorted(endings if same_ending == layers.keys() else layers),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "task_type": None,
    }
    for option, key in (("rank_pattern", "rank"), ("alpha_pattern", "alpha")):  # a loaded adapter may vary
        values = {re.escape(name): getattr(layer, key) for name, layer in layers.items()}
        if len(set(values.values())) > 1:
            config[option] = {f"^{name}": value for name, value in values.items()}
    tensors = {
        f"{adapters.PREFIX}{name}.{half}.weight": getattr(layer, half).weight.detach()
        for name, layer in layers.items()
        for half in ("lora_A", "lora_B")
    }
    if left_out := [n for n, p in module.named_parameters() if p.requires_grad and ".lora_" not in n]:
        warnings.warn(f"{left_out[0]} is trained too, but an adapter does not hold it", stacklevel=2)
    recover(folder)
    carried = module.tokenizer_files.under(module.config) if isinstance(module, Mamba3LM) else {}
    added = files_to_add(Path(folder).expanduser(), carried, replacing=False)
    with atomic_folder(os.path.expanduser(folder), replaces=adapters.WEIGHTS) as staging:
        for name, data in added.items():
            (staging / name).write_bytes(data)
        (staging / adapters.CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        write_tensors(staging / adapters.WEIGHTS[0], tensors, adapters.metadata(module))


def _adapted(module: nn.Module) -> dict[str, LoraLinear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, LoraLinear)}

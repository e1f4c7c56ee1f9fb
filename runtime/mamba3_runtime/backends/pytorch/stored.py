"""A bundle's weights as torch tensors, and a language model's bundle as a checkpoint."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mamba3_files import tokenizer_files as layout
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles
from mamba3_runtime.bundle.folder import Bundle, view_tensors
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, MANIFEST, WEIGHTS
from mamba3_runtime.text.tokenizer import FileTokenizer, Tokenizer


def stored_weights(bundle: Bundle) -> dict[str, Tensor]:
    """The checked weights, on a private copy of their file."""
    tensors = {name: torch.from_numpy(x) for name, x in view_tensors(bundle.map(WEIGHTS)).items()}
    return {name: x.view(torch.bfloat16) if x.dtype == torch.int16 else x for name, x in tensors.items()}


def is_bundle(source: str | os.PathLike[str]) -> bool:
    folder = Path(source).expanduser()
    return (folder / MANIFEST).is_file() and (folder / WEIGHTS).is_file()


def load_language_model(
    source: str | os.PathLike[str], dtype: torch.dtype | None, a_activation: str | None
) -> Mamba3LM:
    """`Mamba3LM.from_pretrained`, which also takes a bundle and gives the model that bundle's tokenizer."""
    if not is_bundle(source):
        return Mamba3LM.from_pretrained(source, dtype, a_activation)
    if (bundle := Bundle(source)).manifest.kind != LANGUAGE_MODEL:
        raise ValueError(
            f"{source} holds your own module, not a language model: in Python, load it into its class with "
            "mamba3_export.load_weights"
        )
    config, tokenizer = Mamba3Config.from_dict(bundle.manifest.config, a_activation), bundle.tokenizer()
    if tokenizer is not None and (not tokenizer.files or config.tokenizer == "bytes"):
        config = replace(config, tokenizer=None if tokenizer.files else tokenizer.name)
    model = Mamba3LM.from_weights(config, stored_weights(bundle), dtype, bundle.manifest.packings)
    if tokenizer is not None and tokenizer.files:
        model.tokenizer_files = TokenizerFiles(_self_contained(tokenizer), config.tokenizer)
    return model


def _self_contained(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Files that declare the manifest's BOS and EOS. Release 0.1.0 recorded those nowhere else."""
    files = dict(tokenizer.files)
    declared = FileTokenizer(files, tokenizer.name)
    if declared.bos_id is not None and tokenizer.bos_id is None:
        files = layout.with_settings(files, {"add_bos_token": False})
    if declared.eos_ids != tokenizer.eos_ids:
        settings = layout.read_object(files, layout.GENERATION) | {"eos_token_id": tokenizer.eos_ids}
        files[layout.GENERATION] = json.dumps(settings, indent=2).encode()
    return files

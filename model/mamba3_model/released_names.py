"""The module paths of release 0.1.0, under which `torch.save(module)` recorded its classes."""

from __future__ import annotations

import importlib
import sys

_MOVED = {
    "mamba3_model._tokenizer_files": "mamba3_model.checkpoint.tokenizer_files",
    "mamba3_model.config": "mamba3_model.checkpoint.config",
    "mamba3_model.lm": "mamba3_model.layers.language_model",
    "mamba3_model.mamba_rs": "mamba3_model.interop.mamba_rs",
    "mamba3_model.mixer": "mamba3_model.layers.mixer",
    "mamba3_model.norms": "mamba3_model.layers.norms",
    "mamba3_model.reference": "mamba3_model.ops.reference",
    "mamba3_plugins.shape": "mamba3_plugins.scan.shape",
}
sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED.items()})

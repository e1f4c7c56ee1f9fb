"""Mamba-3 in PyTorch: the layer, the language model and their checkpoints."""

from mamba3_model import released_names as released_names
from mamba3_model.checkpoint.config import Mamba3Config
from mamba3_model.interop.conversion import convert
from mamba3_model.interop.mamba_rs import load_mamba_rs
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.mixer import Mamba3, Mamba3Softplus
from mamba3_model.ops.mamba2 import mamba2_scan
from mamba3_model.ops.reference import LayerState
from mamba3_model.streaming.stateful import Stateful

__all__ = [
    "LayerState",
    "Mamba3",
    "Mamba3Config",
    "Mamba3LM",
    "Mamba3Softplus",
    "Stateful",
    "convert",
    "load_mamba_rs",
    "mamba2_scan",
]

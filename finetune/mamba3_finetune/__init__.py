"""Finetuning on the device that serves: the trainer, its loss scaler and clipper, LoRA, and data."""

from mamba3_finetune.data.batches import Batch
from mamba3_finetune.language.commands import evaluate, finetune, merge
from mamba3_finetune.language.loss import NextTokenLoss
from mamba3_finetune.lora import add_lora, load_lora, merge_lora, save_adapter
from mamba3_finetune.optim.adamw import Schedule
from mamba3_finetune.optim.clipping import GradientClipper, Region, dt_region
from mamba3_finetune.optim.scaler import LossScaler
from mamba3_finetune.run.loop import fit
from mamba3_finetune.run.trainer import Trainer
from mamba3_model.checkpoint.adapters import merge_adapter

__all__ = [
    "Batch",
    "GradientClipper",
    "LossScaler",
    "NextTokenLoss",
    "Region",
    "Schedule",
    "Trainer",
    "add_lora",
    "dt_region",
    "evaluate",
    "finetune",
    "fit",
    "load_lora",
    "merge",
    "merge_adapter",
    "merge_lora",
    "save_adapter",
]

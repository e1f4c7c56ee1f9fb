"""A language model's next-token loss, with the state that it carries from one window to the next."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_finetune.data.batches import Batch
from mamba3_finetune.language.blocks import TrainingSteps, is_product
from mamba3_finetune.language.cross_entropy import head_loss
from mamba3_model import Mamba3LM
from mamba3_model.layers.blocks import Residual
from mamba3_model.layers.language_model import Backbone
from mamba3_model.layers.quantized import LINEARS
from mamba3_model.torch_internals import is_plain


class NextTokenLoss(nn.Module):
    """The mean loss over a `Batch`'s labels, for a `Trainer` with `weigh=NextTokenLoss.weigh`.

    With `checkpointing`, each block runs again in the backward pass instead of keeping its activations.
    """

    def __init__(self, *, checkpointing: bool = False) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self._carried: nn.Module | None = None

    @staticmethod
    def weigh(batch: Batch) -> Tensor:
        return (batch.labels >= 0).sum()

    def _carry(self, model: Mamba3LM, lanes: int) -> NextTokenLoss:
        """Make room for each lane's state, as (layer, lane, ...). A further lane stays zero."""
        self._carried = nn.Module()
        for spec in model.config.layer_shape.state_spec:
            size = model.config.n_layer, lanes + 1, *spec.shape
            self._carried.register_buffer(spec.name, torch.zeros(size, device=model.lm_head.weight.device))
        return self

    def forward(self, model: Mamba3LM, batch: Batch) -> Tensor:
        if type(model.lm_head) not in LINEARS:
            raise ValueError("the loss reads lm_head's weight, and would miss an adapter on it; leave it out")
        backbone, labels = model.backbone, batch.labels.flatten()
        lanes = list(zip(*self._carried.buffers(), strict=True)) if self._carried else None
        steps = _CarryingSteps(batch, self.checkpointing or backbone.checkpointing)
        if _has_own_code(model):  # it must run, although that keeps all the logits at once
            before = [steps.load(layer) for layer in lanes] if lanes else None
            logits, after = model(batch.input_ids, before, cu_seqlens=batch.cu_seqlens)
            for layer, state in zip(lanes or (), after, strict=False):
                steps.store(layer, state)
            labels = labels.long().where(labels >= 0, -100)
            total = F.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum")
        else:
            residual, _ = steps.run(backbone.layers, backbone.embedding(batch.input_ids).float(), lanes)
            total = head_loss(backbone.norm_f(residual.total()).flatten(0, 1), model.lm_head.weight, labels)
        return total / self.weigh(batch).clamp(min=1)


def _has_own_code(model: Mamba3LM) -> bool:
    """Whether the model, its backbone or its head has a hook, a patch or a forward of its own."""
    overridden = isinstance(model, Mamba3LM) and type(model).forward is not Mamba3LM.forward
    plain = is_plain(model, type(model)) and is_plain(model.backbone, Backbone) and is_product(model.lm_head)
    return overridden or not plain


class _CarryingSteps(TrainingSteps):
    """A layer's state is its lanes, read and written block by block so that no other state stays alive."""

    def __init__(self, batch: Batch, checkpointing: bool) -> None:
        super().__init__(None, batch.cu_seqlens, checkpointing)
        self.batch: Any = batch

    def block(self, block: Any, residual: Residual, state: Any) -> tuple[Residual, None]:
        residual, after = super().block(block, residual, state and self.load(state))
        self.store(state or (), after)
        return residual, None

    def load(self, lanes: Any) -> list[Tensor]:
        return [part.index_select(0, self.batch.sources) for part in lanes]

    def store(self, lanes: Any, state: Any) -> None:
        for part, value in zip(lanes, state, strict=False):
            # One overflow must not spoil the rest of a document.
            part[:-1] = value.detach().index_select(0, self.batch.lasts).nan_to_num(0, 0, 0)

"""A language model's next-token loss, with the state that it carries from one window to the next."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mamba3_finetune.data.batches import Batch
from mamba3_finetune.language.blocks import run_block
from mamba3_finetune.language.cross_entropy import head_loss
from mamba3_model import LayerState, Mamba3LM
from mamba3_model.layers.language_model import Block
from mamba3_plugins.scan.shape import STATE_PARTS


class NextTokenLoss(nn.Module):
    """The mean loss over a `Batch`'s labels, for a `Trainer` with `weigh=NextTokenLoss.weigh`.

    With `checkpointing`, each block runs again on the way back instead of keeping its activations.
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
        for name, size in model.config.layer_shape.state.items():
            zeros = torch.zeros(model.config.n_layer, lanes + 1, *size, device=model.lm_head.weight.device)
            self._carried.register_buffer(name, zeros)
        return self

    def forward(self, model: Mamba3LM, batch: Batch) -> Tensor:
        if type(model.lm_head) is not nn.Linear:
            raise ValueError("the loss reads lm_head's weight, and would miss an adapter on it; leave it out")
        backbone = model.backbone
        residual, branch = backbone.embedding(batch.input_ids).float(), None
        for index, block in enumerate(backbone.layers):
            held = [getattr(self._carried, name)[index] for name in STATE_PARTS] if self._carried else []
            before = LayerState(*(lanes.index_select(0, batch.sources) for lanes in held)) if held else None
            inputs = cast(Block, block), residual, branch, before, batch.cu_seqlens
            if self.checkpointing and torch.is_grad_enabled():
                residual, branch, after = checkpoint(
                    run_block, *inputs, use_reentrant=False, preserve_rng_state=False
                )
            else:
                residual, branch, after = run_block(*inputs)
            for lanes, part in zip(held, after, strict=False):
                # One overflow must not spoil the rest of a document.
                lanes[:-1] = part.detach().index_select(0, batch.lasts).nan_to_num(0, 0, 0)
        hidden = backbone.norm_f(residual if branch is None else residual + branch).flatten(0, 1)
        total = head_loss(hidden, model.lm_head.weight, batch.labels.flatten())
        return total / self.weigh(batch).clamp(min=1)

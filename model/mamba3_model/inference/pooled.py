"""A language model over a pool of state slots, as the runtime's `torch` back end drives it."""

from __future__ import annotations

import torch
from torch import Tensor

from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.ops.checks import check_integers
from mamba3_model.ops.reference import LayerState


class PooledLM:
    """Holds `slots` streams' state on the model's device, and advances any of them in one call."""

    def __init__(self, model: Mamba3LM, slots: int) -> None:
        if slots < 1:
            raise ValueError(f"slots must be at least 1, not {slots}")
        self.model, self.slots = model, slots
        shape, device = model.config.layer_shape, model.lm_head.weight.device
        self.state = [LayerState.zeros(shape, slots, device) for _ in range(model.config.n_layer)]

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, slots: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
        """Feed row i's first `lengths[i]` ids to `slots[i]`, and return float32 logits at `positions[i]`.

        A row of length 0 touches nothing, whichever slot it names.
        """
        check_integers("slots", slots, (len(input_ids),))
        check_integers("lengths", lengths, (len(input_ids),))
        live = lengths > 0
        slots = slots.long().where(live, 0)
        check_integers("slots", slots, ("batch",), self.slots - 1)
        written = slots[live]
        if len(written.unique()) != len(written):
            raise ValueError("two rows of one call name the same slot")
        before = [LayerState(*(part[slots] for part in layer)) for layer in self.state]
        logits, after = self.model(input_ids, before, lengths=lengths, positions=positions)
        for pool, layer in zip(self.state, after, strict=True):
            for part, value in zip(pool, layer, strict=True):
                part[written] = value[live].float()
        return logits.float()

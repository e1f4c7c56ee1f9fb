"""A language model over a pool of state slots, as the runtime's `torch` back end drives it."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from mamba3_model.inference.adapters import AdapterBank
from mamba3_model.inference.state_pool import StatePool
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.ops.checks import check_integers


class PooledLM:
    """Advances any of the streams of a pool of plain layouts in one call."""

    def __init__(self, model: Mamba3LM, pool: StatePool) -> None:
        self.model, self.pool = model, pool

    @torch.no_grad()
    def __call__(
        self,
        input_ids: Tensor,
        slots: Tensor,
        lengths: Tensor,
        positions: Tensor,
        bank: AdapterBank | None = None,
    ) -> Tensor:
        """Feed row i's first `lengths[i]` ids to `slots[i]`, and return float32 logits at `positions[i]`.

        A row of length 0 touches nothing, whichever slot it names. With a `bank`, slots use their adapters.
        """
        check_integers("slots", slots, (len(input_ids),))
        check_integers("lengths", lengths, (len(input_ids),))
        live = lengths > 0
        slots = slots.long().where(live, 0)
        check_integers("slots", slots, ("batch",), self.pool.slots - 1)
        written = slots[live]
        if len(written.unique()) != len(written):
            raise ValueError("two rows of one call name the same slot")
        before = [layer.gather(slots) for layer in self.pool.layers]
        with bank.applied(slots) if bank else nullcontext():
            logits, after = self.model(input_ids, before, lengths=lengths, positions=positions)
        for layer, state in zip(self.pool.layers, after, strict=True):
            layer.scatter(written, [part[live] for part in state])
        return logits.float()

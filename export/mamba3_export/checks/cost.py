"""What quantising cost: how far it moved the model's outputs. It is reported, and never a reason to fail."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mamba3_export.checks.measures import AGREEMENT, DIVERGENCE, ERROR, error
from mamba3_export.trace.exportable import Exportable
from mamba3_model import Mamba3LM
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL

_FEWEST_ROWS, _MOST_ROWS, _TOKENS = 4, 16, 32
Meter = Callable[[], dict[str, float]]


def start_meter(source: Exportable) -> Meter:
    """Record the model's outputs now. The result measures how far later weights have moved them."""
    if isinstance(source.module, Mamba3LM) and source.manifest.kind == LANGUAGE_MODEL:
        return _language_meter(source.module)
    time = source.expected_time
    call = source.example([time] * 4, time) | source.run.zeros(4)
    before = source.run(call)

    def measure() -> dict[str, float]:
        after = source.run(call)
        return {
            ERROR: max(error(after[x.name].numpy(), before[x.name].numpy()) for x in source.manifest.outputs)
        }

    return measure


def _language_meter(model: Mamba3LM) -> Meter:
    """On text that the model writes itself, which is nearer to its real inputs than random tokens are."""
    generator, vocab_size = torch.Generator().manual_seed(0), model.config.vocab_size

    def predict(ids: Tensor, state: list | None = None) -> tuple[Tensor, list]:
        logits, state = model(ids, state)
        return logits[..., :vocab_size].log_softmax(-1), state

    # Sampling on the reference is slow, so a large model writes fewer rows.
    rows = min(max((1 << 30) // sum(x.numel() for x in model.parameters()), _FEWEST_ROWS), _MOST_ROWS)
    tokens, steps, state = [torch.randint(vocab_size, (rows, 1), generator=generator)], [], None
    for _ in range(_TOKENS):
        step, state = predict(tokens[-1], state)
        steps.append(step)
        tokens.append(step[:, 0].exp().nan_to_num(1).multinomial(1, generator=generator))
    ids, before = torch.cat(tokens[:-1], 1), torch.cat(steps, 1)

    def measure() -> dict[str, float]:
        divergence = agreement = 0.0
        for row, old in zip(ids.split(4), before.split(4), strict=True):
            new = predict(row)[0]
            divergence += float((old.exp() * (old - new)).sum())
            agreement += float((old.argmax(-1) == new.argmax(-1)).sum())
        return {DIVERGENCE: max(0.0, divergence / ids.numel()), AGREEMENT: agreement / ids.numel()}

    return measure

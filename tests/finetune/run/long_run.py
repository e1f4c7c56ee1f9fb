"""Trains in a fresh process, and prints the weights' hash and each step's report as JSON."""

import json
import sys

from mamba3_finetune import LossScaler, dt_region
from tests.finetune.helpers import digest, lm_trainer, small_model, text_batch


def run(device, precision, updates):
    """Text repeats token ids. On a GPU there are enough for the embedding's gradient to be a sorted sum."""
    large = {"d_model": 128, "ssm_cfg": {"layer": "Mamba3"}} if device == "cuda" else {}
    model = small_model(**large).to(device)
    scaler = LossScaler(
        precision, initial_scale=2 ** (30 if large else 20), max_scale=2**40, growth_interval=20
    )
    options = {"max_norm": 0.1, "regions": {"dt": dt_region(model, 0.01)}, "scaler": scaler}
    trainer, reports = lm_trainer(model, updates, 1e-3 if large else 3e-3, precision=precision, **options), []
    while trainer.updates < updates:  # a skipped batch comes again, so that all precisions see the same
        trainer.step(text_batch(trainer.updates, *((32, 128) if large else (4, 24))))
        reports.append(trainer.report()._asdict())
    return {"digest": digest(model), "reports": reports}


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], sys.argv[2], int(sys.argv[3]))))

"""Time and peak memory of a LoRA step, through the public trainer. Prints one JSON line a row."""

from __future__ import annotations

import argparse
import gc
import json

import torch

from benchmarks.rows import Work
from benchmarks.sizes import VOCAB_SIZE, random_model
from benchmarks.timing import on_host
from mamba3_finetune import Batch, NextTokenLoss, Schedule, Trainer, add_lora
from mamba3_model import Mamba3LM

LENGTH = 2048
RANK = 16


def random_batch(rows: int, length: int) -> Batch:
    ids = torch.randint(VOCAB_SIZE, (rows, length + 1))
    return Batch(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())


def stepper(model: Mamba3LM, rows: int, graph: bool, checkpointing: bool = False) -> Work:
    """One update in bf16, with clipping, which waits for its report."""
    loss, batch = NextTokenLoss(checkpointing=checkpointing), random_batch(rows, LENGTH)
    trainer = Trainer(model, loss, Schedule(100), weigh=loss.weigh, precision="bf16", cuda_graph=graph)

    def step() -> None:
        trainer.step(batch)
        if trainer.report().skipped:
            raise RuntimeError("a step was skipped, so its time means nothing")

    return step


def measure(step: Work) -> tuple[float, float]:
    """Milliseconds, and the most GiB that torch had allocated."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # those of earlier rows' streams would count in this row's peak
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return on_host(step, 5), torch.cuda.max_memory_allocated() / 2**30


def lora(size: str, graph: bool) -> dict[str, object]:
    """With checkpointing, as `mamba3 finetune` has it for an adapter."""
    add_lora(model := random_model(size), RANK)
    ms, peak = measure(stepper(model, 1, graph, checkpointing=True))
    figures = {"ms": ms, "peak_gib": peak, "reserved_gib": torch.cuda.max_memory_reserved() / 2**30}
    return {"size": size, "cuda_graph": graph} | {name: round(value, 2) for name, value in figures.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    for size in ("siso-187m", "siso-1.5b"):
        for graph in (False, True):
            print(json.dumps({"gpu": torch.cuda.get_device_name(), **lora(size, graph)}), flush=True)


if __name__ == "__main__":
    main()

"""Decode, prefill and a LoRA step with 8- and 4-bit weights, each beside bf16. Prints one JSON line a row."""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import finetune, sizes, timing
from benchmarks.models import DECODED, on_the_reference
from benchmarks.rows import PLAIN_MARGIN, checked, distance
from mamba3_finetune import add_lora
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import quantize_language_model
from mamba3_model.layers.quantized import quantized_weights
from mamba3_runtime import Runtime

MODES = ("bf16", "int8", "int4")
CALLS = [  # batch and length
    *((batch, 1) for batch in (1, 8, 16, 32, 64, 128)),
    *((1, time) for time in (128, 256, 512, 1024, 2048)),
    (8, 2048),
]
Figures = dict[str, Any]


def model_of(size: str, mode: str, device: str) -> Mamba3LM:
    model = sizes.random_model(size, device=device)
    return model if mode == "bf16" else quantize_language_model(model, mode)


@torch.no_grad()
def last_logits(model: Mamba3LM, ids: np.ndarray, dtype: torch.dtype) -> Tensor:
    """Of plain PyTorch, on the model's own weights."""
    packings = {name: weight.packing for name, weight in quantized_weights(model).items()}
    plain = Mamba3LM.from_weights(model.config, model.state_dict(), dtype, packings)
    with on_the_reference():
        hidden = plain.backbone(torch.tensor(ids[None], device=model.lm_head.weight.device))[0]
        return plain.lm_head(hidden[:, -1]).cpu()


def call(runtime: Runtime, model: Mamba3LM, batch: int, time: int) -> Figures:
    """The last stream is checked first, as in the speed table."""
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(batch, max(time, DECODED)))
    streams = [runtime.open() for _ in range(batch)]
    for piece in np.split(ids, ids.shape[1] // time, axis=1):
        inputs = dict(zip(streams, piece.tolist() if time == 1 else piece, strict=True))
        got = runtime.feed(inputs, last_only=True)[streams[-1]]
    want, plain = (last_logits(model, ids[-1], dtype) for dtype in (torch.float32, torch.bfloat16))
    error = checked(f"{batch} x {time}", torch.tensor(got), want, PLAIN_MARGIN * distance(plain, want))
    repeats = 100 if time == 1 and runtime.device != "cpu" else 5
    ms = timing.on_host(functools.partial(runtime.sample, inputs), repeats)
    for stream in streams:
        stream.close()
    return {"work": f"{'decode' if time == 1 else 'prefill'}, {batch} x {time}", "error": error, "ms": ms}


def inference(size: str, mode: str, calls: Sequence[tuple[int, int]], device: str) -> Iterator[Figures]:
    model = model_of(size, mode, device)
    with sizes.runtime_of(model, max(batch for batch, _ in calls)) as runtime:
        for batch, time in calls:
            yield call(runtime, model, batch, time)


def lora(size: str, mode: str, graph: bool, device: str = "cuda") -> Figures:
    add_lora(model := model_of(size, mode, device), finetune.RANK)
    ms, peak = finetune.measure(finetune.stepper(model, 1, graph, checkpointing=True))
    return {"work": f"LoRA{' in a graph' * graph}, 1 x {finetune.LENGTH}", "ms": ms, "peak_gib": peak}


def beside_bf16(rows: Iterator[tuple[str, Figures]]) -> Iterator[Figures]:
    """Each work's bf16 row must come first."""
    bf16: dict[str, float] = {}
    for mode, row in rows:
        row = {"weights": mode, **row, "speed_up": bf16.setdefault(row["work"], row["ms"]) / row["ms"]}
        yield {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=sizes.SIZES, default="siso-1.5b")
    parser.add_argument("--only", choices=("inference", "lora"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")

    def rows() -> Iterator[tuple[str, Figures]]:
        if args.only != "inference":  # first, so that nothing of the runtimes counts in a peak
            yield from ((mode, lora(args.size, mode, graph)) for graph in (False, True) for mode in MODES)
        if args.only != "lora":
            yield from ((mode, row) for mode in MODES for row in inference(args.size, mode, CALLS, "cuda"))

    for row in beside_bf16(rows()):
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "size": args.size, **row}), flush=True)


if __name__ == "__main__":
    main()

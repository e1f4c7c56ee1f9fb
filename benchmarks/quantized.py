"""Decode, prefill and a LoRA step with 8- and 4-bit weights, each beside bf16. Prints one JSON line a row."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import finetune, sizes, timing
from benchmarks.models import DECODED, on_the_reference
from benchmarks.rows import PLAIN_MARGIN, Work, checked, distance
from mamba3_finetune import add_lora
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import quantize_language_model
from mamba3_model.layers.quantized import quantized_weights
from mamba3_runtime import Runtime

MODES = ("bf16", "int8", "int4")
CALLS = [  # batch and length
    *((batch, 1) for batch in (1, 8, 16, 32, 64, 128)),
    *((1, time) for time in (64, 128, 192, 256, 384, 512, 768, 1024, 2048)),
    (8, 2048),
]
TURNS = 7
Figures = dict[str, Any]


def model_of(size: str, mode: str, device: str) -> Mamba3LM:
    model = sizes.random_model(size, device=device)
    return model if mode == "bf16" else quantize_language_model(model, mode)


@torch.no_grad()
def logits_after(model: Mamba3LM, ids: np.ndarray, lengths: list[int], dtype: torch.dtype) -> Tensor:
    """Of plain PyTorch on the model's own weights, after each of these prefixes of `ids`."""
    packings = {name: weight.packing for name, weight in quantized_weights(model).items()}
    plain = Mamba3LM.from_weights(model.config, model.state_dict(), dtype, packings)
    with on_the_reference():
        hidden = plain.backbone(torch.tensor(ids[None], device=model.lm_head.weight.device))[0]
        return plain.lm_head(hidden[0, [n - 1 for n in lengths], None]).cpu()


class Subject:
    """A model's runtime, and the reference's logits for the last stream of each call."""

    def __init__(self, model: Mamba3LM, runtime: Runtime, calls: Sequence[tuple[int, int]]) -> None:
        self.runtime, lengths = runtime, sorted({max(time, DECODED) for _, time in calls})
        self.ids = np.random.default_rng(0).integers(
            model.config.vocab_size, size=(runtime.max_streams, lengths[-1])
        )
        want, plain = (logits_after(model, self.ids[-1], lengths, x) for x in (torch.float32, torch.bfloat16))
        self.want = dict(zip(lengths, zip(want, plain, strict=True), strict=True))
        self.streams = [runtime.open() for _ in self.ids]

    def call(self, batch: int, time: int) -> tuple[float, Work]:
        """Its error, checked as in the speed table, and the call to time."""
        streams, length = self.streams[-batch:], max(time, DECODED)
        for stream in streams:
            stream.reset()
        for piece in np.split(self.ids[-batch:, :length], length // time, axis=1):
            inputs = dict(zip(streams, piece.tolist() if time == 1 else piece, strict=True))
            got = self.runtime.feed(inputs, last_only=True)[streams[-1]]
        want, plain = self.want[length]
        error = checked(f"{batch} x {time}", torch.tensor(got), want, PLAIN_MARGIN * distance(plain, want))
        return error, functools.partial(self.runtime.sample, inputs)


def inference(size: str, calls: Sequence[tuple[int, int]], device: str) -> Iterator[tuple[str, Figures]]:
    """The modes take turns at each call, so that a change in the card's speed meets them all."""
    with contextlib.ExitStack() as stack:
        subjects = []
        for mode in MODES:
            runtime = sizes.runtime_of(
                model := model_of(size, mode, device), max(batch for batch, _ in calls)
            )
            subjects.append(Subject(model, stack.enter_context(runtime), calls))
        for batch, time in calls:
            errors, works = zip(*(subject.call(batch, time) for subject in subjects), strict=True)
            repeats = 1 if device == "cpu" else 40 if time == 1 else 10 if batch == 1 else 3
            turns = [[timing.on_host(work, repeats) for work in works] for _ in range(TURNS)]
            work = f"{'decode' if time == 1 else 'prefill'}, {batch} x {time}"
            for mode, error, times in zip(MODES, errors, np.sort(turns, 0).T.tolist(), strict=True):
                spread = {"least_ms": times[0], "most_ms": times[-1]}
                yield mode, {"work": work, "error": error, "ms": times[TURNS // 2], **spread}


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
            yield from inference(args.size, CALLS, "cuda")

    for row in beside_bf16(rows()):
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "size": args.size, **row}), flush=True)


if __name__ == "__main__":
    main()

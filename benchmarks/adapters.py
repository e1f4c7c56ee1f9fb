"""What unmerged rank-16 adapters cost: loading them, and decoding over eight. Prints one JSON line."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks import sizes, timing
from benchmarks.models import on_the_reference
from benchmarks.rows import PLAIN_MARGIN, checked, distance
from mamba3_files.adapters import CONFIG, PREFIX, WEIGHTS
from mamba3_finetune import merge_adapter
from mamba3_model import Mamba3LM
from mamba3_runtime import Runtime
from mamba3_runtime.backends.pytorch.stored import load_language_model

RANK, ADAPTERS = 16, 8


def write_adapter(model: Mamba3LM, folder: Path) -> Path:
    tensors = {}
    for name, layer in model.backbone.named_modules(prefix=f"{PREFIX}backbone"):
        if isinstance(layer, torch.nn.Linear):
            scale = 0.3 * float(layer.weight.float().std())  # of the change to the weight
            tensors[f"{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) * RANK**-0.5
            tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) * scale
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS[0])
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def check(runtime: Runtime, model: Mamba3LM, last: Path, streams: int) -> float:
    """The last adapter's stream, in a mixed batch, against the merged model in float32. Changes `model`."""
    ids = np.random.default_rng(0).integers(runtime.vocab_size, size=(max(streams, ADAPTERS), 12))
    opened = [runtime.open(adapter=str(row % ADAPTERS)) for row in range(len(ids))]
    for piece in np.split(ids, [9, 10, 11], axis=1):
        got = runtime.feed(dict(zip(opened, piece, strict=True)), last_only=True)[opened[ADAPTERS - 1]]
    for stream in opened:
        stream.close()
    exact = Mamba3LM.from_weights(
        model.config, {k: x.clone() for k, x in model.state_dict().items()}, torch.float32
    )
    row = torch.tensor(ids[None, ADAPTERS - 1], device=model.lm_head.weight.device)

    def logits(model: Mamba3LM) -> torch.Tensor:
        with on_the_reference():
            return model.lm_head(model.backbone(row)[0][:, -1]).cpu()

    base = logits(exact)
    for one in (exact, model):
        merge_adapter(one, last)
    bound = max(PLAIN_MARGIN * distance(logits(model), want := logits(exact)), 1e-4)
    if distance(base, want) < 2 * bound:
        raise SystemExit("the adapter changes too little to be checked")
    return checked("adapters", torch.tensor(got), want, bound)


def step_ms(
    runtime: Runtime, streams: int, length: int, adapted: bool, repeats: int, profile: bool = False
) -> object:
    with contextlib.ExitStack() as stack:
        names = [str(row % ADAPTERS) if adapted else None for row in range(streams)]
        work = partial(
            runtime.sample, {stack.enter_context(runtime.open(adapter=x)): [1] * length for x in names}
        )
        ms = round(timing.on_host(work, repeats), 3)
        return timing.by_kernel(work) if profile else ms


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", nargs="?", type=Path, help="default: the 1.5B SISO size, random, on a GPU")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--profile", action="store_true", help="add the adapted step's time by kernel")
    args = parser.parse_args()
    slots = max(args.streams, ADAPTERS)
    model = load_language_model(args.bundle, None, None) if args.bundle else sizes.random_model("siso-1.5b")
    loaded = Runtime.load(args.bundle, args.backend, slots) if args.bundle else sizes.runtime_of(model, slots)
    with loaded as runtime, tempfile.TemporaryDirectory() as name:
        torch.manual_seed(0)
        seconds, cpu_seconds = [], []
        for index in range(ADAPTERS):
            folder = write_adapter(model, Path(name, str(index)))
            start, cpu_start = time.perf_counter(), time.process_time()
            runtime.load_adapter(str(index), folder)
            seconds.append(round(time.perf_counter() - start, 3))
            cpu_seconds.append(round(time.process_time() - cpu_start, 3))
        result = {"backend": runtime.backend, "device": runtime.device, "load_seconds": seconds}
        result["load_cpu_seconds"] = cpu_seconds
        result["error"] = check(runtime, model, folder, args.streams)
        on_gpu = runtime.device != "cpu"
        jobs = (
            [(args.streams, 1, 100), (1, 1, 100), (1, 2048, 5)]
            if on_gpu
            else [(args.streams, 1, 3), (1, 1, 5)]
        )
        for streams, length, repeats in jobs:
            base, adapted = (step_ms(runtime, streams, length, x, repeats) for x in (False, True))
            result[f"{streams}x{length}"] = {
                "base_ms": base,
                "adapted_ms": adapted,
                "ratio": round(adapted / base, 2),
            }
        if args.profile:
            result["kernels_ms"] = step_ms(runtime, args.streams, 1, True, 3, profile=True)
    print(json.dumps(result))


if __name__ == "__main__":
    main()

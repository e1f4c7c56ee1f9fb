"""Time to merge an adapter into a language model's bundle with its graphs reused. Prints one JSON line."""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.sizes import random_model
from mamba3_export import export, export_checkpoint
from mamba3_finetune import add_lora, save_adapter
from mamba3_runtime.backends.pytorch.stored import load_language_model


def write_adapter(bundle: Path, folder: Path) -> None:
    add_lora(model := load_language_model(bundle, None, None), 16)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=1e-3)
    save_adapter(model, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", nargs="?", type=Path, help="default: the 187M size, exported first")
    bundle = parser.parse_args().bundle
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bundle = bundle or export(random_model("siso-187m", device="cpu"), folder / "base", tokenizer="bytes")
        write_adapter(bundle, folder / "adapter")
        wall, cpu = time.perf_counter(), time.process_time()
        export_checkpoint(bundle, folder / "new", adapter=folder / "adapter")
        times = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    print(json.dumps({"threads": torch.get_num_threads()} | {key: round(x, 1) for key, x in times.items()}))


if __name__ == "__main__":
    main()

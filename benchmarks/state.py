"""What an f16 state costs in accuracy, a token a step, with all else in float32."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.layers import SISO
from benchmarks.rows import distance
from benchmarks.sizes import runtime_of
from mamba3_model import Mamba3LM
from mamba3_model.inference.state_pool import StatePool
from mamba3_model.ops import gpu
from mamba3_plugins.pools import RingLayout

ROOT = Path(__file__).parent.parent


def steady_input(device: str, steps: int) -> None:
    """The hard case: heads with a long memory, which add little at each step, and much the same."""
    torch.manual_seed(0)
    shape, log_dt = replace(SISO, heads=3), torch.tensor([-11.0, -9.0, -5.0])
    params = {name: 0.5 + 0.5 * torch.randn(size) for name, size in shape.parameters.items()}
    mean = torch.randn(shape.width)
    params |= {"dt_bias": log_dt - mean.split(shape.splits)[4], "D": torch.zeros(3)}
    flat, tokens = (
        gpu.flatten_parameters(params, shape).to(device),
        mean + 0.3 * torch.randn(steps, shape.width),
    )
    slots, last = torch.zeros(1, dtype=torch.int32, device=device), []
    for state_dtype in ("f16", "f32"):
        layout, lengths = RingLayout(shape, state_dtype), slots + 1
        (pool,) = StatePool([layout], 1, flat).layers
        outputs = [
            pool.scan(shape, token.view(1, 1, -1).clone(), flat, slots, lengths)
            for token in tokens.to(device)
        ]
        last.append(torch.cat(outputs[-256:]).view(256, shape.heads, -1))
    for head, dt in enumerate(log_dt.exp()):
        error = distance(*(x[:, head] for x in last))
        print(f"steady input, dt {dt:.1e}: the output's error is {error:.1e} at step {steps}")


def english() -> None:
    """The sample model, against the reference."""
    ids = torch.tensor(list(b" ".join((ROOT / "LICENSE").read_bytes().split())[:8192]))
    model = Mamba3LM.from_pretrained(ROOT / "samples" / "tiny-lm" / "checkpoint")
    want = model(ids[None]).logits[0]
    print(f"the reference: loss {F.cross_entropy(want[:-1], ids[1:]):.5f} over {len(ids)} bytes")
    for state_dtype in ("f32", "f16"):
        with runtime_of(model.cuda(), 1, state_dtype) as runtime, runtime.open() as stream:
            got = torch.tensor(np.concatenate([stream.feed([token]) for token in ids.tolist()]))
        first, last = (distance(got[part], want[part]) for part in (slice(1024), slice(-1024, None)))
        print(
            f"{state_dtype} state: loss {F.cross_entropy(got[:-1], ids[1:]):.5f}; "
            f"the logits' error is {first:.1e} in the first 1,024, and {last:.1e} in the last"
        )


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    english()
    steady_input("cuda", 50_000)


if __name__ == "__main__":
    main()

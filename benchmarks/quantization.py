"""What 8- and 4-bit weights save, what they cost the sample model, and which rows bear them.

Prints one JSON line a row. The text should be one that the sample was not trained on.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.sizes import SIZES, random_model
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import (
    dequantize_language_model,
    language_packings,
    quantize,
    quantize_language_model,
)
from mamba3_plugins.quantized import CODES, MODES, Packing
from samples.finetune.main import BASE, reference_text

PARTS = ("z", "x", "B", "C", "dt", "A", "trap", "angles")  # of in_proj's rows
GROUPS = {
    "z and x": ("z", "x"),
    "out_proj and the MLP": ("out_proj", "fc1", "fc2"),
    "B and C": ("B", "C"),
    **{part: (part,) for part in PARTS[4:]},
    "the tied head": ("embedding",),
}


def relative_size(model: Mamba3LM, mode: str) -> float:
    """The bytes of all weights when quantised, over those of a bf16 model."""
    plain, packings = dict(model.named_parameters()), language_packings(model, mode)
    packed = sum(
        math.prod(shape) * (1 if part == CODES else 2)
        for packing in packings.values()
        for part, shape in packing.shapes.items()
    )
    rest = sum(x.nbytes for name, x in plain.items() if name not in packings)
    return (packed + rest) / sum(x.nbytes for x in plain.values())


def with_group(model: Mamba3LM, parts: tuple[str, ...], bits: int) -> tuple[Mamba3LM, float]:
    """The model with only these rows quantised, and their share of its weights."""
    weights, count = {name: x.to(torch.float32, copy=True) for name, x in model.named_parameters()}, 0
    for name, weight in weights.items():
        layer = name.split(".")[-2]
        pieces = {layer: weight}
        if layer == "in_proj":
            splits = model.backbone.layers[0].mixer.shape.splits
            pieces = dict(zip(PARTS, weight.split(splits), strict=True))
        for rows in (x for part, x in pieces.items() if part in parts):
            rows.copy_(quantize(rows, Packing(bits, 64 if bits == 4 else 128, *rows.shape)).dequantize())
            count += rows.numel()
    return Mamba3LM.from_weights(model.config, weights), count / sum(x.numel() for x in weights.values())


def predict(model: Mamba3LM, text: Tensor, length: int, carry: bool) -> Iterator[Tensor]:
    """Log-probabilities for each window of `length` tokens, from a zero state unless it is carried."""
    state = None
    for window in text[:-1].unfold(0, length, length):
        logits, state = model(window[None], state if carry else None)
        yield logits[0].log_softmax(-1)


def loss(model: Mamba3LM, text: Tensor, length: int) -> float:
    pairs = zip(predict(model, text, length, False), text[1:].unfold(0, length, length), strict=True)
    return float(torch.stack([F.nll_loss(*pair) for pair in pairs]).mean())


def divergences(model: Mamba3LM, original: list[Tensor], stream: Tensor, length: int) -> dict[str, float]:
    """The mean KL divergence over the first and the last quarter of one long stream."""
    pairs = zip(predict(model, stream, length, True), original, strict=True)
    each = torch.stack([F.kl_div(new, old, reduction="batchmean", log_target=True) for new, old in pairs])
    first, *_, last = each.chunk(4)
    return {"kl_first": float(f"{first.mean():.2e}"), "kl_last": float(f"{last.mean():.2e}")}


def report(**row: object) -> None:
    print(json.dumps(row), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="*", help="default: Python's language reference")
    parser.add_argument("--length", type=int, default=1024, help="of the rows that the loss is taken over")
    parser.add_argument("--stream", type=int, default=32768, help="the length of the long stream")
    args = parser.parse_args()
    text = torch.tensor(list(b"".join(x.read_bytes() for x in args.text) or reference_text().encode()))
    if not 4 * args.length <= args.stream < len(text):
        parser.error("the stream must be four rows or more, and shorter than the text")
    sample = Mamba3LM.from_pretrained(BASE, None)
    for name, model in {"sample": sample, **{x: random_model(x, device="meta") for x in SIZES}}.items():
        report(model=name, **{f"size_{mode}": round(relative_size(model, mode), 3) for mode in MODES})

    stream, exact = text[: args.stream + 1], dequantize_language_model(sample)
    original, usual = list(predict(exact, stream, args.length, True)), loss(exact, text, args.length)
    report(weights="bf16", loss=round(usual, 4))
    for mode in MODES:
        found = loss(
            model := dequantize_language_model(quantize_language_model(sample, mode)), text, args.length
        )
        moved = divergences(model, original, stream, args.length)
        report(weights=mode, loss=round(found, 4), over_bf16=round(found / usual, 4), **moved)
    for (group, parts), bits in itertools.product(GROUPS.items(), (4, 8)):
        model, share = with_group(sample, parts, bits)
        moved = divergences(model, original, stream, args.length)
        report(only=group, bits=bits, share=round(share, 4), **moved)


if __name__ == "__main__":
    main()

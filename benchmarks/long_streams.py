"""The sample model's loss by position, to 32 times its training length. Prints one JSON line a row.

Text differs from place to place, so each loss stands beside that of the same bytes when the state is reset
after every training length. The model is measured as shipped, and finetuned with and without carried state.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba3_finetune import finetune
from mamba3_model import Mamba3LM
from samples.finetune.main import BASE, reference_text

MULTIPLE = 32


@torch.no_grad()
def losses(model: Mamba3LM, streams: Tensor, length: int, carry: bool) -> Tensor:
    """The mean loss in each window of `length` tokens, over the rows of `streams`."""
    state, means = None, []
    for window in streams.unfold(1, length + 1, length).unbind(1):
        logits, state = model(window[:, :-1], state if carry else None)
        means.append(F.cross_entropy(logits.mT, window[:, 1:]))
    return torch.stack(means)


def report(name: str, checkpoint: Path, streams: Tensor, length: int) -> None:
    model = Mamba3LM.from_pretrained(checkpoint)
    both = {"carried": losses(model, streams, length, True), "reset": losses(model, streams, length, False)}
    for end in (1, 2, 4, 8, 16, MULTIPLE):
        means = {key: round(float(x[end // 2 : end].mean()), 3) for key, x in both.items()}
        print(json.dumps({"model": name, "from": end // 2 * length, "to": end * length} | means), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--length", type=int, default=1024, help="the training length")
    parser.add_argument("--streams", type=int, default=3, help="held out, from the end of the text")
    parser.add_argument("--steps", type=int, default=64)
    args = parser.parse_args()
    text = args.text.read_bytes() if args.text else reference_text().encode()
    size = MULTIPLE * args.length + 1
    if (cut := len(text) - args.streams * size) < 2 * size:
        parser.error(f"the text needs {(args.streams + 2) * size:,} bytes")
    streams = torch.tensor(list(text[cut:])).view(args.streams, size)
    report("shipped", BASE, streams, args.length)
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "text.txt")).write_text(text[:cut].decode(errors="ignore"), encoding="utf-8")
        for name, context in (("finetuned", None), ("finetuned with carried state", size - 1)):
            options = {"steps": args.steps, "length": args.length, "context": context, "batch_size": 2}
            finetune(BASE, data, run := Path(folder, name), lr=1e-3, held_out=0, progress=False, **options)
            report(name, run, streams, args.length)


if __name__ == "__main__":
    main()

"""Finetune tiny-lm, which has read only novels, on Python's language reference. Export it and stream it."""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

from mamba3_export import export_checkpoint
from mamba3_finetune import finetune
from mamba3_runtime import Runtime, generate

BASE = Path(__file__).parent.parent / "tiny-lm" / "checkpoint"
PROMPT = "The value of the "


def reference_text() -> str:
    """Each paragraph once: topics quote one another, and held-out text must not be trained on."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def chart(training: dict[int, float], held_out: dict[int, float]) -> str:
    """Both losses against the step, as SVG."""
    steps, top = max(training), math.ceil(max(*training.values(), *held_out.values()))

    def x(step: float) -> int:
        return round(50 + 530 * step / steps)

    def y(loss: float) -> int:
        return round(220 - 190 * loss / top)

    parts = ['<rect width="600" height="260" fill="white"/>', '<text x="50" y="18">nats per byte</text>']
    for loss in range(top + 1):
        parts.append(
            f'<path d="M50 {y(loss)}H580" stroke="#ddd"/><text x="32" y="{y(loss) + 4}">{loss}</text>'
        )
    parts += [f'<text x="{x(step)}" y="238" text-anchor="middle">{step}</text>' for step in held_out]
    parts.append('<text x="315" y="255" text-anchor="middle">step</text>')
    for name, losses, colour, left in (
        ("training", training, "#777", 440),
        ("held out", held_out, "#06c", 520),
    ):
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in losses.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<text x="{left}" y="18" fill="{colour}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="600" height="260" style="font: 12px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the text, the run and the bundle")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--held-out", type=float, default=0.02, help="the share at the end of the text")
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    text, run, bundle = (args.folder / name for name in ("reference.txt", "checkpoint", "bundle"))
    text.write_text(reference_text(), encoding="utf-8")

    training: dict[int, float] = {}
    result = finetune(
        BASE,
        text,
        run,
        steps=args.steps,
        length=256,
        lr=1e-3,
        held_out=args.held_out,
        eval_every=20,
        on_step=lambda report: None if report.skipped else training.update({report.updates: report.loss}),
    )
    (args.folder / "loss.svg").write_text(chart(training, result.held_out), encoding="utf-8")
    print(f"held-out loss: {result.held_out[0]:.3f} before, {result.held_out[result.updates]:.3f} after")

    export_checkpoint(run, bundle)
    with Runtime.load(bundle, max_streams=1) as runtime:
        print(PROMPT, end="")
        for piece in generate(runtime, PROMPT, max_tokens=200, temperature=0.6, seed=0):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")

"""Draw the ratios of the speed table or of the sweep: python -m benchmarks.chart FIGURES.json CHART.svg"""

from __future__ import annotations

import argparse
import json
import math
import re
from html import escape
from pathlib import Path
from typing import Any

from mamba3_files import atomic_file

LEFT, WIDTH, TOP, LINE = 270, 420, 34, 22


def chart(report: dict[str, Any]) -> str:
    rows = [row for row in report["rows"] if row["ratio"]]
    most = math.ceil(max((row["ratio"] for row in rows), default=1))
    bottom, unit = TOP + LINE * len(rows), WIDTH / most
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 50}" height="{bottom + 26}" '
        'style="font: 12px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="18">Upstream\'s time over ours, on an {escape(report["gpu"])}</text>',
    ]
    for tick in range(most + 1):
        x, colour = LEFT + round(tick * unit), "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for index, row in enumerate(rows):
        y, length = TOP + LINE * index, round(row["ratio"] * unit)
        parts.append(f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(row["name"])}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="16" fill="#06c" opacity="0.8"/>')
        parts.append(f'<text x="{LEFT + length + 5}" y="{y + 12}">{row["ratio"]:.2f}</text>')
    return "\n".join([*parts, "</svg>\n"])


def grid(report: dict[str, Any]) -> str:
    """The sweep's square of head widths and state sizes, forward and with backward, side by side."""
    sizes, cell = ["16", "32", "64", "128"], 64
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="370" style="font: 12px sans-serif" '
        'text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="360" y="20">Upstream\'s time over ours on an {escape(report["gpu"])}, and our time</text>',
    ]
    lefts, top = {"forward": 80, "with backward": 440}, 60
    for work, left in lefts.items():
        parts.append(f'<text x="{left + 2 * cell}" y="{top - 10}" font-weight="bold">{work}</text>')
        parts.append(f'<text x="{left + 2 * cell}" y="{top + 4 * cell + 38}">state size</text>')
        parts.append(
            f'<text transform="translate({left - 42} {top + 2 * cell}) rotate(-90)">head width</text>'
        )
        for index, size in enumerate(sizes):
            middle = index * cell + cell // 2
            parts.append(f'<text x="{left + middle}" y="{top + 4 * cell + 18}">{size}</text>')
            parts.append(f'<text x="{left - 18}" y="{top + middle + 4}">{size}</text>')
    for row in report["rows"]:
        named = re.fullmatch(r"H32 P(\d+) N(\d+), 8 x 2048, (.+)", row["name"])
        if named and {named[1], named[2]} <= set(sizes):
            x, y = lefts[named[3]] + cell * sizes.index(named[2]), top + cell * sizes.index(named[1])
            shade, ratio = (
                min(0.7, 0.2 * ((row["ratio"] or 1) - 1)),
                f"{row['ratio']:.1f}" if row["ratio"] else "–",
            )
            square = f"M{x} {y}h{cell}v{cell}h-{cell}z"
            parts.append(f'<path d="{square}" fill="#29f" fill-opacity="{shade:.2f}" stroke="#ddd"/>')
            parts.append(f'<text x="{x + cell // 2}" y="{y + 30}" font-size="17">{ratio}</text>')
            parts.append(
                f'<text x="{x + cell // 2}" y="{y + 48}" font-size="11">{row["ours_ms"]:.2f} ms</text>'
            )
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="from `python -m benchmarks.speed --json`")
    parser.add_argument("chart", type=Path)
    parser.add_argument("--grid", action="store_true", help="for the figures of `benchmarks.sweep`")
    args = parser.parse_args()
    draw = grid if args.grid else chart
    with atomic_file(args.chart) as path:
        path.write_text(draw(json.loads(args.figures.read_text(encoding="utf-8"))), encoding="utf-8")


if __name__ == "__main__":
    main()

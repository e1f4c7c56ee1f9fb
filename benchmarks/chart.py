"""Draw the speed table's ratios: python -m benchmarks.chart FIGURES.json CHART.svg"""

from __future__ import annotations

import argparse
import json
import math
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="from `python -m benchmarks.speed --json`")
    parser.add_argument("chart", type=Path)
    args = parser.parse_args()
    with atomic_file(args.chart) as path:
        path.write_text(chart(json.loads(args.figures.read_text(encoding="utf-8"))), encoding="utf-8")


if __name__ == "__main__":
    main()

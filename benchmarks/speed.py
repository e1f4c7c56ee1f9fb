"""Time the kernels and whole models beside upstream's, in one run. Each result is checked first.

python -m benchmarks.speed [--only TEXT] [--json FILE] [--profile] [--autotune]
"""

from __future__ import annotations

import argparse
import gc
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import layers, models, peer, timing
from benchmarks.rows import Row, Work
from mamba3_files import atomic_file

INFERENCE = {"siso-187m": [(1, 1)], "siso-1.5b": [(1, 1), (128, 1), (8, 2048)], "mimo-1.5b": [(128, 1)]}


def headline(only: list[str], with_peer: bool, autotune: bool) -> Iterator[tuple[Row, Work]]:
    def wanted(name: str) -> bool:
        return not only or any(text in name for text in only)

    for kind, shape in (("SISO", layers.SISO), ("MIMO", layers.MIMO)):
        for batch, time in ((8, 2048), (1, 16384), (128, 1)):
            if wanted(name := f"{kind} {'step' if time == 1 else 'scan'}, {batch} x {time}"):
                yield layers.layer(name, shape, batch, time, with_peer)
        if wanted(name := f"{kind} step with an f16 state, 128 x 1"):
            yield layers.layer(name, shape, 128, 1, False, "f16")
        for batch, time in ((8, 2048), (1, 16384)):
            if wanted(name := f"{kind} forward and backward, {batch} x {time}"):
                yield layers.training(name, shape, batch, time, with_peer)
    for precision in layers.F32_BOUNDS:
        for work, measure in (("scan", layers.operator), ("forward and backward", layers.training)):
            if wanted(name := f"f32 {work}, {precision}, 8 x 2048"):
                torch.set_float32_matmul_precision(precision)
                yield measure(name, layers.SISO, 8, 2048, False, torch.float32)
                torch.set_float32_matmul_precision("highest")
    for size, calls in INFERENCE.items():
        named = {f"{size} {'decode' if t == 1 else 'prefill'}, {b} x {t}": (b, t) for b, t in calls}
        if jobs := {name: call for name, call in named.items() if wanted(name)}:
            yield from models.inference(size, jobs, with_peer)
    for graph in (False, True):
        if wanted(name := f"siso-1.5b training{' in a graph' * graph}, 4 x 2048"):
            gc.collect()
            yield models.training(name, "siso-1.5b", 4, graph)


def ceilings() -> tuple[float, float]:
    """Bytes a second of a large copy, read and written, and operations a second of a large bf16 product."""
    source = torch.randn(1 << 29, device="cuda")
    target, square = torch.empty_like(source), source[: 8192**2].view(8192, -1).bfloat16()
    copy, product = (
        timing.on_device(lambda: target.copy_(source)),
        timing.on_device(lambda: square @ square.T, 7),
    )
    return 2e3 * source.nbytes / copy, 2e3 * 8192**3 / product


def line(name: str, *cells: object) -> str:
    return f"{name:44}" + "".join(f"{cell:>10}" for cell in cells)


def describe(row: Row) -> str:
    times = (row.ours_ms, row.peer_ms, row.peer_recorded_ms, row.floor_ms)
    peaks = (f"{mib:,.0f}" for mib in (row.peak_mib, row.peer_peak_mib) if mib)
    ratio = f"{row.ratio:.2f}" if row.ratio else ""
    return line(
        row.name,
        f"{row.error:.1e}",
        *(f"{ms:.3f}" if ms else "" for ms in times),
        ratio,
        f"{row.share:.0%}",
        *peaks,
    )


@torch.no_grad()
def main(
    rows: Callable[..., Iterator[tuple[Row, Work]]] = headline, description: str | None = __doc__
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", action="append", default=[], help="rows whose name holds this text")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--profile", action="store_true", help="add our time by kernel; it slows later rows")
    parser.add_argument(
        "--autotune", action="store_true", help="let the peer tune itself, as other cards need"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    with_peer, card, (bandwidth, rate) = peer.load(args.autotune), torch.cuda.get_device_name(), ceilings()
    recorded, results = peer.RECORDED if card == peer.RECORDED_ON else {}, []
    print(f"{card}: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s. Times are in ms.")
    if not with_peer:
        print("mamba-ssm is not installed, so the peer is not run.")
    print(line("", "error", "ours", "peer", "recorded", "floor", "ratio", "share", "our MiB", "peer MiB"))
    for row, work in rows(args.only, with_peer, args.autotune):
        row.floor_ms = 1e3 * max(row.least_bytes / bandwidth, row.least_flop / rate)
        row.peer_recorded_ms = recorded.get(row.name)
        print(describe(row), flush=True)
        if args.profile:
            row.kernels = timing.by_kernel(work)
            print("   ", row.kernels, flush=True)
        results.append(asdict(row) | {"ratio": row.ratio, "share": row.share})
        del work  # and the memory that it holds
    if args.json:
        with atomic_file(args.json) as path:
            report = {"gpu": card, "bytes_a_second": bandwidth, "flop_a_second": rate, "rows": results}
            path.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()

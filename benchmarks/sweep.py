"""Time the scan over head widths, state sizes and batch shapes, beside upstream. Results are checked first.

python -m benchmarks.sweep [--only TEXT] [--json FILE] [--profile] [--autotune]
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import torch

from benchmarks import layers, peer, speed
from benchmarks.rows import Row, Work
from mamba3_plugins.scan.shape import LayerShape

SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Case:
    heads: int
    head_dim: int
    state_size: int
    batch: int = 8
    time: int = 2048
    rank: int = 1

    def __str__(self) -> str:
        rank = f" R{self.rank}" if self.rank > 1 else ""
        return f"H{self.heads} P{self.head_dim} N{self.state_size}{rank}, {self.batch} x {self.time}"

    @property
    def shape(self) -> LayerShape:
        sizes = self.heads, self.head_dim, self.state_size, self.state_size // 4
        return LayerShape(*sizes, rank=self.rank, is_mimo=self.rank > 1)


GRID = [Case(32, p, n) for p, n in itertools.product(SIZES, SIZES)]
CASES = [
    *GRID,
    *(Case(32, p, n) for p, n in ((16, 8), (24, 32), (48, 64), (64, 96))),  # sizes that are padded
    *(Case(32, p, n, rank=4) for p, n in ((16, 16), (32, 32), (32, 64))),
    Case(16, 16, 16, 16, 1024),
    Case(8, 64, 32, 32, 512),
    Case(8, 32, 32, 2048, 32),  # bands or patches folded into the batch
    Case(8, 64, 128, 1024, 16),
    Case(8, 32, 32, 1, 65536),
]


def measure(case: Case, with_peer: bool) -> Iterator[tuple[Row, Work]]:
    # Upstream's kernels take only powers of two, from 16.
    with_peer = with_peer and case.head_dim in SIZES and case.state_size in SIZES
    yield layers.operator(f"{case}, forward", case.shape, case.batch, case.time, with_peer)
    yield layers.training(f"{case}, with backward", case.shape, case.batch, case.time, with_peer)


@torch.no_grad()
def _compile(case: Case, autotune: bool) -> None:
    """Fills our cache of kernels and Triton's, which both specialise on the sizes."""
    list(measure(case, _peer(autotune)))
    torch.cuda.empty_cache()


_peer = functools.cache(peer.load)


def rows(only: list[str], with_peer: bool, autotune: bool) -> Iterator[tuple[Row, Work]]:
    cases = [case for case in CASES if not only or any(text in str(case) for text in only)]
    if not autotune:  # which must have the device to itself
        with ProcessPoolExecutor(
            min(16, multiprocessing.cpu_count()), multiprocessing.get_context("spawn")
        ) as pool:
            small = [replace(case, batch=min(case.batch, 2)) for case in cases]
            list(pool.map(_compile, small, itertools.repeat(autotune)))
    for case in cases:
        yield from measure(case, with_peer)


if __name__ == "__main__":
    speed.main(rows, __doc__)

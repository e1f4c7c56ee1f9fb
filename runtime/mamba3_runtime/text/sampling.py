"""Choosing the next token.

A choice is a pure function of one row of logits and four numbers, so it can be made on any device and in any
batch. Probabilities are added up as integers, which makes the order of addition irrelevant.
"""

from __future__ import annotations

import math
import random
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

NON_FINITE = -1  # in place of a token
WEIGHT_SCALE = 2.0**35  # the likeliest token's weight
_COLDEST = 1e-6


class Draw(NamedTuple):
    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0 keeps all
    top_p: float
    uniform: float  # in [0, 1)

    @property
    def filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


GREEDY = Draw(0.0, 0, 1.0, 0.0)


class Sampler:
    """Sampling settings and the random numbers of one generation.

    Temperature applies first, then top-k, then top-p. Tokens tied with the last one kept are kept too.
    """

    def __init__(
        self, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {temperature!r}")
        if not is_whole(top_k) or top_k < 0:
            raise ValueError(f"top_k must be a whole number, 0 to keep every token, not {top_k!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not is_whole(seed):
            raise ValueError(f"seed must be a whole number, not {seed!r}")
        self._greedy = temperature < _COLDEST or top_k == 1
        self._settings = (min(float(temperature), 1e30), min(int(top_k), 2**31), float(top_p))
        self._random = random.Random(None if seed is None else int(seed) % 2**64)

    def draw(self) -> Draw:
        """The numbers that decide the next token."""
        return GREEDY if self._greedy else Draw(*self._settings, self._random.random())


def _is_number(value: Any) -> bool:
    return isinstance(value, Real)


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def pick(logits: np.ndarray, draw: Draw, vocab_size: int) -> int:
    """The token that `draw` takes from one row of logits. Ids from `vocab_size` up are padding."""
    if not np.isfinite(logits).all():
        return NON_FINITE
    logits = logits[:vocab_size]
    if draw.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(draw.temperature)) * np.float32(WEIGHT_SCALE)
    if draw.filters:
        ranked = np.sort(weights)[::-1][: draw.top_k or None]
        mass = ranked.astype(np.int64).cumsum()
        last = min(int(mass.searchsorted(math.ceil(draw.top_p * mass[-1]))), len(ranked) - 1)
        weights[weights < ranked[last]] = 0
    mass = weights.astype(np.int64).cumsum()
    return int(mass.searchsorted(min(int(draw.uniform * mass[-1]), mass[-1] - 1), side="right"))

"""Checks of numeric options."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

MAX_FACTOR = 1e9  # for rates and other multipliers: far above real use, and a product of two fits float32


def check_whole(name: str, value: Any, low: int, high: int = 2**62) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def check_number(name: str, value: Any, low: float, high: float = math.inf, ends: str = "[)") -> None:
    """Require a number in an interval, whose `ends` are brackets as in mathematics. NaN is in none."""
    x: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (low < x < high or (x == low and ends[0] == "[") or (x == high and ends[1] == "]")):
        lower = f"{'at least' if ends[0] == '[' else 'above'} {low:g}"
        upper = "finite" if high == math.inf else f"{'at most' if ends[1] == ']' else 'below'} {high:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value!r}")

"""Tracing a function of whole numbers into expressions and cases, which C++ can evaluate.

The function runs on `Symbol`s, which record arithmetic. At a comparison it takes one branch, and it is run
again until it has taken them all. So it must be pure, and have no loop whose length depends on a symbol.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import TypeVar

from mamba3_plugins.cuda.launch import isqrt

Result = TypeVar("Result")
Operation = enum.IntEnum(
    "Operation", "CONSTANT VARIABLE ADD SUBTRACT MULTIPLY DIVIDE LESS EQUAL ISQRT", start=0
)
MAX_CONDITIONS = 64  # of one case; more means a loop


class Trace:
    """Each expression is an operation with two operands, which are mostly the indexes of earlier ones."""

    def __init__(self) -> None:
        self.expressions: dict[tuple[int, int, int], int] = {}  # to their indexes, in order
        self._conditions: dict[int, bool] = {}  # of the case that is running

    def variable(self, number: int) -> Symbol:
        return Symbol(self, self._add(Operation.VARIABLE, number, 0))

    def index(self, value: Symbol | int) -> int:
        if not isinstance(value, Symbol | int):
            raise TypeError(f"only whole numbers can be traced, not {value!r}")
        return value.index if isinstance(value, Symbol) else self._add(Operation.CONSTANT, int(value), 0)

    def apply(self, operation: Operation, left: Symbol | int, right: Symbol | int) -> Symbol:
        return Symbol(self, self._add(operation, self.index(left), self.index(right)))

    def decide(self, operation: Operation, left: Symbol | int, right: Symbol | int) -> bool:
        if len(self._conditions) > MAX_CONDITIONS:
            raise TypeError("a loop whose length depends on a symbol can't be traced")
        return self._conditions.setdefault(self.apply(operation, left, right).index, False)

    def cases(self, function: Callable[[], Result]) -> Iterator[tuple[dict[int, bool], Result]]:
        """Each way through `function` that raises no ValueError: its conditions, and its result."""
        self._conditions = {}
        while True:
            try:
                result = function()
            except ValueError:
                pass
            else:
                yield dict(self._conditions), result
            # Depth first: reverse the last comparison that has only been false so far.
            while self._conditions and [*self._conditions.values()][-1]:
                self._conditions.popitem()
            if not self._conditions:
                return
            self._conditions[[*self._conditions][-1]] = True

    def _add(self, operation: Operation, left: int, right: int) -> int:
        return self.expressions.setdefault((operation, left, right), len(self.expressions))


def _both_ways(operation: Operation) -> tuple[Callable[..., Symbol], Callable[..., Symbol]]:
    return (
        lambda self, other: self.trace.apply(operation, self, other),
        lambda self, other: self.trace.apply(operation, other, self),
    )


class Symbol:
    """Stands for an int. Whatever it can't record, such as hashing or a float, raises TypeError."""

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace, self.index = trace, index

    __add__, __radd__ = _both_ways(Operation.ADD)
    __sub__, __rsub__ = _both_ways(Operation.SUBTRACT)
    __mul__, __rmul__ = _both_ways(Operation.MULTIPLY)
    __floordiv__, __rfloordiv__ = _both_ways(Operation.DIVIDE)

    def __neg__(self) -> Symbol:
        return 0 - self

    def __mod__(self, other: Symbol | int) -> Symbol:
        return self - self // other * other

    def __lt__(self, other: Symbol | int) -> bool:
        return self.trace.decide(Operation.LESS, self, other)

    def __gt__(self, other: Symbol | int) -> bool:
        return self.trace.decide(Operation.LESS, other, self)

    def __le__(self, other: Symbol | int) -> bool:
        return not self > other

    def __ge__(self, other: Symbol | int) -> bool:
        return not self < other

    def __eq__(self, other: Symbol | int) -> bool:  # type: ignore[override]
        return self.trace.decide(Operation.EQUAL, self, other)

    def __bool__(self) -> bool:
        return self != 0


isqrt.register(Symbol, lambda value: value.trace.apply(Operation.ISQRT, value, 0))

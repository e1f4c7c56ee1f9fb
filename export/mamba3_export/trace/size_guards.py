"""Finds where a trace would freeze a decision that depends on the batch size or the length.

This is the one file that relies on PyTorch's internals. An exported program's guards are not enough: they
don't tell a model's `if` from an operator's harmless choice of kernel, and omit any condition that an earlier
one implies. So we wrap `evaluate_sym_node` on this trace's own ShapeEnv, and look at who calls it.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import sympy
from torch.overrides import resolve_name

from mamba3_model.streaming.analysis import FIXED_SHAPES
from mamba3_model.streaming.signature import Tensors

# The functions through which Python's own `if`, `int`, `range`, `min` and the like evaluate a symbolic size.
_CONVERSIONS = {"__bool__", "__int__", "__index__", "__float__", "__hash__", "_tensor_min_max"}
_LONGEST_TRIAL = 4096  # frames
# Our modules that pass a model's calls on, or stand in for PyTorch's functions.
_RELAYS = f"{__package__}.", "mamba3_model.streaming.precision.", "mamba3_model.streaming.replay.spellings."


class Untraceable(BaseException):
    """Ends the export. After an Exception, the exporter would try other tracers, which we can't watch."""


class TraceAgain(BaseException):
    """All decisions were only checks, but the errors that showed it have spoilt this trace."""


class _Guard(NamedTuple):
    expression: Any  # in terms of the symbols `batch` and `time`
    place: str  # the file and line of the model's code
    asker: str  # "forward", or the PyTorch function that it called


class SizeGuards:
    """Watches one trace. `axes` names the dynamic axes of each input."""

    def __init__(self, axes: dict[str, list[str]]) -> None:
        self.boundaries: set[int] = set()  # lengths just past the constants in operators' own conditions
        self._axes = axes
        self._checks: set[str] = set()  # the places that have been found only to raise

    def run(self, forward: Callable[[], Tensors], inputs: dict[str, Any]) -> Tensors:
        """Call `forward`, and raise Untraceable if its trace holds for only some sizes of `inputs`."""
        self._decisions, self._inverted = list[_Guard](), set[_Guard]()
        self._symbols = {}  # the tracer has a symbol for each axis of each input
        for name, x in inputs.items():
            for axis, size in zip(self._axes[name], x.shape, strict=False):
                axis, _, rows = axis.partition("_x")
                symbol = sympy.Symbol(axis, integer=True, positive=True)
                self._symbols[size.node.expr] = int(rows or 1) * symbol
        env = inputs["lengths"].shape[0].node.shape_env
        self._evaluate, env.evaluate_sym_node = env.evaluate_sym_node, self._watch
        try:
            return forward()
        finally:  # also after an error, of which a frozen size is the likelier cause
            new = {guard.place: guard for guard in self._decisions[::-1] if guard.place not in self._checks}
            for condition, place, asker in reversed(new.values()):
                if not self._only_raises(forward, place):
                    raise Untraceable(
                        f"as traced, {asker} depends on the value of the batch size or length "
                        f"({_text(condition)}, in {place}), and a graph would keep one outcome for all "
                        f"sizes. Write it with other tensor operations or torch.cond, or {_advice(condition)}"
                    )
            if new:
                self._checks.update(new)
                raise TraceAgain

    def _watch(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        symbols = node.expr.free_symbols
        # A condition with any other symbol depends on data, which PyTorch itself refuses.
        if symbols and symbols <= self._symbols.keys():
            frame, called = _caller()
            # An operator that needs a size as a number, or splits by it, is frozen like Python code.
            frozen = not node.is_bool() and (node.expr.is_Symbol or "split" in called)
            if not frame or not (frozen or called[-1] in _CONVERSIONS):
                if all(str(self._symbols[symbol]) == "time" for symbol in symbols):
                    constants = (abs(int(n)) for n in node.expr.atoms(sympy.Integer))
                    self.boundaries |= {n + 1 for n in constants if n < _LONGEST_TRIAL}
            elif (expression := node.expr.xreplace(self._symbols)).free_symbols:
                place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
                asker = next((name for name in called[::-1] if name.startswith("torch.")), "forward")
                self._decisions.append(guard := _Guard(expression, place, asker))
                if guard in self._inverted:
                    return not self._evaluate(node, *args, **kwargs)
        return self._evaluate(node, *args, **kwargs)

    def _only_raises(self, forward: Callable[[], Tensors], place: str) -> bool:
        """Whether a line is a check such as an `assert`: with its conditions inverted, it raises at once."""
        self._inverted = inverted = set[_Guard]()
        file = place.rpartition(", line")[0]
        while True:
            self._decisions, raised_in = [], None
            try:
                forward()
            except Exception as error:
                raised_in = [*traceback.walk_tb(error.__traceback__)][-1][0].f_code.co_filename
            asked = [
                g for g in self._decisions if not isinstance(g.expression, sympy.Expr) and file in g.place
            ]
            last = next((guard for guard in reversed(asked) if guard.place == place), None)
            if last is None or last in inverted:
                return last is not None and last == asked[-1] and raised_in == file
            inverted.add(last)


def _caller() -> tuple[FrameType | None, list[str]]:
    """The innermost frame of the model's own code, and the functions below it, innermost first."""
    called: list[str] = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not _is_pytorch(frame):
            return frame, called
        relayed = frame.f_code.co_name == "__torch_function__" and resolve_name(frame.f_locals.get("func"))
        called.append(relayed or frame.f_code.co_name)
    return None, called


def _is_pytorch(frame: FrameType) -> bool:
    """Code that PyTorch generates has no module, so it goes by its caller's. The tracer only relays calls."""
    while "__name__" not in frame.f_globals and frame.f_back:
        frame = frame.f_back
        if frame.f_globals.get("__name__", "").startswith("torch.nn."):  # which calls a model's forward
            return False
    return f"{frame.f_globals.get('__name__')}.".startswith(("torch.", "sympy.", *_RELAYS))


def _advice(condition: Any) -> str:
    if any(str(symbol) == "batch" for symbol in condition.free_symbols):
        return "remove it. x.shape[0] can be traced, where len(x) and int(x.shape[0]) can't"
    return FIXED_SHAPES


def _text(condition: Any) -> str:
    is_equation = isinstance(condition, sympy.Eq | sympy.Ne)
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if is_equation else str(condition)

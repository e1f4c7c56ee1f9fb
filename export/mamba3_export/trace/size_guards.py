"""Noticing where a trace freezes a decision that depends on the batch size or the length.

torch.export turns such a decision into an assertion, which the ONNX exporter then drops. Its operators add
harmless ones of their own, so we watch who asks for a size's value, as they ask.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from mamba3_export import ExportError
from mamba3_export.trace.exportable import Subject, Tensors

_QUESTIONS = ("guard_bool", "guard_int", "guard_float")
# The functions through which Python's own `if`, `int`, `range`, `min` and the like put those questions.
_RELAYS = {"bool_", "int_", "__bool__", "__int__", "__index__", "__float__", "__hash__", "_tensor_min_max"}


@contextmanager
def nothing_frozen(subject: Subject) -> Iterator[None]:
    """Raises ExportError if a trace of `subject` in this block holds only for some sizes."""
    watch = _Watch(subject.axes())
    real = {name: getattr(SymNode, name) for name in _QUESTIONS}
    hooks = [
        subject.register_forward_pre_hook(watch.begin, with_kwargs=True),
        subject.register_forward_hook(watch.end),
    ]
    try:
        for name, question in real.items():
            setattr(SymNode, name, watch.overhearing(question))
        yield
    except (_Stop, torch.onnx.OnnxExporterError):
        if not watch.frozen:  # else that is the likelier cause
            raise
    finally:
        for name, question in real.items():
            setattr(SymNode, name, question)
        for hook in hooks:
            hook.remove()
    if watch.frozen:
        raise ExportError(
            f"no bundle was written: forward makes a Python decision on the batch size or length "
            f"({watch.frozen[0]}), and a graph would keep one outcome for all sizes. Write it with tensor "
            "operations or torch.cond, or remove it"
        )


class _Stop(BaseException):
    """Ends the export. After an Exception, the exporter would try its other tracers."""


class _Watch:
    def __init__(self, axes: dict[str, list[str]]) -> None:
        self.frozen: list[str] = []  # each is an expression and its place
        self._axes = axes
        self._sizes: dict[Any, Any] = {}  # the tracer has a symbol for each axis of each input
        self._tracer: Any = None  # a nested trace may use the same symbols for other sizes

    def begin(self, subject: Subject, args: tuple, kwargs: dict[str, Tensors]) -> None:
        for name, x in kwargs["inputs"].items():
            for axis, size in zip(self._axes[name], x.shape, strict=False):
                if isinstance(size, torch.SymInt):
                    axis, _, rows = axis.partition("_x")
                    symbol = sympy.Symbol(axis, integer=True, positive=True)
                    self._sizes[size.node.expr] = int(rows or 1) * symbol
                    self._tracer = size.node.shape_env

    def end(self, *_: object) -> None:
        self._sizes.clear()
        if self.frozen:
            raise _Stop

    def overhearing(self, question: Callable[..., Any]) -> Callable[..., Any]:
        def ask(node: SymNode, *args: Any, **kwargs: Any) -> Any:
            frame = inspect.currentframe()
            if self._sizes and node.shape_env is self._tracer and frame and (asker := _asker(frame.f_back)):
                self._note(node.expr, asker)
            return question(node, *args, **kwargs)

        return ask

    def _note(self, expression: Any, asker: FrameType) -> None:
        if not expression.free_symbols <= self._sizes.keys():  # it depends on data, which torch refuses
            return
        expression = expression.xreplace(self._sizes)
        if expression.free_symbols and not _only_raises(asker):
            if isinstance(expression, sympy.Eq | sympy.Ne):
                expression = f"{expression.lhs} {expression.rel_op} {expression.rhs}"
            self.frozen.append(f"{expression}, in {asker.f_code.co_filename}, line {asker.f_lineno}")


def _asker(frame: FrameType | None) -> FrameType | None:
    """The model's code that wants the answer, or None if an operator does and holds for any answer."""
    passed = set()
    while frame and _is_torchs(frame):
        passed.add(frame.f_code.co_name)
        frame = frame.f_back
    if frame is None or frame.f_globals is globals():
        return None
    direct = passed and passed <= _RELAYS  # with nothing passed, it is an operator in C++
    return frame if direct or {"split", "guard_int"} <= passed else None  # a count of pieces is frozen too


def _is_torchs(frame: FrameType) -> bool:
    """Code that torch generates has no module, so it goes by its caller's."""
    while "__name__" not in frame.f_globals and frame.f_back:
        frame = frame.f_back
        if frame.f_globals.get("__name__", "").startswith("torch.nn."):  # which calls a model's forward
            return False
    name = frame.f_globals.get("__name__", "")
    return (
        name.partition(".")[0] in ("torch", "sympy") or name == f"{__package__}.trace"
    )  # which relays calls


def _only_raises(frame: FrameType) -> bool:
    """Whether it is in the test of an `assert` or `if ...: raise`, whose other outcome gives no result."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return False
    return any(
        node.lineno <= frame.f_lineno <= (node.test.end_lineno or 0)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise))
    )

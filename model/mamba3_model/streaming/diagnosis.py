"""Names the operation that stops a module from streaming.

Three calls are recorded: a whole sequence and its two halves. From the outputs, we walk back through the
operations whose results on the halves differ from that on the whole. The earliest of them is the cause.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mamba3_model.streaming.explicit_state import Scan

_LAYER = "Mamba3"
_KINDS = {
    r"conv.*": "a convolution over time",
    r".*norm.*": "a norm over time",
    r".*pool.*|mean|sum|a?max|a?min|std|var|median|logsumexp": "pooling over time",
    r"cum.*": "a running total over time",
    r"gru|lstm|rnn.*": "a recurrent layer whose state is not carried",
    r".*attention.*|.*softmax": "attention over time",
    r"arange|linspace": "positions that start again with each call",
    r".*fft.*|i?stft|unfold|interpolate|diff": "a window over time",
}


class _Operation(NamedTuple):
    name: str
    where: str
    parents: list[int]
    value: Tensor


class Tape(TorchFunctionMode):
    """Every torch function that one call of a module makes. A layer's scan counts as one."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.results: list[Tensor] = []
        self._module, self._paused = module, False
        self._places = [""]
        self._producers: dict[int, tuple[int, Tensor]] = {}  # by id; keeping the tensor reserves its id

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, part in self._module.named_modules():
                place = f"{name or 'the forward of the module'} ({type(part).__name__})"
                stack.enter_context(part.register_forward_pre_hook(partial(self._enter, place)))
                stack.enter_context(part.register_forward_hook(self._leave))
            with self:
                yield

    def _enter(self, place: str, *_: object) -> None:
        self._places.append(place)

    def _leave(self, *_: object) -> None:
        self._places.pop()

    def scan(self, inner: Scan) -> Scan:
        def taped(use: Any, layer: Any, proj: Tensor, state: Any, lengths: Any) -> Any:
            self._paused = True
            result = inner(use, layer, proj, state, lengths)
            self._note(_LAYER, proj, result)
            self._paused = False
            return result

        return taped

    def producers(self, values: Any) -> list[int]:
        return [self._producers[id(x)][0] for x in _tensors(values) if id(x) in self._producers]

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._paused and len(self._places) > 1:
            name = getattr(func, "__name__", "")
            self._note(name.strip("_"), (args, kwargs), args[0] if name == "__setitem__" else result)
        return result

    def _note(self, name: str, arguments: Any, result: Any) -> None:
        if tensors := _tensors(result):
            self.operations.append(
                _Operation(name, self._places[-1], self.producers(arguments), tensors[0].clone())
            )
            self._producers |= {id(x): (len(self.operations) - 1, x) for x in tensors}


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list | dict):
        return [x for item in (tree.values() if isinstance(tree, dict) else tree) for x in _tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []


def name_cause(bound: float, whole: Tape, first: Tape, second: Tape) -> str:
    operations = whole.operations
    if len({tuple(operation.name for operation in tape.operations) for tape in (whole, first, second)}) > 1:
        return "a forward whose steps depend on the length, as with a loop over time"

    def differs(index: int) -> bool:
        return not _halves_match(bound, *(tape.operations[index].value for tape in (whole, first, second)))

    ends = whole.producers(whole.results)
    # Sorting can hide a small fault in the last steps, and then any earlier one will do.
    wrong = _reach(operations, ends, differs) or [*filter(differs, _reach(operations, ends, lambda _: True))]
    origin = operations[wrong[0]] if wrong else None
    if origin and origin.name == "pad":  # what it pads for says more
        padded = [operations[index] for index in wrong[1:4] if _kind(operations[index])]
        origin = padded[0] if padded else origin
    if origin and (kind := _kind(origin)):
        return f"{kind}: {origin.name} in {origin.where}"
    before = [operations[index] for index in _reach(operations, wrong[:1] or ends, lambda _: True)]
    if flips := [operation for operation in before if operation.name in ("flip", "roll")]:
        cause = f"a {flips[-1].name} over time in {flips[-1].where}"
        if origin and origin.name == _LAYER:
            cause += f"; for a backward pass within each call, set starts_fresh = True on {origin.where}"
        return cause
    if origin is None:
        return "frames or state rows that change places from call to call"
    if origin.name == _LAYER:
        return f"frames that reach {origin.where} out of order"
    name = "indexing" if origin.name == "getitem" else origin.name
    return f"an operation that looks across time: {name} in {origin.where}"


def kind_of(name: str) -> str:
    """What a torch function does, if it is the cause."""
    kinds = _KINDS | {"flip|roll": f"a {name} over time", ".*": "an operation that looks across time"}
    return next(kind for pattern, kind in kinds.items() if re.fullmatch(pattern, name))


def _kind(operation: _Operation) -> str | None:
    return next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, operation.name)), None)


def _reach(operations: list[_Operation], starts: list[int], admit: Callable[[int], bool]) -> list[int]:
    """In order, the admitted operations from which only admitted ones lead to `starts`."""
    wanted, found = set(starts), []
    for index in reversed(range(len(operations))):
        if index in wanted and admit(index):
            found.append(index)
            wanted.update(operations[index].parents)
    return found[::-1]


def _halves_match(bound: float, whole: Tensor, first: Tensor, second: Tensor) -> bool:
    """Values are sorted, since time may lie on any axis, or be folded into another."""

    def values(*tensors: Tensor) -> Tensor:
        flat = torch.cat([(torch.view_as_real(x) if x.is_complex() else x).flatten() for x in tensors])
        return flat.float().nan_to_num(0, 0, 0).sort().values

    want, got = values(whole), values(second) if second.shape == whole.shape else values(first, second)
    return distance(got, want) <= bound


def distance(got: Tensor, want: Tensor) -> float:
    """Relative to the spread, so that a large offset hides nothing. For integers, the share that differ."""
    if got.shape != want.shape:
        return math.inf
    if not want.is_floating_point():
        return float((got != want).float().mean())
    scale = (want - want.mean()).nan_to_num().norm() + 1e-2 * want.norm() + 1e-30
    return float(((got - want).norm() / scale).nan_to_num(math.inf))

"""One call of a module, as the list of torch functions that it called."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from mamba3_model import Mamba3
from mamba3_model.layers.interception import intercepted
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.streaming.precision import InFloat32
from mamba3_model.streaming.replay.spellings import SPELLINGS
from mamba3_model.streaming.signature import Signature, Tensors
from mamba3_model.torch_internals import write_count

LAYER = "Mamba3"  # the name of a call of a layer's scan
_READS = {"item", "tolist", "numpy", "bool", "int", "float", "index", "array"}


@dataclass(frozen=True)
class Ref:
    """Stands for a tensor among a call's arguments."""

    index: int


@dataclass(frozen=True)
class Part:
    """Stands for a submodule, parameter or buffer, so that a replay may use another copy of the module."""

    name: str


@dataclass(frozen=True)
class Call:
    name: str
    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[int]
    in_place: bool
    where: str  # for messages: the function that the module called, and the module

    @property
    def reads(self) -> list[int]:
        return [leaf.index for leaf in leaves(self.arguments) if isinstance(leaf, Ref)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def run_layer(proj: Tensor, layer: Mamba3) -> Tensor:
    return layer.run_scan(proj, None, None, None)[0]


class Recording(TorchFunctionMode):
    """Values are numbered in the order in which they appear. Without `keep`, only their shapes are right."""

    def __init__(self, module: nn.Module, signature: Signature, inputs: Tensors, keep: bool) -> None:
        super().__init__()
        self.calls: dict[object, Call] = {}  # by a key that is the same in recordings of other sizes
        self.shapes: list[tuple[int, ...]] = []
        self.values: list[Tensor] = []  # with `keep`
        self.sources: dict[int, Part | Tensor] = {}  # the values that are neither inputs nor results
        self.inspected: dict[int, str] = {}  # the values that Python itself read, and where
        self._keep, self._paused, self._spelt, self._places = keep, False, "", [""]
        self._indices: Any = WeakTensorKeyDictionary()
        self._counts: Counter[object] = Counter()
        parts = *module.named_modules(), *module.named_parameters(), *module.named_buffers()
        self._parts = {id(part): Part(name) for name, part in parts}
        inputs = {name: x.clone() for name, x in inputs.items()}  # forward may write to them
        self.inputs = {name: self._add(x) for name, x in inputs.items()}
        with ExitStack() as stack:
            for name, part in module.named_modules():
                place = f"{name or 'the forward of the module'} ({type(part).__name__})"
                stack.enter_context(part.register_forward_pre_hook(partial(self._enter, place)))
                stack.enter_context(part.register_forward_hook(self._leave))
            with intercepted(self._scan), self, InFloat32():
                outputs = signature.call(module, inputs)
        self.outputs = {name: self._leaf(x).index for name, x in outputs.items()}

    def _enter(self, place: str, *_: object) -> None:
        self._places.append(place)

    def _leave(self, *_: object) -> None:
        self._places.pop()

    def _scan(self, layer: Mamba3, proj: Tensor, *_: object) -> tuple[Tensor, None]:
        self._paused = True
        if self._keep:
            out = scan_chunked(proj, layer.scan_parameters(), layer.shape)[0]
        else:
            out = proj[..., : layer.shape.inner].contiguous()
        self._note(LAYER, run_layer, ((proj, layer), {}), [out], False)
        self._paused = False
        return out, None

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._paused:
            return func(*args, **kwargs)
        if name in SPELLINGS and (result := self._respell(name, args, kwargs)) is not NotImplemented:
            return result
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if first is None else write_count(first)
        result = func(*args, **kwargs)
        in_place = first is not None and write_count(first) != version
        results = tensors_of(first if in_place else result)
        if results and (in_place or result is not first or name == "contiguous"):
            self._note(name.strip("_"), func, (args, kwargs), results, in_place)
        elif not results and first is not None and name.strip("_") in _READS:
            self.inspected[self._leaf(first).index] = self._places[-1]
        return result

    def _respell(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, self._spelt = self._spelt, self._spelt or name
        try:
            with self:
                return SPELLINGS[name](*args, **kwargs)
        finally:
            self._spelt = outer

    def _note(self, name: str, function: Any, arguments: Any, results: list[Tensor], in_place: bool) -> None:
        site = name, self._places[-1], _line()
        self._counts[site] += 1
        arguments = map_leaves(self._leaf, arguments)
        where = f"{self._spelt or name.replace('getitem', 'indexing')} in {self._places[-1]}"
        call = Call(name, function, arguments, [self._add(x) for x in results], in_place, where)
        self.calls[site, self._counts[site]] = call

    def _leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return self._parts.get(id(leaf), leaf)
        if leaf not in self._indices:
            self.sources[self._add(leaf)] = self._parts.get(id(leaf), leaf)
        return Ref(self._indices[leaf])

    def _add(self, x: Tensor) -> int:
        self._indices[x] = len(self.shapes)
        self.shapes.append(tuple(x.shape))
        if self._keep:
            self.values.append(x.clone())
        return self._indices[x]


def _line() -> int:
    """The innermost line of the module's own code."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith((torch.__name__, "mamba3_model.streaming")):
            return line
    return 0

"""A module's `forward` as named tensors in and out, worked out from example inputs."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mamba3_plugins.tensors import PADDING, TENSOR_DTYPES, TensorSpec

Tensors = dict[str, Tensor]
TimeAxis = int | Mapping[str, int] | None
_RESERVED = ("lengths", "slots", "pools", PADDING)  # the graphs' own inputs


class Signature:
    """Floats of any width are float32 here. Time is the second axis, and an input without it is per call.

    `axes` has the module's own time axis for each input and output where that is another.
    """

    def __init__(
        self, module: nn.Module, example_inputs: Any, fixed_shapes: bool = False, time_axis: TimeAxis = None
    ) -> None:
        self._by_name = isinstance(example_inputs, Mapping)
        given = dict(example_inputs) if self._by_name else _name_arguments(module, example_inputs)
        for name, x in given.items():
            given[name] = x = torch.tensor(x) if isinstance(x, np.ndarray) else x
            if not isinstance(x, Tensor) or not x.ndim or not x.numel():
                found = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
                raise ValueError(f"example input {name!r} must be a (batch, time, ...) tensor, not {found}")
        widest = max(given.values(), key=lambda x: x.ndim, default=None)
        if widest is None or widest.ndim < 2:
            raise ValueError("example_inputs needs at least one tensor of shape (batch, time, ...)")
        if len(sizes := {len(x) for x in given.values()}) > 1:
            raise ValueError(f"every example input must start with the same batch axis, not {sorted(sizes)}")
        self._stated = time_axis if isinstance(time_axis, Mapping) else {}
        self.other_axes = range(widest.ndim - 1, 1, -1)  # that could be time
        self.time, axes = _input_axes(given, None if fixed_shapes else time_axis)
        self.axes = {name: axis for name, axis in axes.items() if axis != 1}
        given |= {name: given[name].movedim(axis, 1) for name, axis in self.axes.items()}
        self._generator = torch.Generator().manual_seed(0)
        self.dtypes = {name: x.dtype for name, x in given.items()}
        self._examples = {name: _widened(x.detach().cpu()) for name, x in given.items()}
        self.inputs = tuple(describe(name, x, name in axes) for name, x in self._examples.items())
        if fixed_shapes:
            self.inputs = tuple(
                dataclasses.replace(x, frames=self.time) if x.per == "token" else x for x in self.inputs
            )

    def call(self, module: nn.Module, inputs: Tensors) -> Tensors:
        own = {spec.name: inputs[spec.name] for spec in self.inputs}
        own |= {name: own[name].movedim(1, self.axes[name]).contiguous() for name in own if name in self.axes}
        result = module(**own) if self._by_name else module(*own.values())
        if not (outputs := _name_results(result, "")):
            raise ValueError("forward returns no tensor")
        return {
            name: x.movedim(self.axes[name], 1) if name in self.axes else x for name, x in outputs.items()
        }

    def place_outputs(self, found: dict[str, list[int]], ranks: dict[str, int]) -> None:
        """Note the axes of each output that follow the length, and hold `time_axis` to them."""
        if ranks and (unknown := self._stated.keys() - ranks.keys() - self.dtypes.keys()):
            raise ValueError(
                f"time_axis names {min(unknown, key=str)!r}, which is none of {[*self.dtypes, *ranks]}"
            )
        for name, axes in found.items():
            if name in self._stated and [_axis(name, self._stated[name], ranks[name])] != axes:
                actual = f"its axis {axes[0]}" if axes else "none of its axes"
                raise ValueError(
                    f"time_axis is {self._stated[name]} for output {name!r}, but {actual} follows time"
                )
            if len(axes) == 1 and axes[0] > 1 and name not in self.dtypes:
                self.axes[name] = axes[0]

    def laid_out(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """As the module itself has them."""
        return tuple(dataclasses.replace(x, time_axis=self.axes.get(x.name, 1)) for x in specs)

    def draw(self, batch: int, time: int) -> Tensors:
        """Random inputs like the examples: their own frames, shuffled, with the floats jittered.

        Integers that never change would hide whatever looks across time, so those are varied too.
        """
        drawn, generator = {}, self._generator
        for spec in self.inputs:
            size = (batch, time) if -1 in spec.axes else (batch,)  # a fixed shape's axes may not be time
            frames = self._examples[spec.name].reshape(-1, *spec.batched(1, time)[len(size) :])
            x = frames[torch.randint(len(frames), size, generator=generator)]
            if spec.limit and not frames.any():
                x = torch.randint(min(spec.limit, 4), x.shape, generator=generator)
            elif x.is_floating_point():  # signs and ranges are kept, so that logs and roots work
                noise = torch.rand(x.shape, generator=generator)
                x = x * (1 - noise / 4) if frames.any() else noise
            elif spec.per == "token" and spec.limit != 1 and (frames == frames[0]).all():
                near = torch.where(x == 0, 1, x.long() - x.long().sign())  # in range, if any other value is
                x = torch.where(torch.rand(x.shape, generator=generator) < 0.5, x.long(), near)
            drawn[spec.name] = x.to(frames.dtype)
        return drawn


def describe(name: str, x: Tensor, per_token: bool) -> TensorSpec:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in _RESERVED:
        raise ValueError(
            f"an input or output can't be named {name!r}: use letters, digits and _, "
            f"and none of {', '.join(_RESERVED)}, which the runtime supplies itself"
        )
    if (dtype := str(x.dtype).removeprefix("torch.")) not in TENSOR_DTYPES:
        raise ValueError(f"{name!r} is {dtype}, and must be real floats, signed integers, uint8 or bool")
    return TensorSpec(name, dtype, tuple(x.shape[1 + per_token :]), "token" if per_token else "call")


def _axis(name: str, axis: Any, rank: int) -> int:
    if type(axis) is not int or (not 0 < axis < rank and not -rank < axis < 0):
        raise ValueError(
            f"time_axis can't be {axis!r} for {name!r}, which has {rank} axes: the batch is axis 0, so give "
            f"a whole number from 1 to {rank - 1}"
        )
    return axis % rank


def _input_axes(given: Tensors, time_axis: TimeAxis) -> tuple[int, dict[str, int]]:
    """The example's length, and the time axis of each input that has one."""
    stated = time_axis if isinstance(time_axis, Mapping) else {}
    usual = 1 if time_axis is None or isinstance(time_axis, Mapping) else time_axis
    axes = {name: _axis(name, axis, given[name].ndim) for name, axis in stated.items() if name in given}
    if not axes:
        widest = max(given, key=lambda name: given[name].ndim)
        axes[widest] = _axis(widest, usual, given[widest].ndim)
    lengths = {name: given[name].shape[axis] for name, axis in axes.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the example inputs must have one length in time, not {lengths}")
    time = max(lengths.values())
    for name, x in given.items():
        if name not in axes and abs(usual) < x.ndim and x.shape[usual] == time:
            axes[name] = usual % x.ndim
    return time, axes


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _name_arguments(module: nn.Module, given: Any) -> dict[str, Any]:
    if given is None:
        raise ValueError(
            f"{type(module).__name__} needs example_inputs: a tuple or dict of what its forward takes, "
            "each (batch, time, ...)"
        )
    values = given if isinstance(given, tuple | list) else (given,)
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(values)}


def _name_results(result: Any, name: str) -> Tensors:
    """By key or field where there is one, and by position otherwise. None is left out."""
    if result is None or isinstance(result, Tensor):
        return {} if result is None else {name or "output": _widened(result)}
    if isinstance(result, Mapping):
        items = dict(result)
    elif dataclasses.is_dataclass(result):
        items = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, SimpleNamespace):
        items = vars(result)
    elif hasattr(result, "_asdict"):
        items = result._asdict()
    elif isinstance(result, tuple | list):
        items, name = dict(enumerate(result)), name or "output"
    else:
        raise ValueError(
            f"forward must return tensors, and {name or 'its result'} is {type(result).__name__}"
        )
    parts = [_name_results(value, f"{name}_{key}" if name else str(key)) for key, value in items.items()]
    named = {key: x for part in parts for key, x in part.items()}
    if len(named) < sum(map(len, parts)):
        raise ValueError(f"two of forward's outputs get the same name, among {list(named)}: rename one")
    return named

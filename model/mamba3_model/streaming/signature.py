"""A module's `forward` as named tensors in and out, worked out from example inputs."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mamba3_plugins.tensors import TENSOR_DTYPES, TensorSpec

Tensors = dict[str, Tensor]
_RESERVED = ("lengths", "slots", "pools")  # the graphs' own inputs


class Signature:
    """Floats of any width are float32 here. An input whose second axis is not time is per call."""

    def __init__(self, module: nn.Module, example_inputs: Any, fixed_shapes: bool = False) -> None:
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
        self.time, self._generator = widest.shape[1], torch.Generator().manual_seed(0)
        self.dtypes = {name: x.dtype for name, x in given.items()}
        self._examples = {name: _widened(x.detach().cpu()) for name, x in given.items()}
        self.inputs = tuple(
            describe(name, x, x.shape[1:2] == (self.time,)) for name, x in self._examples.items()
        )
        if fixed_shapes:
            self.inputs = tuple(
                dataclasses.replace(x, frames=self.time) if x.per == "token" else x for x in self.inputs
            )

    def call(self, module: nn.Module, inputs: Tensors) -> Tensors:
        own = {spec.name: inputs[spec.name] for spec in self.inputs}
        result = module(**own) if self._by_name else module(*own.values())
        if not (outputs := _name_results(result, "")):
            raise ValueError("forward returns no tensor")
        return outputs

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

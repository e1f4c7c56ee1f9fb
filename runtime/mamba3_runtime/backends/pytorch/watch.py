"""Noticing the changes to a live module that a CUDA graph of it would miss.

A graph reads tensors at fixed addresses and runs no Python, so it follows only what is written in place.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model import Mamba3
from mamba3_model.torch_internals import forward_hooks, global_forward_hooks, own_children, own_tensors

_SCALARS = frozenset({bool, int, float, str, type(None)})
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_UNREAD = {"training", "in_features", "out_features", *vars(nn.Module())}


class Watch:
    """A module's tensors, submodules, hooks and plain attributes, as they were when this was made."""

    def __init__(self, module: nn.Module) -> None:
        self.parts = parts = list(module.modules())
        tables: list[Any] = [x for part in parts for x in own_tensors(part) if x]
        tables += [
            own_children(part) for part in parts if own_children(part) or isinstance(part, _CONTAINERS)
        ]
        self._tables = [table.values() for table in tables]
        self._members = list(chain(*self._tables))  # kept alive, so that no other object takes their ids
        self._tensors = [x for x in self._members if isinstance(x, Tensor) and x.layout is torch.strided]
        self._hooks = [x for part in parts for x in forward_hooks(part)]
        self._hooks += global_forward_hooks()
        self._mixers = [part for part in parts if isinstance(part, Mamba3)]
        self._attributes = [
            (vars(part), name)
            for part in parts
            if type(part) is not Mamba3  # which computes from `shape` alone
            for name, value in vars(part).items()
            if name not in _UNREAD and (type(value) in _SCALARS or isinstance(value, Tensor))
        ]
        self._seen = self._structure()
        self.accept_attributes()

    def has_changed(self) -> bool:
        return self._structure() != self._seen or self._settings() != self._seen_settings

    def accept_attributes(self) -> None:
        """Call after `forward` has run: what it assigns itself, such as a cache, is no change."""
        self.values = [own.get(name) for own, name in self._attributes]  # a graph that reads one must keep it
        self._seen_settings = self._settings()

    def _structure(self) -> tuple[list[Any], ...]:
        return (
            list(map(id, chain(*self._tables))),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(Tensor.stride, self._tensors)),  # `x.data = x.data.T` keeps the address
            list(map(Tensor.numel, self._tensors)),  # and so does a slice
            list(chain(*filter(None, self._hooks))),
            [mixer.shape for mixer in self._mixers],
        )

    def _settings(self) -> list[Any]:
        return [x if type(x := own.get(name)) in _SCALARS else _place(x) for own, name in self._attributes]


def _place(x: Any) -> tuple[Any, ...]:
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided
    return (id(x), x.data_ptr(), x.shape, x.stride()) if is_dense else (id(x),)

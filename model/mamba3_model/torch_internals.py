"""The private names of PyTorch that we depend on, each with the reason that no public one will do.

The one exception is in `mamba3_plugins/cuda/arrays.py`, which is below this package and repeats `raw_stream`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

# PyTorch's manual tells users to import this class from here.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

Table = Mapping[Any, Any]  # one of a module's own dicts, which shows later changes too


# Hooks can be added and removed in public, but not listed.
def forward_hooks(module: nn.Module) -> tuple[Table, Table]:
    return module._forward_pre_hooks, module._forward_hooks


def global_forward_hooks() -> tuple[Table, Table]:
    return torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook of its own, forward or backward."""
    return any(forward_hooks(module)) or bool(module._backward_hooks or module._backward_pre_hooks)


def forward_is_altered(module: nn.Module) -> bool:
    """Whether the module has a forward hook, or a method that was patched on the instance."""
    patched = "forward" in vars(module) or "stream" in vars(module)
    return patched or any(forward_hooks(module))


def is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether calling the module runs the code of `cls` and nothing else, forward and backward."""
    if type(module) is not cls or forward_is_altered(module):
        return False
    return not (has_hooks(module) or torch_module._has_any_global_hook())


# The public iterators take longer than a small module's step, and a live module is checked at every one.
def own_tensors(module: nn.Module) -> tuple[Table, Table]:
    """The module's parameters, and its buffers."""
    return module._parameters, module._buffers


def own_children(module: nn.Module) -> Table:
    return module._modules


# Nothing public says whether an arbitrary call writes to its arguments.
def write_count(tensor: Tensor) -> int:
    return tensor._version


def is_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def raw_stream(index: int) -> int:
    """A GPU's current stream. The public call builds an object, which costs about as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(index)

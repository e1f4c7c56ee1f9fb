"""Keeps a module's float32 copy in float32 on the CPU, whatever its `forward` casts to.

Code written for upstream's kernels often casts to 16 bits around a layer. A graph's activations are float32,
so those casts are left out, which only removes rounding.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NARROW = (torch.float16, torch.bfloat16)
_NARROW_TYPE = re.compile("(Half|BFloat16)Tensor")  # the older spelling, as a class or as its name
_REPLACED: dict[Any, Any] = {
    Tensor.half: Tensor.float,
    Tensor.bfloat16: Tensor.float,
    Tensor.cuda: lambda x, *_, **__: x,
}


class InFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.type and any(_NARROW_TYPE.search(str(x)) for x in args[1:2]):
            return args[0].float()
        if func is not Tensor.view:  # whose dtype reinterprets the bits
            moves = func is Tensor.to
            args = tuple(_widened(x, moves) for x in args)
            kwargs = {name: _widened(x, name == "device") for name, x in kwargs.items()}
        func = _REPLACED.get(func, func)
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)


def _widened(argument: Any, may_name_device: bool) -> Any:
    if isinstance(argument, torch.device) or (may_name_device and isinstance(argument, str)):
        return torch.device("cpu") if torch.device(argument).type == "cuda" else argument
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _NARROW else argument

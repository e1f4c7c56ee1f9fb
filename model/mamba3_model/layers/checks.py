"""Whether code that only reads a module's weights would miss something. PyTorch has no public way to ask."""

from __future__ import annotations

from torch import nn
from torch.nn.modules.module import _has_any_global_hook


def forward_is_altered(module: nn.Module) -> bool:
    """Whether the module has a forward hook, or a method that was patched on the instance."""
    patched = "forward" in vars(module) or "stream" in vars(module)
    return patched or bool(module._forward_hooks or module._forward_pre_hooks)


def is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether calling the module runs the code of `cls` and nothing else, forward and backward."""
    if type(module) is not cls or forward_is_altered(module):
        return False
    return not (module._backward_hooks or module._backward_pre_hooks or _has_any_global_hook())

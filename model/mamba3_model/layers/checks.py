"""Whether code that only reads a module's weights would miss something. PyTorch has no public way to ask."""

from __future__ import annotations

from torch import nn


def forward_is_altered(module: nn.Module) -> bool:
    """Whether a hook or a patch runs with this module, which code that only reads its weights would miss."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)

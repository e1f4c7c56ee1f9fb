"""The language model's blocks, and its one forward pass, written over a few steps.

`Steps` implements each step by calling modules, which is the reference. Fused inference and fused training
are subclasses that run the same steps on the kernels.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mamba3_model.checkpoint.config import Mamba3Config
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.layers.norms import LayerNorm, RMSNorm
from mamba3_model.ops.checks import has_values
from mamba3_model.ops.reference import LayerState


def make_norm(config: Mamba3Config, **factory: Any) -> RMSNorm | LayerNorm:
    return (RMSNorm if config.rms_norm else LayerNorm)(config.d_model, config.norm_eps, **factory)


def _swiglu(hidden: Tensor) -> Tensor:
    value, gate = hidden.chunk(2, -1)
    return value * F.silu(gate)


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int, **factory: Any) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 2 * hidden, bias=False, **factory)
        self.fc2 = nn.Linear(hidden, width, bias=False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(_swiglu(self.fc1(x)))


class Block(nn.Module):
    """A pre-norm mixer and, unless `mlp` is None, a pre-norm MLP, on a float32 residual."""

    def __init__(self, config: Mamba3Config, index: int, **factory: Any) -> None:
        super().__init__()
        self.norm = make_norm(config, **factory)
        self.mixer = Mamba3(
            config.d_model,
            **config.ssm_cfg,
            layer_idx=index,
            a_activation=config.a_activation,
            projection_bias=config.projection_bias,
            scan_norm_eps=config.norm_eps,
            **factory,
        )
        self.mlp: GatedMLP | None = None
        if config.mlp_width:
            self.norm2 = make_norm(config, **factory)
            self.mlp = GatedMLP(config.d_model, config.mlp_width, **factory)

    def forward(
        self,
        residual: Tensor,
        state: LayerState | None = None,
        lengths: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, LayerState]:
        after, next_state = Steps(lengths, cu_seqlens).branches(self, Residual(residual), state)
        return after.total(), next_state


class Residual(NamedTuple):
    """The residual stream, with its last addition left for the next norm, whose kernel does both."""

    base: Tensor
    branch: Tensor | None = None

    def total(self) -> Tensor:
        return self.base if self.branch is None else self.base + self.branch


@dataclass
class Steps:
    """One call of the model. A layer's `state` is opaque here: each implementation has its own kind."""

    lengths: Tensor | None = None
    cu_seqlens: Tensor | None = None
    checkpointing: bool = False

    def run(self, blocks: Iterable, embedded: Tensor, state: Sequence | None) -> tuple[Residual, list]:
        """The residual after the last block, and each layer's next state."""
        residual, states = Residual(embedded.to(torch.promote_types(embedded.dtype, torch.float32))), []
        for index, block in enumerate(blocks):
            residual, after = self.block(block, residual, None if state is None else state[index])
            states.append(after)
        return residual, states

    def block(self, block: Any, residual: Residual, state: Any) -> tuple[Residual, Any]:
        if not (self.checkpointing and torch.is_grad_enabled()):
            return self._block(block, residual, state)
        # Dropout must draw the same numbers again. Under CUDA graph capture, only a block with it asks that.
        random = has_values(residual.base) or any(isinstance(part, nn.Dropout) for part in block.modules())
        return checkpoint(self._block, block, residual, state, use_reentrant=False, preserve_rng_state=random)

    def _block(self, block: Block, residual: Residual, state: Any) -> tuple[Residual, Any]:
        if self.inlines(block, Block):
            return self.branches(block, residual, state)
        total, state = block(residual.total(), state, self.lengths, self.cu_seqlens)
        return Residual(total), state

    def branches(self, block: Block, residual: Residual, state: Any) -> tuple[Residual, Any]:
        """What a block computes."""
        mixer, mlp = block.mixer, block.mlp
        dtype = mixer.in_proj.weight.dtype
        if self.inlines(mixer, Mamba3):
            base, proj = self.norm_linear(residual, block.norm, mixer.in_proj, dtype)
            y, state = self.scan(mixer, proj, state)
            residual = self.linear_add(base, y, mixer.out_proj)
        else:
            base, rows = residual.total(), {"lengths": self.lengths, "cu_seqlens": self.cu_seqlens}
            y, state = mixer(block.norm(base).to(dtype), state=state, return_state=True, **rows)
            residual = Residual(base, y)
        if mlp is None:
            return residual, state
        if self.inlines(mlp, GatedMLP):
            base, hidden = self.norm_linear(residual, block.norm2, mlp.fc1, dtype)
            return self.gated_linear_add(base, hidden, mlp.fc2), state
        base = residual.total()
        return Residual(base, mlp(block.norm2(base).to(dtype))), state

    def inlines(self, module: nn.Module, cls: type[nn.Module]) -> bool:
        """Whether to run this module, which should be a `cls`, as the steps below instead of calling it."""
        return False

    def norm_linear(
        self, residual: Residual, norm: nn.Module, linear: nn.Module, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The residual's total, and the linear layer of its norm."""
        base = residual.total()
        return base, linear(norm(base).to(dtype))

    def scan(self, mixer: Mamba3, proj: Tensor, state: Any) -> tuple[Tensor, Any]:
        return mixer.run_scan(proj, state, self.lengths, self.cu_seqlens)

    def linear_add(self, base: Tensor, x: Tensor, linear: nn.Module) -> Residual:
        return Residual(base, linear(x))

    def gated_linear_add(self, base: Tensor, hidden: Tensor, linear: nn.Module) -> Residual:
        return self.linear_add(base, _swiglu(hidden), linear)

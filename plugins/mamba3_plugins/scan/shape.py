"""The fixed sizes of one Mamba-3 layer, and the memory layouts that follow from them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mamba3_plugins.state import StateSpec

A_ACTIVATIONS = ("heavy_tail", "softplus")
STATE_PARTS = ("angle", "ssm", "k", "v")
ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2}


@dataclass(frozen=True)
class LayerShape:
    """Everything about a layer that is known before its weights and inputs are."""

    heads: int  # H
    head_dim: int  # P
    state_size: int  # N
    angles: int  # K, the pairs of the state dimension that rotate
    groups: int = 1  # G
    rank: int = 1  # R
    is_mimo: bool = False  # MIMO rotates pairs (j, j + N/2) even at rank 1, and SISO (2j, 2j + 1)
    out_norm: bool = False
    a_activation: str = "heavy_tail"
    a_floor: float = 1e-4
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        for name in ("heads", "head_dim", "state_size", "groups", "rank"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} heads do not divide into {self.groups} groups")
        if not 0 <= 2 * self.angles <= self.state_size:
            raise ValueError(f"{self.angles} angles do not fit a state size of {self.state_size}")
        if self.rank > 1 and not self.is_mimo:
            raise ValueError(f"rank {self.rank} needs is_mimo")
        if self.a_activation not in A_ACTIVATIONS:
            raise ValueError(f"a_activation must be one of {A_ACTIVATIONS}, not {self.a_activation!r}")
        for name in ("a_floor", "norm_eps"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {getattr(self, name)}")

    @property
    def inner(self) -> int:
        """Width of the operator's output, which `out_proj` reads."""
        return self.heads * self.head_dim

    @property
    def splits(self) -> tuple[int, ...]:
        """Widths of z, x, B, C, dt, A, trap and angles in `in_proj`'s output."""
        bc = self.rank * self.groups * self.state_size
        return (self.inner, self.inner, bc, bc, self.heads, self.heads, self.heads, self.angles)

    @property
    def width(self) -> int:
        """Width of `in_proj`'s output."""
        return sum(self.splits)

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The layer's small parameters. Kernels read them as one float32 vector, flattened in this order."""
        h, p, n, r = self.heads, self.head_dim, self.state_size, self.rank
        shapes: dict[str, tuple[int, ...]] = {
            "B_bias": (h, r, n),
            "C_bias": (h, r, n),
            "B_norm.weight": (n,),
            "C_norm.weight": (n,),
        }
        if self.is_mimo:
            shapes |= dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (h, r, p))
        if self.out_norm:
            shapes["norm.weight"] = (h * p,)
        return shapes | {"dt_bias": (h,), "D": (h,)}

    @property
    def state(self) -> dict[str, tuple[int, ...]]:
        """One stream's state. Every part is float32, and zero for a new stream."""
        h, p, n = self.heads, self.head_dim, self.state_size
        return {"angle": (h, self.angles), "ssm": (h, p, n), "k": (self.rank, h, n), "v": (h, p)}

    @property
    def state_spec(self) -> tuple[StateSpec, ...]:
        """The same state, as the layer declares it to pools, snapshots and graphs."""
        return tuple(StateSpec(name, shape, periodic=name == "angle") for name, shape in self.state.items())


@dataclass(frozen=True)
class Mamba2Shape(LayerShape):
    """Selects the kernels' Mamba-2 case: see layer.cuh. It is never stored."""

    angles: int = 0

"""How a layer declares the state that it carries between calls."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StateSpec:
    """One tensor of one stream's state, without a batch axis. It is all zeros in a new stream."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "f32"

    def __post_init__(self) -> None:
        if self.dtype != "f32":
            raise ValueError(f"state {self.name!r} is {self.dtype}, and pools and snapshots hold only f32")

    periodic: bool = False  # whether it holds angles, so that values 2 pi apart are the same state

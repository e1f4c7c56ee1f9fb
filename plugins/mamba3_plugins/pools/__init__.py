"""How a long-lived pool stores S: each head's is followed by a ring of recent tokens. See ring.cuh."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.scan import routes
from mamba3_plugins.scan.shape import STATE_PARTS, LayerShape

# The first word of a `struct Pool`. A plain pool holds the four parts of the state and nothing else.
PLAIN_TAG = int.from_bytes(b"M3POOL1", "little")
RING_TAGS = {"f32": int.from_bytes(b"M3POOL2", "little"), "f16": int.from_bytes(b"M3POOL3", "little")}
_PIECES = 16  # blocks that share one row of one tensor of state


@dataclass(frozen=True)
class RingLayout:
    shape: LayerShape
    state_dtype: str = "f32"  # of S

    @property
    def tag(self) -> int:
        return RING_TAGS[self.state_dtype]

    @property
    def parts(self) -> dict[str, tuple[int, ...]]:
        """One slot, as float32 arrays. All zeros is a new stream."""
        floats = ceil_div(self._elements, 64) * 16 * self._type.itemsize + routes.ring_floats(self.shape)
        return self.shape.state | {"ssm": (self.shape.heads, floats)}

    def pack(self, ssm: np.ndarray) -> np.ndarray:
        """(..., H, P, N) as the pool stores it, with empty rings."""
        stored = np.zeros((*ssm.shape[:-2], self.parts["ssm"][1]), np.float32)
        values = stored.view(self._type)[..., : self._elements]
        with np.errstate(over="ignore"):
            values[:] = ssm.reshape(values.shape)
        if self.state_dtype == "f16" and np.isinf(values).sum() > np.isinf(ssm).sum():
            raise ValueError("this state has values past f16's 65,504: restore it with state_dtype='f32'")
        return stored

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """The other way, once the rings have been settled."""
        values = stored.view(self._type)[..., : self._elements].astype(np.float32)
        return values.reshape(*stored.shape[:-1], *self.shape.state["ssm"][1:])

    @property
    def _elements(self) -> int:
        return math.prod(self.shape.state["ssm"][1:])

    @property
    def _type(self) -> np.dtype:
        return np.dtype(np.float16 if self.state_dtype == "f16" else np.float32)


def pack_state(layouts: Sequence[RingLayout], state: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A stream's parts, layer after layer, as their pools store them. No layouts means plain pools."""
    parts = list(state)
    for index, layout in enumerate(layouts):
        parts[_ssm_at(index)] = layout.pack(parts[_ssm_at(index)])
    return parts


def unpack_state(layouts: Sequence[RingLayout], stored: Sequence[np.ndarray]) -> list[np.ndarray]:
    parts = list(stored)
    for index, layout in enumerate(layouts):
        parts[_ssm_at(index)] = layout.unpack(parts[_ssm_at(index)])
    return parts


def _ssm_at(layer: int) -> int:
    return len(STATE_PARTS) * layer + STATE_PARTS.index("ssm")


@functools.lru_cache(maxsize=1024)
def move_state(parts: int, rows: int, back: bool) -> Plan:
    """State from its slots into a batch or, if `back`, from a batch into its slots: see move_state.cu."""
    kernel = Kernel.of("pools/move_state", 128, DTYPE=dtype_constant("f32"), PIECES=_PIECES)
    return Plan((Launch(kernel, parts * rows * _PIECES, {"rows": rows, "back": back}),))

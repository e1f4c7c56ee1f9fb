"""State pools: every stream's state in numbered slots, and the layouts in which a layer's is stored."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant
from mamba3_plugins.scan import forward, sizes
from mamba3_plugins.scan.shape import LayerShape
from mamba3_plugins.state import StateSpec

# The first word of the kernels' `struct Pool`, which tells them the layout.
PLAIN_TAG = int.from_bytes(b"M3POOL1", "little")
RING_TAGS = {"f32": int.from_bytes(b"M3POOL2", "little"), "f16": int.from_bytes(b"M3POOL3", "little")}
_PIECES = 16  # thread blocks that share one row of one state tensor


@dataclass(frozen=True)
class PlainLayout:
    """Any layer's state, stored as the layer declares it."""

    state_spec: tuple[StateSpec, ...]
    rows: int = 1  # per stream
    tag = PLAIN_TAG

    @property
    def parts(self) -> dict[str, tuple[int, ...]]:
        """The shape of each float32 tensor that stores one row. All zeros is a new stream."""
        return {spec.name: spec.shape for spec in self.state_spec}


@dataclass(frozen=True)
class RingLayout:
    """A Mamba-3 layer's state, with a ring buffer of recent tokens after each head's matrix: see ring.cuh."""

    shape: LayerShape
    state_dtype: str = "f32"  # of the state matrix
    rows: int = 1  # per stream

    @property
    def tag(self) -> int:
        return RING_TAGS[self.state_dtype]

    @property
    def parts(self) -> dict[str, tuple[int, ...]]:
        """The shape of each float32 tensor that stores one row. All zeros is a new stream."""
        floats = ceil_div(self._elements, 64) * 16 * self._type.itemsize + sizes.ring_floats(self.shape)
        return self.shape.state | {"ssm": (self.shape.heads, floats)}

    def flush(self, rows: int) -> Plan:
        """The launch that adds these many rows' rings to their matrices, as `unpack` requires."""
        return forward.flush(self.shape, rows)

    def pack(self, name: str, value: np.ndarray) -> np.ndarray:
        """One of the declared tensors in its stored form, with empty rings."""
        if name != "ssm":
            return value
        stored = np.zeros((*value.shape[:-2], self.parts["ssm"][1]), np.float32)
        values = stored.view(self._type)[..., : self._elements]
        with np.errstate(over="ignore"):
            values[:] = value.reshape(values.shape)
        if self.state_dtype == "f16" and np.isinf(values).sum() > np.isinf(value).sum():
            raise ValueError("this state has values past f16's 65,504: restore it with state_dtype='f32'")
        return stored

    def unpack(self, name: str, stored: np.ndarray) -> np.ndarray:
        """The inverse of `pack`."""
        if name != "ssm":
            return stored
        values = stored.view(self._type)[..., : self._elements].astype(np.float32)
        return values.reshape(*stored.shape[:-1], *self.shape.state["ssm"][1:])

    @property
    def _elements(self) -> int:
        return math.prod(self.shape.state["ssm"][1:])

    @property
    def _type(self) -> np.dtype:
        return np.dtype(np.float16 if self.state_dtype == "f16" else np.float32)


Layout = PlainLayout | RingLayout


class Pool(ABC):
    """The state of `slots` streams, with one layout per layer. Subclasses supply the memory.

    A stream's state is read and written as the layers declare it: one float32 array of shape (rows, ...) for
    each of each layer's tensors, in order.
    """

    def __init__(self, layouts: Sequence[Layout], slots: int) -> None:
        self.layouts, self.slots = list(layouts), slots
        self._entries = [(layout, name) for layout in layouts for name in layout.parts]
        self.shapes = [(layout.rows, *layout.parts[name]) for layout, name in self._entries]  # of one slot

    def read(self, slot: int) -> list[np.ndarray]:
        """The slot's state, in arrays that later calls leave alone."""
        stored = zip(self._entries, self._download(slot), strict=True)
        return [own.unpack(name, x) if isinstance(own, RingLayout) else x for (own, name), x in stored]

    def write(self, slot: int, state: Sequence[np.ndarray]) -> None:
        given = zip(self._entries, state, strict=True)
        self._upload(
            slot, [own.pack(name, x) if isinstance(own, RingLayout) else x for (own, name), x in given]
        )

    @abstractmethod
    def clear(self, slot: int) -> None: ...

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _download(self, slot: int) -> list[np.ndarray]:
        """Flush the slot's rings, and copy its tensors to the host."""

    @abstractmethod
    def _upload(self, slot: int, stored: list[np.ndarray]) -> None: ...


@functools.lru_cache(maxsize=1024)
def move_state(parts: int, rows: int, back: bool) -> Plan:
    """Gathers state from its slots into a batch or, if `back`, scatters it to them: see move_state.cu."""
    kernel = Kernel.of("pools/move_state", 128, DTYPE=dtype_constant("f32"), PIECES=_PIECES)
    return Plan((Launch(kernel, parts * rows * _PIECES, {"rows": rows, "back": back}),))


@functools.lru_cache(maxsize=1024)
def copy_bytes(size: int) -> Plan:
    """Copies `size` bytes from `source` to `target`, either of which may be pinned host memory."""
    kernel = Kernel.of("pools/copy_bytes", 128, DTYPE=dtype_constant("f32"))
    return Plan((Launch(kernel, max(1, ceil_div(size, 16 * 128)), {"bytes": size}),))


@functools.lru_cache(maxsize=1024)
def find_non_finite(dtype: str, rows: int, size: int) -> Plan:
    """Sets `found[row]` to 1 for each row of `values` that holds NaN or infinity. `dtype` is NumPy's name."""
    kernel = Kernel.of("pools/find_non_finite", 256, DTYPE=dtype_constant("f32"))
    words = np.array([np.inf], dtype).view(np.uint16)
    return Plan((Launch(kernel, rows, {"size": size, "halves": len(words), "exponent": int(words[-1])}),))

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
_PAST_F16 = 65520  # the least value that rounds to infinity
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
        matrix = ceil_div(self.shape.head_dim * self.shape.state_size, 64) * 64
        floats = matrix // (2 if self.state_dtype == "f16" else 1) + sizes.ring_floats(self.shape)
        return self.shape.state | {"ssm": (self.shape.heads, floats)}

    @property
    def state_spec(self) -> tuple[StateSpec, ...]:
        return self.shape.state_spec

    def flush(self, rows: int) -> Plan:
        """The launch that adds these many rows' rings to their matrices, which must come before packing."""
        return forward.flush(self.shape, rows)


Layout = PlainLayout | RingLayout


class PackedForm:
    """One slot's state as the layers declare it, end to end in one float32 array, as in a snapshot."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._shapes = [(layout.rows, *spec.shape) for layout in layouts for spec in layout.state_spec]
        self._starts = np.cumsum([0, *map(math.prod, self._shapes)]).tolist()
        self.size: int = self._starts[-1]
        self._runs = []  # the middle of each `struct Part` of pack_state.cu
        for layout in layouts:
            for spec in layout.state_spec:
                size, stored = math.prod(spec.shape), layout.parts[spec.name]
                if isinstance(layout, RingLayout) and spec.name == "ssm":
                    heads, stride = stored
                    self._runs.append(
                        (layout.rows * heads, stride, size // heads, layout.state_dtype == "f16")
                    )
                else:
                    self._runs.append((layout.rows, size, size, False))

    def split(self, packed: np.ndarray) -> list[np.ndarray]:
        spans = zip(self._starts, self._starts[1:], self._shapes, strict=False)
        return [packed[start:end].reshape(shape) for start, end, shape in spans]

    def join(self, state: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.empty(0, np.float32), *state], axis=None, dtype=np.float32)

    def check(self, state: Sequence[np.ndarray]) -> None:
        """Raise ValueError unless the pool can hold this state."""
        if [array.shape for array in state] != self._shapes:
            raise ValueError("this state is of another model: its tensors have other shapes")
        for array, (*_, is_half) in zip(state, self._runs, strict=True):
            if is_half and np.isfinite(array[np.abs(array) >= _PAST_F16]).any():
                raise ValueError("this state has values past f16's 65,504: restore it with state_dtype='f32'")

    def table(self, addresses: Sequence[int]) -> list[list[int]]:
        """The `parts` of pack_state.cu, for a pool whose tensors are at `addresses`."""
        return [
            [at, *runs, start] for at, runs, start in zip(addresses, self._runs, self._starts, strict=False)
        ]

    @functools.cached_property
    def plan(self) -> Plan:
        pieces = 4 * _PIECES
        kernel = Kernel.of("pools/pack_state", 256, DTYPE=dtype_constant("f32"), PIECES=pieces)
        return Plan((Launch(kernel, len(self._runs) * pieces),) if self._runs else ())


class Pool(ABC):
    """The state of `slots` streams, with one layout per layer. Subclasses supply the memory.

    A stream's state is read and written as the layers declare it: one float32 array of shape (rows, ...) for
    each of each layer's tensors, in order.
    """

    def __init__(self, layouts: Sequence[Layout], slots: int) -> None:
        self.layouts, self.slots = list(layouts), slots
        self.form = PackedForm(layouts)
        self.shapes = [(x.rows, *shape) for x in layouts for shape in x.parts.values()]  # stored, of one slot

    def read(self, slot: int) -> list[np.ndarray]:
        """The slot's state, in arrays that later calls leave alone."""
        return self._download(slot)

    def write(self, slot: int, state: Sequence[np.ndarray]) -> None:
        self.form.check(state)
        self._upload(slot, list(state))

    @abstractmethod
    def clear(self, slot: int) -> None: ...

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _download(self, slot: int) -> list[np.ndarray]:
        """Copy the slot's state to the host."""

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

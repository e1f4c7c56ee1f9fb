"""Exchanging device arrays with other libraries, through DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

import functools
import math
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from mamba3_plugins.cuda import queues
from mamba3_plugins.cuda.compiler import INSTALL
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.launch import aligned
from mamba3_plugins.cuda.queues import LEGACY_STREAM, Queue, Resource
from mamba3_plugins.tensors import TENSOR_DTYPES

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types
_RECYCLED_BYTES = 64 << 20


def _strided_view() -> Any:
    """cuda-core's class that reads and writes DLPack capsules. It is slow to import, and seldom needed."""
    try:
        from cuda.core.utils import StridedMemoryView
    except ImportError:
        raise ImportError(f"DLPack needs cuda-core: {INSTALL}") from None
    return StridedMemoryView


class DeviceArray:
    """A finished, contiguous result on a GPU, for `torch.from_dlpack`, `cupy.asarray` and the like.

    `address`, `shape` and `dtype` describe it. Its memory lives as long as it does, or any view of it.
    """

    def __init__(
        self, queue: Queue, memory: Resource, offset: int, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._queue, self._ordinal, self._context, self._memory = queue, queue.ordinal, queue.context, memory
        self.address = memory.handle + offset
        self.shape, self.dtype = shape, np.dtype(dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address if math.prod(self.shape) else 0, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._ordinal

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray can't be copied or moved by DLPack: import it, then copy that")
        # cuda-core asks the driver which GPU an address is on, so even an empty array needs a valid one.
        data = (self.address if math.prod(self.shape) else self._memory.handle, False)
        interface = self.__cuda_array_interface__ | {"data": data}
        with entered(self._context):  # -1: the array is finished, so no stream has to wait
            described = SimpleNamespace(__cuda_array_interface__=interface, owner=self)
            return (
                _strided_view().from_cuda_array_interface(described, -1).__dlpack__(max_version=max_version)
            )

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a DeviceArray is on a GPU: take it with `from_dlpack`, or feed without on_device")

    def rows(self) -> list[DeviceArray]:
        """Views of each index of the first axis."""
        shape, first = self.shape[1:], self.address - self._memory.handle
        size = math.prod(shape) * self.dtype.itemsize
        return [
            DeviceArray(self._queue, self._memory, first + row * size, shape, self.dtype)
            for row in range(len(self))
        ]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {self.shape} on cuda:{self._ordinal}>"


def empty_arrays(queue: Queue, shapes: Sequence[tuple[int, ...]], dtype: Any) -> list[DeviceArray]:
    """Arrays that share one allocation."""
    sizes = [aligned(math.prod(shape) * np.dtype(dtype).itemsize) for shape in shapes]
    memory, offsets = queue.allocate(sum(sizes)), np.cumsum([0, *sizes]).tolist()
    return [DeviceArray(queue, memory, at, shape, dtype) for at, shape in zip(offsets, shapes, strict=False)]


class Recycler:
    """Makes one result again and again, in the memory of the last that was dropped, as allocating is slow."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._spare: deque[tuple[int, Resource]] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        queue, spare, size = self._queue, self._spare, math.prod(shape) * np.dtype(dtype).itemsize
        held, memory = spare.pop() if spare else (-1, None)
        if memory and held == size:
            queue.synchronize_context()  # as freeing would: its last user may still have work queued on it
        else:
            memory = queue.allocate(size)
        if size > _RECYCLED_BYTES:
            return DeviceArray(queue, memory, 0, shape, dtype)
        loan = Resource(queue.context, memory.handle, lambda _: spare.append((size, memory)))
        return DeviceArray(queue, loan, 0, shape, dtype)


def _is_torch_tensor(array: Any) -> bool:
    return "torch" in sys.modules and type(array) is sys.modules["torch"].Tensor


@functools.cache
def _numpy_type(dtype: Any) -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if name in TENSOR_DTYPES else None


def is_on_device(array: Any) -> bool:
    if _is_torch_tensor(array):
        return array.is_cuda
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


@dataclass(frozen=True)
class View:
    """A caller's device array, which is safe to read on the queue that it was viewed with."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if contiguous
    dtype: np.dtype
    owner: Any

    @classmethod
    def of(cls, array: Any, queue: Queue) -> View:
        if _is_torch_tensor(array) and (view := cls._of_tensor(array, queue)):
            return view
        if not hasattr(array, "__dlpack__"):
            given = array.__cuda_array_interface__
            if given.get("mask") is not None:
                raise ValueError("a device array must have no mask")
            if given.get("stream") not in (None, queue.stream):
                queue.synchronize(given["stream"])
            dtype = np.dtype(given["typestr"])
            return cls(given["data"][0], tuple(given["shape"]), given.get("strides"), dtype, array)
        try:
            # This makes our stream wait for the producer's. cuda-core gets only the capsule, since it would
            # order a torch tensor's stream with an event, which fails outside torch's own context.
            capsule = array.__dlpack__(stream=queue.stream or LEGACY_STREAM)
            made = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=array.__dlpack_device__)
            view = _strided_view().from_dlpack(made, -1)
            if (dtype := view.dtype).kind not in "iufcb":
                raise TypeError(f"NumPy has no {dtype}")
        except (BufferError, TypeError, NotImplementedError) as error:
            raise ValueError(
                f"a device array must be shareable, with one of NumPy's types: {error}"
            ) from None
        strides = view.strides and tuple(stride * dtype.itemsize for stride in view.strides)
        return cls(view.ptr, view.shape, strides, dtype, view)

    @classmethod
    def _of_tensor(cls, x: Any, queue: Queue) -> View | None:
        """The usual torch tensor, without DLPack, which takes about as long as a small module's frame."""
        torch, dtype, ordinal = sys.modules["torch"], _numpy_type(x.dtype), queue.ordinal
        if dtype is None or x.requires_grad or x.layout is not torch.strided or x.is_neg():
            return None
        if (
            x.get_device() != ordinal
            or not x.is_contiguous()
            or queue.context != queues.primary_context(ordinal)
        ):
            return None
        queue.synchronize(torch._C._cuda_getCurrentRawStream(ordinal))
        return cls(x.data_ptr(), tuple(x.shape), None, dtype, x)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        stride = self.dtype.itemsize
        for size, own in zip(self.shape[::-1], (self.strides or ())[::-1], strict=False):
            if size > 1 and own != stride:
                return False
            stride *= size
        return True

    def part(self, *spans: slice) -> View:
        """A slice of a contiguous view's first axes. It must be contiguous too."""
        address, shape = self.address, list(self.shape)
        for axis, span in enumerate(spans):
            address += span.start * math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            shape[axis] = span.stop - span.start
        return View(address, tuple(shape), None, self.dtype, self.owner)

    def download(self, queue: Queue) -> np.ndarray:
        if self.strides is None or 0 in self.shape:
            return queue.download(self.address, self.shape, self.dtype)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = queue.download(
            self.address - before, (sum(map(abs, reaches)) + self.dtype.itemsize,), np.uint8
        )
        return np.ndarray(self.shape, self.dtype, span, before, self.strides)

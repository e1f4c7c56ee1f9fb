"""Trading device arrays with other libraries, through DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from mamba3_plugins.cuda.launch import aligned
from mamba3_plugins.cuda.queues import LEGACY_STREAM, Queue, Resource

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # DLPack's type codes, as NumPy's kinds


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _inside(capsule: Any) -> _DLTensor:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _DLTensor.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class DeviceArray:
    """A finished, contiguous result on a GPU. Its memory lives as long as it does, or any view of it."""

    def __init__(
        self, queue: Queue, memory: Resource, offset: int, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._ordinal, self._memory = queue.ordinal, memory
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
            raise BufferError("a DeviceArray is only shared where it is: take it first, and copy it then")
        # NumPy never reads this view. It makes the capsule, and keeps `owner` alive for the consumer.
        interface = self.__cuda_array_interface__ | {"data": (self.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).__dlpack__()
        tensor = _inside(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a DeviceArray is on a GPU: take it with `from_dlpack`, or feed without on_device")

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {self.shape} on cuda:{self._ordinal}>"


def empty_arrays(queue: Queue, shapes: Sequence[tuple[int, ...]], dtype: Any) -> list[DeviceArray]:
    """Arrays that share one allocation."""
    sizes = [aligned(math.prod(shape) * np.dtype(dtype).itemsize) for shape in shapes]
    memory, offsets = queue.allocate(sum(sizes)), np.cumsum([0, *sizes]).tolist()
    return [DeviceArray(queue, memory, at, shape, dtype) for at, shape in zip(offsets, shapes, strict=False)]


def is_on_device(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


@dataclass(frozen=True)
class View:
    """Someone else's device array, safe to read on one queue."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if contiguous
    dtype: np.dtype
    owner: Any

    @classmethod
    def of(cls, array: Any, queue: Queue) -> View:
        if not hasattr(array, "__dlpack__"):
            given = array.__cuda_array_interface__
            if given.get("mask") is not None:
                raise ValueError("a device array must have no mask")
            if given.get("stream") not in (None, queue.stream):
                queue.synchronize(given["stream"])
            dtype = np.dtype(given["typestr"])
            return cls(given["data"][0], tuple(given["shape"]), given.get("strides"), dtype, array)
        try:
            capsule = array.__dlpack__(
                stream=queue.stream or LEGACY_STREAM
            )  # makes our stream wait for theirs
        except BufferError as error:
            raise ValueError(f"the device array can't be shared: {error}") from None
        tensor = _inside(capsule)
        if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
            raise ValueError(
                f"a device array must have one of NumPy's types, not {getattr(array, 'dtype', '')}"
            )
        dtype, shape = (
            np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}"),
            tuple(tensor.shape[: tensor.ndim]),
        )
        strides = tuple(s * dtype.itemsize for s in tensor.strides[: tensor.ndim]) if tensor.strides else None
        return cls(tensor.data + tensor.byte_offset, shape, strides, dtype, capsule)

    def download(self, queue: Queue) -> np.ndarray:
        if self.strides is None or 0 in self.shape:
            return queue.download(self.address, self.shape, self.dtype)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = queue.download(
            self.address - before, (sum(map(abs, reaches)) + self.dtype.itemsize,), np.uint8
        )
        return np.ndarray(self.shape, self.dtype, span, before, self.strides)

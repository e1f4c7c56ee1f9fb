"""A CUDA context and stream, possibly the caller's, and the memory and graphs created in them."""

from __future__ import annotations

import ctypes
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.driver import entered, is_current

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # CUDA's two default streams; 0 means the first


class NoSuchGpuError(ValueError):
    """A GPU was named that this machine does not have."""


class Resource:
    """A driver handle, which is destroyed by `release` or when the last reference to it goes."""

    def __init__(self, context: int, handle: int, destroy: Callable[[int], object]) -> None:
        self.handle = handle
        self.release = weakref.finalize(self, _destroy, context, handle, destroy)
        self.release.atexit = False  # by then the context's owner may have destroyed it


def _destroy(context: int, handle: int, destroy: Callable[[int], object]) -> None:
    with suppress(RuntimeError), entered(context):  # a failed or destroyed context has freed it already
        destroy(handle)


@functools.cache
def primary_context(ordinal: int) -> int:
    """The context that torch, CuPy and the CUDA runtime share on a GPU."""
    if ordinal >= (count := driver.call("cuDeviceGetCount")):
        raise NoSuchGpuError(f"there is no cuda:{ordinal}: this machine has cuda:0 to cuda:{count - 1}")
    return int(driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", ordinal)))


def stream_handle(stream: Any) -> int:
    """The handle of a stream of torch, CuPy, PyCUDA or cuda-python, or a handle as it is."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1])
    handle = next(
        (getattr(stream, n) for n in ("cuda_stream", "ptr", "handle") if hasattr(stream, n)), stream
    )
    if isinstance(handle, bool | float) or not hasattr(handle, "__int__") or not 0 <= int(handle) < 2**64:
        raise ValueError(f"cuda_stream must be a CUDA stream or its handle, not {stream!r}")
    return int(handle)


class Queue:
    """Queues work on one stream: the given one, or a new one, which if `blocking` keeps in order with the
    legacy stream.

    Its context is the stream's, else the current one if that is on GPU `ordinal`, else the primary one.
    Every method may be called from any thread, whatever context is current there.
    """

    def __init__(self, ordinal: int | None = None, stream: int | None = None, blocking: bool = True) -> None:
        explicit = stream is not None and stream > PER_THREAD_STREAM
        self.context = int(
            driver.call("cuStreamGetCtx", stream) if explicit else driver.call("cuCtxGetCurrent")
        )
        self.ordinal = int(self._call("cuCtxGetDevice")) if self.context else -1
        if not self.context or ordinal not in (None, self.ordinal):
            if explicit:
                raise ValueError(f"cuda_stream is on cuda:{self.ordinal}, and the device is cuda:{ordinal}")
            self.ordinal = ordinal or 0
            self.context = primary_context(self.ordinal)
        self.borrowed = stream is not None
        self._own = self._new_stream(blocking) if stream is None else None
        self.stream = self._own.handle if self._own else stream or 0
        self._side: Resource | None = None

    def _call(self, function: str, *args: Any) -> Any:
        if is_current(self.context):  # saves a microsecond or two
            return driver.call(function, *args)
        with entered(self.context):
            return driver.call(function, *args)

    def _new_stream(self, blocking: bool) -> Resource:
        handle = int(self._call("cuStreamCreate", 0 if blocking else 1))
        return Resource(self.context, handle, functools.partial(driver.call, "cuStreamDestroy"))

    def allocate(self, size: int) -> Resource:
        """Device memory, at `handle`, which is a multiple of 256."""
        with entered(self.context):
            device = driver.current()
            return Resource(self.context, device.allocate(size), device.free)

    def allocate_pinned(self, size: int) -> tuple[Resource, np.ndarray]:
        """Page-locked host memory, and its bytes, which are valid until it is released."""
        address = int(self._call("cuMemHostAlloc", size, 0))
        memory = Resource(self.context, address, functools.partial(driver.call, "cuMemFreeHost"))
        return memory, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, array: np.ndarray) -> None:
        """Queue a copy from a contiguous array, which may change at once, since the driver stages it."""
        if array.nbytes:
            self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, address: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Copy device memory into a new array, and wait for the stream."""
        array = np.empty(shape, dtype)
        if array.nbytes:
            self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)
        self.synchronize()
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyAsync", target, source, size, self.stream)

    def copy_rows(
        self, target: int, target_stride: int, source: int, source_stride: int, size: int, rows: int
    ) -> None:
        """Copy `rows` rows of `size` bytes, which lie a stride apart."""
        if rows == 1 or not size or size == target_stride == source_stride:
            return self.copy(target, source, size * rows)
        copy = driver.api().CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = driver.api().CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.dstPitch, copy.srcDevice, copy.srcPitch = (
            target,
            target_stride,
            source,
            source_stride,
        )
        copy.WidthInBytes, copy.Height = size, rows
        self._call("cuMemcpy2DAsync", copy, self.stream)

    def zero(self, address: int, size: int) -> None:
        if size:
            self._call("cuMemsetD8Async", address, 0, size, self.stream)

    def synchronize(self, stream: int | None = None) -> None:
        self._call("cuStreamSynchronize", self.stream if stream is None else stream)

    def synchronize_context(self) -> None:
        self._call("cuCtxSynchronize")

    def rehearse(self, work: Callable[[int], None]) -> None:
        """Warm up `work(stream)` on the capture stream, so that its first-use setup is not captured."""
        self._side = self._side or self._new_stream(blocking=False)  # a default stream can't be captured
        self.synchronize()
        with entered(self.context):
            try:
                work(self._side.handle)
            finally:
                self.synchronize(self._side.handle)

    def capture(self, work: Callable[[int], None]) -> Resource:
        """A CUDA graph of what `work(stream)` queues, once it has been rehearsed. Nothing runs."""
        assert self._side is not None
        stream, mode = self._side.handle, driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with entered(self.context), no_collection():
            driver.call("cuStreamBeginCapture", stream, mode)
            try:
                work(stream)
            except BaseException:
                with suppress(RuntimeError):
                    driver.call("cuGraphDestroy", driver.call("cuStreamEndCapture", stream))
                raise
            graph = driver.call("cuStreamEndCapture", stream)
            try:
                handle = int(driver.call("cuGraphInstantiate", graph, 0))
            finally:
                driver.call("cuGraphDestroy", graph)
        return Resource(self.context, handle, functools.partial(driver.call, "cuGraphExecDestroy"))

    def replay(self, graph: Resource) -> None:
        self._call("cuGraphLaunch", graph.handle, self.stream)


@contextmanager
def no_collection() -> Iterator[None]:
    """Pause the garbage collector, which could free device memory and so invalidate a graph capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

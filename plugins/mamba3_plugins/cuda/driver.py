"""A GPU, through the CUDA driver. All but loading acts on the calling thread's current context."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mamba3_plugins.cuda import compiler
from mamba3_plugins.cuda.launch import Kernel, Launch, Target

_gpus: dict[int, Gpu] = {}
_lock = threading.RLock()


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise ImportError(f"cuda-bindings is missing: {compiler.INSTALL}") from None
    try:
        (status,) = driver.cuInit(0)
    except Exception:  # the bindings raise their own classes for a missing library
        raise RuntimeError("no NVIDIA driver was found") from None
    if status:
        raise RuntimeError(f"the NVIDIA driver found no usable GPU ({status.name})")
    return driver


def call(function: str, *args: Any) -> Any:
    """Call the driver, raise if it fails, and return its one result, if it has one."""
    status, *results = getattr(api(), function)(*args)
    if status:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def is_current(context: int) -> bool:
    return int(call("cuCtxGetCurrent")) == context


@contextmanager
def entered(context: int) -> Iterator[None]:
    """Make `context` current on this thread, and restore the previous one afterwards."""
    if is_current(context):
        yield
        return
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def current(ordinal: int = 0) -> Gpu:
    """The GPU of the current context. A thread that has none is given the primary one of GPU `ordinal`."""
    context = call("cuCtxGetCurrent")
    if not int(context):
        context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
        call("cuCtxSetCurrent", context)
    key = int(call("cuCtxGetId", context))  # unlike a handle, never reused
    with _lock:
        if key not in _gpus:
            _gpus[key] = Gpu(call("cuCtxGetDevice"), int(context))
        return _gpus[key]


def inspect(device: Any) -> tuple[str, Target]:
    """A device's name and target. Makes no context."""
    major, minor, count = (
        call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    return call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(), Target(10 * major + minor, count)


@functools.lru_cache(maxsize=4096)
def _config(blocks: int, threads: int, shared_bytes: int, overlap: bool, stream: int) -> Any:
    config = api().CUlaunchConfig()
    config.gridDimX, config.blockDimX = blocks, threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = shared_bytes, api().CUstream(stream)
    if overlap:
        attribute = api().CUlaunchAttribute()
        attribute.id = api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class Gpu:
    """The `Device` of one context."""

    def __init__(self, device: Any, context: int) -> None:
        self._context = context
        self.name, self.target = inspect(device)
        self.identity = f"{self.name}, NVRTC {compiler.version()}"
        self._functions: dict[Kernel, Any] = {}

    def entered(self) -> AbstractContextManager[None]:
        return entered(self._context)

    def load(self, *kernels: Kernel) -> None:
        if not (missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]):
            return
        with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL
            codes = list(pool.map(self.machine_code, missing))
        limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.entered():
            for kernel, code in zip(missing, codes, strict=True):
                function = call("cuModuleGetFunction", call("cuModuleLoadData", code), kernel.entry.encode())
                call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
                self._functions.setdefault(kernel, function)

    def machine_code(self, kernel: Kernel) -> bytes:
        return compiler.cubin(kernel, self.target.arch)

    def launch(self, launch: Launch, args: bytes, stream: int) -> None:
        kernel, overlap = launch.kernel, launch.overlaps_on(self.target)
        config = _config(launch.blocks, kernel.threads, kernel.shared_bytes, overlap, stream)
        pointers = ctypes.c_char_p(args)  # an array of one pointer, to the one argument
        call("cuLaunchKernelEx", config, self._functions[kernel], ctypes.addressof(pointers), 0)

    def allocate(self, size: int) -> int:
        return int(call("cuMemAlloc", max(size, 1)))

    def free(self, address: int) -> None:
        call("cuMemFree", address)

    def write(self, address: int, data: bytes) -> None:
        if data:
            call("cuMemcpyHtoD", address, data, len(data))
            call("cuStreamSynchronize", 0)  # a copy from pageable memory may return before it lands

    def read(self, address: int, size: int) -> bytes:
        data = bytearray(size)
        if size:
            call("cuMemcpyDtoH", data, address, size)
        return bytes(data)

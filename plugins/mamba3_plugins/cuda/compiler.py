"""Compiles kernel source with NVRTC. Needs no GPU.

NVRTC is called through ctypes, since cuda-bindings always takes the newest one that is installed or loaded,
and a CUDA 12 driver can't run what NVRTC 13 compiles.
"""

from __future__ import annotations

import ctypes
import functools
from contextlib import suppress
from importlib.metadata import distributions
from typing import Any

from mamba3_plugins.cuda import cache
from mamba3_plugins.cuda.launch import Kernel

INSTALL = "install the `cuda` extra, or `cuda12` for a CUDA 12 driver"
_NVRTC_12 = "libnvrtc.so.12"


def driver_major() -> int | None:
    """The major CUDA version that the driver supports, or None without a driver or cuda-bindings."""
    with suppress(Exception):  # the bindings raise their own classes for a missing library
        from cuda.bindings import driver

        return driver.cuDriverGetVersion()[1] // 1000
    return None


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    if driver_major() == 12:
        files = [file for wheel in distributions(name="nvidia-cuda-nvrtc-cu12") for file in wheel.files or ()]
        with suppress(OSError):
            return ctypes.CDLL(next((str(f.locate()) for f in files if f.name == _NVRTC_12), _NVRTC_12))
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(f"NVRTC is missing ({str(error).splitlines()[0]}): {INSTALL}") from None


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def cubin(kernel: Kernel, arch: int) -> bytes:
    return cache.cached(
        (version(), arch, kernel.source, kernel.files), lambda: compile_kernel(kernel, arch)[0]
    )


def compile_kernel(kernel: Kernel, arch: int) -> tuple[bytes, str]:
    """The machine code, and the compiler's report of registers and spills."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    suffix = "a" if dict(kernel.constants).get("WGMMA") else ""
    options = _strings(f"-arch=sm_{arch}{suffix}", "-std=c++20", "-lineinfo", "--ptxas-options=-v")
    headers = len(kernel.files), _strings(*kernel.files.values()), _strings(*kernel.files)
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernel.source.encode(), b"main.cu", *headers)
    try:
        status = status or nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status or not (code := _result(program, "CUBIN")):
            raise RuntimeError(
                f"NVRTC {version()} could not compile {kernel.name} for sm_{arch} (status {status}): {log}"
            )
        return code, log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(*texts: str) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _result(program: ctypes.c_void_p, name: str) -> bytes:
    """A program's log or machine code, which is empty if NVRTC has none to give."""
    getattr(_nvrtc(), f"nvrtcGet{name}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
    data = ctypes.create_string_buffer(size.value)
    return b"" if not size.value or getattr(_nvrtc(), f"nvrtcGet{name}")(program, data) else data.raw

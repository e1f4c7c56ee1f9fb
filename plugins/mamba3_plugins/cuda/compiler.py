"""Kernel source to machine code, through NVRTC. Needs no GPU."""

from __future__ import annotations

import functools
from typing import Any

from mamba3_plugins.cuda import cache
from mamba3_plugins.cuda.launch import Kernel

INSTALL = "install the `cuda` extra, or `cuda12` for a CUDA 12 driver"


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise their own classes for a missing library
        raise ImportError(f"NVRTC is missing ({str(error).splitlines()[0]}): {INSTALL}") from None
    return nvrtc


def version() -> str:
    return "{}.{}".format(*_nvrtc().nvrtcVersion()[1:])


def cubin(kernel: Kernel, arch: int) -> bytes:
    return cache.cached(
        (version(), arch, kernel.source, kernel.files), lambda: compile_kernel(kernel, arch)[0]
    )


def compile_kernel(kernel: Kernel, arch: int) -> tuple[bytes, str]:
    """The machine code, and the compiler's report of registers and spills."""
    nvrtc = _nvrtc()

    def checked(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(
                f"NVRTC {version()} could not compile {kernel.name} for sm_{arch}: {status.name} {log}"
            )
        return results[0] if results else None

    log = ""
    texts, names = [text.encode() for text in kernel.files.values()], [name.encode() for name in kernel.files]
    program = checked(*nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"main.cu", len(names), texts, names))
    try:
        suffix = "a" if dict(kernel.constants).get("WGMMA") else ""
        options = [f"-arch=sm_{arch}{suffix}".encode(), b"-std=c++20", b"-lineinfo", b"--ptxas-options=-v"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        text = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        checked(*nvrtc.nvrtcGetProgramLog(program, text))
        log = text.rstrip(b"\0").decode(errors="replace")
        checked(status)
        code = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(program)))
        checked(*nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)

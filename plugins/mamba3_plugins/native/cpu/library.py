"""Building the operator library. It needs GCC or Clang, and no headers or libraries but their own."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from mamba3_plugins.cuda.cache import cached

SOURCES = Path(__file__).parent
NAME = "libmamba3_onnxruntime.so"
SWITCH = "MAMBA3_CPU_KERNELS"
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-fPIC")
# The processor's features that each set of vector instructions needs, widest first. They are also the flags
# that turn it on. The last needs none, and on 64-bit Arm it is NEON.
INSTRUCTIONS = {"avx512": ("avx512f", "avx2", "fma", "f16c"), "avx2": ("avx2", "fma", "f16c"), "baseline": ()}

_log = logging.getLogger("mamba3_plugins")


class NoLibraryError(RuntimeError):
    """There is no compiler, or the library has been switched off."""


class Library(NamedTuple):
    """The library, loaded for the life of the process."""

    path: str  # the name that it is loaded under; the file itself is gone
    instructions: str
    sha256: str


def supported_instructions() -> list[str]:
    """The sets that this processor runs, widest first."""
    info = Path("/proc/cpuinfo")
    features = set(info.read_text().split()) if info.is_file() else set()
    return [name for name, needs in INSTRUCTIONS.items() if features.issuperset(needs)]


def compiler() -> list[str]:
    """The command in CXX, or else the system's C++ compiler."""
    if given := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(given[0]):
            raise NoLibraryError(f"CXX names {given[0]!r}, which was not found")
        return given
    if os.name == "posix" and (
        found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    ):
        return [found]
    raise NoLibraryError("no C++ compiler was found: install g++ or clang++, or name one in CXX")


def build(instructions: str, command: list[str] | None = None) -> bytes:
    """The library's file, by `command` or else by `compiler()`. Raises RuntimeError if that fails."""
    command = [*(command or compiler()), *FLAGS, *(f"-m{feature}" for feature in INSTRUCTIONS[instructions])]
    _log.info("Compiling the CPU kernels with %s", command[0])
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / NAME
        done = subprocess.run(
            [*command, "-shared", SOURCES / "operators.cpp", "-o", output],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise RuntimeError(
                f"{command[0]} could not compile the CPU kernels: {done.stderr.strip()[:2000]}"
            )
        return output.read_bytes()


def cached_build(instructions: str) -> bytes:
    """`build`, once for each kind of machine. A cache that is filled needs no compiler."""

    def make() -> bytes:
        _link(data := build(instructions))  # or a cross compiler in CXX would spoil the cache
        return data

    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    system = platform.system(), platform.machine(), platform.libc_ver()
    return cached((NAME, sources, FLAGS, INSTRUCTIONS[instructions], system), make)


def load(instructions: str | None = None) -> Library:
    """The library for this processor, built on first use.

    Raises:
        NoLibraryError: It was not built, for a reason that is no fault.
        RuntimeError, OSError: It could not be built or loaded.
    """
    if os.environ.get(SWITCH) == "0":
        raise NoLibraryError(f"{SWITCH} is 0")
    return _load(instructions or supported_instructions()[0])


@functools.cache
def _load(instructions: str) -> Library:
    data = cached_build(instructions)
    return Library(_link(data), instructions, hashlib.sha256(data).hexdigest())


def _link(data: bytes) -> str:
    """Load a private copy, so that what runs is what was hashed. Loading runs no vector instructions."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / NAME).write_bytes(data)
        ctypes.CDLL(str(path))  # never unloaded, so ONNX Runtime's dlopen finds it by this name
    return str(path)

"""The kernels' host twin: a `Device` that builds the real source with g++ and runs it on host memory."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from mamba3_plugins.cuda.launch import KERNELS, Target

HERE = Path(__file__).parent
BUILT = Path(tempfile.gettempdir()) / f"mamba3-twin-{os.getuid()}"
GUARD = 512
# A misaligned access traps, as it would on a GPU.
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off"]
FLAGS += ["-nostdinc++"]  # C's math.h parses in a fraction of the time
FLAGS += ["-mf16c", "-mfma"] if platform.machine() == "x86_64" else []
_running = threading.Lock()


def _path(source, includes=()):
    texts = [source, *includes, *FLAGS, *(file.read_text() for file in sorted(HERE.rglob("*.*h")))]
    return BUILT / (hashlib.sha256(repr(texts).encode()).hexdigest()[:32] + ".so")


def _build(source, includes=()):
    path = _path(source, includes)
    if not path.exists():
        BUILT.mkdir(mode=0o700, exist_ok=True)
        temporary = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *FLAGS, f"-I{HERE}", f"-I{KERNELS}", "-xc++", "-", "-o", temporary]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        assert result.returncode == 0, result.stderr[:4000]
        temporary.replace(path)
    return str(path)


@functools.cache
def _scheduler():
    run = ctypes.CDLL(_build((HERE / "fibers.cpp").read_text()), ctypes.RTLD_GLOBAL).twin_run
    run.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_int, ctypes.c_int]
    run.restype = ctypes.c_char_p
    return run


def _source(kernel):
    size = kernel.fields[1].size
    source = f"""{kernel.source}
        static_assert(sizeof(Args) == {size});
        extern "C" void entry(const void* args) {{ ENTRY(*static_cast<const Args*>(args)); }}"""
    return source, kernel.files.values()


@functools.cache
def built(kernel):
    """The kernel's entry point."""
    _scheduler()
    return ctypes.CDLL(_build(*_source(kernel))).entry


class Twin:
    """Launches run at once, whatever their stream. Its own allocations start as NaN, between guard bytes."""

    def __init__(self, arch=90, multiprocessors=8):
        self.target = Target(arch, multiprocessors)
        self.identity = f"host twin of sm_{arch}"
        self.loaded = {}
        self._blocks = {}

    def entered(self):
        return contextlib.nullcontext()

    def load(self, *kernels):
        self.loaded |= dict.fromkeys(kernels)  # built when first launched, since many never are

    @staticmethod
    @functools.cache
    def machine_code(kernel):
        """For driver.cpp: where the kernel will be once `built` has been called."""
        paths = _path((HERE / "fibers.cpp").read_text()), _path(*_source(kernel))
        return f"{kernel.entry} {kernel.fields[1].size} {paths[0]} {paths[1]}\0".encode()

    def launch(self, launch, args, stream):
        kernel = launch.kernel
        assert kernel in self.loaded, f"{kernel.name} was launched before it was loaded"
        assert launch.blocks > 0
        entry = built(kernel)
        with _running:
            fault = _scheduler()(entry, args, launch.blocks, kernel.threads, kernel.shared_bytes)
        assert fault is None, f"{kernel.name}: {fault.decode()}"

    def allocate(self, size):
        block = np.full(size + 3 * GUARD, 0xFF, np.uint8)
        start = GUARD + -block.ctypes.data % GUARD
        self._blocks[block.ctypes.data + start] = block, start, size
        return block.ctypes.data + start

    def free(self, address):
        block, start, size = self._blocks.pop(address)
        assert (block[:start] == 0xFF).all() and (block[start + size :] == 0xFF).all(), "guard bytes changed"

    def write(self, address, data):
        ctypes.memmove(address, data, len(data))

    def read(self, address, size):
        return ctypes.string_at(address, size)

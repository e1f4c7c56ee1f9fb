"""Builds host.cpp, and talks to it.

The "core" host has the library's core linked in, under AddressSanitizer and UBSan. Any other is a folder of
TensorRT's headers from MAMBA3_TEST_TENSORRT, and loads the library that `mamba3 native` builds from them.
"""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from mamba3_plugins.native import tensorrt as native
from mamba3_plugins.tensorrt import node, program
from tests import twin

HERE = Path(__file__).parent
HEADERS = [Path(x).absolute() for x in os.environ.get("MAMBA3_TEST_TENSORRT", "").split(os.pathsep) if x]
NO_HEADERS = pytest.mark.skip(reason="set MAMBA3_TEST_TENSORRT to folders of TensorRT's headers")
EACH_VERSION = [pytest.param(x, id=x.name) for x in HEADERS] or [pytest.param(None, marks=NO_HEADERS)]
SANITIZE = os.environ.get("MAMBA3_TEST_SANITIZE", "address,undefined")


def cuda_headers():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if folder := native.pip_cuda_headers() or ((toolkit / "cuda.h").is_file() and toolkit):
        return folder
    pytest.skip("needs CUDA's headers")


def cached(name, make, *key):
    """A file that `make` writes, kept between runs for as long as the C++ source stays the same."""
    sources = [*native.SOURCE.glob("*.[cht]*"), *HERE.glob("*.[ch]*"), twin.HERE / "driver.cpp"]
    digest = hashlib.sha256(repr([key, *(x.read_text() for x in sorted(sources))]).encode())
    twin.BUILT.mkdir(mode=0o700, exist_ok=True)
    (folder := twin.BUILT / f"{name}-{digest.hexdigest()[:16]}").mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            make(folder / name)
            (folder / "done").touch()
    return folder / name


def compiled(name, *arguments):
    command = ["g++", "-std=c++17", "-Wall", "-Wextra", "-pthread", "-isystem", cuda_headers()]
    command += [f"-I{native.SOURCE}", *arguments, "-ldl", "-o"]
    return cached(name, lambda path: subprocess.run([*command, path], check=True), command)


def twin_driver():
    return compiled("libcuda.so.1", "-shared", "-fPIC", twin.HERE / "driver.cpp")


@functools.cache
def library(headers):
    return cached(native.LIBRARY, lambda path: native.build(path.parent, headers, cuda_headers()), headers)


@functools.cache
def executable(kind):
    if kind != "core":
        return compiled("host", "-isystem", kind, HERE / "host.cpp", HERE / "through_tensorrt.cpp")
    sources = [
        HERE / "host.cpp",
        HERE / "through_core.cpp",
        native.SOURCE / "layer.cpp",
        native.SOURCE / "program.cpp",
    ]
    checks = [f"-fsanitize={SANITIZE}", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS", "-Werror"]
    # As one translation unit, which parses the standard headers once.
    return compiled("host", *checks, *(x for path in sources[1:] for x in ("-include", path)), sources[0])


class Refused(Exception):
    """The plugin reported an error, and the host lives on."""


class Host:
    def __init__(self, kind, folder, on_gpu=False, **variables):
        self._folder = folder
        if not on_gpu:
            variables["LD_LIBRARY_PATH"] = str(twin_driver().parent)
        if kind != "core":
            variables["PLUGIN_LIBRARY"] = str(library(kind))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(
            [executable(kind)], cwd=folder, env=os.environ | variables, text=True, errors="replace", **pipes
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        output = self._process.communicate()[0]
        assert self._process.returncode == 0, output  # a leak, too, would end here

    def _ask(self, *words):
        """The result. What else the host has printed is left in `self.printed`."""
        print(*words, file=self._process.stdin, flush=True)
        self.printed = []
        for line in self._process.stdout:
            if line.startswith("ok "):
                return int(line[3:])
            self.printed.append(line.strip())
            if line.startswith("error "):
                raise Refused("\n".join(self.printed))
        raise AssertionError("the host has crashed:\n" + "\n".join(self.printed))

    def load(self, layer, code):
        """Make the plugin from its fields, as loading an engine does. Earlier contexts go."""
        (self._folder / "layer").write_bytes(
            layer if isinstance(layer, bytes) else layer.encode().encode() + b"\0"
        )
        (self._folder / "code").write_bytes(code)
        self._ask("load layer code")

    def allocate(self, size):
        return self._ask("allocate", max(size, 1))

    def write(self, address, array):
        (self._folder / "data").write_bytes(array.tobytes())
        self._ask("write", address, "data")
        return address

    def upload(self, array):
        return self.write(self.allocate(array.nbytes), array)

    def read(self, address, shape, dtype):
        self._ask("read", address, np.dtype(dtype).itemsize * int(np.prod(shape)), "data")
        return np.fromfile(self._folder / "data", dtype).reshape(shape)

    def bind(self, context, tensors, addresses):
        """Give a context, new or not, each port's (dtype, shape) and address. Gives the workspace size."""
        words = [
            (at, program.TYPES.index(kind), len(shape), *shape)
            for (kind, shape), at in zip(tensors, addresses, strict=True)
        ]
        return self._ask("bind", context, *(word for tensor in words for word in tensor))

    def set_workspace(self, context, address):
        self._ask("workspace", context, address)

    def capture(self, context):
        """Call `enqueue` under capture, and run nothing."""
        self._ask("capture", context)

    def run(self, *contexts):
        """Replay each context's graph on a thread of its own, after capturing it there if it has none."""
        self._ask("run", *contexts)


def tensors_of(layer, batch, time):
    """Each port's (dtype, shape)."""
    free, (inputs, outputs) = {node.BATCH: batch, node.TIME: time}, node.ports(layer)
    return [
        (x.dtype, [getattr(axis, "size", free.get(axis, axis)) for axis in x.axes]) for x in inputs + outputs
    ]

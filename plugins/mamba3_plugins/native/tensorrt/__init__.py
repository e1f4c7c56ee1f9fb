"""The TensorRT plugin as a C++ library: its source, and building it with CMake."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from mamba3_files import atomic_file

SOURCE = Path(__file__).parent
LIBRARY = "libmamba3_tensorrt.so"


def build(
    folder: Path, tensorrt: Path | None = None, cuda: Path | None = None, compiler: str | None = None
) -> Path:
    """Build the library into `folder`, and return its path.

    Args:
        folder: Where the library goes. It is made if need be, and an earlier library is replaced.
        tensorrt, cuda: Each one's folder of headers, or the folder above that. By default, CMake looks in
            the usual places, and takes CUDA's headers from pip if they are there.
        compiler: By default, CMake's choice, which follows CXX.

    Raises:
        FileNotFoundError: CMake is missing, or a folder that was given lacks its headers.
        RuntimeError: The build failed. The message ends with CMake's or the compiler's.
    """
    cmake = shutil.which("cmake") or shutil.which("cmake", path=sysconfig.get_path("scripts"))
    if cmake is None:
        raise FileNotFoundError("the library is built with CMake, which is missing: pip install cmake")
    options = {
        "TENSORRT_INCLUDE_DIR": tensorrt and _headers(tensorrt, "NvInferRuntime.h"),
        "CUDA_INCLUDE_DIR": _headers(cuda, "cuda_runtime_api.h") if cuda else pip_cuda_headers(),
        "CMAKE_CXX_COMPILER": compiler,
    }
    defines = [f"-D{name}={value}" for name, value in options.items() if value]
    with tempfile.TemporaryDirectory() as work:
        for arguments in (["-S", str(SOURCE), "-B", work, *defines], ["--build", work, "--parallel"]):
            result = subprocess.run([cmake, *arguments], capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise RuntimeError(f"{LIBRARY} could not be built:\n{result.stderr.strip()[:4000]}")
        # A new file, since writing over a library would crash the processes that have loaded it.
        with atomic_file(library := folder.expanduser() / LIBRARY) as temporary:
            shutil.copy(Path(work, LIBRARY), temporary)
    return library


def pip_cuda_headers() -> Path | None:
    """The folder of CUDA 13's headers from pip, if both of the wheels that make it up are installed."""
    files = [file for wheel in distributions(name="nvidia-cuda-crt") for file in wheel.files or ()]
    folders = [Path(file.locate()).parent.parent for file in files if file.name == "host_defines.h"]
    return next((folder for folder in folders if (folder / "cuda_runtime_api.h").is_file()), None)


def _headers(folder: Path, header: str) -> str:
    for candidate in (folder.expanduser(), folder.expanduser() / "include"):
        if (candidate / header).is_file():
            return os.path.abspath(candidate)
    raise FileNotFoundError(f"{header} is neither in {folder} nor in its folder `include`")

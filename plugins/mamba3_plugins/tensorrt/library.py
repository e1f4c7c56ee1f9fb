"""Finding one of TensorRT's three Python packages."""

from __future__ import annotations

import functools
import importlib
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any

from mamba3_plugins.cuda.compiler import driver_major

FULL, RTX, LEAN = "tensorrt", "tensorrt_rtx", "tensorrt_lean"
TITLES = {FULL: "TensorRT", RTX: "TensorRT-RTX", LEAN: "TensorRT's lean runtime"}
OLDEST = (10, 3)


def installed() -> list[str]:
    return [name for name in TITLES if find_spec(name)]


def install_command(name: str = FULL) -> str:
    extra = ("tensorrt-rtx" if name == RTX else "tensorrt") + ("-cu12" if driver_major() == 12 else "")
    return f"pip install 'mamba3-runtime[{extra}]'"


def load(name: str) -> Any:
    """Import FULL, RTX or LEAN, or raise an ImportError that names the fix."""
    if driver_major() == 12 and any(distributions(name=f"{name}_cu13")):
        remove = f"pip uninstall {name}_cu13 {name}_cu13_libs {name}_cu13_bindings"
        raise ImportError(f"this {TITLES[name]} needs a CUDA 13 driver: {remove} && {install_command(name)}")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        state = f"does not load ({error})" if name in installed() else "is not installed"
        raise ImportError(f"{TITLES[name]} {state}: {install_command(name)}") from None
    if name != RTX and tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        raise ImportError(
            f"{TITLES[name]} {trt.__version__} is older than 10.3: {install_command()} --upgrade"
        )
    return trt


def builder() -> str:
    """The best installed package that can build and run engines."""
    found = installed()
    if not {FULL, RTX} & set(found):
        state = "is not installed" + (" (its lean runtime can't build engines)" if found else "")
        raise ImportError(f"TensorRT {state}: {install_command()}")
    return found[0]


def describe() -> list[str]:
    """A line for each package that is here, and for the full one if it isn't."""
    uses = {
        FULL: "builds and runs engines with our plugins",
        RTX: "builds and runs engines of standard operators, without our kernels, on RTX GPUs",
        LEAN: "can't build engines, nor run those of `mamba3 build`",
    }
    lines = []
    for name in dict.fromkeys([FULL, *installed()]):
        try:
            lines.append(f"{TITLES[name]} {load(name).__version__}: {uses[name]}")
        except ImportError as error:
            lines.append(str(error))
    return lines


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so one logger serves the whole process."""
    return trt.Logger(trt.Logger.WARNING)

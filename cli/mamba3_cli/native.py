"""`mamba3 native`"""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Host(str, enum.Enum):
    tensorrt = "tensorrt"


def command(
    host: Annotated[Host, typer.Argument(help="What will load the library.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the library.")] = Path("."),
    tensorrt: Annotated[
        Path | None, typer.Option(help="TensorRT's headers. Default: TENSORRT_ROOT's, or the system's.")
    ] = None,
    cuda: Annotated[
        Path | None, typer.Option(help="CUDA's headers. Default: pip's, CUDA_HOME's, or the system's.")
    ] = None,
    compiler: Annotated[str | None, typer.Option(help="A C++17 compiler. Default: CXX, or c++.")] = None,
) -> None:
    """Build a plugin library for programs that have no Python, and print its path."""
    from mamba3_plugins.native.tensorrt import build

    print(build(output, tensorrt, cuda, compiler))

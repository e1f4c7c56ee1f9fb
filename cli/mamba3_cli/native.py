"""`mamba3 native`"""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Host(str, enum.Enum):
    tensorrt = "tensorrt"
    onnxruntime = "onnxruntime"


class Instructions(str, enum.Enum):
    avx512 = "avx512"
    avx2 = "avx2"
    baseline = "baseline"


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
    bundle: Annotated[
        Path | None, typer.Option(help="For onnxruntime: also write this bundle's graph and weights.")
    ] = None,
    instructions: Annotated[
        Instructions | None,
        typer.Option(
            help="For onnxruntime. Default: the widest here or, with --compiler, baseline (NEON on Arm)."
        ),
    ] = None,
) -> None:
    """Build a plugin library for programs that have no Python, and print its path."""
    if host is Host.tensorrt:
        if bundle or instructions:
            raise ValueError("--bundle and --instructions are for `mamba3 native onnxruntime`")
        from mamba3_plugins.native.tensorrt import build

        print(build(output, tensorrt, cuda, compiler))
    else:
        if tensorrt or cuda:
            raise ValueError("--tensorrt and --cuda are for `mamba3 native tensorrt`")
        from mamba3_export.onnxruntime_host import write_host_folder

        print(write_host_folder(output, bundle, instructions.value if instructions else None, compiler))

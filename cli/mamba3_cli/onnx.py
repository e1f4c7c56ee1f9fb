"""`mamba3 onnx`"""

from pathlib import Path
from typing import Annotated

import typer


def command(
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    batch: Annotated[int | None, typer.Option(help="The one batch size it takes. Default: any.")] = None,
    frames: Annotated[int | None, typer.Option(help="The one length it takes. Default: any.")] = None,
) -> None:
    """Write a bundle as one ONNX file of standard operators, for other runtimes."""
    from mamba3_export import export_onnx

    print(export_onnx(bundle, output, batch=batch, frames=frames))

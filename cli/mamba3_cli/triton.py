"""`mamba3 triton`"""

from pathlib import Path
from typing import Annotated

import typer


def command(
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model repository, new or not.")],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the bundle folder's.")] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda for Triton 24.06 or later.")] = "cpu",
    max_sequences: Annotated[int, typer.Option(help="Sequences that may be open at once.")] = 64,
    idle_seconds: Annotated[float, typer.Option(help="A sequence expires when idle this long.")] = 3600,
) -> None:
    """Add a bundle's model.onnx to a Triton Inference Server model repository."""
    from mamba3_export import export_triton

    print(
        export_triton(
            bundle, output, name=name, device=device, max_sequences=max_sequences, idle_seconds=idle_seconds
        )
    )

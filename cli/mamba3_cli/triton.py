"""`mamba3 triton`"""

from pathlib import Path
from typing import Annotated

import typer

from mamba3_cli.export import logging_to_stderr


def command(
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model repository, new or not.")],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the bundle folder's.")] = None,
    backend: Annotated[
        str, typer.Option(help="Triton's: onnxruntime, python (our runtime) or tensorrt (our plugin).")
    ] = "onnxruntime",
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda. Default: cpu, or cuda for tensorrt.")
    ] = None,
    max_sequences: Annotated[int, typer.Option(help="Sequences that may be open at once.")] = 64,
    idle_seconds: Annotated[float, typer.Option(help="A sequence expires when idle this long.")] = 3600,
    max_batch: Annotated[int, typer.Option(help="For tensorrt: the most requests in one run.")] = 16,
    prefill_tokens: Annotated[int, typer.Option(help="For tensorrt: the most tokens in a request.")] = 512,
) -> None:
    """Add a bundle to a Triton Inference Server model repository."""
    from mamba3_export import export_triton

    with logging_to_stderr():
        model = export_triton(
            bundle,
            output,
            name=name,
            backend=backend,
            device=device,
            max_sequences=max_sequences,
            idle_seconds=idle_seconds,
            max_batch=max_batch,
            prefill_tokens=prefill_tokens,
        )
    print(model)

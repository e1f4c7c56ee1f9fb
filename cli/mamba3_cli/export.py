"""`mamba3 export`"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer


def command(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint folder, a bundle or a Hugging Face id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder, or a bundle to replace.")],
    dtype: Annotated[str | None, typer.Option(help="f32, f16 or bf16. Default: the checkpoint's.")] = None,
    quantize: Annotated[
        str | None, typer.Option(help="int8 or int4: store the matrices in that many bits.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter to merge into the weights.")] = None,
    a_activation: Annotated[
        str | None, typer.Option(help="heavy_tail or softplus. Default: the config's, else heavy_tail.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id, a file or `bytes`. Default: the checkpoint's.")
    ] = None,
    graphs_from: Annotated[
        Path | None, typer.Option(help="Reuse the graphs of this bundle, which has the same architecture.")
    ] = None,
    retrace: Annotated[bool, typer.Option("--retrace", help="Make new graphs for a bundle.")] = False,
) -> None:
    """Write a checkpoint as a bundle of ONNX graphs, checked against PyTorch."""
    from mamba3_export import export_checkpoint

    with logging_to_stderr():
        bundle = export_checkpoint(
            checkpoint,
            output,
            dtype=dtype,
            quantize=quantize,
            adapter=adapter,
            a_activation=a_activation,
            tokenizer=tokenizer,
            graphs_from=graphs_from,
            retrace=retrace,
        )
    print(bundle)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    log, progress = logging.getLogger("mamba3_export"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(progress)
    try:
        yield
    finally:
        log.removeHandler(progress)

"""`mamba3 merge`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from mamba3_cli.eval import AActivation, Checkpoint


def command(
    checkpoint: Checkpoint,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the checkpoint.")],
    adapter: Annotated[str | None, Option(help="A LoRA adapter. Default: only convert.")] = None,
    dtype: Annotated[str | None, Option(help="f32, f16 or bf16. Default: the checkpoint's.")] = None,
    a_activation: AActivation = None,
) -> None:
    """Write a checkpoint from a checkpoint or a bundle, with an adapter merged into its weights."""
    from mamba3_finetune import merge

    print(merge(checkpoint, output, adapter=adapter, dtype=dtype, a_activation=a_activation))

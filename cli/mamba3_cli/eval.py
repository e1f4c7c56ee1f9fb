"""`mamba3 eval`, and the options that it shares with `mamba3 finetune`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

Checkpoint = Annotated[str, typer.Argument(help="A checkpoint folder, a bundle or a Hugging Face id.")]
Data = Annotated[list[Path], Option(help="Plain text, or JSON Lines. May be repeated.")]
Precision = Annotated[str | None, Option(help="f32, f16 or bf16. Default: 16 bits on a GPU, f32 on a CPU.")]
BatchSize = Annotated[int, Option(help="Rows in one batch of one process.")]
Length = Annotated[int, Option(help="Tokens in one row.")]
Context = Annotated[int | None, Option(help="Carry state from row to row, for up to this many tokens.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
AActivation = Annotated[str | None, Option(help="heavy_tail or softplus. Default: the config's.")]
TokenizerName = Annotated[
    str | None, Option(help="A Hugging Face id, a file or `bytes`. Default: the checkpoint's.")
]


def command(
    checkpoint: Checkpoint,
    data: Data,
    adapter: Annotated[str | None, Option(help="A LoRA adapter to merge first.")] = None,
    precision: Precision = None,
    batch_size: BatchSize = 4,
    length: Length = 512,
    context: Context = None,
    device: Device = "auto",
    a_activation: AActivation = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Print a language model's mean loss on some data, in nats per token, as JSON."""
    arguments = dict(locals())  # named as `evaluate` names them

    from mamba3_finetune import evaluate
    from mamba3_finetune.run import ranks

    result = evaluate(**arguments)
    if ranks.local_rank() == 0:
        print(json.dumps({"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}))

"""`mamba3 finetune`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from mamba3_cli.eval import (
    AActivation,
    BatchSize,
    ChatTemplate,
    CompletionColumn,
    Context,
    Data,
    Device,
    Length,
    MessagesColumn,
    Precision,
    PromptColumn,
    Quantize,
    TextColumn,
    TokenizerName,
)
from mamba3_cli.eval import Command as Command


def command(
    checkpoint: Annotated[
        str,
        typer.Argument(help="A checkpoint, a bundle, a Hugging Face id, or a config.json to start afresh."),
    ],
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the checkpoint or adapter.")],
    steps: Annotated[int | None, Option(help="Updates to make. Default: one pass over the data.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data, in place of --steps.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in the output folder.")] = False,
    seed: Annotated[int, Option(help="Of the data's order and of new weights.")] = 0,
    precision: Precision = None,
    adapter: Annotated[str | None, Option(help="Train this LoRA adapter further.")] = None,
    lora_rank: Annotated[int | None, Option(help="Train an adapter of this rank, not all weights.")] = None,
    lora_alpha: Annotated[float | None, Option(help="Default: twice the rank.")] = None,
    lora_targets: Annotated[str | None, Option(help="Default: in_proj,out_proj,fc1,fc2.")] = None,
    quantize: Quantize = None,
    lr: Annotated[float | None, Option(help="Peak learning rate. Default: 1e-4, or 1e-3 for LoRA.")] = None,
    warmup: Annotated[int | None, Option(help="Default: a tenth of the steps, and at most 100.")] = None,
    decay: Annotated[str, Option(help="Of the learning rate: cosine, linear or constant.")] = "cosine",
    final_lr_ratio: Annotated[float, Option(help="The share of --lr that decay ends at.")] = 0.1,
    weight_decay: Annotated[float, Option(help="Spares dt_bias, D, biases and norms.")] = 0.01,
    max_norm: Annotated[float, Option(help="Clip the gradient to this norm; 0 never clips.")] = 1.0,
    dt_max_norm: Annotated[float | None, Option(help="First clip the gradient of dt by itself.")] = None,
    batch_size: BatchSize = 4,
    accumulate: Annotated[int, Option(help="Batches in one update.")] = 1,
    length: Length = 512,
    context: Context = None,
    pack: Annotated[bool, Option(help="Put several short sequences in one row.")] = True,
    eval_data: Annotated[list[Path] | None, Option(help="Held-out files or folders.")] = None,
    held_out: Annotated[float, Option(help="Without --eval-data, hold out this end of each file.")] = 0.05,
    eval_every: Annotated[int, Option(help="Updates between held-out losses.")] = 100,
    save_every: Annotated[int, Option(help="Updates between saves.")] = 500,
    checkpointing: Annotated[
        bool | None, Option(help="Recompute activations to save memory. Default: for LoRA on a GPU.")
    ] = None,
    cuda_graph: Annotated[bool | None, Option(help="Replay steps as graphs. Default: on one GPU.")] = None,
    device: Device = "auto",
    a_activation: AActivation = None,
    tokenizer: TokenizerName = None,
    chat_template: ChatTemplate = None,
    text_column: TextColumn = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = None,
    messages_column: MessagesColumn = None,
) -> None:
    """Finetune a language model, whole or as a LoRA adapter. Ctrl-C saves."""
    arguments = dict(locals())  # named as `finetune` names them
    arguments["eval_data"] = eval_data or ()
    arguments["lora_targets"] = None if lora_targets is None else lora_targets.replace(",", " ").split()

    from mamba3_finetune import finetune
    from mamba3_finetune.run import ranks

    finetune(**arguments)
    if ranks.local_rank() == 0:
        print(output)

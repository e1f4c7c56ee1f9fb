"""`mamba3 eval`, and the options that it shares with `mamba3 finetune`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

Checkpoint = Annotated[str, typer.Argument(help="A checkpoint folder, a bundle or a Hugging Face id.")]
Data = Annotated[list[Path], Option(help="Files or folders of text, JSON, CSV, TSV or Parquet.")]
Precision = Annotated[str | None, Option(help="f32, f16 or bf16. Default: 16 bits on a GPU, f32 on a CPU.")]
Quantize = Annotated[str | None, Option(help="int8 or int4: first quantise the weights, as export would.")]
BatchSize = Annotated[int, Option(help="Rows in one batch of one process.")]
Length = Annotated[int, Option(help="Tokens in one row.")]
Context = Annotated[int | None, Option(help="Carry state from row to row, for up to this many tokens.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
AActivation = Annotated[str | None, Option(help="heavy_tail or softplus. Default: the config's.")]
TokenizerName = Annotated[
    str | None, Option(help="A Hugging Face id, a file or `bytes`. Default: the checkpoint's.")
]

ChatTemplate = Annotated[
    str | None, Option(help="A .jinja file, another model, or `chatml`. Default: the tokenizer's.")
]
TextColumn = Annotated[str | None, Option(help="The column or key that holds a row's text.")]
PromptColumn = Annotated[str | None, Option(help="The column that holds a prompt, which is not predicted.")]
CompletionColumn = Annotated[str | None, Option(help="The column that holds the answer to the prompt.")]
MessagesColumn = Annotated[str | None, Option(help="The column that holds a conversation.")]


class Command(TyperCommand):
    """Takes several files after one option, as a shell expands `--data *.jsonl`. Typer alone takes one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [x for x in self.params if x.param_type_name == "option"]
        valued = {name: x.multiple for x in options if not x.is_flag for name in x.opts}
        owners: dict[int, str | None] = {}  # each word that no option takes, and the list that it follows
        owner, words = None, enumerate(args)
        for index, word in words:
            if word.startswith("-"):
                owner = name if valued.get(name := word.partition("=")[0]) else None
                if word in valued:
                    next(words, None)
            else:
                owners[index] = owner
        if owners and all(owners.values()):
            owners.popitem()  # the checkpoint came last
        return super().parse_args(
            ctx, [f"{owners[i]}={x}" if owners.get(i) else x for i, x in enumerate(args)]
        )


def command(
    checkpoint: Checkpoint,
    data: Data,
    adapter: Annotated[str | None, Option(help="A LoRA adapter to apply.")] = None,
    precision: Precision = None,
    quantize: Quantize = None,
    batch_size: BatchSize = 4,
    length: Length = 512,
    context: Context = None,
    device: Device = "auto",
    a_activation: AActivation = None,
    tokenizer: TokenizerName = None,
    chat_template: ChatTemplate = None,
    text_column: TextColumn = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = None,
    messages_column: MessagesColumn = None,
) -> None:
    """Print a language model's mean loss on some data, in nats per token, as JSON."""
    arguments = dict(locals())  # named as `evaluate` names them

    from mamba3_finetune import evaluate
    from mamba3_finetune.run import ranks

    result = evaluate(**arguments)
    if ranks.local_rank() == 0:
        print(json.dumps({"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}))

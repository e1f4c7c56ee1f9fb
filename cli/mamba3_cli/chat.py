"""`mamba3 chat`"""

import io
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from mamba3_cli import sampling, terminal
from mamba3_cli.eval import ChatTemplate


def command(
    context: typer.Context,
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    chat_template: ChatTemplate = None,
    adapter: Annotated[Path | None, typer.Option(help="The folder of a LoRA adapter to talk to.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens of one answer.")] = 4096,
    temperature: sampling.Temperature = 1.0,
    top_k: sampling.TopK = 0,
    top_p: sampling.TopP = 1.0,
    seed: sampling.Seed = None,
    min_p: sampling.MinP = 0.0,
    logit_bias: sampling.LogitBias = None,
    repetition_penalty: sampling.RepetitionPenalty = 1.0,
    frequency_penalty: sampling.FrequencyPenalty = 0.0,
    presence_penalty: sampling.PresencePenalty = 0.0,
    schema: sampling.SchemaFile = None,
    json_object: sampling.JsonObject = False,
    stop: sampling.Stop = None,
    stop_token_id: sampling.StopTokenId = None,
    ignore_eos: sampling.IgnoreEos = False,
    stats: Annotated[bool, typer.Option("--stats", help="Say how many tokens each turn fed.")] = False,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, torch or onnxruntime.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id, a file or `bytes`, in place of the bundle's.")
    ] = None,
) -> None:
    """Talk to a model, one message a line. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    from mamba3_runtime import Runtime, load_tokenizer
    from mamba3_runtime.text.chat import read_template
    from mamba3_runtime.text.conversation import Conversation

    # Loading a model takes a while, so refuse what can be refused without it.
    settings, json_schema = sampling.read_settings(context.params), sampling.read_schema(schema, json_object)
    codec = None if tokenizer is None else load_tokenizer(tokenizer)
    sources = None if chat_template is None else read_template(chat_template)
    ending = {"stop": stop or (), "stop_token_ids": stop_token_id or (), "ignore_eos": ignore_eos}
    with Runtime.load(bundle, backend, max_streams=1, device=device) as runtime:
        if adapter is not None:
            runtime.load_adapter("chat", adapter)
        conversation = Conversation(
            runtime,
            system=system,
            tokenizer=codec,
            sources=sources,
            adapter=None if adapter is None else "chat",
            schema=json_schema,
            sampling=settings,
            ending=ending | {"max_tokens": max_tokens},
        )
        print(f"Running on the {runtime.backend} back end, on {runtime.device}", file=sys.stderr)
        if json_schema is not None and not sys.stdout.isatty() and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # JSON's own; the locale's could lose characters
        with closing(conversation):
            for message in terminal.read_messages():
                if not _print_answer(conversation.answer(message)):
                    continue
                if conversation.finish_reason == "length":
                    if json_schema is not None and not sys.stdin.isatty():
                        raise ValueError(
                            f"the JSON was cut short after {max_tokens} tokens: raise --max-tokens"
                        )
                    print(f"warning: the answer was cut short by --max-tokens {max_tokens}", file=sys.stderr)
                if stats:
                    read, cached = conversation.prompt_tokens, conversation.cached_tokens
                    print(f"Fed {read - cached} of the prompt's {read} tokens", file=sys.stderr)


def _print_answer(pieces: Generator[str, None, None]) -> bool:
    """Returns whether the answer ran to its end. For someone who is typing, the chat goes on if not."""
    typed = sys.stdin.isatty()
    try:
        with closing(pieces):
            for piece in pieces:
                print(terminal.harmless(piece) if typed or sys.stdout.isatty() else piece, end="", flush=True)
        print(flush=True)
    except KeyboardInterrupt:
        print(flush=True)
        if not typed:
            raise
    except ValueError as error:
        if not typed:
            raise
        print(f"error: {terminal.harmless(str(error))}", file=sys.stderr)
    else:
        return True
    return False

"""`mamba3 generate`"""

import io
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Annotated

import typer

from mamba3_cli import sampling
from mamba3_cli.terminal import harmless


def command(
    context: typer.Context,
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=0, help="Stop after this many tokens.")] = 256,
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
    backend: Annotated[str, typer.Option(help="auto, tensorrt, torch or onnxruntime.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id, a file or `bytes`, in place of the bundle's.")
    ] = None,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    from mamba3_runtime import Runtime, generate, load_tokenizer

    # Loading a model takes a while, so refuse what can be refused without it.
    settings, json_schema = sampling.read_settings(context.params), sampling.read_schema(schema, json_object)
    codec = None if tokenizer is None else load_tokenizer(tokenizer)
    with Runtime.load(bundle, backend, max_streams=1, device=device) as runtime:
        pieces = generate(
            runtime,
            prompt,
            max_tokens=max_tokens,
            schema=json_schema,
            stop=stop or (),
            stop_token_ids=stop_token_id or (),
            ignore_eos=ignore_eos,
            tokenizer=codec,
            **settings,
        )
        print(f"Running on the {runtime.backend} back end, on {runtime.device}", file=sys.stderr)
        terminal = sys.stdout.isatty()
        if terminal:
            print(prompt, end="", flush=True)
        elif json_schema is not None and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # JSON's own; the locale's could lose characters
        if _print(pieces, terminal) == "length" and json_schema is not None:
            raise ValueError(f"the JSON was cut short after {max_tokens} tokens: raise --max-tokens")


def _print(pieces: Generator[str, None, str], terminal: bool) -> str:
    """Returns the finish reason."""
    while True:
        try:
            piece = next(pieces)
        except StopIteration as end:
            print(flush=True)
            return end.value
        # A terminal would obey a model's escape codes; a pipe gets the text as it is.
        print(harmless(piece) if terminal else piece, end="", flush=True)

"""`mamba3 generate`"""

import io
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Annotated, Any

import typer

from mamba3_cli import sampling

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=0, help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Draw from the K likeliest tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    min_p: sampling.MinP = 0.0,
    logit_bias: sampling.LogitBias = None,
    repetition_penalty: sampling.RepetitionPenalty = 1.0,
    frequency_penalty: sampling.FrequencyPenalty = 0.0,
    presence_penalty: sampling.PresencePenalty = 0.0,
    schema: sampling.SchemaFile = None,
    json_object: sampling.JsonObject = False,
    stop: Annotated[list[str] | None, typer.Option(help="Stop before this text. May be repeated.")] = None,
    stop_token_id: Annotated[
        list[int] | None, typer.Option(help="Stop before this token. May be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on after EOS.")] = False,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, torch or onnxruntime.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id, a file or `bytes`, in place of the bundle's.")
    ] = None,
) -> None:
    """Continue a prompt, printing the text as it comes."""
    from mamba3_runtime import Runtime, Sampler, generate, load_tokenizer

    # Loading a model takes a while, so refuse what can be refused without it.
    settings: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "min_p": min_p,
        "logit_bias": sampling.parse_logit_bias(logit_bias),
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
    }
    Sampler(**settings)
    json_schema = sampling.read_schema(schema, json_object)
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
        print(_CONTROLS.sub("\ufffd", piece) if terminal else piece, end="", flush=True)

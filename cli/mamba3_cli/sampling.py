"""The sampling options of the commands that generate text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from mamba3_files import read_json

Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int, typer.Option(help="Draw from the K likeliest tokens; 0 keeps all.")]
TopP = Annotated[float, typer.Option(help="Draw from the likeliest tokens that add up to P.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same text.")]
MinP = Annotated[
    float, typer.Option(help="Draw from tokens at least this likely, relative to the likeliest.")
]
RepetitionPenalty = Annotated[
    float, typer.Option(help="Above 1, discourages the tokens of the prompt and of the text so far.")
]
FrequencyPenalty = Annotated[
    float, typer.Option(help="From -2 to 2. Lowers a token's logit each time it is generated.")
]
PresencePenalty = Annotated[
    float, typer.Option(help="From -2 to 2. Lowers a token's logit once it has been generated.")
]
LogitBias = Annotated[
    list[str] | None,
    typer.Option(metavar="ID=BIAS", help="Add from -100 to 100 to a token's logit. May be repeated."),
]
SchemaFile = Annotated[
    Path | None, typer.Option("--schema", help="A file with a JSON schema that the text must follow.")
]
JsonObject = Annotated[bool, typer.Option("--json-object", help="The text must be a JSON object.")]
Stop = Annotated[list[str] | None, typer.Option(help="Stop before this text. May be repeated.")]
StopTokenId = Annotated[list[int] | None, typer.Option(help="Stop before this token. May be repeated.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Go on after EOS.")]


def read_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `Sampler` among a command's options, checked."""
    from mamba3_runtime import Sampler

    penalties = "repetition_penalty", "frequency_penalty", "presence_penalty"
    settings = {
        name: options[name] for name in ("temperature", "top_k", "top_p", "seed", "min_p", *penalties)
    }
    settings["logit_bias"] = _parse_logit_bias(options["logit_bias"])
    Sampler(**settings)
    return settings


def _parse_logit_bias(given: list[str] | None) -> dict[int, float]:
    biases: dict[int, float] = {}
    for text in given or ():
        left, _, right = text.partition("=")
        try:
            token, bias = int(left), float(right)
        except ValueError:
            raise ValueError(f"--logit-bias takes ID=BIAS, such as 13=-100, not {text!r}") from None
        if token in biases:
            raise ValueError(f"--logit-bias names token {token} twice")
        biases[token] = bias
    return biases


def read_schema(path: Path | None, json_object: bool) -> dict[str, Any] | None:
    if path is None:
        return {"type": "object"} if json_object else None
    if json_object:
        raise ValueError("give --schema or --json-object, not both")
    if not isinstance(schema := read_json(path), dict):
        raise ValueError(f"{path} must hold a JSON schema, which is an object")
    return schema

"""`mamba3 bench`"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    streams: Annotated[
        list[int] | None, typer.Option(min=1, help="Streams per call; 1 by default. Repeatable.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Tokens per stream; 1 and 512 by default. Repeatable.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each row.")] = 2.0,
    backend: Annotated[str, typer.Option(help="auto, tensorrt, torch or onnxruntime.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    state_dtype: Annotated[str, typer.Option(help="f32 or, on a GPU, the smaller and faster f16.")] = "f32",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per row.")] = False,
) -> None:
    """Measure a bundle's latency and throughput on this machine."""
    from mamba3_runtime import Runtime
    from mamba3_runtime.timing import time_calls

    with Runtime.load(
        bundle, backend, max(streams or [1]), device=device, state_dtype=state_dtype
    ) as runtime:
        print(f"Running on the {runtime.backend} back end, on {runtime.device}", file=sys.stderr)
        if not as_json:
            print(f"{'streams':>8}{'tokens':>8}{'calls':>8}{'median ms':>12}{'p99 ms':>12}{'tokens/s':>12}")
        for count in streams or [1]:
            for length in tokens or [1, 512]:
                row = time_calls(runtime, count, length, seconds)
                line = f"{count:8}{length:8}{row.calls:8}{row.median_ms:12.3f}{row.p99_ms:12.3f}"
                line += f"{row.tokens_per_second:12,.0f}"
                print(json.dumps(dataclasses.asdict(row)) if as_json else line, flush=True)

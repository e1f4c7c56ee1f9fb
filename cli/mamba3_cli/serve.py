"""`mamba3 serve`"""

import logging
import os
from inspect import signature
from pathlib import Path
from typing import Annotated

import typer

from mamba3_cli.eval import ChatTemplate


def command(
    context: typer.Context,
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the folder's.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The bearer token that clients must send. Default: $MAMBA3_API_KEY.")
    ] = None,
    state_dir: Annotated[Path | None, typer.Option(help="Keep open sequences here across a restart.")] = None,
    keep_state: Annotated[
        bool, typer.Option("--keep-state", help="Continue saved sequences even if the weights have changed.")
    ] = False,
    adapter: Annotated[
        list[str] | None, typer.Option(help="A LoRA adapter to serve, as NAME=FOLDER. May be repeated.")
    ] = None,
    adapter_dir: Annotated[Path | None, typer.Option(help="Serve each adapter in this folder.")] = None,
    allow_reload: Annotated[
        bool, typer.Option("--allow-reload", help="Let key holders reload the bundle and those adapters.")
    ] = False,
    backend: Annotated[str, typer.Option(help="auto, or a back end that `mamba3 doctor` lists.")] = "auto",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    state_dtype: Annotated[str, typer.Option(help="f32 or, on a GPU, the smaller and faster f16.")] = "f32",
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id, a file or `bytes`, in place of the bundle's.")
    ] = None,
    chat_template: ChatTemplate = None,
    cache_mib: Annotated[int, typer.Option(min=0, help="Memory for the prefix cache; 0 is off.")] = 2048,
    max_streams: Annotated[int, typer.Option(min=1, help="Slots: states that can run at once.")] = 64,
    max_sequences: Annotated[
        int | None, typer.Option(min=1, help="Open sequences. Default: the slots and 4 GiB of host memory.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests in flight; more get 429.")] = 1024,
    block_tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens of long inputs between two decoding steps.")
    ] = None,
    max_request_mib: Annotated[int, typer.Option(min=1, help="The largest request body.")] = 16,
    max_response_mib: Annotated[int, typer.Option(min=1, help="The most output tensors a request.")] = 1024,
    max_request_tokens: Annotated[int, typer.Option(min=1, help="Tokens in and out a request.")] = 1 << 20,
    max_memory_mib: Annotated[int, typer.Option(min=1, help="Memory for all requests in flight.")] = 3072,
    idle_seconds: Annotated[float, typer.Option(help="A sequence expires when idle this long.")] = 3600,
    drain_seconds: Annotated[int, typer.Option(min=0, help="Time for requests to end after SIGTERM.")] = 25,
) -> None:
    """Serve a bundle over KServe v2 (for tritonclient) and OpenAI's completions and chat."""
    from mamba3_runtime.server import Limits, serve

    sizes = max_request_mib << 20, max_response_mib << 20, max_request_tokens
    limits = Limits(*sizes, idle_seconds, memory_bytes=max_memory_mib << 20)
    options = {key: value for key, value in context.params.items() if key in signature(serve).parameters}
    if api_key is None:  # not typer's envvar, for which an empty value would silently switch the key off
        options["api_key"] = os.environ.get("MAMBA3_API_KEY")
    options["adapters"] = adapters = {}
    for given in adapter or ():
        key, _, folder = given.partition("=")
        if not folder or key in adapters:
            raise ValueError(f"--adapter takes NAME=FOLDER, with a different name each time, not {given!r}")
        adapters[key] = folder
    log, progress = logging.getLogger("mamba3_runtime.server"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(progress)
    try:
        serve(**options, limits=limits, cache_bytes=cache_mib << 20)
    finally:
        log.removeHandler(progress)

"""`mamba3 build`"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mamba3_cli.export import logging_to_stderr


def command(
    bundle: Annotated[Path, typer.Argument(help="A folder that `mamba3 export` wrote.")],
    max_batch: Annotated[int, typer.Option(help="The most streams in one decode step.")] = 64,
    prefill_batch: Annotated[int, typer.Option(help="The most streams in one prefill.")] = 4,
    prefill_tokens: Annotated[int, typer.Option(help="The most tokens a stream in one prefill.")] = 2048,
    workspace_mib: Annotated[
        int | None, typer.Option(help="The most scratch memory for a layer. Default: the GPU's.")
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file that speeds up later builds. Default: in the kernel cache.")
    ] = None,
    rtx: Annotated[bool, typer.Option("--rtx", help="Use TensorRT-RTX, even if TensorRT is here.")] = False,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the engine to this file, not into the bundle."),
    ] = None,
    state_io: Annotated[
        bool, typer.Option("--state-io", help="Make the state inputs and outputs. Needs --output.")
    ] = False,
) -> None:
    """Build a TensorRT engine for this GPU, and keep it in the bundle if it matches the reference."""
    from mamba3_export import build

    with _bars() as progress, logging_to_stderr():
        verdict = build(
            bundle,
            max_batch=max_batch,
            prefill_batch=prefill_batch,
            prefill_tokens=prefill_tokens,
            workspace_mib=workspace_mib,
            timing_cache=timing_cache,
            rtx=rtx,
            device=device,
            progress=progress,
            output=output,
            state_io=state_io,
        )
    print(f"{output} is an engine" if output else f"{bundle} has an engine", verdict.detail, sep=": ")


@contextmanager
def _bars() -> Iterator[Callable[[str, int, int], None]]:
    """A bar for each phase that is under way, if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    bars = Progress(*columns, TimeElapsedColumn(), console=console, transient=True)

    def update(phase: str, done: int, total: int) -> None:
        if done < total:
            if phase not in tasks:
                tasks[phase] = bars.add_task(phase, total=total)
            bars.update(tasks[phase], completed=done)
        elif phase in tasks:
            bars.remove_task(tasks.pop(phase))

    if console.is_terminal:
        with bars:
            yield update
    else:
        yield update

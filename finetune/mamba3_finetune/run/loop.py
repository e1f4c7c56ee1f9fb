"""The loop round a trainer's steps: data, held-out loss, saving, interruption and resuming."""

from __future__ import annotations

import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mamba3_finetune.device import autocast
from mamba3_finetune.limits import check_whole
from mamba3_finetune.run import ranks, saving
from mamba3_finetune.run.monitor import Monitor
from mamba3_finetune.run.signals import deferred_signals
from mamba3_finetune.run.trainer import Report, Trainer

MAX_SKIPS = 10_000  # steps in a row without an update


@dataclass(frozen=True)
class Result:
    updates: int
    held_out: dict[int, float]  # the held-out loss, by the number of updates before it


def fit(
    trainer: Trainer,
    data: Sequence[Any] | Callable[[int], Iterable[Any]],
    output: str | os.PathLike[str] | None = None,
    *,
    accumulate: int = 1,
    held_out: Callable[[], float] | None = None,
    eval_every: int = 100,
    publish: Callable[[Path], None] | None = None,
    save_every: int = 500,
    resume: bool = False,
    recipe: Mapping[str, Any] | None = None,
    on_step: Callable[[Report], None] | None = None,
    progress: bool = True,
) -> Result:
    """Step until the trainer's schedule ends. Ctrl-C or SIGTERM saves, then raises KeyboardInterrupt.

    `data` is a list of batches, which is repeated, or a function from n to the batches after the first n.
    Each save also calls `publish` with an empty folder, whose files then move into `output`.
    `recipe` holds JSON values that a resumed run must repeat.
    """
    for name, value in (("accumulate", accumulate), ("eval_every", eval_every), ("save_every", save_every)):
        check_whole(name, value, 1)
    if not callable(data) and not isinstance(data, Sequence):
        raise ValueError(
            "data must be a list of batches, or a function from n to the batches after the first n"
        )
    if resume and output is None:
        raise ValueError("resume needs the output folder of the run")
    folder = None if output is None else Path(output).expanduser()
    recipe = {**(recipe or {}), **asdict(trainer.schedule), "precision": trainer.precision}
    recipe = _as_stored(recipe | {"accumulate": accumulate, "processes": ranks.count()})
    leader, steps, consumed = ranks.rank() == 0, trainer.schedule.steps, 0
    losses: dict[int, float] = {}

    def measure() -> None:
        if held_out and updates not in losses:
            trainer.module.eval()
            try:
                with torch.no_grad(), autocast(trainer.device, trainer.precision):
                    losses[updates] = float(held_out())
            except Exception:
                if updates and ranks.count() == 1:  # other ranks may not have failed, and a save needs all
                    save()
                raise
            monitor.held_out(updates, losses[updates])

    def save() -> None:
        if folder:
            state = trainer.state_dict() | {"consumed": consumed, "held_out": losses, "recipe": recipe}
            if leader:
                saving.write_run(folder, state, publish)
                monitor.flush()

    logs = folder / saving.LOGS if folder and leader else None
    with ExitStack() as stack:
        if folder and leader:
            stack.enter_context(saving.claimed(folder))
        if folder and saving.check_folder(folder, resume):
            consumed, losses = _restore(trainer, folder, recipe)
        elif resume:
            warnings.warn(f"{folder} holds no saved run, so this one starts from the beginning", stacklevel=2)
        ranks.total(0, trainer.device)  # no rank writes before all have looked
        updates = trainer.updates
        batches = iter(data(consumed)) if callable(data) else _repeated(data, consumed)
        monitor = stack.enter_context(Monitor(updates, steps, logs, progress and leader))
        if updates % eval_every == 0:
            measure()
        with deferred_signals(progress and leader) as stop:
            skips = 0
            while updates < steps:
                if len(group := list(itertools.islice(batches, accumulate))) < accumulate:
                    save()
                    raise ValueError(f"the data ran out after {updates} of {steps} updates; repeat it")
                trainer.step(*group)
                report = trainer.report()
                consumed, updates, skips = consumed + accumulate, report.updates, (skips + 1) * report.skipped
                if skips >= MAX_SKIPS:
                    raise RuntimeError(
                        f"{skips} steps in a row made no update; check that the data has labels"
                    )
                monitor.step(report)
                if on_step:
                    on_step(report)
                if not report.skipped and updates % eval_every == 0:
                    measure()
                if ranks.total(stop.is_set(), trainer.device) and updates < steps:
                    save()
                    monitor.say(
                        f"Stopped at step {updates}." + (" Saved: --resume continues." if folder else "")
                    )
                    raise KeyboardInterrupt
                if not report.skipped and updates % save_every == 0 and updates < steps:
                    save()
            measure()
            save()
    trainer.module.eval()
    return Result(updates, losses)


def _repeated(data: Sequence[Any], start: int) -> Iterator[Any]:
    return (data[index % len(data)] for index in itertools.count(start)) if len(data) else iter(())


def _as_stored(recipe: dict[str, Any]) -> dict[str, Any]:
    """Now rather than at the first save, which would fail with all the work done by then."""
    try:
        return json.loads(json.dumps(recipe, default=np.generic.item))
    except TypeError:
        raise ValueError(f"recipe must hold JSON values, and is {recipe!r}") from None


def _restore(trainer: Trainer, folder: Path, recipe: dict[str, Any]) -> tuple[int, dict[int, float]]:
    state = saving.read_run(folder)
    consumed, losses, saved = (state.pop(key) for key in ("consumed", "held_out", "recipe"))
    if (made := int(state.get("updates", 0))) > recipe["steps"]:
        raise ValueError(f"the run in {folder} has made {made} updates already; give at least as many steps")
    if saved["steps"] != recipe["steps"]:
        warnings.warn(
            f"the run had {saved['steps']} steps, and goes on with the schedule for {recipe['steps']}",
            stacklevel=3,
        )
        saved |= {key: recipe[key] for key in ("steps", "warmup")}
    for key in (*recipe, *saved):
        if saved.get(key) != recipe.get(key):
            raise ValueError(
                f"the run in {folder} had {key} {saved.get(key)!r}, not {recipe.get(key)!r}; "
                "resume it with the same data and options, or give another folder"
            )
    try:
        trainer.load_state_dict(state)
    except ValueError as error:
        raise ValueError(f"{folder / saving.STATE}: {error}") from None
    return consumed, {int(updates): loss for updates, loss in losses.items()}

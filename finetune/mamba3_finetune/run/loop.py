"""The training loop: data, held-out loss, saving, interruption and resuming."""

from __future__ import annotations

import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mamba3_finetune.device import autocast, tensors_in
from mamba3_finetune.limits import check_whole
from mamba3_finetune.run import ranks, saving
from mamba3_finetune.run.monitor import Monitor, lossy_stderr
from mamba3_finetune.run.signals import deferred_signals
from mamba3_finetune.run.trainer import Report, Trainer
from mamba3_model.layers.quantized import quantized_tensors

MAX_SKIPS = 10_000  # steps in a row without an update
BASE_WEIGHTS = "base weights with checksum"  # a key of the recipe
_RETRY_SECONDS, _RETRIES = 5, 6  # for the last save; in a terminal it is tried until Ctrl-C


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
    """Step until the trainer's schedule ends, and return the number of updates and the held-out losses.

    Args:
        data: A list of batches, which is repeated, or a function from n to the batches after the first n.
        output: A new folder for the training state and the logs or, with `resume`, that of a saved run.
        accumulate: The number of batches in a step.
        held_out: Gives the held-out loss, every `eval_every` updates and at the end.
        publish: Called at each save with an empty folder, whose files then move into `output`.
        recipe: JSON values that a resumed run must repeat.
        on_step: Called with each step's report.

    Raises:
        KeyboardInterrupt: After saving, on Ctrl-C, SIGTERM or SIGHUP.
        ValueError: If the saved run is damaged, or had other data or settings.
        OSError: If `output` holds something else, or the last save fails.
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
    recipe = _full_recipe(recipe or {}, trainer, data, accumulate) if folder else {}
    leader, steps, consumed = ranks.rank() == 0, trainer.schedule.steps, 0
    losses: dict[int, float] = {}

    def save(attempts: int = 1, required: bool = True) -> None:
        if not folder:
            return
        state = trainer.state_dict() | {"consumed": consumed, "held_out": losses, "recipe": recipe}
        for left in reversed(range(attempts if leader else 0)):
            try:
                saving.write_run(folder, state, publish)
                return monitor.flush(updates)
            except OSError as error:
                problem = f"step {updates} could not be saved to {folder}: {error}"
                if required and (not left or stop):
                    raise OSError(problem) from None
                warnings.warn(f"{problem}; {'trying again' if left else 'going on'}", stacklevel=3)
                time.sleep(_RETRY_SECONDS if left else 0)

    @contextmanager
    def saved_on_error() -> Iterator[None]:
        """For the caller's code between steps, where the trainer's state is consistent."""
        try:
            yield
        except Exception:
            if updates and ranks.count() == 1:  # other ranks may not have failed, and a save needs all
                save(required=False)
            raise

    def measure() -> None:
        if held_out and updates not in losses:
            trainer.module.eval()
            with saved_on_error(), torch.no_grad(), autocast(trainer.device, trainer.precision):
                losses[updates] = float(held_out())
            monitor.held_out(updates, losses[updates])

    def stop_if_asked() -> None:
        if ranks.total(len(stop), trainer.device) and updates < steps:
            save()
            monitor.say(f"Stopped at step {updates}." + (" Saved: --resume continues." if folder else ""))
            raise KeyboardInterrupt

    logs = folder / saving.LOGS if folder and leader else None
    with lossy_stderr(), ExitStack() as stack:
        if folder and leader:
            stack.enter_context(saving.locked(folder))
        if folder and saving.check_folder(folder, resume):
            consumed, losses = _restore(trainer, folder, recipe)
        elif resume:
            warnings.warn(f"{folder} holds no saved run, so this one starts from the beginning", stacklevel=2)
        ranks.total(0, trainer.device)  # no rank writes before all have looked
        updates, skips = trainer.updates, 0
        batches = iter(data(consumed)) if callable(data) else _repeated(data, consumed)
        monitor = stack.enter_context(Monitor(updates, steps, logs, progress and leader))
        stop: list[float] = []
        if updates % eval_every == 0:
            measure()
        stop = stack.enter_context(deferred_signals(progress and leader))
        while updates < steps:
            with saved_on_error():
                group = list(itertools.islice(batches, accumulate))
            if len(group) < accumulate:
                save()
                raise ValueError(f"the data ran out after {updates} of {steps} updates; repeat it")
            trainer.step(*group)
            report = trainer.report()
            consumed, updates, skips = consumed + accumulate, report.updates, (skips + 1) * report.skipped
            monitor.step(report)
            with saved_on_error():
                if skips >= MAX_SKIPS:
                    raise RuntimeError(
                        f"{skips} steps in a row made no update; check that the data has labels"
                    )
                if on_step:
                    on_step(report)
            if not report.skipped and updates % eval_every == 0:
                stop_if_asked()  # a scheduler may kill us before a long evaluation ends
                measure()
            stop_if_asked()
            if not report.skipped and updates % save_every == 0 and updates < steps:
                save(required=False)
        measure()
        save(sys.maxsize if monitor.interactive else 1 + _RETRIES)
    trainer.module.eval()
    return Result(updates, losses)


def _repeated(data: Sequence[Any], start: int) -> Iterator[Any]:
    return (data[index % len(data)] for index in itertools.count(start)) if len(data) else iter(())


def _full_recipe(given: Mapping[str, Any], trainer: Trainer, data: Any, accumulate: int) -> dict[str, Any]:
    """All that a resumed run must repeat, as it reads back from JSON, so that no save can fail on it."""
    recipe = {**given, **asdict(trainer.schedule), "precision": trainer.precision}
    recipe |= {"accumulate": accumulate, "processes": ranks.count()}
    frozen = [p for p in trainer.module.parameters() if not p.requires_grad]
    found = trainer._settings | {BASE_WEIGHTS: saving.checksum([*frozen, *quantized_tensors(trainer.module)])}
    if isinstance(data, list | tuple):  # another sequence may make its batches on demand
        found["batches with checksums"] = ranks.gather(
            saving.checksum(tensors_in(list(data)), str(len(data)))
        )
    recipe |= {key: value for key, value in found.items() if key not in recipe}
    try:
        return json.loads(json.dumps(recipe, default=np.generic.item))
    except TypeError:
        raise ValueError(f"recipe must hold JSON values, and is {recipe!r}") from None


def _restore(trainer: Trainer, folder: Path, recipe: dict[str, Any]) -> tuple[int, dict[int, float]]:
    state = saving.read_run(folder)
    consumed, losses, saved = (state.pop(key) for key in ("consumed", "held_out", "recipe"))
    if state.pop("format_version") == 1:
        warnings.warn(
            f"the run in {folder} has no checksum yet, so some damage would go unnoticed", stacklevel=3
        )
        saved = recipe | saved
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

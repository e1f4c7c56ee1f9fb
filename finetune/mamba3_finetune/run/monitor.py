"""What a run shows while it lasts: a progress bar on stderr, and TensorBoard logs."""

from __future__ import annotations

import sys
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mamba3_finetune.run.trainer import Report

_LINE_SECONDS = 10  # between lines, where stderr is not a terminal


class Monitor(ExitStack):
    def __init__(self, done: int, steps: int, logs: Path | None, visible: bool) -> None:
        super().__init__()
        self._steps, self._visible, self._printed = steps, visible, -float("inf")
        self._writer = None if logs is None else _open_logs(logs, done)
        if self._writer:
            self.callback(self._writer.close)
        console = Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, redirect_stdout=False)
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._animated = visible and console.is_terminal
        if self._animated:
            self.enter_context(self._bar)

    def say(self, text: str) -> None:
        if self._visible:
            with suppress(OSError):  # Ctrl-C also ends a `tee` behind us, and we have yet to save
                print(text, file=sys.stderr, flush=True)

    def step(self, report: Report) -> None:
        text = "skipped" if report.skipped else f"loss {report.loss:.4f}, gradient norm {report.norm:.3g}"
        text += f", loss scale {report.scale:g}" if report.scale != 1 else ""
        if self._animated:
            self._bar.update(self._task, completed=report.updates, description=text)
        elif report.updates == self._steps or time.monotonic() > self._printed + _LINE_SECONDS:
            self._printed = time.monotonic()
            self.say(f"step {report.updates}/{self._steps}: {text}")
        if self._writer and not report.skipped:
            for name in ("loss", "norm", "lr", "scale"):
                self._writer.add_scalar(f"train/{name}", getattr(report, name), report.updates)

    def held_out(self, updates: int, loss: float) -> None:
        self.say(f"step {updates}/{self._steps}: held-out loss {loss:.4f}")
        if self._writer:
            self._writer.add_scalar("held_out/loss", loss, updates)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()


def _open_logs(folder: Path, done: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        warnings.warn("no TensorBoard logs: pip install 'mamba3-runtime[finetune]'", stacklevel=2)
        return None
    # Hides what a killed run logged after its last save.
    return SummaryWriter(str(folder), purge_step=done + 1 if done else 0)

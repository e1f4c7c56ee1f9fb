"""A run's progress on stderr, and its TensorBoard logs. A failure to write either never ends the run."""

from __future__ import annotations

import io
import sys
import time
import warnings
from contextlib import ExitStack, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mamba3_finetune.run.trainer import Report

_LINE_SECONDS = 10  # between lines, where stderr is not a terminal


class _LossyStream:
    """Drops what it cannot write, as when the terminal has closed or Ctrl-C has ended a `tee`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        pass


def lossy_stderr() -> redirect_stderr[Any]:
    return redirect_stderr(_LossyStream(sys.stderr or io.StringIO()))


class Monitor(ExitStack):
    def __init__(self, done: int, steps: int, logs: Path | None, visible: bool) -> None:
        super().__init__()
        self._steps, self._visible, self._printed, self._logs = steps, visible, -float("inf"), logs
        self._writer: Any = None
        self.flush(done)
        self.callback(self._log, "close")
        console = Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, redirect_stdout=False)
        self._task = self._bar.add_task("", total=steps, completed=done)
        self.interactive = visible and console.is_terminal
        if self.interactive:
            self.enter_context(self._bar)

    def say(self, text: str) -> None:
        if self._visible:
            print(text, file=sys.stderr)

    def step(self, report: Report) -> None:
        text = "skipped" if report.skipped else f"loss {report.loss:.4f}, gradient norm {report.norm:.3g}"
        text += f", loss scale {report.scale:g}" if report.scale != 1 else ""
        if self.interactive:
            self._bar.update(self._task, completed=report.updates, description=text)
        elif report.updates == self._steps or time.monotonic() > self._printed + _LINE_SECONDS:
            self._printed = time.monotonic()
            self.say(f"step {report.updates}/{self._steps}: {text}")
        for name in () if report.skipped else ("loss", "norm", "lr", "scale"):
            self._log("add_scalar", f"train/{name}", getattr(report, name), report.updates)

    def held_out(self, updates: int, loss: float) -> None:
        self.say(f"step {updates}/{self._steps}: held-out loss {loss:.4f}")
        self._log("add_scalar", "held_out/loss", loss, updates)

    def flush(self, done: int) -> None:
        """Write out the logs so far, and open a new file for them if there is none or it has failed."""
        self._log("flush")
        if self._logs is None or self._writer:
            return
        try:
            from torch.utils.tensorboard import SummaryWriter

            # purge_step hides what a killed run logged after its last save.
            self._writer = SummaryWriter(str(self._logs), purge_step=done + 1 if done else 0)
        except ImportError:
            warnings.warn("no TensorBoard logs: pip install 'mamba3-runtime[finetune]'", stacklevel=2)
            self._logs = None
        except Exception as error:
            warnings.warn(f"no TensorBoard logs until the next save: {error}", stacklevel=2)

    def _log(self, method: str, *arguments: Any) -> None:
        try:
            if self._writer:
                getattr(self._writer, method)(*arguments)
        except Exception as error:  # under TensorFlow, its errors are not OSError
            warnings.warn(f"no TensorBoard logs until the next save: {error}", stacklevel=2)
            with suppress(Exception):
                self._writer.close()
            self._writer = None

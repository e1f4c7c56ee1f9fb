"""What goes wrong round a run: signals, a closed terminal, a second run, a failing callback."""

import errno
import io
import itertools
import os
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

from mamba3_finetune import Schedule, Trainer, fit
from mamba3_finetune.run import saving, signals


def run(folder, steps=5, **options):
    trainer = Trainer(nn.Linear(1, 1), lambda module, x: module(x).square().mean(), Schedule(steps))
    return fit(trainer, [torch.ones(1)], folder, **options)


def sending(*numbers):
    def send(report):
        for number in numbers if report.updates == 2 else ():
            os.kill(os.getpid(), number)

    return send


@pytest.fixture
def hangup():
    """Sets what SIGHUP does before the run."""
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_a_launcher_repeats_still_saves_and_is_answered(tmp_path, capfd, hangup, number):
    hangup(lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_step=sending(number, number))
    assert saving.read_run(tmp_path)["updates"] == 2
    assert capfd.readouterr().err.count("Finishing this step") == 1


def test_a_later_ctrl_c_stops_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_step=sending(signal.SIGINT, signal.SIGINT))
    assert not (tmp_path / saving.STATE).exists()


def test_nohup_keeps_its_meaning(tmp_path, hangup):
    hangup(signal.SIG_IGN)
    assert run(tmp_path, on_step=sending(signal.SIGHUP)).updates == 5


def test_a_run_outlives_the_reader_of_its_progress(tmp_path, monkeypatch):
    class Broken(io.StringIO):  # as after Ctrl-C has ended the `tee` behind it
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Broken())
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_step=sending(signal.SIGINT))
    assert saving.read_run(tmp_path)["updates"] == 2


def test_a_failed_held_out_loss_loses_no_training(tmp_path):
    with pytest.raises(StopIteration):
        run(tmp_path, held_out=iter([1.0]).__next__)
    assert saving.read_run(tmp_path)["updates"] == 5
    assert run(tmp_path, held_out=lambda: 0.5, resume=True).held_out == {0: 1, 5: 0.5}


@pytest.mark.parametrize("resume", [False, True])
def test_two_runs_never_share_a_folder(tmp_path, resume):
    def intrude(report):
        with pytest.raises(OSError, match="another run is using"):
            run(tmp_path, resume=resume)

    assert run(tmp_path, 2, on_step=intrude, save_every=1 if resume else 9).updates == 2


def test_a_recipe_is_compared_as_it_is_stored_and_checked_before_training(tmp_path):
    recipe = {"betas": (0.9, 0.95), "rate": np.float32(0.5)}
    run(tmp_path, np.int64(2), recipe=recipe)
    assert run(tmp_path, 2, recipe=recipe, resume=True).updates == 2
    with pytest.raises(ValueError, match="recipe must hold JSON values"):
        run(tmp_path / "other", recipe={"data": tmp_path}, on_step=pytest.fail)


def test_a_run_cannot_be_resumed_to_fewer_steps_than_it_has_made(tmp_path):
    run(tmp_path)
    with pytest.raises(ValueError, match="made 5 updates already"):
        run(tmp_path, 3, resume=True)


def failing(function, *calls):
    """`function`, except that these calls, counted from 0, meet a full disk."""
    numbers = itertools.count()

    def call(*arguments, **options):
        if next(numbers) in calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments, **options)

    return call


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "flush", "close"])
def test_a_failed_tensorboard_write_costs_only_logs(tmp_path, monkeypatch, method):
    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter
    monkeypatch.setattr(writer, method, failing(getattr(writer, method), 0))
    with pytest.warns(UserWarning, match="TensorBoard.*No space left"):
        assert run(tmp_path, save_every=2).updates == 5
    assert saving.read_run(tmp_path)["updates"] == 5
    logs = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = logs.EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.step for event in events.Scalars("train/loss")][-3:] == [3, 4, 5]


@pytest.mark.parametrize("calls", [(0,), (2, 3)], ids=["periodic", "last"])
def test_a_run_outlasts_a_full_disk(tmp_path, monkeypatch, no_waiting, calls):
    monkeypatch.setattr(saving, "write_tensors", failing(saving.write_tensors, *calls))
    with pytest.warns(UserWarning, match="No space left"):
        assert run(tmp_path, save_every=2).updates == 5
    assert saving.read_run(tmp_path)["updates"] == 5 and not (tmp_path / ".saving").exists()


def test_a_disk_with_no_room_for_the_state_still_gets_the_result(tmp_path, monkeypatch, no_waiting):
    monkeypatch.setattr(saving, "write_tensors", failing(saving.write_tensors, *range(1, 99)))
    seen = []

    def publish(folder):
        (folder / "result").write_text(str(len(seen)))

    with pytest.warns(UserWarning), pytest.raises(OSError, match=r"step 5 could not be saved.*No space"):
        run(tmp_path, save_every=2, publish=publish, on_step=seen.append)
    assert saving.read_run(tmp_path)["updates"] == 2 and (tmp_path / "result").read_text() == "5"


@pytest.mark.parametrize("place", ["data", "on_step"])
def test_an_error_between_steps_loses_no_training(tmp_path, place):
    trainer = Trainer(nn.Linear(1, 1), lambda module, x: module(x).square().mean(), Schedule(5))
    draw = failing(lambda _: torch.ones(1), *[3] * (place == "data"))
    on_step = failing(lambda _: None, *[2] * (place == "on_step"))
    with pytest.raises(OSError, match="No space"):
        fit(trainer, lambda start: map(draw, itertools.count()), tmp_path, on_step=on_step)
    assert saving.read_run(tmp_path)["updates"] == 3


@pytest.mark.parametrize("kind", ["absent", "closed", "hung up"])
def test_a_run_needs_no_stderr(tmp_path, monkeypatch, capfd, kind):
    class Terminal(io.StringIO):
        write = flush = failing(None, *range(999))

        def isatty(self):
            return True

    (closed := io.StringIO()).close()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", {"absent": None, "closed": closed, "hung up": Terminal()}[kind])
    if kind == "absent":  # descriptor 2 then belongs to the first file that was opened
        monkeypatch.setattr(sys, "__stderr__", None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_step=sending(signal.SIGINT), held_out=lambda: 1)
    out, err = capfd.readouterr()
    assert saving.read_run(tmp_path)["updates"] == 2 and not out and not (kind == "absent" and err)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_schedulers_warning_saves_unless_the_program_handles_it(tmp_path, number):
    def send(report):
        assert signal.getsignal(number) != signal.SIG_DFL
        sending(number)(report)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_step=send)
    assert saving.read_run(tmp_path)["updates"] == 2
    previous = signal.signal(number, lambda *_: None)
    try:
        assert run(tmp_path / "handled", on_step=send).updates == 5
    finally:
        signal.signal(number, previous)


def test_a_stop_does_not_wait_for_the_held_out_loss(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_step=sending(signal.SIGTERM), eval_every=2, held_out=iter([1.0]).__next__)
    assert list(run(tmp_path, eval_every=2, held_out=lambda: 1, resume=True).held_out) == [0, 2, 4, 5]


def test_weights_that_have_diverged_do_not_replace_a_save(tmp_path):
    trainer = Trainer(module := nn.Linear(1, 1), lambda module, x: module(x).square().mean(), Schedule(4))

    def diverge(report):
        module.weight.data *= torch.inf if report.updates == 4 else 1

    with pytest.raises(RuntimeError, match="NaN or infinity"):
        fit(trainer, [torch.ones(1)], tmp_path, save_every=2, on_step=diverge)
    assert saving.read_run(tmp_path)["updates"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": [torch.zeros(1)]}, "batches"),
        ({"data": [torch.ones(1)] * 2}, "batches"),
        ({"bias": 2}, "base weights"),
        ({"betas": (0.5, 0.5)}, "betas"),
        ({"max_norm": 3}, "max_norm"),
        ({"weight_decay": 0}, "weight_decay"),
    ],
)
def test_fit_notices_other_batches_frozen_weights_and_settings(tmp_path, change, message):
    def resume(data=None, bias=1, **options):
        (module := nn.Linear(1, 1)).bias.requires_grad_(False).fill_(bias)
        trainer = Trainer(module, lambda module, x: module(x).sum(), Schedule(2), **options)
        return fit(trainer, data or [torch.ones(1)], tmp_path, resume=(tmp_path / saving.STATE).exists())

    assert resume() == resume()
    with pytest.raises(ValueError, match=f"had .*{message}"):
        resume(**change)


def test_a_folder_that_holds_something_else_is_not_written_to(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="is not empty"):
        run(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]

"""What goes wrong round a run: signals, a closed terminal, a second run, a failing callback."""

import io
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

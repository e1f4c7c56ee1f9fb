import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest

from mamba3_finetune import finetune
from mamba3_model import Mamba3LM
from tests.finetune.helpers import TEXT, saved_files, weights, write_rows
from tests.finetune.run import long_run, two_ranks
from tests.support import ROOT, error


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out


@pytest.mark.parametrize(
    ("device", "updates"), [("cpu", 30), pytest.param("cuda", 200, marks=pytest.mark.gpu)]
)
def test_two_fresh_f16_runs_end_in_identical_weights_and_follow_f32(device, updates):
    processes = [python("-m", "tests.finetune.run.long_run", device, "f16", updates) for _ in range(2)]
    exact = long_run.run(device, "f32", updates)
    first, second = map(finish, processes)
    assert first == second
    reports = json.loads(first)["reports"]
    made = [report for report in reports if not report["skipped"]]
    assert len(reports) > len(made) == updates
    assert sum(report["norm"] > 0.1 for report in made) > updates / 2
    got, want = (np.reshape([r["loss"] for r in run], (-1, 10)).mean(1) for run in (made, exact["reports"]))
    assert got == pytest.approx(want, abs=0.05) and got[-1] < 0.9 * got[0]


KILLED = """
import os, signal, sys
from mamba3_cli import main

replace, seen = os.replace, []
def die_at_second(source, target):
    seen.extend([target] * str(target).endswith(sys.argv[1]))
    if len(seen) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = die_at_second
main(sys.argv[2:])
"""


def test_a_run_killed_while_saving_resumes_exactly(base, text, tmp_path, mamba3):
    def arguments(folder):
        options = ["--steps=6", "--save-every=2", "--length=16", "--context=64", "--device=cpu"]
        return ["finetune", base, "--data", text, "-o", tmp_path / folder, *options]

    moments = {"before": ".saving/training_state.safetensors", "after": "after/model.safetensors"}
    processes = [python("-c", KILLED, moment, *arguments(folder)) for folder, moment in moments.items()]
    assert mamba3(*arguments("whole"))[0] == 0
    for folder, process in zip(moments, processes, strict=True):
        finish(process, -signal.SIGKILL)
        assert (tmp_path / folder / ".saving").exists()
        Mamba3LM.from_pretrained(tmp_path / folder)
        assert mamba3(*arguments(folder), "--resume")[0] == 0
        assert saved_files(tmp_path / folder) == saved_files(tmp_path / "whole")
        assert not (tmp_path / folder / ".saving").exists()


def test_two_ranks_agree_equal_one_process_and_resume(base, tmp_path):
    rows = [{"text": TEXT[50 * i :][: 3 + 7 * i % 40]} for i in range(60)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = python(*torchrun, "-m", "tests.finetune.run.two_ranks", base, data, tmp_path)
    alone = finetune(base, data, tmp_path / "alone", batch_size=2, **two_ranks.OPTIONS)
    finish(process)

    first, second = ((tmp_path / f"{rank}.json").read_text() for rank in range(2))
    assert first == second
    seen = json.loads(first)
    assert [(r["skipped"], r["scale"]) for r in seen["reports"]] == [(0, 2**16), (1, 2**15), (0, 2**15)]
    assert seen["reports"][0]["norm"] == pytest.approx(math.sqrt(3 * 2**2 + 1))
    assert list(seen["held_out"].values()) == pytest.approx(list(alone.held_out.values()), rel=1e-5)
    assert error(*(weights(Mamba3LM.from_pretrained(tmp_path / name)) for name in ("rows", "alone"))) < 1e-4
    assert seen["interrupted"] and saved_files(tmp_path / "cut") == saved_files(tmp_path / "whole")

"""Runs under torchrun with two processes. Each rank writes what it saw into the folder that is given."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import torch

from mamba3_finetune import LossScaler, Schedule, Trainer, finetune
from mamba3_finetune.run import ranks

OPTIONS = {"steps": 6, "length": 16, "accumulate": 2, "lr": 1e-2, "max_norm": 0.5, "device": "cpu"}


def main(base, data, folder):
    module = torch.nn.Linear(3, 1)  # another start on each rank
    trainer = Trainer(module, lambda m, x: m(x).sum(), Schedule(3), scaler=LossScaler(), max_norm=0.1)
    reports = []
    for step in range(3):
        trainer.step(torch.full((3,), math.inf if step == ranks.rank() == 1 else 1.0 + 2 * ranks.rank()))
        reports.append(trainer.report()._asdict())
    seen = {"reports": reports, "weight": module.weight.tolist()}
    seen["held_out"] = finetune(base, data, folder / "rows", batch_size=1, **OPTIONS).held_out

    def interrupt(report):
        if report.updates == 3 and ranks.rank() == 1:
            os.kill(os.getpid(), signal.SIGINT)

    carried = OPTIONS | {"batch_size": 1, "length": 4, "context": 64}
    finetune(base, data, folder / "whole", **carried)
    try:
        finetune(base, data, folder / "cut", on_step=interrupt, **carried)
    except KeyboardInterrupt:
        seen["interrupted"] = True
    finetune(base, data, folder / "cut", resume=True, **carried)
    (folder / f"{ranks.rank()}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    with ranks.joined(torch.device("cpu")):
        main(*map(Path, sys.argv[1:]))

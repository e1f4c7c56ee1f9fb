"""The rows of everyday work, at tiny sizes on a CPU."""

import pytest
import torch

from benchmarks import cliffs, finetune
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_runtime import Runtime

CONFIG = {"d_model": 16, "n_layer": 1, "vocab_size": 64, "a_activation": "heavy_tail"}


def tiny_model():
    ssm_cfg = {"layer": "Mamba3", "d_state": 8, "headdim": 8}
    return Mamba3LM(Mamba3Config.from_dict(CONFIG | {"ssm_cfg": ssm_cfg}))


@pytest.fixture(autouse=True)
def small(monkeypatch):
    torch.manual_seed(0)
    for name, value in {"BATCHES": (1, 2), "PROMPTS": (16, 65), "REPEATS": 5, "SWAPS": 1}.items():
        monkeypatch.setattr(cliffs, name, value)
    monkeypatch.setattr(finetune, "VOCAB_SIZE", 64)
    with torch.no_grad():
        yield


def test_every_kind_of_row_is_checked_and_timed():
    module = cliffs.SmallModule(1, 16)
    rows = [
        *cliffs.language_rows("tiny", tiny_model, lambda name: True),
        *cliffs.live_rows(module, 3, lambda name: True),
        cliffs.module_training("eager", module, (2, 5), None),
        cliffs.lora("LoRA", tiny_model().bfloat16(), 8),
    ]
    assert len(rows) == 15 and all(row.error < 1e-2 and row.ours_ms for row, _ in rows)


def test_a_wrong_result_is_not_timed(monkeypatch):
    real = Runtime.feed_stacked
    monkeypatch.setattr(Runtime, "feed_stacked", lambda *args, **options: 1.01 * real(*args, **options))
    with pytest.raises(SystemExit, match="stacked is wrong"):
        list(cliffs.live_rows(cliffs.SmallModule(1, 16), 3, lambda name: "stacked" in name))

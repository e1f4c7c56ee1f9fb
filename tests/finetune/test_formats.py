"""Files that release 0.1.0 wrote: two runs stopped after three of six updates, an adapter and a scaler."""

import json
import shutil

import pytest

from mamba3_finetune import LossScaler, evaluate, finetune
from tests.support import ROOT

FOLDER = ROOT / "tests" / "data" / "format-v1" / "finetune"
BASE, ROWS = FOLDER / "base", FOLDER / "rows.jsonl"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
SHARED = {"steps": 6, "batch_size": 2, "lr": 1e-2, "held_out": 0.2, "device": "cpu", "resume": True}
OPTIONS = {"full": {"length": 8, "context": 64}, "lora": {"length": 64, "lora_rank": 2}}


@pytest.mark.filterwarnings("ignore:.*no checksum")
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_released_run_resumes_to_the_released_result(tmp_path, kind):
    run, reports = shutil.copytree(FOLDER / kind, tmp_path / "run"), []
    with pytest.raises(ValueError, match="had seed 0, not 1"):
        finetune(BASE, ROWS, run, seed=1, **SHARED, **OPTIONS[kind])
    with pytest.warns(UserWarning, match="damage would go unnoticed"):
        result = finetune(BASE, ROWS, run, on_step=reports.append, **SHARED, **OPTIONS[kind])
    assert [report.updates for report in reports] == [4, 5, 6]
    assert result.held_out == pytest.approx({int(k): loss for k, loss in EXPECTED[kind].items()}, rel=1e-5)
    assert finetune(BASE, ROWS, run, **SHARED, **OPTIONS[kind]) == result


@pytest.mark.filterwarnings("error")
def test_a_released_adapter_merges():
    loss = evaluate(BASE, ROWS, adapter=FOLDER / "lora", device="cpu").loss
    assert loss == pytest.approx(EXPECTED["adapter"], rel=1e-5) != EXPECTED["base"]


def test_a_released_scaler_state_loads():
    (scaler := LossScaler()).load_state_dict(state := json.loads((FOLDER / "scaler.json").read_text()))
    assert scaler.value == 2**15 and scaler.state_dict() == state

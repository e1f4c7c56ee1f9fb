"""Files that release 0.1.0 wrote: two runs stopped after three of six updates, an adapter and a scaler."""

import json
import shutil

import pytest

from mamba3_finetune import LossScaler, evaluate, finetune
from tests.finetune.helpers import saved_files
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
    with pytest.warns(UserWarning, match="has no checksum"):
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


def safetensors_header(data):
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


def zeroed(run, name, start=0):
    """Zero 4 KiB of the state from the start of a tensor, or the tensor alone if it is smaller."""
    data = bytearray((path := run / "training_state.safetensors").read_bytes())
    header, base = safetensors_header(data)
    first, last = (base + offset for offset in header[name]["data_offsets"])
    last = min(last, first + start + 4096)
    data[first + start : last] = bytes(last - first - start)
    path.write_bytes(data)


@pytest.mark.parametrize("part", ["weight", "mean", "variance"])
@pytest.mark.parametrize(("kind", "name"), [("full", ".weight"), ("lora", ".lora_B.weight")])
def test_a_zeroed_block_in_a_released_state_is_noticed(tmp_path, kind, name, part):
    run = shutil.copytree(FOLDER / kind, tmp_path / "run")
    zeroed(run, f"{part}/backbone.layers.0.mixer.in_proj{name}", 40)
    before = saved_files(run)
    with pytest.raises(ValueError, match=rf"damaged.*{part}/backbone.layers.0.mixer.in_proj"):
        finetune(BASE, ROWS, run, **SHARED, **OPTIONS[kind])
    assert saved_files(run) == before


def test_a_released_state_never_replaces_a_result_that_it_disagrees_with(tmp_path):
    run = shutil.copytree(FOLDER / "lora", tmp_path / "run")
    data = bytearray((path := run / "training_state.safetensors").read_bytes())
    header, base = safetensors_header(data)
    data[base + header["weight/backbone.layers.0.mixer.in_proj.lora_A.weight"]["data_offsets"][0] + 2] ^= 1
    path.write_bytes(data)
    before = saved_files(run)
    with pytest.raises(ValueError, match=r"disagrees with .*adapter_model.safetensors.* move"):
        finetune(BASE, ROWS, run, **SHARED, **OPTIONS["lora"])
    assert saved_files(run) == before

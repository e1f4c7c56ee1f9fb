import dataclasses
import inspect
import json
import math
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import mamba3_cli.finetune
from mamba3_finetune import LossScaler, evaluate, finetune
from mamba3_finetune.language.options import Options
from mamba3_finetune.run import saving
from mamba3_model import Mamba3LM
from tests.finetune.helpers import CONFIG, TEXT, saved_files, small_model, write_rows

QUICK = ["--length=16", "--steps=2"]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    rows = [{"text": TEXT[100 * i :][: 5 + 37 * i % 90]} for i in range(12)]
    return write_rows(tmp_path_factory.mktemp("documents") / "rows.jsonl", rows)


def exact_loss(model, texts):
    ids = [torch.tensor([list(text.encode())]) for text in texts]
    losses = [F.cross_entropy(model(x).logits[0, :-1], x[0, 1:], reduction="none") for x in ids]
    return torch.cat(losses).mean().item(), sum(map(len, losses))


@pytest.mark.parametrize(("length", "context", "rows"), [(200, None, 2), (16, 200, 3), (7, 200, 5)])
def test_packing_and_carried_state_give_each_whole_documents_loss(
    base, documents, device, length, context, rows
):
    want = exact_loss(
        small_model(), [json.loads(line)["text"] for line in documents.read_text().splitlines()]
    )
    options = {"length": length, "context": context, "batch_size": rows, "device": device, "precision": "f32"}
    assert tuple(evaluate(base, documents, **options)) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(("lora_rank", "number"), [(None, signal.SIGINT), (2, signal.SIGTERM)])
def test_twenty_updates_equal_eleven_a_restart_and_nine(base, documents, tmp_path, device, lora_rank, number):
    reports = []

    def interrupt(report):
        reports.append(report)
        if report.updates == 11:
            os.kill(os.getpid(), number)

    def run(name, **more):
        scaler = LossScaler(initial_scale=2**20, growth_interval=4)
        return finetune(base, documents, tmp_path / name, scaler=scaler, **options, **more)

    options = {"steps": 20, "length": 4, "context": 64, "batch_size": 2, "precision": "f16", "lr": 1e-2}
    options |= {"lora_rank": lora_rank, "device": device, "eval_every": 7}
    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("cut", on_step=interrupt)
    state = saving.read_run(tmp_path / "cut")
    assert state["updates"] == 11 and any(report.skipped for report in reports)
    assert state["rank0/buffer/loss._carried.ssm"].any()
    assert run("cut", resume=True) == whole
    assert saved_files(tmp_path / "cut") == saved_files(tmp_path / "whole")
    assert list(whole.held_out) == [0, 7, 14, 20]


def test_one_pass_reaches_the_end_of_a_long_document(base, tmp_path):
    def steps(*sizes):
        data = write_rows(tmp_path / "rows.jsonl", [{"text": TEXT[: size + 1]} for size in sizes])
        return finetune(base, data, tmp_path / str(sizes), length=8, context=64, batch_size=2).updates

    assert steps(32, 32, 32) == 8  # the third starts after four
    with pytest.warns(match="1 sequence.* 2 rows .* repeat"):
        assert steps(48) == 6


@pytest.mark.gpu
def test_packed_and_carried_runs_replay_as_graphs(base, documents, tmp_path):
    options = {"steps": 30, "length": 32, "context": 200, "lr": 1e-2, "precision": "f32", "eval_every": 10}
    eager = finetune(base, documents, tmp_path / "eager", cuda_graph=False, **options)
    graphed = finetune(base, documents, tmp_path / "graphed", cuda_graph=True, **options)
    assert graphed.held_out == pytest.approx(eager.held_out, rel=1e-3)


def test_the_commands_train_from_a_bare_config_log_and_evaluate(text, tmp_path, mamba3):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG | {"tokenizer": None}))
    run = tmp_path / "[run]"
    options = ["--epochs=1.5", "--length=32", "--lr=1e-2", "--tokenizer=bytes", "--dt-max-norm=0.1"]
    code, out, err = mamba3("finetune", config, "--data", text, "-o", run, *options)
    assert (code, out) == (0, f"{run}\n") and "step 34/34: held-out loss" in err
    code, out, _ = mamba3("eval", run, "--data", text)
    result = json.loads(out)
    assert result["loss"] < 3.5 and result["tokens"] == 2999
    assert result["perplexity"] == math.exp(result["loss"])

    logs = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = logs.EventAccumulator(str(run / "logs")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 35))
    assert [event.step for event in events.Scalars("held_out/loss")] == [0, 34]


def test_a_terminal_gets_a_progress_bar(base, text, tmp_path, mamba3, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    err = mamba3("finetune", base, "--data", text, "-o", tmp_path, *QUICK)[2]
    assert "━" in err and "2/2" in err


def test_the_seed_decides_the_run(base, text, tmp_path, device):
    for name, seed in zip("abc", (1, 1, 2), strict=True):
        torch.manual_seed(ord(name))  # as in another process
        finetune(base, text, tmp_path / name, steps=2, length=16, seed=seed, lora_rank=2, device=device)
    a, b, c = (saved_files(tmp_path / name) for name in "abc")
    assert a == b and a["adapter_model.safetensors"] != c["adapter_model.safetensors"]


def test_the_command_has_the_functions_options_and_defaults():
    parameters = inspect.signature(mamba3_cli.finetune.command).parameters
    assert {f.name: parameters[f.name].default for f in dataclasses.fields(Options)} == vars(Options())


def test_nothing_is_overwritten_and_a_resumed_run_must_match(base, text, documents, tmp_path, mamba3):
    def refusal(*options, data=text, output=tmp_path):
        before = saved_files(output)
        code, out, err = mamba3("finetune", base, "--data", data, "-o", output, *QUICK, *options)
        assert (code, out) == (1, "") and saved_files(output) == before
        return err

    assert (
        "starts from the beginning"
        in mamba3("finetune", base, "--data", text, "-o", tmp_path, *QUICK, "--resume")[2]
    )
    assert "add --resume" in refusal()
    assert "is not empty" in refusal("--resume", output=base)
    assert "had seed 0, not 1" in refusal("--resume", "--seed=1")
    assert "had lr 0.0001, not 0.5" in refusal("--resume", "--lr=0.5")
    assert "had data with checksum" in refusal("--resume", data=documents)
    err = mamba3("finetune", base, "--data", text, "-o", tmp_path, *QUICK, "--resume", "--steps=3")[2]
    assert "schedule for 3" in err and saving.read_run(tmp_path)["updates"] == 3

    state = tmp_path / saving.STATE
    state.write_bytes(state.read_bytes()[:-9])
    assert "damaged or cut short" in refusal("--resume")
    save_file({}, state, {"run": json.dumps({"format_version": 3})})
    assert "upgrade" in refusal("--resume")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=0", "steps must be"),
        ("--lr=nan", "lr must be"),
        ("--precision=fp8", "f32, f16 or bf16"),
        ("--device=cuda:99", "no device cuda:99"),
        ("--context=8", "context is 8, below length 16"),
        ("--lora-alpha=2", "need a lora_rank"),
        ("--lora-rank=0", "lora_rank must be"),
        ("--epochs=1", "not both"),
        ("--held-out=1", "held_out must be"),
        ("--lr=1e308", "lr must be"),
        ("--weight-decay=1e308", "weight_decay must be"),
        (f"--accumulate={2**60}", "accumulate must be"),
        (f"--seed={2**70}", f"seed must be a whole number from 0 to {2**62}"),
        ("--eval-data=missing.txt", "missing.txt is not a file"),
    ],
)
def test_a_bad_option_is_one_message_and_writes_nothing(base, text, tmp_path, mamba3, option, message):
    code, out, err = mamba3("finetune", base, "--data", text, "-o", tmp_path / "run", *QUICK, option)
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err
    assert not (tmp_path / "run").exists()


def test_token_ids_need_no_tokenizer_and_text_does(text, tmp_path):
    small_model(tokenizer=None).save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "ids.jsonl", [{"input_ids": [1, 2, 3, 4]}])
    finetune(tmp_path / "base", data, tmp_path / "run", steps=5, lr=1e-2)
    assert evaluate(tmp_path / "run", data).loss < evaluate(tmp_path / "base", data).loss
    assert Mamba3LM.from_pretrained(tmp_path / "run").config.tokenizer is None
    with pytest.raises(ValueError, match="give --tokenizer"):
        evaluate(tmp_path / "run", text)


@pytest.mark.parametrize("value", [1e308, 10**400], ids=["float", "int"])
@pytest.mark.parametrize("name", ["epochs", "lora_alpha"])
def test_a_huge_number_is_refused_by_name(base, text, tmp_path, name, value):
    with pytest.raises(ValueError, match=f"{name} must be above 0 and at most"):
        finetune(base, text, tmp_path, lora_rank=2, **{name: value})


def test_the_least_share_of_a_pass_is_one_step(base, documents, tmp_path):
    assert (
        finetune(base, documents, tmp_path, epochs=5e-324, length=64, accumulate=4, batch_size=8).updates == 1
    )

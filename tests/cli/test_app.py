import json
import os
import subprocess
import sys

import pytest

import mamba3_runtime
from mamba3_runtime import Runtime, backends, generate
from tests.modules import zoo
from tests.runtime.targets import TEXT_BUNDLE
from tests.support import GOLDEN

GENERATE = ["generate", str(TEXT_BUNDLE), "--prompt", "Mamba", "--device", "cpu"]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_generate_prints_text_to_stdout_and_the_back_end_to_stderr(mamba3, backend):
    options = {"max_tokens": 40, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 2}
    with Runtime.load(TEXT_BUNDLE, backend, device="cpu") as runtime:
        want = "".join(generate(runtime, "Mamba", **options))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert mamba3(*GENERATE, *flags, "--backend", backend) == (
        0,
        want + "\n",
        f"Running on the {backend} back end, on cpu\n",
    )


def test_a_terminal_gets_the_prompt_and_no_escape_codes(mamba3, monkeypatch):
    monkeypatch.setattr(mamba3_runtime, "generate", lambda *_, **__: iter(["[bold]\x1b[2J", "\n"]))
    assert mamba3(*GENERATE)[1] == "[bold]\x1b[2J\n\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert mamba3(*GENERATE)[1] == "Mamba[bold]\ufffd[2J\n\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "[red]absent[/]", "--prompt", "a"], "[red]absent[/] is not a folder"),
        (["generate", GOLDEN / "siso", "--prompt", "a"], "run `mamba3 export`"),
        ([*GENERATE, "--prompt", ""], "prompt is empty"),
        ([*GENERATE, "--temperature", "nan"], "temperature"),
        ([*GENERATE, "--backend", "tvm"], "backend must be one of"),
        ([*GENERATE, "--tokenizer", "absent.json"], "no tokenizer at 'absent.json'"),
    ],
)
def test_bad_input_gets_one_line(mamba3, arguments, message):
    code, out, err = mamba3(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and message in err


@pytest.mark.parametrize("name", ["export", "finetune"])
def test_a_missing_extra_says_what_to_install(tmp_path, name):
    script = "import sys, mamba3_cli; sys.modules['torch'] = None; mamba3_cli.main()"
    command = [sys.executable, "-c", script, name, GOLDEN / "siso", "-o", tmp_path / "out"]
    command += ["--data", __file__] * (name == "finetune")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"error: torch is not installed: pip install 'mamba3-runtime[{name}]'\n"


def test_text_streams_into_an_ascii_pipe_and_stops_quietly_when_it_closes():
    command = [sys.executable, "-m", "mamba3_cli", *GENERATE, "--max-tokens", "100000000", "--seed", "1"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        assert len(process.stdout.read(100).decode("ascii")) == 100
        process.stdout.close()
        assert process.stderr.read() == b"Running on the onnxruntime back end, on cpu\n"


def test_doctor_says_what_runs_and_how_to_get_the_rest(mamba3, monkeypatch):
    monkeypatch.setattr(backends, "find_spec", lambda name: None if name == "torch" else name)
    code, out, _ = mamba3("doctor")
    assert code == 0
    assert "onnxruntime on cpu   yes" in out
    assert "torch on cpu         no: torch is not installed: pip install 'mamba3-runtime[torch]'" in out
    assert out.partition("CUDA kernels\n")[2].strip()


def test_help_and_version(mamba3):
    code, out, _ = mamba3("--help")
    assert code == 0 and all(command in out for command in ("export", "verify", "generate", "doctor"))
    assert mamba3("--version")[1].startswith("mamba3-runtime ")


def test_bench_times_every_combination_of_streams_and_tokens(mamba3):
    options = ["--streams=1", "--streams=3", "--tokens=1", "--tokens=20", "--seconds=0.05", "--device=cpu"]
    code, out, err = mamba3("bench", TEXT_BUNDLE, *options, "--json")
    rows = [json.loads(line) for line in out.splitlines()]
    assert code == 0 and "onnxruntime" in err
    assert [(row["streams"], row["tokens"]) for row in rows] == [(1, 1), (1, 20), (3, 1), (3, 20)]
    for row in rows:
        assert row["calls"] >= 3 and 0 < row["median_ms"] <= row["p99_ms"]
        assert row["tokens_per_second"] <= 2e3 * row["streams"] * row["tokens"] / row["median_ms"]
    assert mamba3("bench", TEXT_BUNDLE, *options)[1].split()[:2] == ["streams", "tokens"]
    code, _, err = mamba3("bench", TEXT_BUNDLE, "--streams=0")
    assert code != 0 and "--streams" in err
    code, _, err = mamba3("bench", TEXT_BUNDLE, "--device=cpu", "--state-dtype=f16")
    assert code == 1 and "an f16 state needs" in err


def test_bench_makes_inputs_for_a_module(mamba3):
    """The policy takes floats a frame, floats a call, and ids that must fit its table."""
    options = ["--streams=2", "--tokens=1", "--tokens=9", "--seconds=0", "--device=cpu", "--json"]
    code, out, _ = mamba3("bench", zoo.bundle("policy"), *options)
    rows = [json.loads(line) for line in out.splitlines()]
    assert code == 0
    assert [(row["streams"], row["tokens"], row["calls"]) for row in rows] == [(2, 1, 3), (2, 9, 3)]
    assert all(0 < row["median_ms"] <= row["p99_ms"] for row in rows)

"""The folder for a program without Python, and the C++ sample that streams it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mamba3_export.onnxruntime_host import write_host_folder
from mamba3_runtime.bundle.folder import Bundle
from tests.bundles import golden_bundle
from tests.runtime.targets import FORMAT_V1, TEXT_BUNDLE, golden
from tests.support import LOGITS_BOUND, ROOT, error, expected


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = write_host_folder(tmp_path_factory.mktemp("host") / "a folder", golden_bundle("mimo")).parent
    script = ROOT / "samples" / "onnxruntime-cpp" / "build.sh"
    subprocess.run(["bash", script, folder], check=True, env=os.environ | {"PYTHON": sys.executable})
    return folder


def stream(host, data, *arguments, folder=None):
    return subprocess.run(
        [host / "stream", folder or host, *arguments],
        input=data,
        capture_output=True,
        env={"ORT_DISABLE_TELEMETRY": "1"},
    )


@pytest.mark.parametrize("per_call", ["1", "16", "100"])
def test_the_sample_streams_a_language_model_to_its_golden_logits(host, per_call):
    want, _ = expected("mimo")
    done = stream(host, want["input_ids"][0].astype(np.int64).tobytes(), per_call, "2")
    assert done.returncode == 0 and b"microseconds" in done.stderr
    assert error(np.frombuffer(done.stdout, np.float32), want["logits"][0].ravel()) < LOGITS_BOUND["f32"]


def test_the_sample_streams_a_quantised_language_model(host, tmp_path):
    write_host_folder(tmp_path, golden_bundle("siso", quantize="int4"))
    want = golden("siso", "int4")
    for per_call in ("1", "100"):
        done = stream(host, want["input_ids"][0].astype(np.int64).tobytes(), per_call, folder=tmp_path)
        assert error(np.frombuffer(done.stdout, np.float32), want["logits"][0].ravel()) < LOGITS_BOUND["f32"]


def test_the_sample_streams_a_released_16_bit_module(host, tmp_path, mamba3):
    bundle = Bundle(FORMAT_V1 / "bf16-bundle")
    want, _ = bundle.tensors("expected.safetensors")
    code, out, _ = mamba3("native", "onnxruntime", "--bundle", bundle.path, "-o", tmp_path)
    assert (code, out) == (0, f"{tmp_path / 'libmamba3_onnxruntime.so'}\n")
    done = stream(host, want["x"][0].tobytes(), "10", folder=tmp_path)
    assert error(np.frombuffer(done.stdout, np.float32), want["output"][0].ravel()) < 1e-5


@pytest.mark.parametrize(
    ("data", "message"), [(b"abc", b"inside a frame"), (np.int64(-1).tobytes(), b"outside the vocabulary")]
)
def test_the_sample_refuses_bad_input(host, data, message):
    done = stream(host, data)
    assert done.returncode == 1 and message in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["onnxruntime", "--cuda", "."], "are for `mamba3 native tensorrt`"),
        (["tensorrt", "--bundle", "."], "are for `mamba3 native onnxruntime`"),
        (["onnxruntime", "--compiler", "no-such-compiler"], "no-such-compiler"),
        (["onnxruntime", "--compiler", "false"], "could not compile"),
    ],
)
def test_the_command_says_what_is_wrong_and_writes_nothing(mamba3, tmp_path, arguments, message):
    code, _, err = mamba3("native", *arguments, "-o", tmp_path / "out")
    assert code == 1 and message in err and not any(tmp_path.iterdir())


def test_no_other_models_weights_are_replaced(tmp_path):
    other = shutil.copytree(TEXT_BUNDLE, tmp_path / "other")
    with pytest.raises(FileExistsError, match="give a new folder"):
        write_host_folder(other, golden_bundle("mimo"))
    Bundle(other).check("weights.safetensors")


def test_a_bundle_without_state_needs_no_library(tmp_path):
    with pytest.raises(ValueError, match=r"run its model\.onnx"):
        write_host_folder(tmp_path, FORMAT_V1 / "strided-bundle")
    assert not any(tmp_path.iterdir())

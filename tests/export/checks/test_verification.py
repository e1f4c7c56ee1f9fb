"""`verify`, and the two commands."""

import shutil
import subprocess
import sys

import pytest

from mamba3_cli.app import main
from mamba3_export import verify
from mamba3_export.checks import verification
from mamba3_runtime import BackendUnavailableError, BundleError
from mamba3_runtime.backends.ort import OrtBackend
from mamba3_runtime.bundle.folder import Bundle
from tests.bundles import golden_bundle
from tests.support import GOLDEN, LOGITS_BOUND


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("case", "dtype"), [("siso", "f32"), ("mimo", "bf16"), ("siso", "f16")])
def test_sound_bundles_pass(case, dtype, device):
    verdicts = {(v.backend, v.device): v for v in verify(golden_bundle(case, dtype))}
    assert verdicts["onnxruntime", "cpu"].status == verdicts["torch", device].status == "passed"
    assert max(verdicts["torch", device].whole, verdicts["torch", device].streamed) < LOGITS_BOUND[dtype]


def test_a_back_end_that_drops_state_fails_alone(monkeypatch, capsys):
    path, run = golden_bundle("siso"), OrtBackend.run

    def forgetful(self, batch):
        for slot in batch.slots:
            self.pool.clear(slot)
        return run(self, batch)

    monkeypatch.setattr(OrtBackend, "run", forgetful)
    verdicts = {v.backend: v for v in verify(path) if v.device == "cpu"}
    assert (verdicts["onnxruntime"].status, verdicts["torch"].status) == ("failed", "passed")
    assert verdicts["onnxruntime"].whole < 1e-4 < verdicts["onnxruntime"].streamed
    assert command("verify", path) == 1
    assert "onnxruntime on cpu" in capsys.readouterr().err


def test_a_damaged_file_is_named(tmp_path):
    path = shutil.copytree(golden_bundle("siso"), tmp_path / "bundle")
    (path / "step.onnx").write_bytes((path / "step.onnx").read_bytes()[::-1])
    with pytest.raises(BundleError, match=r"step\.onnx"):
        verify(path)


def test_no_back_end_is_not_a_pass(monkeypatch):
    monkeypatch.setattr(verification, "unavailable", lambda *_: "not installed")
    with pytest.raises(BackendUnavailableError, match="nothing was verified"):
        verify(golden_bundle("siso"))


def test_verify_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; import mamba3_cli; mamba3_cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "verify", golden_bundle("siso")], capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert b"passed" in result.stdout


def test_export_then_verify(tmp_path, capsys):
    path = tmp_path / "[my] bündel"
    assert command("export", GOLDEN / "siso-softplus", "-o", path, "--a-activation", "softplus") == 0
    out, progress = capsys.readouterr()
    assert out == f"{path}\n" and "softplus" in progress and "step.onnx matches" in progress
    manifest = Bundle(path).manifest
    assert (manifest.dtype, manifest.config["a_activation"]) == ("bf16", "softplus")
    assert command("verify", path) == 0

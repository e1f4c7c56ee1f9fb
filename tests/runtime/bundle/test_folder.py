"""Whatever happens to a bundle's folder, what runs is what was hashed."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from mamba3_runtime import BundleError, Runtime, load_tokenizer
from mamba3_runtime.bundle.manifest import WEIGHTS, read_manifest, tensor_metadata, write_manifest
from tests.runtime.targets import TEXT_BUNDLE

each_backend = pytest.mark.parametrize("backend", ["onnxruntime", "torch"])


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(TEXT_BUNDLE, tmp_path / "bundle")


@pytest.fixture
def other(tmp_path):
    """The same model with other weights."""
    path = shutil.copytree(TEXT_BUNDLE, tmp_path / "other")
    weights = {name: 1.5 * x for name, x in load_file(TEXT_BUNDLE / WEIGHTS).items()}
    save_file(weights, path / WEIGHTS, tensor_metadata())
    write_manifest(path, read_manifest(path))
    return path


def answers(runtime):
    with runtime.open() as stream:
        return np.concatenate([stream.feed(b"Mamba"), stream.feed(b"-")]).tobytes()


@each_backend
@pytest.mark.parametrize("hashes", [1, 2, 3, 4])
def test_a_folder_replaced_during_a_load_gives_one_model_or_a_refusal(
    bundle, other, backend, hashes, monkeypatch
):
    models = [answers(Runtime.load(path, backend, device="cpu")) for path in (bundle, other)]
    assert models[0] != models[1]
    sha256, finished = hashlib.sha256, []

    class ReplacesTheFolder:
        def __init__(self, *data):
            self.real = sha256(*data)
            self.update = self.real.update

        def hexdigest(self):
            finished.append(self)
            if len(finished) == hashes:
                shutil.rmtree(bundle)
                other.rename(bundle)
            return self.real.hexdigest()

    monkeypatch.setattr(hashlib, "sha256", ReplacesTheFolder)
    if hashes == 1:  # the manifest's: it no longer describes the weights
        with pytest.raises(BundleError, match=f"{WEIGHTS} has changed"):
            Runtime.load(bundle, backend, device="cpu")
    else:
        assert answers(Runtime.load(bundle, backend, device="cpu")) == models[0]


@each_backend
@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_overwriting_the_weights_has_no_effect(bundle, other, backend, has_temporary_folder, monkeypatch):
    want = answers(Runtime.load(TEXT_BUNDLE, backend, device="cpu"))
    if not has_temporary_folder:
        monkeypatch.setattr(tempfile, "tempdir", str(bundle / "absent"))
    with Runtime.load(bundle, backend, device="cpu") as runtime:
        shutil.copyfile(other / WEIGHTS, bundle / WEIGHTS)
        assert answers(runtime) == want


def test_truncating_the_weights_does_not_kill_the_process_and_no_copy_is_left(bundle, tmp_path):
    script = """if True:
        import os, sys
        from mamba3_runtime import Runtime
        runtime = Runtime.load(sys.argv[1], "onnxruntime", device="cpu")
        want = runtime.open().feed(b"Mamba")
        os.truncate(sys.argv[2], 0)
        print((runtime.open().feed(b"Mamba") == want).all(), flush=True)
        os._exit(0)
    """
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, "-c", script, bundle, bundle / WEIGHTS]
    assert subprocess.check_output(command, env=os.environ | {"TMPDIR": str(temporary)}).strip() == b"True"
    assert not any(path.stat().st_size > 1024 for path in temporary.rglob("*") if path.is_file())


def test_the_tokenizer_is_the_one_that_was_there_at_load(bundle, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "yes": 1}, "?"))
    words.save(str(tmp_path / "tokenizer.json"))
    write_manifest(bundle, read_manifest(bundle), load_tokenizer(tmp_path / "tokenizer.json"))
    with Runtime.load(bundle, device="cpu") as runtime:
        shutil.rmtree(bundle)
        assert runtime.tokenizer.encode("yes") == [1]

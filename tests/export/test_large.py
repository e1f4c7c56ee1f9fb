"""The largest official size, with random weights."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_runtime.bundle.folder import Bundle


def write_checkpoint(folder):
    config = Mamba3Config(2048, 24, 128256, d_intermediate=4096, pad_vocab_size_multiple=16)
    torch.manual_seed(0)
    model = Mamba3LM(config, dtype=torch.bfloat16).bfloat16()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_494_723_584
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
@pytest.mark.parametrize(("quantize", "size"), [(None, 2.99e9), ("int4", 0.938e9)])
def test_the_largest_size_exports_within_20_gib(quantize, size, tmp_path):
    checkpoint, bundle = tmp_path / "checkpoint", tmp_path / "bundle"
    try:
        write_checkpoint(checkpoint)
        arguments = ["export", checkpoint, "-o", bundle, "--tokenizer", "bytes"]
        arguments += ["--quantize", quantize] if quantize else []
        with subprocess.Popen([sys.executable, "-m", "mamba3_cli", *arguments]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        print(f"peak {usage.ru_maxrss / 2**20:.1f} GiB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU")
        assert status == 0
        assert usage.ru_maxrss < 20 << 20
        sizes = {name: file.size for name, file in Bundle(bundle).manifest.files.items()}
        assert sizes.pop("weights.safetensors") == pytest.approx(size, rel=0.003)
        assert sum(sizes.values()) < 10e6
    finally:
        shutil.rmtree(tmp_path)

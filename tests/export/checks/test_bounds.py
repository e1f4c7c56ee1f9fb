"""A bound may rise for a model that amplifies rounding, but never unsaid, nor enough to hide a fault."""

import dataclasses
import json
import logging
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from mamba3_export import export, verify
from mamba3_export.checks import measures
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_runtime.backends.pytorch import language
from mamba3_runtime.bundle.manifest import EXPECTED, read_manifest, write_manifest
from tests.bundles import golden_bundle
from tests.export.checks.test_verification import command


@given(st.sampled_from(["f32", "f16", "bf16"]), st.floats(0), st.floats(0))
def test_a_raised_bound_stays_far_below_a_known_fault(dtype, rounding, fault):
    usual = measures.OUTPUT_BOUND[dtype]
    bound = measures.bound(dtype, usual, rounding, fault)
    assert bound == usual or usual < bound <= min(fault / 3, 0.05)
    assert bool(measures.raised(dtype, bound)) == (bound > usual)


def on_torch_with_the_other_a(path, monkeypatch):
    real = Mamba3Config.from_dict
    wrong = type("Config", (), {"from_dict": lambda c: dataclasses.replace(real(c), a_activation="softplus")})
    monkeypatch.setattr(language, "Mamba3Config", wrong)
    return next(v for v in verify(path) if (v.backend, v.device) == ("torch", "cpu"))


def test_a_deep_model_is_kept_says_so_and_still_shows_a_fault(tmp_path, caplog, capsys, monkeypatch):
    torch.manual_seed(0)
    model = Mamba3LM(Mamba3Config(32, 24, 64, ssm_cfg={"d_state": 16, "headdim": 16}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if "proj" in name else 1)
    with caplog.at_level(logging.WARNING, "mamba3_export"):
        path = export(model, tmp_path / "deep")
    assert "For verify and build, the f32 bound is raised from 1e-04" in caplog.text
    assert "when checking a scan, the f32 bound is raised" in caplog.text
    assert command("verify", path) == 0
    assert "bound is raised from 1e-04" in capsys.readouterr().out
    verdict = on_torch_with_the_other_a(path, monkeypatch)
    assert verdict.status == "failed" and verdict.whole > 3 * verdict.bound > 3e-4


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_loose_bound_in_a_bundle_is_not_believed(tmp_path, monkeypatch, dtype):
    path = shutil.copytree(golden_bundle("mimo", dtype), tmp_path / "bundle")
    with safe_open(path / EXPECTED, "np") as file:
        tensors = {name: tensor.copy() for name, tensor in file.get_tensors().items()}
    save_file(tensors, path / EXPECTED, {"mamba3": json.dumps({"bounds": {dtype: 0.25}})})
    write_manifest(path, read_manifest(path))
    verdict = on_torch_with_the_other_a(path, monkeypatch)
    assert (verdict.status, verdict.bound) == ("failed", measures.MAX_BOUND[dtype])

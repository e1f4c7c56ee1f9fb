"""The graphs and our builder against a real TensorRT parser and builder."""

import dataclasses
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from mamba3_export import build, export
from mamba3_model import Mamba3LM
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import ENGINE, WEIGHTS
from tests import standin
from tests.bundles import golden_bundle
from tests.model.helpers import golden
from tests.modules import quantized
from tests.support import CASES

pytestmark = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs tensorrt-rtx-cu13")
BUNDLES = [(case, {"siso": "f16", "mimo": "bf16"}.get(case, "f32")) for case in CASES]


@pytest.mark.parametrize(
    "check",
    ["nodes", "standard", "cut"],
    ids=["each plugin node reaches the creator", "model.onnx builds", "the plugin graph's other nodes build"],
)
def test_real_parser_and_builder(check, tmp_path):
    paths = [golden_bundle(*bundle) for bundle in BUNDLES]
    command = [sys.executable, Path(__file__).with_name("with_rtx.py"), check, tmp_path, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("passed ") == len(paths)


def test_the_graph_with_state_as_inputs_and_outputs_parses_and_its_other_nodes_build(tmp_path):
    script = Path(__file__).with_name("with_rtx.py")
    command = [sys.executable, script, "state_io", tmp_path, golden_bundle("mimo", "bf16")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.large
def test_bf16_weights_stay_narrow_in_a_real_engine(tmp_path):
    script = Path(__file__).with_name("with_rtx.py")
    command = [sys.executable, script, "narrow", tmp_path, golden_bundle("mimo", "bf16")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_build_gives_rtx_products_in_bf16(tmp_path, monkeypatch):
    standin.install(monkeypatch, "twin", "tensorrt_rtx")
    path = shutil.copytree(golden_bundle("mimo", "bf16"), tmp_path / "bundle")
    verdict = build(path, **standin.LIMITS, rtx=True)
    assert verdict.status == "passed" and verdict.whole > 1e-3  # float32 products give 1e-6


def engine_memory(folder, *paths):
    command = [sys.executable, Path(__file__).with_name("with_rtx.py"), "packed", folder, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def test_both_graphs_of_a_quantised_bundle_build(tmp_path):
    (found,) = engine_memory(tmp_path, golden_bundle("siso", "f32", "int4"))
    assert len(found["Weights"]) == 2


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "mode"), [("bf16", "int8"), ("f16", "int4"), ("f32", "int4")])
def test_a_real_engine_neither_stores_nor_computes_a_widened_matrix(dtype, mode, tmp_path):
    sizes = {"d_model": 1024, "n_layer": 1, "d_intermediate": 8192, "vocab_size": 16384}
    model = Mamba3LM(dataclasses.replace(golden("siso")[0].config, **sizes))
    path = export(model, tmp_path / "bundle", dtype=dtype, quantize=mode)
    found, _ = engine_memory(tmp_path, path, quantized.bundle(dtype, mode))
    print(found)
    assert max(found["Weights"]) < 1.05 * found["file"]
    assert max(found["Activation"]) < 16384 * 1024  # half of the head, or of fc1, in 16 bits


@pytest.mark.parametrize(
    ("dtype", "mode", "library"),
    [
        ("f32", "int4", "tensorrt"),
        pytest.param("bf16", "int8", "tensorrt", marks=pytest.mark.large),
        pytest.param("f32", "int4", "tensorrt_rtx", marks=pytest.mark.large),
        pytest.param("bf16", "int8", "tensorrt_rtx", marks=pytest.mark.large),
    ],
)
def test_build_repacks_only_its_own_copy_of_quantised_weights(dtype, mode, library, monkeypatch):
    standin.install(monkeypatch, "twin", library)
    path = standin.built_bundle("siso", dtype, "twin", library, mode)  # which checks the engine
    assert (path / ENGINE).exists()
    Bundle(path).check(WEIGHTS)

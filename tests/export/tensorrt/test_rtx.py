"""The graphs and our builder against a real TensorRT parser and builder."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from mamba3_export import build
from tests import standin
from tests.bundles import golden_bundle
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

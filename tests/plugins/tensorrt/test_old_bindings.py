"""TensorRT 10's bindings with this environment's NumPy. `.ci/run` installs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

FOLDERS = sorted(Path(os.environ.get("MAMBA3_TEST_BINDINGS", sys.prefix)).glob("tensorrt-10.*"))
FIELD = ROOT / "tests/data/format-v1/plugin-field.bin"
EXPORTS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins""".split()  # noqa: SIM905
RTX_ONLY = ("IRuntimeConfig", "CudaGraphStrategy", "DynamicShapes", "ICudaEngine.create_runtime_config")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_field_makes_a_plugin_and_every_call_of_ours_exists(folder, tmp_path):
    pytest.importorskip("tensorrt_lean")
    from tests.standin import trt

    source = "".join(f"void *{name}() {{ return 0; }}" for name in EXPORTS).encode()
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", tmp_path / "stub.so"], input=source, check=True)
    for name in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        (tmp_path / f"lib{name}.so.10").symlink_to("stub.so")
    classes = [c for c in vars(trt).values() if isinstance(c, type) and c.__module__ == trt.__name__]
    names = [f"{c.__name__}.{m}" for c in classes for m in getattr(c, "__members__", vars(c)) if m[0] != "_"]
    command = [sys.executable, Path(__file__).with_name("with_bindings.py"), FIELD]
    command += [name for name in names if not name.startswith(RTX_ONLY)]
    paths = os.pathsep.join([str(folder), *sys.path])
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": paths}
    result = subprocess.run(command, env=variables, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout == FIELD.read_bytes()

"""Building the library, its registration with the real lean runtime, and the C++ sample."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from mamba3_plugins.native.tensorrt import LIBRARY
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.tensorrt import program
from mamba3_plugins.tensorrt.fields import Layer
from tests.plugins.native.host import EACH_VERSION, cuda_headers, library, twin_driver
from tests.plugins.shapes import SMALL
from tests.support import ROOT
from tests.twin import Twin

each_version = pytest.mark.parametrize("headers", EACH_VERSION)
PROLOGUE = """
import ctypes, sys
import tensorrt_lean as trt
path, registry = sys.argv[1], trt.get_plugin_registry()
def found():
    return registry.get_creator("Mamba3Scan", "1", "mamba3")
"""


def lean():
    return pytest.importorskip("tensorrt_lean")


def lean_library():
    (path,) = Path(find_spec(f"{lean().__name__}_libs").origin).parent.glob("libnvinfer_lean.so.*")
    return path


def with_lean(headers, script, *arguments, **variables):
    lean()
    command = [sys.executable, "-c", f"{PROLOGUE}if True:{script}", library(headers), *arguments]
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr
    return result


def is_leans_major(headers):
    major = re.search(
        r"#define (?:TRT_MAJOR_ENTERPRISE|NV_TENSORRT_MAJOR) (\d+)",
        (headers / "NvInferVersion.h").read_text(),
    )
    return lean().__version__.startswith(f"{major[1]}.")


@each_version
def test_load_library_registers_it_again_and_again(headers):
    with_lean(
        headers,
        """
        for _ in range(2):
            assert found() is None
            handle = registry.load_library(path)
            assert handle and [field.name for field in found().field_names] == ["layer"]
            registry.deregister_library(handle)
        """,
    )


@each_version
def test_dlopen_registers_it_with_its_own_major_version_only(headers):
    script = """
        import _ctypes
        _ctypes.dlclose(ctypes.CDLL(path)._handle)
        print(found() and found().name)
        assert registry.load_library(path) and found().name == "Mamba3Scan"
    """
    assert with_lean(headers, script).stdout == ("Mamba3Scan\n" if is_leans_major(headers) else "None\n")


@each_version
def test_preloading_registers_it_before_the_host_has_loaded_tensorrt(headers, tmp_path):
    (tmp_path / lean_library().name.replace("_lean", "")).symlink_to(lean_library())
    result = with_lean(
        headers, " print(bool(found()))", LD_PRELOAD=library(headers), LD_LIBRARY_PATH=tmp_path
    )
    assert result.stdout == f"{is_leans_major(headers)}\n"


@each_version
def test_the_python_plugin_replaces_it_or_says_that_it_cannot(headers):
    script = """
        from mamba3_plugins.tensorrt import plugin
        ctypes.CDLL(path)
        plugin.register(trt), plugin.register(trt)
        assert not registry.load_library(path) and isinstance(found(), plugin.creator_class(trt))
        assert registry.deregister_creator(found()) and registry.load_library(path)
        try:
            plugin.register(trt)
        except RuntimeError as error:
            print(error)
    """
    assert "call deregister_library first" in with_lean(headers, script).stdout


@each_version
def test_the_real_registry_makes_a_plugin_or_reports_why_not(headers, tmp_path):
    layer = Layer(SMALL, "f32", None)
    (tmp_path / "code").write_bytes(program.encode(layer, Route("mma", SMALL, "f32"), Twin()))
    script = """
        from mamba3_plugins.tensorrt import plugin
        assert registry.load_library(path)
        whole = {"layer": sys.argv[2].encode(), "code": open(sys.argv[3], "rb").read()}
        for stored in (whole, whole | {"code": whole["code"][:-1]}, {}):
            fields, storage = plugin._fields(trt, **stored)
            made = found().create_plugin("node", fields, trt.TensorRTPhase.RUNTIME)
            print(made and made.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name)
    """
    result = with_lean(
        headers, script, layer.encode(), tmp_path / "code", LD_LIBRARY_PATH=twin_driver().parent
    )
    assert result.stdout.split() == ["Mamba3Scan", "None", "None"]
    assert re.search("Mamba3Scan: .*checksum.*\n.*Mamba3Scan: .*no compiled kernels", result.stderr)


@each_version
def test_the_sample_builds_and_loads_the_library(headers, tmp_path):
    options = {
        "TENSORRT_INCLUDE_DIR": headers,
        "TENSORRT_LIBRARY": lean_library(),
        "CUDA_INCLUDE_DIR": cuda_headers(),
        "CUDA_LIBRARY": next(cuda_headers().parent.glob("lib*/libcudart.so.*")),
        "CMAKE_CXX_FLAGS": "-Wall -Wextra -Werror",
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-S", ROOT / "samples/tensorrt-cpp", "-B", tmp_path, *defines], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    if is_leans_major(headers):
        for plugin, message in ((library(headers), "read the engine"), ("missing.so", "load the plugin")):
            result = subprocess.run(
                [tmp_path / "stream", plugin, "none", "9", "5"], capture_output=True, text=True
            )
            assert result.returncode == 1 and f"error: could not {message}" in result.stderr


@each_version
def test_the_command_replaces_the_library_with_a_new_file_that_needs_no_nvidia_library(
    headers, tmp_path, mamba3
):
    (tmp_path / "my libs").mkdir()
    (path := tmp_path / "my libs" / LIBRARY).write_text("in use")
    with path.open() as earlier:
        code, out, _ = mamba3(
            "native", "tensorrt", "-o", path.parent, "--tensorrt", headers, "--cuda", cuda_headers().parent
        )
        assert (code, out, earlier.read()) == (0, f"{path}\n", "in use")
    assert not re.search("NEEDED.*lib(nv|cuda)", subprocess.check_output(["readelf", "-d", path], text=True))


def test_the_command_names_what_is_missing(tmp_path, mamba3, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: "cmake")
    code, _, err = mamba3("native", "tensorrt", "-o", tmp_path / "out", "--tensorrt", tmp_path)
    assert code == 1 and f"NvInferRuntime.h is neither in {tmp_path}" in err
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert "pip install cmake" in mamba3("native", "tensorrt", "-o", tmp_path / "out")[2]
    assert not os.listdir(tmp_path)

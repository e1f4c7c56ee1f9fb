"""Which NVRTC is loaded."""

import subprocess

import pytest

bindings = pytest.importorskip("cuda.bindings.driver")
from mamba3_plugins.cuda import compiler  # noqa: E402
from mamba3_plugins.cuda.launch import Kernel  # noqa: E402
from mamba3_plugins.tensorrt import library  # noqa: E402


@pytest.mark.parametrize(("driver", "is_twelve"), [(12060, True), (13000, False)])
def test_the_nvrtc_that_suits_the_driver_is_used_even_if_another_is_loaded(
    tmp_path, monkeypatch, driver, is_twelve
):
    newest = compiler.version()
    (record := tmp_path / "nvidia_cuda_nvrtc_cu12-12.99.dist-info").mkdir()
    (record / "METADATA").write_text("Name: nvidia-cuda-nvrtc-cu12\nVersion: 12.99\n")
    (record / "RECORD").write_text("libnvrtc.so.12,,\n")
    source = b"int nvrtcVersion(int *major, int *minor) { *major = 12, *minor = 99; return 0; }"
    subprocess.run(
        ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libnvrtc.so.12"], input=source, check=True
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (0, driver))
    monkeypatch.setattr(compiler, "_nvrtc", compiler._nvrtc.__wrapped__)
    assert compiler.version() == ("12.99" if is_twelve else newest)


def test_a_compile_error_carries_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile swiglu for sm_7 .*gpu-architecture"):
        compiler.compile_kernel(Kernel.of("dense/swiglu", 32), 7)


def test_a_tensorrt_for_cuda_13_on_a_cuda_12_driver_names_the_fix(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(bindings, "cuDriverGetVersion", lambda: (0, 12060))
    with pytest.raises(ImportError, match=r"needs a CUDA 13 driver.*\[tensorrt-rtx-cu12\]"):
        library.load(library.RTX)

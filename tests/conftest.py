import contextlib
import os

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def mamba3(capsys):
    """Runs a command in this process, and gives its exit code, stdout and stderr."""
    from mamba3_cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def sharing_the_gpu(request, tmp_path_factory):
    """Parallel workers give back what torch has cached, and take turns at the tests that need tens of GiB."""
    lock = FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock")
    with lock if request.node.get_closest_marker("huge") else contextlib.nullcontext():
        yield
        if request.node.get_closest_marker("gpu"):
            import torch

            torch.cuda.empty_cache()


def pytest_collection_modifyitems(config, items):
    import torch

    from mamba3_plugins.tensorrt import library
    from mamba3_runtime.backends import unavailable

    for item in items:
        if item.get_closest_marker("cuda_provider") and (reason := unavailable("onnxruntime", "cuda")):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))
        for marker, name in (("tensorrt", library.FULL), ("rtx", library.RTX)):
            if item.get_closest_marker(marker):
                if name not in library.installed():
                    item.add_marker(pytest.mark.skip(reason=f"{library.TITLES[name]} is not installed"))
                elif reason := unavailable("tensorrt", "cuda"):
                    item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("rtx") and "rtx" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="run with -m rtx"))
        if item.get_closest_marker("large") and "large" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="run with -m large"))

import pytest

from mamba3_model.ops import gpu
from mamba3_plugins.dense import qualify
from tests.finetune.helpers import TEXT, small_model
from tests.twin import Twin


@pytest.fixture
def use_kernels(monkeypatch):
    """Call it to run our kernels from then on: on a GPU, or for CPU tensors on the host twin."""
    twin = Twin()

    def use(place):
        if place == "twin":
            monkeypatch.setattr(gpu, "device_of", lambda tensor: twin)
            monkeypatch.setattr(qualify, "QUALIFIED", {twin.identity})
        return "cuda" if place == "gpu" else "cpu"

    return use


@pytest.fixture(params=["twin", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request, use_kernels):
    """Call it to switch from the host's code to the kernels. Returns the device for their tensors."""
    return lambda: use_kernels(request.param)


@pytest.fixture(params=["cpu", "twin", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request, use_kernels):
    return use_kernels(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    small_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(TEXT[:3000])
    return path

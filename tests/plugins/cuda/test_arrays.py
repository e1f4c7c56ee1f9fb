"""Other libraries' DLPack capsules. Host tensors pass for device ones on the stand-in."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mamba3_plugins.cuda.arrays import View, empty_arrays
from mamba3_plugins.cuda.queues import Queue
from tests import standin


@pytest.fixture
def cuda(monkeypatch):
    return standin.install(monkeypatch, "twin")


def producer(tensor):
    """It takes no `max_version`, like those from before DLPack 1.0."""
    return SimpleNamespace(__dlpack__=lambda stream: tensor.__dlpack__(), __dlpack_device__=lambda: (2, 0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float16, torch.float64, torch.bool])
def test_any_layout_of_numpys_types_is_read(cuda, dtype):
    whole, queue = (torch.arange(24) % 5).to(dtype).view(4, 6), Queue()
    for tensor in (whole, whole.T, whole[1:, 1::2], whole[2, 3], whole[:0], whole[0].expand(3, 6)):
        got = View.of(producer(tensor), queue).download(queue)
        assert got.dtype == tensor.numpy().dtype and np.array_equal(got, tensor.numpy())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_other_types_are_refused(cuda, dtype):
    with pytest.raises(ValueError, match="NumPy's types"):
        View.of(producer(torch.zeros(2, dtype=dtype)), Queue())


@pytest.mark.gpu
@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_names_the_gpu_and_keeps_its_array_alive(max_version):
    queue = Queue()
    full, empty = empty_arrays(queue, [(2, 32), (0, 32)], np.float32)
    queue.upload(full.address, values := np.arange(64, dtype=np.float32).reshape(2, 32))
    queue.synchronize()
    unused, release = full.__dlpack__(max_version=max_version), full._memory.release
    tensors = torch.from_dlpack(full), torch.from_dlpack(empty)
    del full, empty
    gc.collect()
    assert all(tensor.is_cuda for tensor in tensors) and tensors[1].shape == (0, 32)
    assert np.array_equal(tensors[0].cpu(), values)
    del tensors
    assert release.alive
    del unused
    assert not release.alive

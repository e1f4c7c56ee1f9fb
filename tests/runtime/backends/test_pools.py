"""Pools, snapshots and the manifest take whatever state the layers declare."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch

from mamba3_model.inference.state_pool import StatePool
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.state import StateSpec
from mamba3_runtime.backends.ort import StackPool
from mamba3_runtime.backends.ort_cpu import HostPool
from mamba3_runtime.backends.trt.pool import DevicePool
from mamba3_runtime.bundle import snapshot
from mamba3_runtime.bundle.manifest import LayerSpec, read_manifest, write_manifest
from tests.kernels import bench  # noqa: F401
from tests.runtime.targets import TEXT_BUNDLE
from tests.standin import cuda as driver

RELEASED = read_manifest(TEXT_BUNDLE)
MIXER = RELEASED.layers[0]
HISTORY = LayerSpec("conv", None, 2, (StateSpec("history", (3, 5)),))
CELL = LayerSpec("lstm", None, 1, (StateSpec("h", (7,)), StateSpec("c", (7,))))
MANIFEST = dataclasses.replace(
    RELEASED, layers=(HISTORY, MIXER, CELL, dataclasses.replace(MIXER, rows=2), MIXER)
)


def layouts(ring_dtype):
    return [layer.layout(ring_dtype) for layer in MANIFEST.layers]


def random_state(seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in MANIFEST.state.values()]


def same(got, want):
    return all(np.array_equal(a, b) for a, b in zip(got, want, strict=True))


def check_slots_are_independent(pool):
    first, second = random_state(0), random_state(1)
    pool.write(0, first)
    pool.write(1, second)
    pool.copy(0, 2)
    held = pool.read(0)
    pool.clear(0)
    assert same(pool.read(0), map(np.zeros_like, first))
    assert same(pool.read(1), second) and same(pool.read(2), first) and same(held, first)


@pytest.mark.parametrize("ring_dtype", [None, "f32"])
def test_a_pool_in_torch(bench, ring_dtype):  # noqa: F811
    check_slots_are_independent(StatePool(layouts(ring_dtype), 3, torch.empty(0, device=bench.torch_device)))


@pytest.mark.parametrize("ring_dtype", [None, "f32"])
def test_a_pool_in_device_memory(ring_dtype, monkeypatch):
    driver.install(monkeypatch)
    with entered((queue := Queue()).context):
        pool = DevicePool(layouts(ring_dtype), 3, queue, list(MANIFEST.state), 2)
        check_slots_are_independent(pool)
        assert {"state.0.history", "next_state.2.c"} <= pool.addresses.keys()
        assert ("pools" in pool.addresses) == ("state.1.ssm" not in pool.addresses) == bool(ring_dtype)
        pool.close()


@pytest.mark.parametrize("pool", [StackPool, HostPool])
def test_a_pool_for_onnxruntime(pool):
    check_slots_are_independent(pool(layouts(None), 3))


def test_the_manifest_and_snapshots_keep_any_layers_state(tmp_path):
    folder = shutil.copytree(TEXT_BUNDLE, tmp_path / "bundle")
    written = write_manifest(folder, MANIFEST)
    assert read_manifest(folder) == written and written.fingerprint != RELEASED.fingerprint
    assert written.state["state.0.history"] == (2, 3, 5)
    state, length, *_ = snapshot.decode(written, data := snapshot.encode(written, random_state(0), 9))
    assert same(state, random_state(0)) and length == 9 and len(data) == written.state_bytes + 68


def test_state_that_could_not_be_stored_is_refused():
    with pytest.raises(ValueError, match="'count' is i64"):
        StateSpec("count", (1,), "i64")
    with pytest.raises(ValueError, match="a shape or a list of state"):
        LayerSpec("empty", None)

"""A GPU's kernels belong to its own context, as when a module is on cuda:1 and cuda:0 is current."""

import numpy as np
import pytest

from mamba3_plugins.cuda import driver, trial
from mamba3_plugins.cuda.launch import Target
from mamba3_plugins.pools import copy_bytes

DATA = np.arange(64, dtype=np.uint8).tobytes()


def load_and_try(device):
    device.load(*(plan := copy_bytes(len(DATA))).kernels)
    return trial.run(device, plan, {"source": DATA, "target": bytes(len(DATA))}, ["target"])["target"]


def test_loading_and_the_first_use_check_enter_the_devices_context(monkeypatch):
    bindings = pytest.importorskip("cuda.bindings.driver")
    stack, contexts = [1], {}

    def call(function, *args):
        if function == "cuCtxPushCurrent":
            stack.append(*args)
        elif function == "cuCtxPopCurrent":
            stack.pop()
        elif not function.startswith("cuCtx"):
            contexts.setdefault(function, set()).add(stack[-1])
        return stack[-1]

    stubs = {"call": call, "api": lambda: bindings, "inspect": lambda _: ("GPU", Target(90, 8)), "_gpus": {}}
    for name, stub in stubs.items():
        monkeypatch.setattr(driver, name, stub)
    device, stack[0] = driver.current(), 2
    load_and_try(device)
    assert {"cuModuleLoadData", "cuMemAlloc", "cuLaunchKernelEx", "cuMemFree"} <= contexts.keys()
    assert set().union(*contexts.values()) == {1} and stack == [2]


@pytest.mark.gpu
def test_kernels_that_were_loaded_from_another_context_run_in_their_own(request):
    first = driver.current()
    parameters = [None] if driver.api().CUDA_VERSION >= 13000 else []
    context = int(driver.call("cuCtxCreate", *parameters, 0, driver.call("cuDeviceGet", 0)))
    request.addfinalizer(lambda: driver.call("cuCtxDestroy", context))
    second = driver.current()
    driver.call("cuCtxPopCurrent")
    assert load_and_try(second) == DATA and driver.current() is first is not second
    with driver.entered(context):
        assert load_and_try(second) == DATA

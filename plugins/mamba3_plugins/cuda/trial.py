"""Running a launch list on arrays from the host, which is what the first-use checks do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

import numpy as np

from mamba3_plugins.cuda.launch import Device, Plan


def run(
    device: Device, plan: Plan, inputs: Mapping[str, bytes], outputs: Iterable[str], **values: float
) -> dict[str, bytes]:
    """The bytes of `outputs`, which are among `inputs`, after the launches. It allocates and waits."""
    with device.entered(), contextlib.ExitStack() as stack:

        def allocate(size: int) -> int:
            stack.callback(device.free, address := device.allocate(size))
            return address

        addresses = {name: allocate(len(data)) for name, data in inputs.items()}
        for name, data in inputs.items():
            device.write(addresses[name], data)
        plan.run(device, 0, allocate(plan.workspace_bytes), **values, **addresses)
        return {name: device.read(addresses[name], len(inputs[name])) for name in outputs}


def encode(values: np.ndarray, dtype: str) -> bytes:
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(np.float16 if dtype == "f16" else np.float32).tobytes()


def decode(data: bytes, dtype: str) -> np.ndarray:
    if dtype == "bf16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return np.frombuffer(data, np.float16 if dtype == "f16" else np.float32).astype(np.float64)

"""Collecting a live module's outputs in one buffer, on the host or on the device."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mamba3_model.ops import gpu
from mamba3_plugins.cuda.launch import aligned
from mamba3_plugins.pools import find_non_finite
from mamba3_runtime.backends.base import DeviceOutputs
from mamba3_runtime.backends.pytorch.graphs import copy
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import Manifest


class Outputs:
    """Room for the outputs of one size of call. They stay on the device if `on_device`.

    With `pinned`, whatever the host needs is written straight to its memory, so a CUDA graph can do that too.
    """

    def __init__(
        self, manifest: Manifest, size: Size, device: torch.device, on_device: bool, pinned: bool
    ) -> None:
        def zeros(count: int, dtype: torch.dtype, for_host: bool) -> Tensor:
            mapped = pinned and for_host
            return torch.zeros(count, dtype=dtype, device="cpu" if mapped else device, pin_memory=mapped)

        self._shapes = {spec: spec.batched(size.rows, size.time) for spec in manifest.outputs}
        self._spans, end = {}, 0
        for spec, shape in self._shapes.items():
            length = np.dtype(spec.dtype).itemsize * math.prod(shape)
            self._spans[spec], end = slice(end, end + length), end + aligned(length)
        self._rows, self._data = size.rows, zeros(end, torch.uint8, not on_device)
        self._found = zeros(size.rows, torch.int32, True) if on_device else None
        self._arrays = None if self._data.is_cuda else self._view(self._data.numpy())

    def store(self, outputs: dict[str, Tensor]) -> Tensor:
        """Queue the copies of the module's outputs, and return the buffer."""
        for spec, wanted in self._shapes.items():
            if (x := outputs[spec.name].detach()).shape != wanted:
                raise RuntimeError(f"output {spec.name!r} has shape {tuple(x.shape)}, not {wanted}")
            if not x.numel():
                continue
            flat = x.to(getattr(torch, spec.dtype)).reshape(-1)
            flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
            flat = gpu.readable(flat.resolve_neg())
            copy(self._data[self._spans[spec]], flat.view(torch.uint8))
            if self._found is not None and flat.is_floating_point() and (device := gpu.device_of(flat)):
                plan = find_non_finite(spec.dtype, self._rows, len(flat) // self._rows)
                device.load(*plan.kernels)
                gpu.run(device, plan, values=flat, found=self._found.data_ptr())
        return self._data

    def on_host(self, rows: int, wait: Callable[[], None]) -> dict[str, np.ndarray]:
        """The first `rows` rows. `wait` waits for the device."""
        arrays = self._arrays or self._view(self._data.cpu().numpy())
        if rows < self._rows:
            arrays = {name: array[:rows] for name, array in arrays.items()}
        wait()
        return arrays

    def on_device(self, rows: int, wait: Callable[[], None]) -> DeviceOutputs:
        assert self._found is not None
        address, found = self._data.data_ptr(), self._found.cpu().numpy()
        places = {
            spec.name: (address + span.start, (span.stop - span.start) // self._rows)
            for spec, span in self._spans.items()
        }
        wait()
        return DeviceOutputs(places, found[:rows, None] == 0, self)

    def clear_findings(self) -> None:
        """Call before each replay, while the device is idle."""
        if self._found is not None:
            self._found.numpy().fill(0)

    def _view(self, data: np.ndarray) -> dict[str, np.ndarray]:
        return {
            spec.name: np.ndarray(shape, spec.dtype, data, self._spans[spec].start)
            for spec, shape in self._shapes.items()
        }

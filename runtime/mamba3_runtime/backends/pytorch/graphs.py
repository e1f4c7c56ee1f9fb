"""Replaying small calls as CUDA graphs: their staging buffers, and the cache of graphs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mamba3_model.ops import gpu
from mamba3_plugins.cuda.queues import no_collection
from mamba3_plugins.pools import copy_bytes
from mamba3_runtime.backends.staging import Stage
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import Manifest

MAX_RECORDINGS = 128
MAX_RECORDED_BYTES = 1 << 30  # of outputs; all other memory is shared
_KERNEL_COPY_BYTES = 1 << 20  # a copy engine moves more than this faster than a kernel does

Buffers = tuple[Tensor, Tensor]  # of bytes, on the host and on the device


def copy(target: Tensor, source: Tensor) -> None:
    """Queue a copy of contiguous, aligned bytes. One side may be pinned host memory."""
    gpu_side, other = (target, source) if target.is_cuda else (source, target)
    device = gpu.device_of(gpu_side)
    if device is None or source.nbytes > _KERNEL_COPY_BYTES:
        target.copy_(source, non_blocking=True)
        return
    device.load(*(plan := copy_bytes(source.nbytes)).kernels)
    if other is source:
        gpu.run(device, plan, source=source.data_ptr(), target=target)
    else:
        gpu.run(device, plan, source=source, target=target.data_ptr())


def staging_buffers(device: torch.device, pinned: bool, size: int) -> Buffers:
    host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return host, torch.empty(size, dtype=torch.uint8, device=device)


class TensorStage(Stage):
    """A stage with a copy on the device. `buffers(size)` gives the memory, which stages may share."""

    def __init__(
        self, manifest: Manifest, size: Size, idle_slot: int, buffers: Callable[[int], Buffers]
    ) -> None:
        self._buffers = buffers
        self.uploaded_rows: object = None  # the `rows` that the device has, if its user keeps track
        super().__init__(manifest, size, idle_slot)
        self.tensors = {
            name: self._target[self.offsets[name] :][: x.nbytes]
            .view(getattr(torch, x.dtype.name))
            .view(x.shape)
            for name, x in self.arrays.items()
        }

    def _allocate(self, size: int) -> np.ndarray:
        self._source, self._target = (buffer[:size] for buffer in self._buffers(size))
        self._is_mapped = not self._target.is_cuda or self._source.is_pinned()
        self.address = self._target.data_ptr()
        return self._source.numpy()

    def upload(self) -> dict[str, Tensor]:
        """Start the copy to the device, and return the arguments there."""
        if self._is_mapped:
            copy(self._target, self._source)
        else:
            self._target.copy_(self._source, non_blocking=True)
        return self.tensors


class Recording(NamedTuple):
    stage: TensorStage
    replay: Callable[[], object]
    output: Tensor  # valid until the next replay of any recording
    views: Any = None  # of the output, for its reader
    held: Any = None  # tensors that the graph reads, and that nothing else may keep alive


class Recordings(OrderedDict[Hashable, Recording]):
    """The most recently used CUDA graphs. They share a memory pool, as each output is read at once.

    On a CPU a replay calls the function again, which keeps one code path for both devices.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive

    def record(
        self, key: Hashable, stage: TensorStage, function: Callable[[], Tensor], views: Any = None
    ) -> None:
        """`function` runs once to warm up, so `stage` must hold a batch that touches no state."""
        if self._stream is None:
            output = function()
            self[key] = Recording(stage, lambda: output.copy_(function()), output, views)
        else:
            self[key] = Recording(stage, *self._capture(self._stream, function), views)
        while len(self) > 1 and (
            len(self) > MAX_RECORDINGS or sum(x.output.nbytes for x in self.values()) > MAX_RECORDED_BYTES
        ):
            self.popitem(last=False)

    def _capture(self, stream: torch.cuda.Stream, function: Callable[[], Tensor]) -> tuple[Callable, Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._newest is None else self._newest.pool()
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream), no_collection():
            function()  # cuBLAS sets itself up for a stream and thread on first use, which can't be captured
            stream.synchronize()
            # Not torch.cuda.graph, which stalls the whole device and empties the allocator's cache.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._newest = graph
        return graph.replay, output

"""Replaying small calls as CUDA graphs: the padded sizes, their staging buffers, and the cache of graphs."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mamba3_plugins.cuda.queues import no_collection
from mamba3_runtime.backends.staging import Stage
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import Manifest

MAX_RECORDINGS = 96
MAX_RECORDED_BYTES = 1 << 30  # of outputs; all other memory is shared
# Calls up to this size are bound by kernel launches, so they are padded to a bucket and replayed.
BUCKET_TIME = 64
BUCKET_TOKENS = 1024

Buffers = tuple[Tensor, Tensor]  # of bytes, on the host and on the device


@functools.lru_cache(maxsize=4096)
def bucket(size: Size) -> Size | None:
    """The padded size that a small call shares with others, or None for a call not worth replaying."""
    step = max(8, _power_of_two(size.rows) // 8)
    rows = _power_of_two(size.rows) if size.rows <= 8 else -(-size.rows // step) * step
    time = _power_of_two(size.time)
    if time > BUCKET_TIME or rows * time > BUCKET_TOKENS or size.positions > time:
        return None
    return Size(rows, time, 1 if size.positions == 1 else time)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def staging_buffers(device: torch.device, pinned: bool, size: int) -> Buffers:
    host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return host, torch.empty(size, dtype=torch.uint8, device=device)


class TensorStage(Stage):
    """A stage with a copy on the device. `buffers(size)` gives the memory, which stages may share."""

    def __init__(
        self, manifest: Manifest, size: Size, idle_slot: int, buffers: Callable[[int], Buffers]
    ) -> None:
        self._buffers = buffers
        super().__init__(manifest, size, idle_slot)
        self.tensors = {
            name: self._target[self.offsets[name] :][: x.nbytes]
            .view(getattr(torch, x.dtype.name))
            .view(x.shape)
            for name, x in self.arrays.items()
        }

    def _allocate(self, size: int) -> np.ndarray:
        self._source, self._target = (buffer[:size] for buffer in self._buffers(size))
        return self._source.numpy()

    def upload(self) -> dict[str, Tensor]:
        """Start the copy to the device, and return the arguments there."""
        self._target.copy_(self._source, non_blocking=True)
        return self.tensors


class Recording(NamedTuple):
    stage: TensorStage
    replay: Callable[[], object]
    output: Tensor  # valid until the next replay of any recording


class Recordings(OrderedDict[Hashable, Recording]):
    """The most recently used CUDA graphs. They share a memory pool, as each output is read at once.

    On a CPU a replay calls the function again, which keeps one code path for both devices.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive

    def record(self, key: Hashable, stage: TensorStage, function: Callable[[], Tensor]) -> None:
        """`function` runs once to warm up, so `stage` must hold a batch that touches no state."""
        if self._stream is None:
            output = function()
            self[key] = Recording(stage, lambda: output.copy_(function()), output)
        else:
            self[key] = Recording(stage, *self._capture(self._stream, function))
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

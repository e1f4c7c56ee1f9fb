"""Recording a function of fixed buffers once, to replay it cheaply."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from mamba3_plugins.cuda.queues import no_collection


class Recording(NamedTuple):
    replay: Callable[[], object]
    output: torch.Tensor  # valid until the next replay of any recording


class Recorder:
    """On a CPU there is nothing to gain, but the same motions keep one path for both devices."""

    def record(self, function: Callable[[], torch.Tensor]) -> Recording:
        output = function()
        return Recording(lambda: output.copy_(function()), output)


class GraphRecorder(Recorder):
    """CUDA graphs in one memory pool, which is safe since each output is read before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def record(self, function: Callable[[], torch.Tensor]) -> Recording:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._newest is None else self._newest.pool()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream), no_collection():
            function()  # cuBLAS sets itself up for a stream and thread on first use, which can't be captured
            self._stream.synchronize()
            # Not torch.cuda.graph, which stalls the whole device and empties the allocator's cache.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._newest = graph
        return Recording(graph.replay, output)

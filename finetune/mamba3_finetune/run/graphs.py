"""Replaying a function of tensors as CUDA graphs, one for each set of shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mamba3_finetune.device import map_tensors, tensors_in
from mamba3_finetune.run import ranks
from mamba3_plugins.cuda.queues import no_collection

MAX_GRAPHS = 32  # further shapes run without a graph


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and ranks.count() == 1


class Graphed:
    """Runs `work(inputs)` once a call: eagerly for shapes that are new, and as a graph when they recur.

    `work` must leave its results in tensors that outlive it. If `optional`, a lack of memory for a graph is
    not an error, and the work stays eager.
    """

    def __init__(self, work: Callable[[Any], None], device: torch.device, optional: bool = False) -> None:
        self.work, self.device, self.optional, self.limit = work, device, optional, MAX_GRAPHS
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()  # so that what is cached from here on measures the work
        self.seen: set[str] = set()
        self.graphs: dict[str, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, inputs: Any) -> None:
        key = repr(map_tensors(lambda x: (x.shape, x.dtype), inputs))
        with torch.cuda.device(self.device):
            if key not in self.graphs and len(self.graphs) < self.limit:
                if key in self.seen and (not self.optional or self._has_memory()):
                    self._capture(key, map_tensors(torch.clone, inputs))
                self.seen.add(key)
            if key in self.graphs:
                graph, static_inputs = self.graphs[key]
                for target, source in zip(static_inputs, tensors_in(inputs), strict=True):
                    target.copy_(source)
                graph.replay()
                return
            # On the capturing stream, so that it also compiles kernels and gives cuBLAS its workspace there.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.work(inputs)
            torch.cuda.current_stream().wait_stream(self.stream)

    def _has_memory(self) -> bool:
        """Graphs keep their activations' memory, so an eager run of another shape needs as much again."""
        return torch.cuda.mem_get_info()[0] > torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def _capture(self, key: str, inputs: Any) -> None:
        graph, static_inputs = torch.cuda.CUDAGraph(), tensors_in(inputs)
        try:  # "thread_local" lets other threads go on using the GPU
            with no_collection(), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                self.work(inputs)
            self.graphs[key] = graph, static_inputs
        except torch.OutOfMemoryError:  # a capture runs nothing, so the work can start again
            if not self.optional:
                raise
            torch.cuda.synchronize()
            self.graphs, self.limit = {}, 0

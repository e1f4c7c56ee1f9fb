"""Replaying a function of tensors as CUDA graphs, one for each set of shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from mamba3_plugins.cuda.queues import no_collection

MAX_GRAPHS = 16  # further shapes run without a graph


def to_device(inputs: Any, device: torch.device, copy: bool = False) -> Any:
    """Tensors within tuples, lists and dicts, moved."""
    return tree_map_only(Tensor, lambda x: x.to(device, copy=copy), inputs)


class Graphed:
    """`work(inputs)` must leave its results in tensors that outlive it. Each call does the work just once."""

    def __init__(self, work: Callable[[Any], None], device: torch.device) -> None:
        self.work, self.device = work, device
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.seen: set[str] = set()
        self.graphs: dict[str, tuple[torch.cuda.CUDAGraph, list[Any]]] = {}

    def __call__(self, inputs: Any) -> None:
        leaves, layout = tree_flatten(inputs)
        key = repr([layout, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)])
        with torch.cuda.device(self.device):
            if key in self.seen and key not in self.graphs and len(self.graphs) < MAX_GRAPHS:
                graph, held = torch.cuda.CUDAGraph(), to_device(inputs, self.device, copy=True)
                with no_collection(), torch.cuda.graph(graph, self.pool, self.stream):
                    self.work(held)
                self.graphs[key] = graph, tree_flatten(held)[0]
            if key not in self.graphs:
                self._warm_up(inputs)
                if len(self.graphs) < MAX_GRAPHS:
                    self.seen.add(key)
                return
            graph, held = self.graphs[key]
            for target, source in zip(held, leaves, strict=True):
                if isinstance(target, Tensor):
                    target.copy_(source)
            graph.replay()

    def _warm_up(self, inputs: Any) -> None:
        """A real step on the capturing stream, which compiles kernels and gives cuBLAS its workspace."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.work(to_device(inputs, self.device))
        torch.cuda.current_stream().wait_stream(self.stream)

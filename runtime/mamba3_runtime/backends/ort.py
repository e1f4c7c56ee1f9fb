"""The `onnxruntime` back end.

State tensors are never written: a run's outputs become the new state. So forks and fresh streams share
memory safely, and state is copied only when a batch of several streams changes its members.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from mamba3_runtime.backends.base import Backend, Batch
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, LANGUAGE_MODEL, STEP_GRAPH, WEIGHTS
from mamba3_runtime.errors import BundleError

# Each session holds its own copy of the weights. For one stream of a large model, reading them is most of a
# step's time, so a session for the step graph would double the memory and the loading to save about a tenth.
LARGE_WEIGHTS_BYTES = 256 << 20


class Stack(NamedTuple):
    """The state tensors of one stream or more, joined along the first axis."""

    tensors: list[Any]
    streams: int


Place = tuple[Stack, int]


class OrtBackend(Backend):
    name = "onnxruntime"

    def __init__(self, bundle: Bundle, device: str, slots: int) -> None:
        super().__init__(bundle.manifest, device, slots)
        self._shapes = self.manifest.state
        self._outputs = [output.name for output in self.manifest.outputs]
        self._next_state = [f"next_{name}" for name in self._shapes]
        self._weights = bundle.map(WEIGHTS)  # the sessions point into it
        self._scan = self._open(bundle, GRAPH)
        files = self.manifest.files
        weight_bound = device == "cpu" and slots == 1 and files[WEIGHTS].size >= LARGE_WEIGHTS_BYTES
        skip_step = weight_bound or STEP_GRAPH not in files
        self._step = self._scan if skip_step else self._open(bundle, STEP_GRAPH)
        if isinstance(self._weights, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._weights.madvise(mmap.MADV_DONTNEED)  # most were repacked; the rest are paged in when read
        self._zero = self._upload([np.zeros(shape, np.float32) for shape in self._shapes.values()])
        self._places: list[Place] = [(self._zero, 0)] * slots
        self._stacked: set[int] = set()  # the slots that may lie in a stack of several

    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        feeds = batch.inputs | {"lengths": np.array(batch.lengths, np.int32)}
        if self.manifest.kind == LANGUAGE_MODEL:
            feeds["positions"] = batch.positions
        session = self._step if batch.inputs[self.manifest.timed_input].shape[1] == 1 else self._scan
        state = self._join([self._places[slot] for slot in batch.slots])
        outputs, tensors = self._execute(session, feeds, state.tensors)
        if state.streams > 1:
            for slot in self._stacked.difference(batch.slots):  # or one idle stream would keep a whole stack
                self._places[slot] = (self._join([self._places[slot]]), 0)
            self._stacked = set(batch.slots)
        state = Stack(tensors, state.streams)
        for index, slot in enumerate(batch.slots):
            self._places[slot] = (state, index)
        return dict(zip(self._outputs, outputs, strict=True))

    def clear(self, slot: int) -> None:
        self._places[slot] = (self._zero, 0)

    def copy(self, source: int, target: int) -> None:
        self._places[target] = (self._join([self._places[source]]), 0)

    def read(self, slot: int) -> list[np.ndarray]:
        return self._download(self._join([self._places[slot]]))

    def write(self, slot: int, state: Sequence[np.ndarray]) -> None:
        self._places[slot] = (self._upload(state), 0)

    def close(self) -> None:
        del self._scan, self._step, self._places, self._zero, self._weights

    def _join(self, places: list[Place]) -> Stack:
        first = places[0][0]
        if first.streams == len(places) and all(s is first and at == i for i, (s, at) in enumerate(places)):
            return first
        return Stack(self._gather(places), len(places))

    def _open(self, bundle: Bundle, name: str) -> Any:
        graph = bundle.read(name)
        try:
            return open_session(graph, ["CPUExecutionProvider"], self._weights, name == STEP_GRAPH)
        except Exception as error:  # its errors share no narrower base class
            version = onnxruntime.__version__
            raise BundleError(f"ONNX Runtime {version} can't load {bundle.path / name}: {error}") from None

    def _execute(self, session: Any, feeds: dict[str, np.ndarray], state: list[Any]) -> tuple[list, list]:
        feeds = feeds | dict(zip(self._shapes, state, strict=True))
        results = session.run(self._outputs + self._next_state, feeds)
        return results[: len(self._outputs)], results[len(self._outputs) :]

    def _gather(self, places: list[Place]) -> list[Any]:
        return [
            np.concatenate([stack.tensors[part][at * rows : (at + 1) * rows] for stack, at in places])
            for part, (rows, *_) in enumerate(self._shapes.values())
        ]

    def _upload(self, state: Sequence[np.ndarray]) -> Stack:
        return Stack([np.array(tensor, np.float32) for tensor in state], 1)

    def _download(self, stack: Stack) -> list[np.ndarray]:
        return stack.tensors


def open_session(
    graph: Path | bytes, providers: list[Any], weights: Any = None, few_shapes: bool = False
) -> Any:
    """A graph that is given as bytes reads `weights`, the weights file's content, which must outlive it."""
    options = onnxruntime.SessionOptions()
    if weights is not None:
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [weights], [len(weights)])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    options.log_severity_level = 3
    options.enable_mem_pattern = few_shapes  # it keeps a plan for every shape that it has seen
    options.use_deterministic_compute = True
    # Each session has its own threads, and those that spin after a run would take the other session's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        options.intra_op_num_threads = int(threads)
    return onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=0)

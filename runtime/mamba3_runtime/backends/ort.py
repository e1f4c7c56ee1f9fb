"""The `onnxruntime` back end, on the graphs of standard operators.

State tensors are never written: a run's outputs become the new state. So forks and fresh streams share
memory safely, and state is copied only when a batch of several streams changes its members.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import onnxruntime

from mamba3_files.adapters import Base, Factors
from mamba3_plugins.native.cpu.proto import BFLOAT16, FLOAT, FLOAT16, N_BITS, UINT8
from mamba3_plugins.pools import Layout, Pool
from mamba3_plugins.quantized import CODES
from mamba3_runtime.backends.base import Backend, Batch
from mamba3_runtime.backends.ort_adapters import EMBEDDING, AdaptedSession, describe
from mamba3_runtime.backends.ort_quantized import in_nibbles
from mamba3_runtime.bundle.folder import Bundle, view_tensors
from mamba3_runtime.bundle.manifest import GRAPH, LANGUAGE_MODEL, STEP_GRAPH, WEIGHTS
from mamba3_runtime.errors import BundleError

# Each session holds its own copy of the weights. For one stream of a large model, reading them is most of a
# step's time, so a session for the step graph would double the memory and the loading to save about a tenth.
LARGE_WEIGHTS_BYTES = 256 << 20
# As many weights at 4 bits. Their products take most of a step for any number of streams.
LARGE_QUANTIZED_BYTES = LARGE_WEIGHTS_BYTES // 4
CPU_PROVIDERS = ["CPUExecutionProvider"]
_sessions: WeakSet[Any] = WeakSet()


def _keep_in_child() -> None:
    """Freeing a session waits for its threads, which a forked child lacks, so there it is never freed."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_in_child)


class Stack(NamedTuple):
    """The state tensors of one stream or more, joined along the first axis."""

    tensors: list[Any]
    streams: int


Place = tuple[Stack, int]


class StackPool(Pool):
    """Each slot is a place in a stack."""

    def __init__(self, layouts: Sequence[Layout], slots: int) -> None:
        super().__init__(layouts, slots)
        self._zero = Stack([self._to_device(np.zeros(shape, np.float32)) for shape in self.shapes], 1)
        self._places: list[Place] = [(self._zero, 0)] * slots
        self._stacked: set[int] = set()  # the slots that may lie in a stack of several

    def stack(self, slots: list[int]) -> Stack:
        """The state of these slots as one batch."""
        places = [self._places[slot] for slot in slots]
        first = places[0][0]
        if first.streams == len(places) and all(s is first and at == i for i, (s, at) in enumerate(places)):
            return first
        return Stack(self._gather(places), len(places))

    def replace(self, slots: list[int], tensors: list[Any]) -> None:
        """Make a run's outputs the state of these slots."""
        if len(slots) > 1:
            for slot in self._stacked.difference(slots):  # or one idle stream would keep a whole stack
                self.copy(slot, slot)
            self._stacked = set(slots)
        stack = Stack(tensors, len(slots))
        for index, slot in enumerate(slots):
            self._places[slot] = (stack, index)

    def clear(self, slot: int) -> None:
        self._places[slot] = (self._zero, 0)

    def copy(self, source: int, target: int) -> None:
        self._places[target] = (self.stack([source]), 0)

    def _download(self, slot: int) -> list[np.ndarray]:
        return [self._to_host(tensor) for tensor in self.stack([slot]).tensors]

    def _upload(self, slot: int, stored: list[np.ndarray]) -> None:
        self._places[slot] = (Stack([self._to_device(np.array(x, np.float32)) for x in stored], 1), 0)

    def _gather(self, places: list[Place]) -> list[Any]:
        return [
            np.concatenate([stack.tensors[part][at * rows : (at + 1) * rows] for stack, at in places])
            for part, (rows, *_) in enumerate(self.shapes)
        ]

    def _to_device(self, array: np.ndarray) -> Any:
        return array

    def _to_host(self, tensor: Any) -> np.ndarray:
        return tensor.copy()  # a parked state must not hold on to ONNX Runtime's arena


class OrtBackend(Backend):
    name = "onnxruntime"
    pool: Any
    _graph: bytes  # that of `_scan`, which the first adapter needs
    _adapted: AdaptedSession | None = None

    def __init__(self, bundle: Bundle, device: str, slots: int) -> None:
        super().__init__(bundle.manifest, device, slots)
        self._outputs = [output.name for output in self.manifest.outputs]
        self._state = list(self.manifest.state)
        self._next_state = [f"next_{name}" for name in self._state]
        self._weights = bundle.map(WEIGHTS)  # the sessions point into it
        self._open_sessions(bundle)
        self.pool = self._make_pool([layer.layout() for layer in self.manifest.layers])

    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        feeds = batch.inputs | {"lengths": np.array(batch.lengths, np.int32)}
        if self.manifest.kind == LANGUAGE_MODEL:
            feeds["positions"] = batch.positions
        advance = self._advance_adapted if self.is_adapted(batch) else self._advance
        try:
            return dict(zip(self._outputs, advance(feeds, batch.slots), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            if not self.manifest.whole_calls:
                raise
            raise RuntimeError(  # such as one that is longer than a table of positions
                f"the module failed on input {self._timed_input!r} of {max(batch.lengths)} frames: {error}"
            ) from error

    def _advance_adapted(self, feeds: dict[str, np.ndarray], slots: list[int]) -> list[np.ndarray]:
        adapted, adapters = self._adapted, [self.slot_adapters.get(slot, 0) for slot in slots]
        assert adapted is not None
        if self.manifest.kind == LANGUAGE_MODEL:
            decoding = feeds[self._timed_input].shape[1] == 1
            return self._advance(feeds | adapted.feeds(adapters, decoding), slots, adapted.session)
        # A module may bring its streams to a layer in any order, so each adapter's streams run by themselves.
        order, results = np.argsort(adapters, kind="stable"), []
        for index, group in itertools.groupby(order, adapters.__getitem__):
            rows = list(group)
            own = {name: x[rows] for name, x in feeds.items()} | (adapted.feeds([index]) if index else {})
            results.append(
                self._advance(own, [slots[row] for row in rows], adapted.session if index else None)
            )
        return [np.concatenate(parts)[order.argsort()] for parts in zip(*results, strict=True)]

    def adapter_base(self) -> Base:
        return describe(self.manifest, self._weights)

    def load_adapter(self, index: int, layers: Mapping[str, Factors]) -> None:
        self._adapted = self._adapted or AdaptedSession(self._graph, self.adapter_base(), self._session)
        self._adapted.add(index, layers)

    def unload_adapter(self, index: int) -> None:
        assert self._adapted is not None
        self._adapted.remove(index)

    def close(self) -> None:
        self._adapted = None
        del self._scan, self._step, self.pool, self._shared, self._weights

    def _open_sessions(self, bundle: Bundle) -> None:
        # ONNX Runtime 1.30 would keep a copy of the embedding table in each session.
        table = f"{EMBEDDING}.{CODES}" if self.manifest.quantization else EMBEDDING
        self._shared = shared_weights(self._weights, [table] if self.manifest.kind == LANGUAGE_MODEL else [])
        self._scan = self._open(bundle, GRAPH)
        if self.manifest.quantization:
            weight_bound = len(self._weights) >= LARGE_QUANTIZED_BYTES
        else:
            weight_bound = self.slots == 1 and len(self._weights) >= LARGE_WEIGHTS_BYTES
        skip_step = (weight_bound and self.device == "cpu") or STEP_GRAPH not in self.manifest.files
        self._step = self._scan if skip_step else self._open(bundle, STEP_GRAPH)
        # The sessions have repacked most of the weights. The rest are paged in again when they are read.
        if isinstance(self._weights, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._weights.madvise(mmap.MADV_DONTNEED)

    def _advance(
        self, feeds: dict[str, np.ndarray], slots: list[int], session: Any = None
    ) -> list[np.ndarray]:
        session = session or (self._step if feeds[self._timed_input].shape[1] == 1 else self._scan)
        outputs, state = self._execute(session, feeds, self.pool.stack(slots).tensors)
        self.pool.replace(slots, state)
        return outputs

    def _make_pool(self, layouts: list[Layout]) -> Pool:
        return StackPool(layouts, self.slots)

    def _open(self, bundle: Bundle, name: str) -> Any:
        graph = self._read_graph(bundle, name)
        try:
            return self._session(graph, name == STEP_GRAPH)
        except Exception as error:  # its errors share no narrower base class
            version = onnxruntime.__version__
            raise BundleError(f"ONNX Runtime {version} can't load {bundle.path / name}: {error}") from None

    def _read_graph(self, bundle: Bundle, name: str) -> bytes:
        graph = bundle.read(name)
        if name == GRAPH:
            self._graph = graph
        return graph

    def _session(self, graph: bytes, few_shapes: bool = False) -> Any:
        return open_session(graph, CPU_PROVIDERS, self._weights, self._shared, few_shapes)

    def _execute(self, session: Any, feeds: dict[str, np.ndarray], state: list[Any]) -> tuple[list, list]:
        feeds = feeds | dict(zip(self._state, state, strict=True))
        results = session.run(self._outputs + self._next_state, feeds)
        return results[: len(self._outputs)], results[len(self._outputs) :]


def shared_weights(weights: Any, names: Iterable[str]) -> dict[str, Any]:
    """These tensors of the weights file's content, as values that a session reads in place."""
    tensors = view_tensors(weights)
    types = {"float32": FLOAT, "float16": FLOAT16, "int16": BFLOAT16, "uint8": UINT8}
    view = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    return {name: view(tensors[name], types[tensors[name].dtype.name]) for name in names}


def open_session(
    graph: Path | bytes,
    providers: list[Any],
    weights: Any = None,
    shared: Any = (),
    few_shapes: bool = False,
    prepare: bool = True,
    library: str | None = None,
) -> Any:
    """A graph that is given as bytes reads `weights`, the weights file's content, and the values in
    `shared`. Both must outlive the session. Without `prepare`, weights are not widened and packed ahead,
    which is faster for a single run. Quantised ones always are packed, or each run would widen them.
    `library` holds custom operators."""
    pack = prepare
    if isinstance(graph, bytes) and N_BITS.encode() in graph and providers == CPU_PROVIDERS:
        graph, pack = in_nibbles(graph), True
    options = onnxruntime.SessionOptions()
    if weights is not None:
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [weights], [len(weights)])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    for name in shared:
        options.add_initializer(name, shared[name])
    options.log_severity_level = 3
    options.enable_mem_pattern = few_shapes  # it keeps a plan for every shape that it has seen
    options.use_deterministic_compute = True
    # Each session has its own threads, and those that spin after a run would take the other session's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        options.intra_op_num_threads = int(threads)
    if library is not None:
        options.register_custom_ops_library(library)
    options.enable_cpu_mem_arena = prepare  # it would keep the memory of weights widened for one run
    options.add_session_config_entry("session.disable_prepacking", str(int(not pack)))
    skipped = [] if pack else ["ConstantFolding"]
    session = onnxruntime.InferenceSession(
        graph, options, providers=providers, enable_fallback=0, disabled_optimizers=skipped
    )
    _sessions.add(session)
    return session

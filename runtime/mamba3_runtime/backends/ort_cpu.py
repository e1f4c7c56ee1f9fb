"""The `onnxruntime` back end on a CPU: the plugin graph on our kernels where they can be had.

One session serves every length, reads the weights in place, and updates the state in its slots.
"""

from __future__ import annotations

import ctypes
import hashlib
import logging
import math
import platform
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime

from mamba3_plugins.cuda.cache import cached
from mamba3_plugins.native.cpu import library
from mamba3_plugins.native.cpu.fusion import fuse_mixers
from mamba3_plugins.native.cpu.graph import for_cpu, stored_matrices
from mamba3_plugins.pools import PLAIN_TAG, Layout, Pool
from mamba3_plugins.scan.shape import STATE_PARTS
from mamba3_runtime.backends.ort import CPU_PROVIDERS, OrtBackend, open_session, shared_weights
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import (
    EXPECTED,
    GRAPH,
    LANGUAGE_MODEL,
    PLUGIN_GRAPH,
    STEP_GRAPH,
    Manifest,
)
from mamba3_runtime.errors import BundleError

_log = logging.getLogger("mamba3_runtime")


def open_on_cpu(bundle: Bundle, device: str, slots: int) -> OrtBackend:
    """Our kernels if they build and pass their check, and otherwise the standard graphs."""
    if has_plugin_nodes(bundle.manifest):
        try:
            return KernelBackend(bundle, slots, library.load())
        except library.NoLibraryError as error:
            _log.info("%s runs on standard operators, which are slower: %s", bundle.path, error)
        except (BundleError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            warnings.warn(
                f"{bundle.path} runs on standard operators, which are slower, since our CPU kernels failed: "
                f"{error} (set {library.SWITCH}=0 not to try them)",
                stacklevel=4,
            )
    return OrtBackend(bundle, device, slots)


def has_plugin_nodes(manifest: Manifest) -> bool:
    return {PLUGIN_GRAPH, EXPECTED} <= manifest.files.keys() and any(layer.shape for layer in manifest.layers)


class HostPool(Pool):
    """One array of (slots, rows, ...) for each state tensor. It grows as slots are first filled."""

    def __init__(self, layouts: Sequence[Layout], slots: int) -> None:
        super().__init__(layouts, slots)
        self.arrays = [np.zeros((0, *shape), np.float32) for shape in self.shapes]
        self._reach(0)

    def clear(self, slot: int) -> None:
        self._upload(slot, [0] * len(self.arrays))

    def copy(self, source: int, target: int) -> None:
        self._upload(target, [array[source] for array in self.arrays])

    def _download(self, slot: int) -> list[np.ndarray]:
        return [array[slot].copy() for array in self.arrays]

    def _upload(self, slot: int, stored: list[Any]) -> None:
        self._reach(slot)
        for array, value in zip(self.arrays, stored, strict=True):
            array[slot] = value

    def _reach(self, slot: int) -> None:
        if slot < (held := len(self.arrays[0])):
            return
        capacity = min(self.slots, max(slot + 1, 2 * held))
        arrays = [_aligned_zeros((capacity, *shape)) for shape in self.shapes]
        for new, old in zip(arrays, self.arrays, strict=True):
            new[:held] = old
        table, remaining = [], iter(arrays)
        for layout in self.layouts:
            addresses = [next(remaining).ctypes.data for _ in layout.parts]
            if tuple(layout.parts) == STATE_PARTS:
                table.append([PLAIN_TAG, capacity * layout.rows, *addresses])
        self.arrays, self.table = arrays, np.array(table, np.int64)  # the graph's `pools` input


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """On a cache line, which NumPy doesn't promise: a vector that straddles two is slower to load."""
    memory = np.zeros((size := math.prod(shape)) + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)


class BoundCall:
    """Calls of one shape, through buffers that are bound once. That saves a tenth of a small model's step."""

    def __init__(self, session: Any, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
        self._session, self._binding = session, session.io_binding()
        self._inputs = {name: self._bind(self._binding.bind_input, name, x) for name, x in inputs.items()}
        self._outputs = [self._bind(self._binding.bind_output, name, x) for name, x in outputs.items()]

    @staticmethod
    def _bind(bind: Callable[..., None], name: str, like: np.ndarray) -> np.ndarray:
        buffer = np.empty(like.shape, like.dtype)
        bind(name, "cpu", 0, like.dtype.type, like.shape, buffer.ctypes.data)
        return buffer

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs are valid until the next call."""
        for name, buffer in self._inputs.items():
            buffer[...] = inputs[name]
        self._session.run_with_iobinding(self._binding)
        return self._outputs


class KernelBackend(OrtBackend):
    pool: HostPool
    _frame: BoundCall | None = None  # one frame of one stream

    def __init__(self, bundle: Bundle, slots: int, kernels: library.Library) -> None:
        self._kernels = kernels
        super().__init__(bundle, "cpu", slots)
        graphs = self._graph_sha256, self.manifest.files[GRAPH]  # new weights need no new check
        cached(("CPU kernels", kernels.sha256, graphs, onnxruntime.__version__), lambda: self._check(bundle))

    def close(self) -> None:
        self._frame = None
        super().close()

    def _open_sessions(self, bundle: Bundle) -> None:
        for name in self.manifest.files.keys() & {GRAPH, STEP_GRAPH}:
            bundle.check(name)  # a damaged bundle is refused whether or not this machine has a compiler
        self._graph = for_cpu(bundle.read(PLUGIN_GRAPH))
        graph = fuse_mixers(self._graph)
        self._graph_sha256 = hashlib.sha256(graph).hexdigest()
        # ONNX Runtime 1.30 would copy any weight that it is not handed as a value.
        self._shared = shared_weights(self._weights, stored_matrices(graph))
        self._scan = self._step = self._open_fused(graph)
        # State that no plugin node holds goes through the graph's inputs and outputs.
        inputs = {value.name for value in self._scan.get_inputs()}
        self._passed = {name: index for index, name in enumerate(self._state) if name in inputs}
        self._fetches = self._outputs + [f"next_{name}" for name in self._passed]

    def _session(self, graph: bytes, few_shapes: bool = False) -> Any:
        return self._open_fused(fuse_mixers(graph))  # which leaves a layer with an adapter as it is

    def _open_fused(self, graph: bytes) -> Any:
        return open_session(graph, CPU_PROVIDERS, self._weights, self._shared, library=self._kernels.path)

    def _make_pool(self, layouts: list[Layout]) -> Pool:
        return HostPool(layouts, self.slots)

    def _advance(
        self, feeds: dict[str, np.ndarray], slots: list[int], session: Any = None
    ) -> list[np.ndarray]:
        pool = self.pool
        feeds["slots"], feeds["pools"] = np.array(slots, np.int32), pool.table
        for name, index in self._passed.items():
            rows, *shape = pool.shapes[index]
            feeds[name] = pool.arrays[index][slots].reshape(len(slots) * rows, *shape)
        if session is not None or feeds[self._timed_input].shape[:2] != (1, 1):
            results = (session or self._scan).run(self._fetches, feeds)
        elif self._frame is None:
            results = self._scan.run(self._fetches, feeds)
            self._frame = BoundCall(self._scan, feeds, dict(zip(self._fetches, results, strict=True)))
        else:
            results = self._frame.run(feeds)
        if not self._passed:
            return results
        for index, after in zip(self._passed.values(), results[len(self._outputs) :], strict=True):
            pool.arrays[index][slots] = after.reshape(len(slots), *pool.shapes[index])
        return results[: len(self._outputs)]

    def _check(self, bundle: Bundle) -> bytes:
        """Raise unless a scan and then a step give the right results."""
        manifest, (expected, notes) = self.manifest, bundle.tensors(EXPECTED)
        # The standard graph multiplies f16 weights in f16. Export notes the bounds that the model needs.
        dtype, usual = ("f16", 3e-2) if manifest.dtype == "f16" else ("f32", 1e-4)
        bound = 2 * notes.get("bounds", {}).get(dtype, usual)
        streams = len(expected[manifest.timed_input])
        own, self.pool = self.pool, HostPool(self.pool.layouts, streams)
        self.pool.clear(streams - 1)
        if manifest.kind == LANGUAGE_MODEL:
            self._check_logits(expected, bound)
        else:
            self._check_module(bundle, expected, bound)
        self.pool = own
        return b"passed"

    def _check_logits(self, expected: dict[str, np.ndarray], bound: float) -> None:
        """Against the recorded logits, which end with the last token's, and so without a second session."""
        ids, positions, want = expected["input_ids"], expected["positions"], expected["logits"]
        found = []
        for piece, wanted in (ids[:, :-1], positions[:, :-1]), (ids[:, -1:], 0 * positions[:, -1:]):
            lengths = np.full(len(ids), piece.shape[1], np.int32)
            feeds = {"input_ids": piece, "positions": wanted, "lengths": lengths}
            found += self._advance(feeds, [*range(len(ids))])
        _compare("logits", np.concatenate(found, 1), want, bound, "the reference's")

    def _check_module(self, bundle: Bundle, expected: dict[str, np.ndarray], bound: float) -> None:
        """Against the standard graph, state included, since a module's outputs may show little of it."""
        manifest, (streams, time) = self.manifest, expected[self._timed_input].shape[:2]
        session = open_session(bundle.read(GRAPH), CPU_PROVIDERS, self._weights, self._shared, prepare=False)
        state = [np.zeros((streams * rows, *shape), np.float32) for rows, *shape in self.pool.shapes]
        specs = [spec for layer in manifest.layers for spec in layer.state_spec]
        for length in (time, time if manifest.whole_calls else manifest.min_frames):
            feeds = {spec.name: expected[spec.name] for spec in manifest.inputs}
            feeds |= {x.name: feeds[x.name][:, :length] for x in manifest.inputs if x.per == "token"}
            feeds["lengths"] = np.full(streams, length, np.int32)
            outputs, state = self._execute(session, feeds, state)
            found = self._advance(feeds, [*range(streams)])
            for name, got, want in zip(self._outputs, found, outputs, strict=True):
                if want.dtype.kind == "f":  # rounding can flip a chosen class
                    _compare(name, got, want, bound)
            for name, spec, got, want in zip(self._state, specs, self.pool.arrays, state, strict=True):
                got, want = (np.exp(1j * x) if spec.periodic else x for x in (got.reshape(want.shape), want))
                _compare(name, got, want, min(10 * bound, 0.1))
        del session
        if platform.libc_ver()[0] == "glibc":  # which would keep that session's memory for the process's life
            ctypes.CDLL(None).malloc_trim(0)


def _compare(
    name: str, got: np.ndarray, want: np.ndarray, bound: float, whose: str = "the standard graph's"
) -> None:
    wide = np.promote_types(want.dtype, np.float64)
    distance = np.linalg.norm(got.astype(wide) - want) if got.shape == want.shape else math.inf
    if not (error := distance / max(float(np.linalg.norm(want.astype(wide))), 1e-30)) <= bound:
        raise RuntimeError(f"{name} differs from {whose} (error {error:.1e}, bound {bound:.1e})")

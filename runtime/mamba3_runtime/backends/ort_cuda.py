"""The `onnxruntime` back end on the CUDA provider: the same stacks of state, bound on the device."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from mamba3_plugins.pools import Layout
from mamba3_runtime.backends.ort import OrtBackend, Place, StackPool, open_session
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.errors import BackendUnavailableError

_PROVIDER = "CUDAExecutionProvider"


class CudaStackPool(StackPool):
    def __init__(self, layouts: Sequence[Layout], slots: int, where: tuple[str, int]) -> None:
        self._where = where
        super().__init__(layouts, slots)

    def _gather(self, places: list[Place]) -> list[Any]:
        tensors, copies = [], []
        for part, shape in enumerate(self.shapes):
            joined = [len(places) * shape[0], *shape[1:]]
            tensors.append(OrtValue.ortvalue_from_shape_and_type(joined, np.float32, *self._where))
            if size := 4 * math.prod(shape):
                copies += [
                    (tensors[-1].data_ptr() + row * size, stack.tensors[part].data_ptr() + at * size, size)
                    for row, (stack, at) in enumerate(places)
                ]
        self._copy(copies)
        return tensors

    def _copy(self, copies: list[tuple[int, int, int]]) -> None:
        """Each copy is (target address, source address, bytes). ONNX Runtime can't copy part of a tensor."""
        from cuda.bindings import runtime as cuda

        results = [cuda.cudaSetDevice(self._where[1])]
        results += [cuda.cudaMemcpy(*copy, cuda.cudaMemcpyKind.cudaMemcpyDeviceToDevice) for copy in copies]
        for (status,) in [*results, cuda.cudaDeviceSynchronize()]:
            if status != cuda.cudaError_t.cudaSuccess:
                raise RuntimeError(f"copying state on cuda:{self._where[1]} failed with {status.name}")

    def _to_device(self, array: np.ndarray) -> Any:
        return OrtValue.ortvalue_from_numpy(array, *self._where)

    def _to_host(self, tensor: Any) -> np.ndarray:
        return tensor.numpy().copy()


class OrtCudaBackend(OrtBackend):
    def __init__(self, bundle: Bundle, device: str, slots: int) -> None:
        kind, _, index = device.partition(":")
        self._where = (kind, int(index or 0))
        super().__init__(bundle, device, slots)
        self.block_tokens = min(self.block_tokens, 2048)  # the graph keeps every chunk's state in memory

    def _make_pool(self, layouts: list[Layout]) -> StackPool:
        return CudaStackPool(layouts, self.slots, self._where)

    def _open(self, bundle: Bundle, name: str) -> Any:
        graph = self._read_graph(bundle, name)
        try:
            with redirect_stdout(sys.stderr):  # ONNX Runtime prints its advice, and stdout is for results
                onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
                session = self._session(graph)
        except Exception as error:  # its errors share no narrower base class
            path = bundle.path / name
            raise BackendUnavailableError(f"the CUDA provider can't load {path}: {error}") from None
        if _PROVIDER not in session.get_providers():
            raise BackendUnavailableError("the CUDA provider did not start: check the driver, CUDA and cuDNN")
        return session

    def _session(self, graph: bytes, few_shapes: bool = False) -> Any:
        return open_session(graph, [(_PROVIDER, {"device_id": self._where[1], "use_tf32": 0})], self._weights)

    def _execute(self, session: Any, feeds: dict[str, np.ndarray], state: list[Any]) -> tuple[list, list]:
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name, value in zip(self._state, state, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, "cpu")
        for name in self._next_state:
            binding.bind_output(name, *self._where)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        binding.clear_binding_inputs()  # the outputs keep the binding alive, and it would keep the old state
        results, count = binding.get_outputs(), len(self._outputs)
        return [value.numpy().copy() for value in results[:count]], results[count:]

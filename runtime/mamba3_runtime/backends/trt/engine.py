"""Every call that the runtime makes to TensorRT."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.tensorrt import library, plugin, plugin_errors
from mamba3_runtime.bundle.engines import DECODE
from mamba3_runtime.errors import BackendUnavailableError, BundleError


def _require(result: Any, action: str) -> Any:
    """TensorRT logs its reason, and returns False or None."""
    if result is None or result is False:
        raise RuntimeError(f"TensorRT failed to {action}; its own message is above")
    return result


class Engine:
    """A loaded engine. Its contexts share one block of scratch memory, so only one may run at a time."""

    def __init__(self, name: str, plan: Any, queue: Queue) -> None:
        self._trt, self._queue, self.is_rtx = library.load(name), queue, name == library.RTX
        if not self.is_rtx:
            plugin.register(self._trt)
        self._runtime = self._trt.Runtime(library.logger(self._trt))
        try:
            with plugin_errors():
                self._engine = _require(self._runtime.deserialize_cuda_engine(plan), "load the engine")
        except (RuntimeError, ValueError) as error:
            raise BackendUnavailableError(str(error)) from None
        self._size = self._engine.device_memory_size_v2  # the most of any profile
        self._memory = queue.allocate(self._size)
        self._configs: list[Any] = []

    def context(self, profile: int) -> Context:
        """A new execution context, which never changes its profile."""
        trt = self._trt
        how = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.is_rtx:
            how = self._rtx_config(how, profile == DECODE)
        with plugin_errors():
            context = _require(self._engine.create_execution_context(how), "create an execution context")
            context.set_optimization_profile_async(profile, self._queue.stream)
        _require(context.active_optimization_profile == profile, f"select profile {profile}")
        context.set_device_memory(self._memory.handle, self._size)
        self._queue.synchronize()
        return Context(context)

    def _rtx_config(self, allocation: Any, fixed_shape: bool) -> Any:
        """By default RTX swaps in new kernels as it compiles them, which would change results in mid-run."""
        config, kernels = (
            self._engine.create_runtime_config(),
            self._trt.DynamicShapesKernelSpecializationStrategy,
        )
        config.set_execution_context_allocation_strategy(allocation)
        config.dynamic_shapes_kernel_specialization_strategy = kernels.EAGER if fixed_shape else kernels.NONE
        if fixed_shape:
            config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._configs.append(config)  # it must outlive its context
        return config

    def close(self) -> None:
        """Free the engine. Its contexts must have been closed."""
        del self._configs, self._engine, self._runtime
        self._memory.release()


class Context:
    def __init__(self, context: Any) -> None:
        self._context = context

    def bind(self, shapes: Mapping[str, tuple[int, ...]], addresses: Mapping[str, int]) -> None:
        for name, shape in shapes.items():
            _require(self._context.set_input_shape(name, shape), f"give {name} the shape {shape}")
        for name, address in addresses.items():
            _require(self._context.set_tensor_address(name, address), f"set the address of {name}")

    def check_outputs(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse to go on unless the bound inputs give outputs of these shapes, which sized their buffers."""
        for name, wanted in shapes.items():
            found = tuple(self._context.get_tensor_shape(name))
            if len(found) != len(wanted) or any(a not in (b, -1) for a, b in zip(found, wanted, strict=True)):
                raise BundleError(
                    f"output {name!r} has shape {found}, not the manifest's {wanted}: export the module again"
                )

    def enqueue(self, stream: int) -> None:
        with plugin_errors():
            _require(self._context.execute_async_v3(stream), "run the engine")

    def close(self) -> None:
        del self._context

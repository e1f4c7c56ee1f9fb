"""What language models and other modules share on torch: placement, the state pool and CUDA graphs.

Every call waits for the device before it returns, so the next may come from any thread or CUDA stream.
torch works in a GPU's primary context, so a call from another context switches to that one and back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from mamba3_model.inference.state_pool import StatePool
from mamba3_plugins.cuda.driver import entered, is_current
from mamba3_plugins.cuda.queues import LEGACY_STREAM, Queue, primary_context
from mamba3_runtime.backends.base import Backend
from mamba3_runtime.backends.buckets import Buckets
from mamba3_runtime.backends.pytorch.graphs import Recordings
from mamba3_runtime.backends.transfers import PinnedTransfers
from mamba3_runtime.bundle.folder import Bundle

F = TypeVar("F", bound=Callable[..., Any])


def placed(method: F) -> F:
    """Run a method under `TorchBackend._placement`, unless that would change nothing."""

    @wraps(method)
    def wrapper(self: TorchBackend, *args: Any) -> Any:
        if self.queue is None or (self._stream is None and is_current(primary_context(self.queue.ordinal))):
            return method(self, *args)
        with self._placement():
            return method(self, *args)

    return cast(F, wrapper)


def _borrowed_stream(queue: Queue | None) -> Any:
    if queue is None or not queue.borrowed or queue.context != primary_context(queue.ordinal):
        return None
    with entered(queue.context):
        if queue.stream <= LEGACY_STREAM:
            return torch.cuda.default_stream(queue.ordinal)
        return torch.cuda.ExternalStream(queue.stream, torch.device("cuda", queue.ordinal))


class TorchBackend(Backend):
    name = "torch"
    pool: StatePool

    def __init__(
        self, bundle: Bundle, device: str, slots: int, queue: Queue | None = None, state_dtype: str = "f32"
    ) -> None:
        super().__init__(bundle.manifest, device, slots)
        self.state_dtype = state_dtype
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self.queue, self._stream = queue, _borrowed_stream(queue)
        self._unfinished = False
        self._buckets = Buckets(self.manifest, long_calls=self._on_gpu)
        try:
            with self._placement(), self._inference():
                self._recordings = Recordings(self._device)
                self._load(bundle)
                if queue is not None:
                    self.transfers = PinnedTransfers(self.pool, primary_context(queue.ordinal))
                self._wait()
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "OUT_OF_MEMORY" not in str(error):
                raise
            raise RuntimeError(
                f"{bundle.path} and {slots} streams don't fit in the memory of {self.device}: "
                "lower max_streams, export with --dtype bf16, or use the device cpu"
            ) from None

    def _load(self, bundle: Any) -> None:
        """Make the model and the pool."""
        raise NotImplementedError

    def _make_pool(self, ring_dtype: str | None) -> StatePool:
        """It has one slot more than there are streams, which padding rows name."""
        layouts = [layer.layout(ring_dtype) for layer in self.manifest.layers]
        return StatePool(layouts, self.slots + 1, torch.empty(0, device=self._device))

    def _begin(self) -> None:
        if self._unfinished and self._on_gpu:
            # An interrupted call may have yet to read the staging buffer, and would run this batch twice.
            torch.cuda.synchronize(self._device)
        self._unfinished = True

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream(self._device).synchronize()

    @contextmanager
    def _placement(self) -> Iterator[None]:
        """torch's CUDA context and, if the caller gave one in that context, the caller's stream."""
        context = nullcontext() if self.queue is None else entered(primary_context(self.queue.ordinal))
        with context, nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Suspends the modes that the caller's own torch code has switched on, autocast and TF32 included."""
        matmul = torch.backends.cuda.matmul
        tf32 = self._on_gpu and matmul.fp32_precision == "tf32"
        device = torch.cuda.device(self._device) if self._on_gpu else nullcontext()
        with (
            device,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            try:
                if tf32:
                    matmul.fp32_precision = "ieee"
                yield
            finally:
                if tf32:
                    matmul.fp32_precision = "tf32"

    @contextmanager
    def states(self) -> Iterator[StatePool]:
        with self._placement():
            yield self.pool
            self._wait()

    @placed
    def close(self) -> None:
        self._wait()
        self.transfers.close()
        del self._recordings, self.pool

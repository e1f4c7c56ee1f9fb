"""Our kernels under CUDA graphs on a GPU, and the reference on a CPU.

Every call waits for the device before it returns, so the next may come from any thread or CUDA stream.
torch lives in a GPU's primary context, so a call that comes from another steps into that one and out again.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch

from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_model.inference.pooled import PooledLM
from mamba3_model.inference.ring_pool import RingPool
from mamba3_model.ops import gpu
from mamba3_plugins.cuda.queues import LEGACY_STREAM, Queue, entered, is_current, primary_context
from mamba3_plugins.pools import pack_state, unpack_state
from mamba3_plugins.sampling import pick as pick_plan
from mamba3_runtime.backends.base import Backend, Batch, DeviceLogits
from mamba3_runtime.backends.pytorch.graphs import GraphRecorder, Recorder, Recording
from mamba3_runtime.backends.pytorch.staging import Shape, Stage, Staging, bucket
from mamba3_runtime.bundle.folder import Bundle, safetensors_header
from mamba3_runtime.bundle.manifest import WEIGHTS
from mamba3_runtime.text.sampling import Draw

MAX_RECORDINGS = 96
MAX_RECORDED_BYTES = 1 << 30  # of outputs; all other memory is shared
F = TypeVar("F", bound=Callable[..., Any])


def _placed(method: F) -> F:
    """Run a method in torch's context and, if the caller gave one there, on the caller's stream."""

    @wraps(method)
    def placed(self: TorchBackend, *args: Any) -> Any:
        if self.queue is None:
            return method(self, *args)
        context = primary_context(self.queue.ordinal)
        if self._stream is None and is_current(context):
            return method(self, *args)
        with entered(context):
            if self._stream is None:
                return method(self, *args)
            with torch.cuda.stream(self._stream):
                return method(self, *args)

    return cast(F, placed)


def _borrowed_stream(queue: Queue | None) -> Any:
    if queue is None or not queue.borrowed or queue.context != primary_context(queue.ordinal):
        return None
    with entered(queue.context):
        if queue.stream <= LEGACY_STREAM:
            return torch.cuda.default_stream(queue.ordinal)
        return torch.cuda.ExternalStream(queue.stream, torch.device("cuda", queue.ordinal))


def _view_tensors(data: Any) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file, as views. The library copies them unless it is given a path."""
    header, start = safetensors_header(data)
    header.pop("__metadata__", None)
    stored = torch.frombuffer(data, dtype=torch.uint8)[start:]
    dtypes = {name.upper(): dtype for dtype, name in gpu.DTYPES.items()}
    return {
        name: stored[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }


class TorchBackend(Backend):
    name = "torch"

    def __init__(
        self, bundle: Bundle, device: str, slots: int, queue: Queue | None = None, state_dtype: str = "f32"
    ) -> None:
        super().__init__(bundle.manifest, device, slots)
        self.state_dtype = state_dtype
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self.queue, self._stream = queue, _borrowed_stream(queue)
        self._start(bundle, slots)

    @_placed
    def _start(self, bundle: Bundle, slots: int) -> None:
        try:
            with self._context():
                self._model = self._load(bundle, slots + 1)  # padding rows name the last slot
                self._staging = Staging(self._device, self.block_tokens, idle_slot=slots)
                self._recorder = GraphRecorder(self._device) if self._on_gpu else Recorder()
        except torch.OutOfMemoryError:
            raise RuntimeError(
                f"{bundle.path} and {slots} streams don't fit in the memory of {self.device}: "
                "lower max_streams, export with --dtype bf16, or use the device cpu"
            ) from None
        self._state = [part for layer in self._model.state for part in layer]
        self._by_slot = getattr(self._model, "by_slot", self._state)
        self._pools: list[RingPool] = getattr(self._model, "pools", [])
        self._recordings: OrderedDict[tuple[Shape, bool], tuple[Stage, Recording]] = OrderedDict()
        self._unfinished = False
        self._wait()

    def _load(self, bundle: Bundle, slots: int) -> Any:
        tensors = {name: x.to(self._device) for name, x in _view_tensors(bundle.map(WEIGHTS)).items()}
        if not self._on_gpu:
            tensors = {name: tensor.float() for name, tensor in tensors.items()}
        model = Mamba3LM.from_weights(Mamba3Config.from_dict(self.manifest.config), tensors).eval()
        if not self._on_gpu:
            return PooledLM(model, slots)
        from mamba3_model.inference.fused import FusedLM

        return FusedLM(model, slots, self.state_dtype)

    @_placed
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        rows, count = batch.positions.shape
        logits = self._launch(batch)[:rows, :count].cpu()
        self._unfinished = False
        return {"logits": logits.numpy()}

    @_placed
    def run_on_device(self, batch: Batch) -> DeviceLogits:
        rows, count = batch.positions.shape
        logits = self._launch(batch).contiguous()
        finite = logits[:rows, :count].isfinite().all(2).cpu().numpy()
        self._unfinished = False
        return DeviceLogits(logits.data_ptr(), logits[0].nbytes, finite, logits)

    @_placed
    def pick(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        if not self._on_gpu:
            return super().pick(batch, draws)
        self._launch(batch, draws)
        self.on_launch()
        self._wait()
        self._unfinished = False
        return self._staging.picked[: len(draws)].tolist()

    def _launch(self, batch: Batch, draws: Sequence[Draw] = ()) -> torch.Tensor:
        """The logits or, with `draws`, the tokens."""
        if self._unfinished and self._on_gpu:
            # An interrupted call may have yet to read the staging buffer, and would run this batch twice.
            torch.cuda.synchronize(self._device)
        self._unfinished = True
        rows, time = batch.inputs["input_ids"].shape
        shape = Shape(rows, time, batch.positions.shape[1])
        if padded := bucket(shape):
            stage, recording = self._recording(padded, bool(draws))
            stage.load(batch, draws)
            recording.replay()
            return recording.output
        stage = Stage(self._staging, shape)
        stage.load(batch, draws)
        return self._forward(stage, bool(draws))

    def _recording(self, shape: Shape, picks: bool) -> tuple[Stage, Recording]:
        key, cache = (shape, picks), self._recordings
        if key not in cache:
            with self._context():
                stage = Stage(self._staging, shape)
                stage.load_idle()
                cache[key] = stage, self._recorder.record(partial(self._forward, stage, picks))
            while len(cache) > 1 and (
                len(cache) > MAX_RECORDINGS
                or sum(recording.output.nbytes for _, recording in cache.values()) > MAX_RECORDED_BYTES
            ):
                cache.popitem(last=False)
        cache.move_to_end(key)
        return cache[key]

    def _forward(self, stage: Stage, picks: bool) -> torch.Tensor:
        with self._context():
            arguments = stage.upload()
            logits = self._model(arguments.ids, arguments.slots, arguments.lengths, arguments.positions)
            if not picks:
                return logits
            (rows, _, width), device = logits.shape, gpu.device_of(logits)
            plan, tokens = pick_plan(rows, width, self.manifest.vocab_size or 0), self._staging.tokens
            assert device is not None
            device.load(*plan.kernels)
            gpu.run(device, plan, logits=logits, draws=arguments.draws, tokens=tokens)
            return tokens[:rows]

    @contextmanager
    def _context(self) -> Iterator[None]:
        """Sets aside whatever modes the caller's own torch code has switched on, TF32 included."""
        matmul = torch.backends.cuda.matmul
        tf32 = self._on_gpu and self.manifest.dtype == "f32" and matmul.fp32_precision == "tf32"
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

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream(self._device).synchronize()

    @_placed
    def clear(self, slot: int) -> None:
        for part in self._by_slot:
            part[slot].zero_()
        self._wait()

    @_placed
    def copy(self, source: int, target: int) -> None:
        for part in self._by_slot:
            part[target].copy_(part[source])
        self._wait()

    @_placed
    def read(self, slot: int) -> list[np.ndarray]:
        if self._pools:
            slots = torch.tensor([slot], dtype=torch.int32, device=self._device)
            for pool in self._pools:
                pool.settle(slots)
        stored = [part[slot : slot + 1].to("cpu", copy=True).numpy() for part in self._state]
        return unpack_state([pool.layout for pool in self._pools], stored)

    @_placed
    def write(self, slot: int, state: Sequence[np.ndarray]) -> None:
        stored = pack_state([pool.layout for pool in self._pools], state)
        for part, array in zip(self._state, stored, strict=True):
            part[slot : slot + 1].copy_(torch.from_numpy(array.copy()))  # torch warns of read-only arrays
        self._wait()

    @_placed
    def close(self) -> None:
        self._wait()
        del (
            self._recordings,
            self._recorder,
            self._staging,
            self._state,
            self._by_slot,
            self._pools,
            self._model,
        )

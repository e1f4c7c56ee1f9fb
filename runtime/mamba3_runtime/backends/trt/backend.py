"""An engine over a pool of state. Every call waits for the device before it returns.

Prefill has one execution context, which takes each call's shape. Decode has one for each of a few batch
sizes, and a lone prompt for each of a few lengths, because a CUDA graph holds only as long as its context is
left as it was captured.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.queues import Queue, Resource
from mamba3_plugins.pools import find_non_finite
from mamba3_plugins.sampling import pick as pick_plan
from mamba3_plugins.tensorrt.library import RTX
from mamba3_runtime.backends.adjuster import Adjuster
from mamba3_runtime.backends.base import Adjustments, Backend, Batch, DeviceOutputs, OnLaunch
from mamba3_runtime.backends.buckets import Buckets
from mamba3_runtime.backends.staging import Stage
from mamba3_runtime.backends.transfers import PinnedTransfers
from mamba3_runtime.backends.trt.engine import Context, Engine
from mamba3_runtime.backends.trt.pool import DevicePool
from mamba3_runtime.bundle.engines import (
    DECODE,
    GRAPHS,
    PREFILL,
    Limits,
    Size,
    input_shapes,
    output_shapes,
    read_engine,
)
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, LANGUAGE_MODEL, Manifest
from mamba3_runtime.errors import BackendUnavailableError
from mamba3_runtime.streams.blocks import Piece, plan_blocks
from mamba3_runtime.text.sampling import NON_FINITE, Draw

NO_SLOT = -1  # of a padding row


@dataclass
class _Binding:
    """An execution context, bound to one size."""

    context: Context
    stage: Stage
    graph: Resource | None = None


class TrtBackend(Backend):
    name = "tensorrt"
    queue: Queue
    pool: DevicePool

    @classmethod
    def open(cls, bundle: Bundle, device: str, slots: int, queue: Queue, state_dtype: str) -> TrtBackend:
        record, plan = read_engine(bundle, queue)
        if state_dtype != "f32" and record.origin.library == RTX:
            raise BackendUnavailableError("an engine of TensorRT-RTX keeps its state in f32")
        return cls(bundle.manifest, queue, slots, record.origin.library, record.limits, plan, state_dtype)

    def __init__(
        self,
        manifest: Manifest,
        queue: Queue,
        slots: int,
        library: str,
        limits: Limits,
        plan: Any,
        state_dtype: str = "f32",
        state_io: bool = False,  # whether an engine with plugins has model.onnx's inputs and outputs
    ) -> None:
        super().__init__(manifest, f"cuda:{queue.ordinal}", slots)
        self.queue, self.state_dtype = queue, state_dtype
        self._graph = GRAPH if state_io else GRAPHS[library]
        self._width = math.prod(manifest.outputs[0].shape)
        self._pick = partial(pick_plan, width=self._width, vocab_size=manifest.vocab_size or 0)
        self._adjuster = Adjuster(self._width, manifest.vocab_size or 0)
        # No call has more rows than there are streams.
        self._most = {
            profile: sizes[-1]._replace(rows=min(sizes[-1].rows, slots))
            for profile, sizes in limits.profiles(manifest).items()
        }
        self.block_tokens = max(size.rows * size.time for size in self._most.values())
        self.max_time = self._most[PREFILL].time
        self._buckets = Buckets(manifest)
        self._recorded: dict[Size, _Binding] = {}
        with entered(queue.context):
            self._gpu = driver.current()
            if manifest.kind == LANGUAGE_MODEL:
                self._gpu.load(*self._pick(1).kernels)
            else:
                self._gpu.load(*find_non_finite("float32", 1, 1).kernels)
            self._engine = Engine(library, plan, queue)
            try:
                self._allocate()
            except RuntimeError as error:
                if "OUT_OF_MEMORY" not in str(error):
                    raise
                raise RuntimeError(
                    f"the engine and {slots} streams don't fit in the memory of {self.device}: "
                    "lower max_streams, or build with lower limits"
                ) from None
            self._prefill = self._engine.context(PREFILL)

    def _allocate(self) -> None:
        queue, most = self.queue, self._most.values()
        ring_dtype = None if self._graph == GRAPH else self.state_dtype  # only a pool of slots has rings
        layouts, batch = [x.layout(ring_dtype) for x in self.manifest.layers], max(x.rows for x in most)
        self.pool = DevicePool(layouts, self.slots, queue, list(self.manifest.state), batch)
        self.transfers = PinnedTransfers(self.pool, queue.context)
        self._arguments = queue.allocate(
            max(Stage(self.manifest, size, NO_SLOT).data.nbytes for size in most)
        )
        picks = max(size.rows * size.positions for size in most)
        self._tokens = queue.allocate(4 * picks)
        plans = self._pick(picks, draws=False), self._pick(max(size.rows for size in most))
        self._keys = queue.allocate(max(plan.workspace_bytes for plan in plans))
        shapes = [output_shapes(self.manifest, size) for size in most]
        self._outputs = {
            x.name: queue.allocate(np.dtype(x.dtype).itemsize * max(math.prod(one[x.name]) for one in shapes))
            for x in self.manifest.outputs
        }

    def plan(self, lengths: Sequence[int], tokens: int, rows: int, last_only: bool) -> Iterator[list[Piece]]:
        prefill = self._most[PREFILL]
        for block in plan_blocks(lengths, tokens, rows, prefill.time if last_only else prefill.positions):
            most = self._most[DECODE if all(length == 1 for _, _, length in block) else PREFILL].rows
            yield from (block[first : first + most] for first in range(0, len(block), most))

    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        with entered(self.queue.context):
            self._launch(batch)
            shapes = output_shapes(self.manifest, self.size_of(batch))
            return {
                x.name: self.queue.download(self._outputs[x.name].handle, shapes[x.name], x.dtype)
                for x in self.manifest.outputs
            }

    def run_on_device(self, batch: Batch) -> DeviceOutputs:
        shapes, places, found = output_shapes(self.manifest, self.size_of(batch)), {}, self._tokens.handle
        for x in self.manifest.outputs:
            row_bytes = np.dtype(x.dtype).itemsize * math.prod(shapes[x.name][1:])
            places[x.name] = self._outputs[x.name].handle, row_bytes
        with entered(self.queue.context):
            self._launch(batch)
            if self.manifest.kind == LANGUAGE_MODEL:
                self._choose(batch.positions.size)
                finite = self.queue.download(found, batch.positions.shape, np.int32) != NON_FINITE
                return DeviceOutputs(places, finite, self._outputs)
            self.queue.zero(found, 4 * (rows := len(batch.slots)))
            for x in self.manifest.outputs:
                if np.dtype(x.dtype).kind == "f":
                    plan = find_non_finite(x.dtype, rows, math.prod(shapes[x.name][1:]))
                    plan.run(self._gpu, self.queue.stream, values=places[x.name][0], found=found)
            return DeviceOutputs(places, self.queue.download(found, (rows, 1), np.int32) == 0, self._outputs)

    def pick(
        self, batch: Batch, draws: Sequence[Draw], on_launch: OnLaunch, adjustments: Adjustments
    ) -> list[int]:
        with entered(self.queue.context):
            stage = self._launch(batch, draws)
            if adjustments:
                self._adjuster.run(self.queue, self._outputs["logits"].handle, batch.slots, adjustments)
            self._choose(len(draws), self._arguments.handle + stage.offsets["draws"])
            if on_launch:
                on_launch()
            return self.queue.download(self._tokens.handle, (len(draws),), np.int32).tolist()

    def _choose(self, rows: int, draws: int = 0) -> None:
        logits, tokens = self._outputs["logits"].handle, self._tokens.handle
        self._pick(rows, draws=bool(draws)).run(
            self._gpu, self.queue.stream, self._keys.handle, logits=logits, draws=draws, tokens=tokens
        )

    def _launch(self, batch: Batch, draws: Sequence[Draw] = ()) -> Stage:
        size = self.size_of(batch)
        profile = DECODE if size[1:] == (1, 1) else PREFILL
        if any(map(int.__gt__, size, self._most[profile])):
            raise ValueError(f"a block of {size} is past the engine's {self._most[profile]}")
        binding = self._binding(profile, size)
        binding.stage.load(batch, size, draws)
        self.queue.upload(self._arguments.handle, binding.stage.data)
        for copy in binding.stage.device_copies(batch, self._arguments.handle):
            self.queue.copy(*copy)
        if binding.graph:
            self.queue.replay(binding.graph)
        else:
            self._enqueue(binding, self.queue.stream)
        return binding.stage

    def _bind(self, context: Context, size: Size) -> _Binding:
        stage, shapes = Stage(self.manifest, size, NO_SLOT), input_shapes(self.manifest, self._graph, size)
        addresses = {
            name: self._arguments.handle + at for name, at in stage.offsets.items() if name in shapes
        }
        addresses |= {name: memory.handle for name, memory in self._outputs.items()}
        context.bind(shapes, addresses | self.pool.addresses)
        if self.manifest.kind != LANGUAGE_MODEL:
            context.check_outputs(output_shapes(self.manifest, size))
        return _Binding(context, stage)

    def _enqueue(self, binding: _Binding, stream: int) -> None:
        slots, rows = self._arguments.handle + binding.stage.offsets["slots"], binding.stage.size.rows
        self.pool.move(stream, slots, rows, back=False)
        binding.context.enqueue(stream)
        self.pool.move(stream, slots, rows, back=True)

    def _binding(self, profile: int, size: Size) -> _Binding:
        most = self._most[profile]
        if profile == DECODE:
            size = Size(min(1 << (size.rows - 1).bit_length(), most.rows), 1, 1)
        else:
            pads = self.manifest.kind == LANGUAGE_MODEL and not self._engine.is_rtx
            padded = self._buckets.padded(size) if pads and size.rows == size.positions == 1 else None
            size = padded._replace(time=min(padded.time, most.time)) if padded else size
            if not padded or (size not in self._recorded and not self._buckets.is_due(size, size)):
                return self._bind(self._prefill, size)
        if size not in self._recorded:
            self._recorded[size] = self._record(profile, size)
        return self._recorded[size]

    def _record(self, profile: int, size: Size) -> _Binding:
        binding = self._bind(self._engine.context(profile), size)
        if not self._engine.is_rtx:  # which captures its own graphs
            self.queue.upload(self._arguments.handle, binding.stage.data)  # rows that touch no state
            self.queue.rehearse(partial(self._enqueue, binding))
            try:
                binding.graph = self.queue.capture(partial(self._enqueue, binding))
            except RuntimeError as error:
                warnings.warn(f"running without a CUDA graph, and so more slowly: {error}", stacklevel=2)
        return binding

    @contextmanager
    def states(self) -> Iterator[DevicePool]:
        with entered(self.queue.context):
            yield self.pool
            self.queue.synchronize()

    def close(self) -> None:
        with entered(self.queue.context):
            self.queue.synchronize()
            for binding in self._recorded.values():
                if binding.graph:
                    binding.graph.release()
                binding.context.close()
            self._prefill.close()
            self._engine.close()
            self.transfers.close()
            self._adjuster.close()
            self.pool.close()
            for memory in (self._arguments, self._tokens, self._keys, *self._outputs.values()):
                memory.release()

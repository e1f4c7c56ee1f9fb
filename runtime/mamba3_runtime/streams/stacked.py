"""Calls whose inputs and outputs have the streams along their first axis.

All rows have one length, so each block is a slice, and nothing here takes Python's time stream by stream.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from mamba3_plugins.cuda.arrays import DeviceArray, Recycler, View
from mamba3_runtime.backends.base import Backend, Batch
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, TensorSpec
from mamba3_runtime.streams.batching import FrameBatcher, TokenBatcher
from mamba3_runtime.streams.inputs import check_total
from mamba3_runtime.streams.results import check_output_shape, check_size, device_queue
from mamba3_runtime.streams.tensors import check_named


class _Block(NamedTuple):
    rows: slice
    frames: slice
    lengths: list[int]
    positions: np.ndarray
    shapes: list[tuple[int, ...]]  # of the back end's outputs


class _Layout(NamedTuple):
    blocks: list[_Block]
    shapes: list[tuple[int, ...]]  # of the call's results
    last_only: bool
    is_contiguous: bool  # whether every block is a contiguous part of a contiguous input


class StackedCall(NamedTuple):
    """A checked call, with room for its results."""

    inputs: dict[str, Any]  # arrays, or views of the caller's device arrays
    time: int
    layout: _Layout
    results: dict[str, Any]
    is_bare: bool

    def stacked(self) -> Any:
        return next(iter(self.results.values())) if self.is_bare else self.results

    def by_row(self) -> list[Any]:
        columns = [_rows(array) for array in self.results.values()]
        if self.is_bare:
            return columns[0]
        return [dict(zip(self.results, row, strict=True)) for row in zip(*columns, strict=True)]


def _rows(array: np.ndarray | DeviceArray) -> list[Any]:
    """On the host, rows are copied, so that keeping one stream's result does not keep the whole batch's."""
    if isinstance(array, DeviceArray):
        return array.rows()
    if len(array) == 1:
        return [array[0, ...]]
    return list(map(np.array, array))


def stack(values: Collection[Any]) -> Any:
    """The streams' inputs as one call's, if they are arrays, or dicts of arrays, that are all alike."""
    first = next(iter(values), None)
    if type(first) is np.ndarray:
        if len(values) == 1:
            return first[None]
        shape, dtype = first.shape, first.dtype
        alike = [x for x in values if type(x) is np.ndarray and x.shape == shape and x.dtype == dtype]
        return np.array(alike) if len(alike) == len(values) else None
    if type(first) is not dict or any(type(x) is not dict or x.keys() != first.keys() for x in values):
        return None
    stacked = {name: stack([x[name] for x in values]) for name in first}
    return stacked if all(type(x) is np.ndarray for x in stacked.values()) else None


class Stacker:
    def __init__(self, backend: Backend, batcher: TokenBatcher | FrameBatcher) -> None:
        self._backend, self._batcher, manifest = backend, batcher, backend.manifest
        self._is_logits = manifest.kind == LANGUAGE_MODEL
        if self._is_logits:
            ids = dataclasses.replace(manifest.inputs[0], limit=manifest.vocab_size)
            manifest = dataclasses.replace(manifest, inputs=(ids,))
        self._manifest = manifest
        self._recyclers: dict[str, Recycler] = {}
        self._layout = functools.lru_cache(maxsize=64)(
            functools.partial(_lay_out, batcher, manifest.outputs, self._is_logits)
        )

    def check(self, given: Any, rows: int, last_only: bool, on_device: bool) -> StackedCall:
        """Raises ValueError if the call can't be made."""
        backend, specs = self._backend, self._manifest.outputs
        inputs, time, is_bare = check_named(self._manifest, given, backend.queue, rows)
        layout = self._layout(rows, time, bool(last_only))
        if not layout.is_contiguous and (queue := backend.queue):
            inputs = {name: x.download(queue) if type(x) is View else x for name, x in inputs.items()}
        results: dict[str, Any] = {}
        for spec, shape in zip(specs, layout.shapes, strict=True):
            if on_device:
                if spec.name not in self._recyclers:
                    self._recyclers[spec.name] = Recycler(device_queue(backend))
                results[spec.name] = self._recyclers[spec.name].empty(shape, spec.dtype)
            else:
                results[spec.name] = np.empty(shape, spec.dtype)
        return StackedCall(inputs, time, layout, results, is_bare and len(specs) == 1)

    def close(self) -> None:
        self._recyclers.clear()

    def run(self, call: StackedCall, slots: list[int], on_device: bool) -> list[int]:
        """Advance the slots, fill the call's results, and return the rows that gave NaN or infinity."""
        failed: list[int] = []
        for block in call.layout.blocks:
            inputs = {x.name: _part(call.inputs[x.name], x, block) for x in self._manifest.inputs}
            batch = Batch(inputs, slots[block.rows], block.lengths, block.positions)
            failed += (self._run_on_device if on_device else self._run_on_host)(call, block, batch)
        return failed

    def _run_on_host(self, call: StackedCall, block: _Block, batch: Batch) -> list[int]:
        outputs, failed = self._backend.run(batch), []
        for spec, shape in zip(self._manifest.outputs, block.shapes, strict=True):
            output, result = outputs[spec.name], call.results[spec.name]
            check_output_shape(spec, output, shape)
            if spec.per == "call":  # a call that was cut gives its last piece's
                result[block.rows] = output
            elif call.layout.last_only:
                result[block.rows] = output[:, -1:]
            else:
                result[block.rows, block.frames] = output
            if output.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(output)) < finite.size:
                failed += _failed_rows(finite, block)
        return failed

    def _run_on_device(self, call: StackedCall, block: _Block, batch: Batch) -> list[int]:
        outputs, queue = self._backend.run_on_device(batch), device_queue(self._backend)
        for spec, shape in zip(self._manifest.outputs, block.shapes, strict=True):
            result, (source, source_stride) = call.results[spec.name], outputs.places[spec.name]
            item = result.dtype.itemsize
            size, stride = item * math.prod(shape[1:]), item * math.prod(result.shape[1:])
            target = result.address + block.rows.start * stride
            if spec.per == "token" and call.layout.last_only:
                source, size = source + size - stride, stride
            elif spec.per == "token":
                target += block.frames.start * (size // shape[1])
            queue.copy_rows(target, stride, source, source_stride, size, shape[0])
        queue.synchronize()
        return [] if outputs.finite.all() else _failed_rows(outputs.finite, block)


def _failed_rows(finite: np.ndarray, block: _Block) -> list[int]:
    return (block.rows.start + np.flatnonzero(~finite.reshape(len(finite), -1).all(1))).tolist()


def _part(array: np.ndarray | View, spec: TensorSpec, block: _Block) -> Any:
    where = (block.rows, block.frames) if spec.per == "token" else (block.rows,)
    return array.part(*where) if isinstance(array, View) else np.ascontiguousarray(array[where])


def _lay_out(
    batcher: TokenBatcher | FrameBatcher,
    specs: tuple[TensorSpec, ...],
    is_logits: bool,
    rows: int,
    time: int,
    last_only: bool,
) -> _Layout:
    check_total(rows * time)
    kept = min(time, 1) if last_only else time
    shapes = [spec.batched(rows, kept if spec.per == "token" else time) for spec in specs]
    size = sum(np.dtype(x.dtype).itemsize * math.prod(shape) for x, shape in zip(specs, shapes, strict=True))
    check_size(size, "logits" if is_logits else "outputs")
    blocks, is_contiguous = [], True
    for pieces in batcher.plan([time] * rows, last_only):
        (first, start, length), count = pieces[0], len(pieces)
        wanted = np.arange(length - 1 if last_only else 0, length) if is_logits else np.arange(1)
        positions = np.broadcast_to(wanted.astype(np.int64), (count, len(wanted))).copy()
        own = [spec.batched(count, len(wanted) if is_logits else length) for spec in specs]
        spans = slice(first, first + count), slice(start, start + length)
        blocks.append(_Block(*spans, [length] * count, positions, own))
        is_contiguous &= count == 1 or length == time
    return _Layout(blocks, shapes, last_only, is_contiguous)

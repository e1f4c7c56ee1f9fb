"""Collecting a call's results, block by block: arrays on the host, logits on the GPU, or sampled tokens.

A constructor raises ValueError, before anything has run, if the results can't be given. `add` runs one block,
keeps its results in `values`, and returns the rows that gave NaN or infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda.arrays import empty_arrays
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.backends.base import Adjustments, Backend, Batch, OnLaunch
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, TensorSpec
from mamba3_runtime.errors import BundleError
from mamba3_runtime.streams.blocks import Piece
from mamba3_runtime.text.sampling import NON_FINITE, Draw

MAX_RESULT_BYTES = 8 << 30
_LARGE_ROW = 4096  # values; such rows are checked one by one, while each is in the cache


class HostArrays:
    """For each row a dict by output name, or a bare array for a bare input and one output."""

    def __init__(
        self, backend: Backend, rows: Sequence[Any], lengths: Sequence[int], last_only: bool
    ) -> None:
        self._backend, self._last_only, specs = backend, last_only, backend.manifest.outputs
        self._is_logits = backend.manifest.kind == LANGUAGE_MODEL
        counts, self._outputs, size = [min(n, 1) for n in lengths] if last_only else lengths, [], 0
        for spec in specs:
            if spec.per == "token":
                shapes = [(count, *spec.shape) for count in counts]
            else:
                shapes = [spec.batched(1, length)[1:] for length in lengths]
            size += (dtype := np.dtype(spec.dtype)).itemsize * sum(map(math.prod, shapes))
            check_size(size, "logits" if self._is_logits else "outputs")
            self._outputs.append((spec, arrays := [np.empty(shape, dtype) for shape in shapes]))
        self.values: list[Any] = list(arrays)
        for index, row in enumerate(rows):
            if len(specs) > 1 or isinstance(row, dict):
                self.values[index] = {spec.name: own[index] for spec, own in self._outputs}

    def add(self, block: list[Piece], batch: Batch) -> list[int]:
        outputs, failed = self._backend.run(batch), []
        for spec, results in self._outputs:
            output = outputs[spec.name]
            if not self._is_logits:
                check_output_shape(spec, output, spec.batched(len(block), max(batch.lengths)))
            is_large = output.size > _LARGE_ROW * len(block)
            suspect = output.dtype.kind == "f" and (is_large or not np.isfinite(output).all())
            for index, (row, start, length) in enumerate(block):
                if spec.per == "call":  # a call that was cut gives its last piece's
                    results[row][...] = part = output[index]
                elif self._last_only:
                    results[row][0] = (part := output[index, :length])[-1]
                else:
                    results[row][start : start + length] = part = output[index, :length]
                if suspect and not np.isfinite(part).all():  # padding doesn't count
                    failed.append(row)
        return failed


class DeviceArrays:
    def __init__(self, backend: Backend, lengths: Sequence[int], last_only: bool) -> None:
        (width,) = backend.manifest.outputs[0].shape
        counts = [min(length, 1) for length in lengths] if last_only else lengths
        check_size(4 * width * sum(counts), "logits")
        self._queue = device_queue(backend)
        self._backend, self._last_only, self._size = backend, last_only, 4 * width
        self.values = empty_arrays(self._queue, [(count, width) for count in counts], np.float32)

    def add(self, block: list[Piece], batch: Batch) -> list[int]:
        logits, failed = self._backend.run_on_device(batch), []
        address, row_bytes = logits.places["logits"]
        for index, (row, start, length) in enumerate(block):
            start, length = (0, 1) if self._last_only else (start, length)
            source = address + index * row_bytes
            self._queue.copy(self.values[row].address + start * self._size, source, length * self._size)
            if not logits.finite[index, :length].all():
                failed.append(row)
        self._queue.synchronize()
        return failed


class Tokens:
    def __init__(
        self, backend: Backend, draws: list[Draw], adjustments: Adjustments, on_launch: OnLaunch
    ) -> None:
        self._backend, self._draws, self._adjustments, self._on_launch = (
            backend,
            draws,
            adjustments,
            on_launch,
        )
        self.values = [0] * len(draws)

    def add(self, block: list[Piece], batch: Batch) -> list[int]:
        draws, adjustments = self._draws, self._adjustments
        if adjustments:
            adjustments = {at: adjustments[row] for at, (row, _, _) in enumerate(block) if row in adjustments}
        if len(block) == len(draws):  # every row, in order: in decoding, each pass over them counts
            self.values = picked = self._backend.pick(batch, draws, self._on_launch, adjustments)
        else:
            picked = self._backend.pick(
                batch, [draws[row] for row, _, _ in block], self._on_launch, adjustments
            )
            for (row, _, _), token in zip(block, picked, strict=True):
                self.values[row] = token
        return [row for row, _, _ in block if self.values[row] == NON_FINITE] if NON_FINITE in picked else []

    def accept(self) -> None:
        """Add each row's token to its history, once the call has ended."""
        for row, adjustment in self._adjustments.items():
            if self.values[row] != NON_FINITE:
                adjustment.accept(self.values[row])


Results = HostArrays | DeviceArrays | Tokens


def device_queue(backend: Backend) -> Queue:
    if backend.queue is None:
        raise ValueError(
            f"on_device needs tensorrt or torch on a GPU, and this is {backend.name} on {backend.device}"
        )
    return backend.queue


def check_output_shape(spec: TensorSpec, output: np.ndarray, wanted: tuple[int, ...]) -> None:
    if output.shape != wanted:
        raise BundleError(
            f"output {spec.name!r} has shape {output.shape}, and the manifest says {wanted}: "
            "export the module again"
        )


def check_size(size: int, what: str) -> None:
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"these {what} would take {size / 2**30:.1f} GiB, and one call returns at most "
            f"{MAX_RESULT_BYTES >> 30}: pass last_only=True, or feed the tokens in parts"
        )

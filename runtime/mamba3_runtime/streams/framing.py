"""Between a stream's arrays, of any length and in the module's own layout, and the graphs' whole hops.

What a stream holds between calls is a `Manifest.held` record, kept as bytes so that forks can share it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.tensors import PADDING, TensorSpec
from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.streams.tensors import check_named

Arrays = dict[str, np.ndarray]


class Step(NamedTuple):
    """One stream's share of a call."""

    inputs: Arrays  # for the graphs
    hops: int
    before: int  # frames that the stream had taken
    frames: int | None  # that it takes now, or None for a flush
    held: np.ndarray


class Framer:
    def __init__(self, manifest: Manifest, queue: Queue | None) -> None:
        assert manifest.framing is not None
        self._manifest, self._framing, self._queue = manifest, manifest.framing, queue
        self._factors = {  # each output's frames a hop
            spec.name: own.shape[0] if len(own.shape) > len(spec.shape) else 1
            for spec, own in zip(manifest.framing.outputs, manifest.outputs, strict=True)
            if spec.per == "token"
        }
        self.hop = manifest.framing.hop
        self._record, self._kept = manifest.held, set(manifest.held.names or ())

    def feed(self, held: bytes, before: int, given: Any) -> Step:
        """Raises ValueError for a bad input."""
        arrays, frames, bare = check_named(self._manifest.public, given, self._queue)
        record = self._open(held, before)
        record["#named"] = not bare
        return self._step(record, before, arrays, frames, frames)

    def feed_stacked(self, streams: list[tuple[bytes, int]], given: Any, on_device: bool) -> list[Step]:
        """`feed` for each row, given each stream's held record and length."""
        if on_device:
            raise ValueError("on_device is not for a module with a time_axis or state other than Mamba-3's")
        arrays, time, bare = check_named(self._manifest.public, given, self._queue, len(streams))
        arrays = {
            name: x if isinstance(x, np.ndarray) else x.download(self._queue) for name, x in arrays.items()
        }
        rows = [{name: x[row] for name, x in arrays.items()} for row in range(len(streams))]
        steps = [
            self.feed(*own, *row.values() if bare else [row]) for own, row in zip(streams, rows, strict=True)
        ]
        counts = {
            (name, max(self._position(name, before + time), 0) - max(self._position(name, before), 0))
            for name in self._factors
            for _, before in streams
        }
        if not streams or len(counts) > len(self._factors):
            raise ValueError("feed_stacked needs streams that will give equally many frames: use `feed`")
        return steps

    @staticmethod
    def stack(rows: list[Any]) -> Any:
        if isinstance(rows[0], dict):
            return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        return np.stack(rows)

    def _position(self, name: str, length: int) -> int:
        """Of an output's next frame in its sequence, which is negative while the delay fills."""
        return (length + self._framing.lead) // self.hop * self._factors[name] - self._framing.skips.get(
            name, 0
        )

    def flush(self, held: bytes, before: int) -> Step:
        framing, record = self._framing, self._open(held, before)
        if before and framing.whole_hops and (rest := (before + framing.lead) % framing.hop):
            name = self._manifest.timed_input
            raise ValueError(
                f"this module takes only whole hops of {framing.hop} frames, so {name!r} "
                f"needs {framing.hop - rest} more before a flush: feed them, or reset the stream"
            )
        count = framing.flush if before else 0
        arrays = {
            x.name: np.zeros(x.batched(1, count)[1:], x.dtype) if x.per == "token" else record[x.name]
            for x in framing.inputs
        }
        return self._step(record, before, arrays, count, None)

    def _open(self, held: bytes, before: int) -> np.ndarray:
        record = np.frombuffer(held, self._record).reshape(())
        if before:
            return record.copy()
        fresh = np.zeros((), self._record)
        fresh["#named"] = record["#named"]
        return fresh

    def _step(self, record: np.ndarray, before: int, arrays: Arrays, count: int, frames: int | None) -> Step:
        hop, inputs = self._framing.hop, {}
        waiting = (before + self._framing.lead) % hop
        hops, rest = divmod(waiting + count, hop)
        for spec in self._framing.inputs:
            x = arrays[spec.name]
            if spec.per == "call":
                inputs[spec.name] = record[spec.name] = x
                continue
            x = x if spec.time_axis == 1 else np.moveaxis(x, spec.time_axis - 1, 0)
            if hop > 1:
                kept = record[spec.name]
                x = np.concatenate([kept[:waiting], x]) if waiting else x
                kept[:rest], kept[rest:] = x[hops * hop :], 0
                x = x[: hops * hop].reshape(hops, hop, *spec.shape)
            inputs[spec.name] = x
        if self._framing.flush:
            ends = np.arange(1, hops + 1) * hop - waiting if frames is None else np.zeros(hops)
            inputs[PADDING] = ends.astype(np.int32)
        return Step(inputs, hops, before, frames, record)

    def finish(self, step: Step, outputs: Arrays, last_only: bool) -> Any:
        """The frames that are complete, as the caller gets them. Updates `step.held`."""
        framing, results = self._framing, {}
        for spec in framing.outputs:
            x = outputs[spec.name]
            if spec.name in self._kept and step.hops:
                step.held[spec.name] = x
            elif spec.name in self._kept:
                x = step.held[spec.name].copy()
            elif spec.per == "token":
                first = self._position(spec.name, step.before)
                x = x.reshape(-1, *spec.shape)[max(-first, 0) :]
                if step.frames is None:
                    x = x[: max(spec.batched(1, step.before)[spec.time_axis] - max(first, 0), 0)]
                x = x[-1:] if last_only else x
            if spec.time_axis != 1:
                x = np.ascontiguousarray(np.moveaxis(x, 0, spec.time_axis - 1))
            results[spec.name] = x
        bare = len(results) == len(framing.inputs) == 1 and not step.held["#named"]
        return x if bare else results


def no_frames(manifest: Manifest) -> Any:
    """The per-frame outputs of a call without any."""
    arrays = {x.name: np.empty(x.batched(1, 0)[1:], x.dtype) for x in manifest.outputs if x.per == "token"}
    return (
        arrays.popitem()[1] if len(arrays) == len(manifest.inputs) == len(manifest.outputs) == 1 else arrays
    )


def join(specs: Sequence[TensorSpec], pieces: Sequence[Any], last_only: bool = False) -> Any:
    """The outputs of several calls, as those of one."""
    if isinstance(pieces[0], Mapping):
        own = [piece if isinstance(piece, Mapping) else {specs[0].name: piece} for piece in pieces]
        return {x.name: join([x], [piece[x.name] for piece in own], last_only) for x in specs}
    if specs[0].per == "call":
        return pieces[-1]
    joined = np.concatenate(pieces, axis := specs[0].time_axis - 1)
    return joined[(*[slice(None)] * axis, slice(-1, None))] if last_only else joined

"""A pool of streams over one back end.

A call is checked whole before anything runs. Its streams are then marked as failed until it has finished, so
no exception, wherever it lands, leaves a half-advanced stream that looks sound.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from typing import Any, Literal, TypeVar, overload

import numpy as np

from mamba3_plugins.cuda.arrays import DeviceArray, empty_arrays
from mamba3_plugins.cuda.queues import stream_handle
from mamba3_runtime.backends import Backend, open_backend
from mamba3_runtime.bundle import snapshot as snapshots
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.errors import NonFiniteError, PoolFullError, StreamError
from mamba3_runtime.streams.blocks import Piece
from mamba3_runtime.streams.frames import check_length, run_frames
from mamba3_runtime.streams.inputs import Ids, check_rows, check_total, pack
from mamba3_runtime.streams.tensors import check_inputs, size_in_bytes
from mamba3_runtime.text.sampling import GREEDY, NON_FINITE, Draw, Sampler, is_whole
from mamba3_runtime.text.tokenizer import Tokenizer

MAX_STREAMS = 1 << 16
MAX_RESULT_BYTES = 8 << 30
_BLOCK_LOGITS_BYTES = 256 << 20
_INTERRUPTED = "was in a call that failed or was interrupted"
_WENT_NON_FINITE = "gave NaN or infinity"

T = TypeVar("T")


class Runtime:
    """A loaded bundle and the state of its streams. Safe to share between threads; calls take turns."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        """Use `Runtime.load` or `Runtime.from_module`."""
        self._bundle = bundle
        self._backend = backend
        self._lock = threading.Lock()
        self._closed = False
        self._free = list(reversed(range(backend.slots)))
        self._is_module = bundle.manifest.kind != LANGUAGE_MODEL
        self._width = 1 if self._is_module else bundle.manifest.outputs[0].shape[0]
        self._block_logits = max(1, _BLOCK_LOGITS_BYTES // (4 * self._width))
        self.backend = backend.name
        self.device = backend.device
        self.max_streams = backend.slots
        self.vocab_size = bundle.manifest.vocab_size or 0
        self.inputs, self.outputs = bundle.manifest.inputs, bundle.manifest.outputs

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        backend: str = "auto",
        max_streams: int = 64,
        *,
        device: str = "auto",
        cuda_stream: Any = None,
        state_dtype: str = "f32",
    ) -> Runtime:
        """`backend` is auto, tensorrt, torch or onnxruntime; `device` is auto, cpu, cuda or cuda:N.

        `cuda_stream`, a stream or its handle, is where the work is queued. It must outlive the runtime.
        On a GPU, a `state_dtype` of f16 makes streams smaller and large batches faster, and less exact.
        """
        stream = None if cuda_stream is None else stream_handle(cuda_stream)
        slots, bundle = _check_slots(max_streams), Bundle(path)
        return cls(bundle, open_backend(bundle, backend, device, slots, stream, state_dtype))

    @classmethod
    def from_module(
        cls,
        module: Any,
        example_inputs: Any = None,
        max_streams: int = 64,
        *,
        whole_sequence: bool = False,
        cuda_graphs: bool = True,
    ) -> Runtime:
        """Stream a live torch module where it is: on our kernels on a GPU, and on the reference on a CPU.

        It is checked as `export` checks it, and takes the same `example_inputs` and `whole_sequence`.
        """
        from mamba3_runtime.backends.pytorch.live import open_module

        return cls(
            *open_module(module, example_inputs, _check_slots(max_streams), whole_sequence, cuda_graphs)
        )

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The bundle's tokenizer, if it was exported with one."""
        return self._bundle.tokenizer()

    def open(self) -> Stream:
        """A new stream, with zero state."""
        with self._lock:
            return self._occupy(self._backend.clear, 0)

    def restore(self, snapshot: bytes) -> Stream:
        """A new stream that goes on from a snapshot, taken in any process and on any back end."""
        state, length = snapshots.decode(self._bundle.manifest, snapshot)
        with self._lock:
            return self._occupy(lambda slot: self._backend.write(slot, state), length)

    @overload
    def feed(
        self, inputs: Mapping[Stream, Ids], *, last_only: bool = False, on_device: Literal[False] = False
    ) -> dict[Stream, np.ndarray]: ...

    @overload
    def feed(
        self, inputs: Mapping[Stream, Any], *, last_only: bool = False, on_device: bool = False
    ) -> dict[Stream, Any]: ...

    def feed(
        self, inputs: Mapping[Stream, Any], *, last_only: bool = False, on_device: bool = False
    ) -> dict[Stream, Any]:
        """Advance each stream by its own ids. Each gets float32 logits, (time, padded vocabulary).

        With `last_only`, time is 1, and the other positions' logits are never computed. On a GPU, ids may be
        device arrays, and with `on_device` each result is a `DeviceArray`.

        A module takes and gives a dict of arrays, (time, ...). A bare lone input gives a bare lone output.
        """
        with self._lock:
            if self._is_module:
                return self._feed_frames(inputs, last_only, on_device)
            streams, rows = self._check_call(inputs)
            counts = [min(len(row), 1) if last_only else len(row) for row in rows]
            _check_result(4 * self._width * sum(counts), "logits")
            if on_device:
                return self._feed_on_device(streams, rows, counts, last_only)
            results = [np.empty((count, self._width), np.float32) for count in counts]
            slots, failed = self._begin(streams), set()
            for block in self._plan(rows, last_only):
                logits = self._backend.run(pack(block, rows, slots, last_only))["logits"]
                for (row, start, length), part in zip(block, logits, strict=True):
                    start, length = (0, 1) if last_only else (start, length)
                    results[row][start : start + length] = part[:length]
                    if not np.isfinite(part[:length]).all():
                        failed.add(row)
            return self._finish(streams, rows, results, failed)

    def _feed_frames(
        self, inputs: Mapping[Stream, Any], last_only: bool, on_device: bool
    ) -> dict[Stream, Any]:
        if on_device:
            self._check_language_model("on_device")
        streams, manifest = self._check_streams(inputs), self._bundle.manifest
        checked = [check_inputs(manifest, given, self._backend.queue) for given in inputs.values()]
        times = [time for _, time in checked]
        check_total(sum(times))
        check_length(self._backend, max(times, default=0))
        size = sum(size_in_bytes(self.outputs, min(time, 1) if last_only else time) for time in times)
        _check_result(size, "outputs")
        rows = [row if isinstance(row, dict) else {self.inputs[0].name: row} for row, _ in checked]
        named, failed = run_frames(self._backend, rows, times, self._begin(streams), last_only)
        results = [
            result if isinstance(row, dict) or len(result) > 1 else result[self.outputs[0].name]
            for (row, _), result in zip(checked, named, strict=True)
        ]
        return self._finish(streams, [range(time) for time in times], results, failed)

    def _feed_on_device(
        self, streams: list[Stream], rows: list[Ids], counts: list[int], last_only: bool
    ) -> dict[Stream, DeviceArray]:
        queue, size = self._backend.queue, 4 * self._width
        if queue is None:
            raise ValueError(
                f"on_device needs tensorrt or torch on a GPU, and this is {self.backend} on {self.device}"
            )
        results = empty_arrays(queue, [(count, self._width) for count in counts], np.float32)
        slots, failed = self._begin(streams), set()
        for block in self._plan(rows, last_only):
            logits = self._backend.run_on_device(pack(block, rows, slots, last_only))
            for index, (row, start, length) in enumerate(block):
                start, length = (0, 1) if last_only else (start, length)
                source = logits.address + index * logits.row_bytes
                queue.copy(results[row].address + start * size, source, length * size)
                if not logits.finite[index, :length].all():
                    failed.add(row)
            queue.synchronize()
        return self._finish(streams, rows, results, failed)

    def sample(
        self, inputs: Mapping[Stream, Ids], samplers: Mapping[Stream, Sampler] | None = None
    ) -> dict[Stream, int]:
        """Advance each stream by its own ids and choose its next token, greedily if it has no sampler.

        The chosen token is not fed. On a GPU the logits never leave the device.
        """
        self._check_language_model("sample")
        with self._lock:
            streams, rows = self._check_call(inputs)
            if not all(map(len, rows)):
                raise ValueError("each stream needs at least one token id to choose the next from")
            draws = [GREEDY] * len(streams) if samplers is None else _draw(streams, samplers)
            tokens = [0] * len(streams)
            slots, failed = self._begin(streams), set()
            for block in self._plan(rows, True):
                batch = pack(block, rows, slots, True)
                if batch.slots == slots:  # as in decoding, where each pass over the rows counts
                    tokens = picked = self._backend.pick(batch, draws)
                else:
                    picked = self._backend.pick(batch, [draws[row] for row, _, _ in block])
                    for (row, _, _), token in zip(block, picked, strict=True):
                        tokens[row] = token
                if NON_FINITE in picked:
                    failed |= {row for row, _, _ in block if tokens[row] == NON_FINITE}
            return self._finish(streams, rows, tokens, failed)

    def close(self) -> None:
        """Close every stream and release the model."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._backend.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Runtime {self._bundle.path}: {self.backend} on {self.device}>"

    def _occupy(self, fill: Callable[[int], None], length: int) -> Stream:
        self._check_open()
        if not self._free:
            raise PoolFullError(
                f"all {self.max_streams} streams are in use: close one, or load with a larger max_streams"
            )
        stream = Stream(self, self._free.pop(), length)
        try:
            fill(stream._slot)
        except BaseException:
            stream._release()
            raise
        return stream

    def _check_open(self) -> None:
        if self._closed:
            raise StreamError("the runtime is closed: load the bundle again")

    def _check_stream(self, stream: Any, *, sound: bool = True) -> None:
        self._check_open()
        if not isinstance(stream, Stream) or stream._runtime is not self:
            raise StreamError(f"{stream!r} is not a stream of this runtime: get one from `open` or `restore`")
        if stream._closed:
            raise StreamError("the stream is closed: open a new one")
        if sound and stream._fault:
            raise StreamError(f"{stream!r} {stream._fault}, so its state is lost: reset or close it")

    def _check_language_model(self, what: str) -> None:
        if self._is_module:
            raise ValueError(
                f"{what} is for language models, and {self._bundle.path} is not one: use plain `feed`"
            )

    def _check_streams(self, inputs: Mapping[Stream, Any]) -> list[Stream]:
        self._check_open()
        if not isinstance(inputs, Mapping):
            what = "inputs" if self._is_module else "token ids"
            raise ValueError(f"give a dict from stream to {what}, not {type(inputs).__name__}")
        for stream in inputs:  # at a large batch, a call for each stream would slow decoding
            if type(stream) is not Stream or stream._runtime is not self or stream._closed or stream._fault:
                self._check_stream(stream)
        return list(inputs)

    def _check_call(self, inputs: Mapping[Stream, Ids]) -> tuple[list[Stream], list[Ids]]:
        streams = self._check_streams(inputs)
        return streams, check_rows(inputs.values(), self.vocab_size, self._backend.queue)

    def _plan(self, rows: list[Ids], last_only: bool) -> Iterator[list[Piece]]:
        tokens = self._backend.block_tokens
        tokens = tokens if last_only else min(tokens, self._block_logits)
        return self._backend.plan(list(map(len, rows)), tokens, self._block_logits, last_only)

    def _begin(self, streams: list[Stream]) -> list[int]:
        for stream in streams:
            stream._fault = _INTERRUPTED
        return [stream._slot for stream in streams]

    def _finish(
        self, streams: list[Stream], rows: Sequence[Sized], results: list[T], failed: set[int]
    ) -> dict[Stream, T]:
        sound = dict(zip(streams, results, strict=True))
        for row in failed:
            streams[row]._fault = _WENT_NON_FINITE
            del sound[streams[row]]
        for stream, length in zip(streams, map(len, rows), strict=True):
            if stream._fault is _INTERRUPTED:
                stream._length += length
                stream._fault = None
        if failed:
            bad = [streams[row] for row in sorted(failed)]
            which = repr(bad[0]) + (f" and {len(bad) - 1} more" if len(bad) > 1 else "")
            advice = ", and export as bf16 if f16 overflows" if self._bundle.manifest.dtype == "f16" else ""
            if self._backend.state_dtype == "f16":
                advice += ", and load with state_dtype='f32' if the state overflows"
            raise NonFiniteError(f"{which} {_WENT_NON_FINITE}: reset or close it{advice}", bad, sound)
        return sound


def _check_slots(max_streams: int) -> int:
    if not is_whole(max_streams) or not 1 <= max_streams <= MAX_STREAMS:
        raise ValueError(f"max_streams must be a whole number from 1 to {MAX_STREAMS}, not {max_streams!r}")
    return int(max_streams)


def _check_result(size: int, what: str) -> None:
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"these {what} would take {size / 2**30:.1f} GiB, and one call returns at most "
            f"{MAX_RESULT_BYTES >> 30}: pass last_only=True, or feed the tokens in parts"
        )


def _draw(streams: list[Stream], samplers: Mapping[Stream, Sampler]) -> list[Draw]:
    if not isinstance(samplers, Mapping):
        raise ValueError(f"samplers must be a dict from stream to Sampler, not {type(samplers).__name__}")
    chosen = list(map(samplers.get, streams))
    for sampler in chosen:
        if sampler is not None and not isinstance(sampler, Sampler):
            raise ValueError(f"each value of samplers must be a Sampler, not {type(sampler).__name__}")
    return [sampler.draw() if sampler else GREEDY for sampler in chosen]


class Stream:
    """One sequence's state. It holds a slot of its runtime until it is closed or garbage-collected."""

    def __init__(self, runtime: Runtime, slot: int, length: int) -> None:
        """Use `Runtime.open`."""
        self._runtime = runtime
        self._slot = slot
        self._length = length
        self._fault: str | None = None
        self._closed = False

    @property
    def length(self) -> int:
        """How many tokens the state has taken in."""
        return self._length

    @overload
    def feed(self, ids: Ids, *, last_only: bool = False, on_device: Literal[False] = False) -> np.ndarray: ...

    @overload
    def feed(self, ids: Any, *, last_only: bool = False, on_device: bool = False) -> Any: ...

    def feed(self, ids: Any, *, last_only: bool = False, on_device: bool = False) -> Any:
        """`Runtime.feed` for this stream alone: ids to logits, or a module's inputs to its outputs."""
        return self._runtime.feed({self: ids}, last_only=last_only, on_device=on_device)[self]

    def fork(self) -> Stream:
        """A new, independent stream with this one's state."""
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self)
            return runtime._occupy(lambda slot: runtime._backend.copy(self._slot, slot), self._length)

    def snapshot(self) -> bytes:
        """The state as bytes, for `Runtime.restore`."""
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self)
            state, length = runtime._backend.read(self._slot), self._length
        return snapshots.encode(runtime._bundle.manifest, state, length)

    def reset(self) -> None:
        """Go back to zero state, which also cures a failed stream."""
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self, sound=False)
            self._fault = _INTERRUPTED
            runtime._backend.clear(self._slot)
            self._length, self._fault = 0, None

    def close(self) -> None:
        """Give the slot back. Closing twice is harmless."""
        with self._runtime._lock:
            self._release()

    def _release(self) -> None:
        if not self._closed:
            self._closed = True
            self._runtime._free.append(self._slot)

    def __del__(self) -> None:
        self._release()  # without the lock, which this thread may hold; an append is atomic

    def __reduce__(self) -> Any:
        raise TypeError("a stream can't be copied or pickled: use `fork` or `snapshot`")

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Stream {self._slot}, {'closed' if self._closed else f'{self._length} tokens in'}>"

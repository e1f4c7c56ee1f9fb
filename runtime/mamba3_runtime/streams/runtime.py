"""A pool of streams over one back end.

A call is checked whole before anything runs. Its streams are then noted until it has finished, and marked as
failed if it never does, so no exception, wherever it lands, leaves a half-advanced stream that looks valid.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, overload
from weakref import WeakSet

import numpy as np

from mamba3_plugins.cuda.queues import stream_handle
from mamba3_runtime.backends import Backend, open_backend
from mamba3_runtime.backends.base import OnLaunch
from mamba3_runtime.bundle import snapshot as snapshots
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.bundle.snapshot import Parked
from mamba3_runtime.errors import NonFiniteError, PoolFullError, StreamError
from mamba3_runtime.streams.batching import FrameBatcher, TokenBatcher
from mamba3_runtime.streams.framing import Framer, Step
from mamba3_runtime.streams.inputs import Ids, check_total
from mamba3_runtime.streams.results import DeviceArrays, HostArrays, Results, Tokens
from mamba3_runtime.streams.stacked import StackedCall, Stacker, stack
from mamba3_runtime.streams.stream import INTERRUPTED, Stream
from mamba3_runtime.text.sampling import Sampler, draw_batch, is_whole
from mamba3_runtime.text.tokenizer import Tokenizer
from mamba3_runtime.updating import changes
from mamba3_runtime.updating.adapters import Adapter, Adapters

MAX_STREAMS = 1 << 16
_WENT_NON_FINITE = "gave NaN or infinity"
_FORKED = (
    "the runtime was loaded before fork(), and CUDA does not work in the child: "
    "start workers with 'spawn', and load the runtime in each"
)
_on_a_gpu: WeakSet[Runtime] = WeakSet()


def _close_in_child() -> None:
    """The child has no CUDA context and none of the parent's threads, one of which may have held the lock."""
    for runtime in _on_a_gpu:
        runtime._lock, runtime._changing = threading.Lock(), threading.Lock()
        runtime._closed = runtime._is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


class Runtime:
    """A loaded model and the state of its streams. Threads may share one; their calls run one at a time.

    Attributes:
        backend, device: The back end that was chosen, and "cpu" or "cuda:N".
        max_streams: How many streams may be open at once.
        vocab_size: A language model's, without padding. It is 0 for any other module.
        inputs, outputs: The name, dtype, shape, rate and delay of each array that a call takes and gives.
        manifest: The bundle's manifest, or what a live module's would be.
    """

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        """Use `Runtime.load` or `Runtime.from_module`."""
        self._lock = threading.Lock()
        self._changing = threading.Lock()  # held for the whole of a reload or a change of adapters
        self._streams: WeakSet[Stream] = WeakSet()
        self._adapters = Adapters()
        self._advancing: list[Stream] = []  # of the call in progress, or of one that did not end
        self._set_aside: dict[Stream, None] = {}  # streams whose slots may be taken, oldest first
        self._reloads = self._resets = 0  # all reloads, and those without keep_state
        self._closed = self._is_forked = False
        if backend.device != "cpu":
            _on_a_gpu.add(self)
        self._free = list(reversed(range(backend.slots)))
        self._use(bundle, backend)

    def _use(self, bundle: Bundle, backend: Backend) -> None:
        self._bundle, self._backend = bundle, backend
        self.manifest = manifest = bundle.manifest
        self._batcher = TokenBatcher(backend) if manifest.kind == LANGUAGE_MODEL else FrameBatcher(backend)
        self._stacker = Stacker(backend, self._batcher)
        self._framer = Framer(manifest, backend.queue) if manifest.framing else None
        self.backend = backend.name
        self.device = backend.device
        self.max_streams = backend.slots
        self.vocab_size = manifest.vocab_size or 0
        self.inputs, self.outputs = manifest.public.inputs, manifest.public.outputs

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
        """Load a bundle. Later changes to its folder have no effect on the runtime.

        Args:
            path: The folder that export wrote.
            backend: auto, tensorrt, torch or onnxruntime.
            max_streams: How many streams may be open at once.
            device: auto, cpu, cuda or cuda:N.
            cuda_stream: The CUDA stream, or its handle, to queue work on. It must outlive the runtime.
            state_dtype: f32 or, on a GPU, f16, which is smaller, faster at large batches, and less exact.

        Raises:
            BundleError: The bundle is missing, damaged or too new, or was replaced while it was being read.
            BackendUnavailableError: The back end can't run here.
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
        fixed_shapes: bool = False,
        time_axis: int | Mapping[str, int] | None = None,
        cuda_graphs: bool = True,
    ) -> Runtime:
        """Stream a torch module on its own device. Each call uses its weights as they are then.

        `example_inputs`, `whole_sequence`, `fixed_shapes` and `time_axis` are as for `export`. Without
        `cuda_graphs`, a module's `forward` runs on every call. Raises ValueError, with the cause, for a
        module that `export` would refuse.
        """
        from mamba3_runtime.backends.pytorch.module import open_module

        options = whole_sequence, cuda_graphs, fixed_shapes, time_axis
        return cls(*open_module(module, example_inputs, _check_slots(max_streams), *options))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The bundle's tokenizer, if it was exported with one."""
        return self._bundle.tokenizer()

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the loaded adapters."""
        return tuple(self._adapters.named)

    def load_adapter(self, name: str, source: str | os.PathLike[str], *, keep_state: bool = False) -> None:
        """Load a LoRA adapter, from a folder or a Hugging Face id, for `open(adapter=name)`.

        If the name is taken, new streams get these weights. Open streams stay on the old ones or, with
        `keep_state`, carry their state over, which is an approximation. Raises OSError or ValueError, and
        changes nothing, if the adapter can't be read, doesn't fit, or can't run on this back end.
        """
        changes.load_adapter(self, name, source, keep_state)

    def unload_adapter(self, name: str) -> None:
        """Take the name away. Its open streams go on, and its memory is freed when the last has closed."""
        changes.unload_adapter(self, name)

    def reload(self, bundle: str | os.PathLike[str], *, keep_state: bool) -> None:
        """Switch, between two calls, to a bundle with the same architecture and tokenizer.

        With `keep_state` the open streams carry their state over, which is an approximation. Without it they
        are reset. Adapters stay loaded. Raises what `load` does, and the old model then goes on unchanged.
        """
        changes.reload(self, bundle, keep_state)

    def open(self, *, adapter: str | Adapter | None = None) -> Stream:
        """A new stream, with zero state, on a loaded `adapter` or none.

        Raises PoolFullError if `max_streams` are open, and ValueError for an unknown adapter.
        """
        with self._lock:
            return self._occupy(self._clear, 0, self._adapters.find(adapter))

    def restore(self, snapshot: bytes, *, keep_state: bool = False) -> Stream:
        """A new stream that continues from `Stream.snapshot`'s bytes, from any process and back end.

        Raises SnapshotError if they are damaged, need an adapter that isn't loaded or, unless `keep_state`
        asks for that approximation, are from other weights. Raises PoolFullError as `open` does.
        """
        return self.resume(self.parse_snapshot(snapshot, keep_state=keep_state))

    # From here to `snapshot_of` is the interface for schedulers. They swap streams out with `Stream.park`,
    # which neither checksums the state nor names weights.

    @property
    def free_slots(self) -> int:
        """How many slots hold no stream, not even one that is set aside."""
        return len(self._free)

    @property
    def weights_version(self) -> int | None:
        """A number that changes with the weights. A live module has none, as its own can change unseen."""
        return self._reloads if self.manifest.files else None

    def find_adapter(self, adapter: str | Adapter | None) -> Adapter | None:
        """The adapter that `open` would use now. Raises ValueError for an unknown one."""
        return self._adapters.find(adapter)

    def check_length(self, length: int) -> None:
        """Raise ValueError if an input of this length can neither run whole nor be cut."""
        list(self._batcher.plan([length], False))

    def resume(self, parked: Parked) -> Stream:
        """A new stream that continues from a state that this runtime parked or parsed."""
        with self._lock:
            self._check_parked(parked)
            backend, (state, length, adapter, _, held) = self._backend, parked
            return self._occupy(
                lambda slot: backend.transfers.write(backend.states, slot, state), length, adapter, held
            )

    def prepare_swap(self, resuming: Parked | None, parking: bool) -> bool:
        """Start copying a state to the GPU in the background, ahead of its `resume`.

        Returns whether that `resume`, and a `park` if `parking`, would now return without waiting for a copy.
        """
        with self._lock:
            self._check_open()
            return self._backend.transfers.prepare(resuming.state if resuming else None, parking)

    def parse_snapshot(self, snapshot: bytes, *, keep_state: bool = False) -> Parked:
        """A snapshot's state, without a slot. Raises SnapshotError as `restore` does."""
        changes.check_flag(keep_state)
        resets = self._resets
        parked = snapshots.decode(self._bundle.current_manifest(), snapshot, keep_state)
        adapter = parked.adapter and self._adapters.match(parked.adapter, keep_state)
        return parked._replace(adapter=adapter, resets=resets)

    def snapshot_of(self, parked: Parked) -> bytes:
        """The bytes that `Stream.snapshot` would give for this state."""
        self._check_parked(parked)
        return snapshots.encode(self._bundle.current_manifest(), *parked[:3], parked.held)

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
        """Advance each stream by its own input, as one batch.

        Args:
            inputs: By stream, token ids, or a module's dict of arrays, (time, ...). A module's only input
                may be a bare array. On a GPU they may be device arrays.
            last_only: Return only the last position. A language model then computes no other logits.
            on_device: Leave a language model's logits on the GPU, as `DeviceArray`s.

        Returns:
            By stream, float32 logits, (time, padded vocabulary), or a module's dict of arrays. For a bare
            input, a module's only output is bare too.

        Raises:
            ValueError, StreamError: The call was refused, and no stream has changed.
            NonFiniteError: Some streams gave NaN or infinity, and need a reset. The others advanced.
        """
        if on_device:
            self._check_language_model("on_device", "`feed_stacked`")
        with self._lock:
            streams, slots = self._check_streams(inputs)
            if framer := self._framer:
                steps = [framer.feed(stream._held, stream._length, inputs[stream]) for stream in streams]
                return self._run_framed(framer, streams, steps, last_only)
            if not self.vocab_size and (call := self._as_stacked(inputs, last_only)):
                self._run_stacked(streams, slots, call, False)
                return dict(zip(streams, call.by_row(), strict=True))
            rows, lengths = self._batcher.check(inputs.values())
            if on_device:
                results: Results = DeviceArrays(self._backend, lengths, last_only)
            else:
                results = HostArrays(self._backend, rows, lengths, last_only)
            return self._run(streams, slots, rows, lengths, last_only, results)

    def feed_stacked(
        self, streams: Iterable[Stream], inputs: Any, *, last_only: bool = False, on_device: bool = False
    ) -> Any:
        """`feed` for inputs of one length, with the streams along the first axis of inputs and outputs.

        Args:
            streams: The stream of each row. None may come twice.
            inputs: Token ids, (streams, time), or a module's dict of arrays, (streams, time, ...). A module's
                only input may be a bare array. On a GPU they may be device arrays.
            last_only: Return only the last position.
            on_device: Leave the outputs on the GPU, as `DeviceArray`s.

        Raises what `feed` does. A `NonFiniteError`'s `results` are by stream, as they are there.
        """
        if not isinstance(streams, Iterable):
            raise ValueError(f"give a list of streams, one for each row, not {type(streams).__name__}")
        streams = list(streams)
        with self._lock:
            slots = self._check_each(streams)
            if len(set(slots)) < len(slots):
                raise ValueError("a stream is named twice, and can take only one row of a call")
            if framer := self._framer:
                steps = framer.feed_stacked([(x._held, x._length) for x in streams], inputs, on_device)
                return framer.stack(list(self._run_framed(framer, streams, steps, last_only).values()))
            call = self._stacker.check(inputs, len(streams), last_only, on_device)
            self._run_stacked(streams, slots, call, on_device)
            return call.stacked()

    def sample(
        self,
        inputs: Mapping[Stream, Ids],
        samplers: Mapping[Stream, Sampler] | None = None,
        *,
        on_launch: OnLaunch = None,
    ) -> dict[Stream, int]:
        """Advance each stream by its own ids, and return its next token, which is not fed.

        A stream that has no entry in `samplers` is greedy. A sampler's penalties and schema follow the ids
        and tokens of the calls that it is given to. On a GPU the logits never leave the device, and
        `on_launch` is called while it works; it must not call this runtime. Raises what `feed` does.
        """
        self._check_language_model("sample")
        with self._lock:
            streams, slots = self._check_streams(inputs)
            rows, lengths = self._batcher.check(inputs.values())
            if 0 in lengths:
                raise ValueError("each stream needs at least one token id to choose the next from")
            tokens = Tokens(self._backend, *draw_batch(streams, samplers, rows, self.vocab_size), on_launch)
            try:
                chosen = self._run(streams, slots, rows, lengths, True, tokens)
            except NonFiniteError:
                tokens.accept()  # the other streams have advanced
                raise
            tokens.accept()
            return chosen

    def close(self) -> None:
        """Close every stream and release the model."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._stacker.close()
                self._backend.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Runtime {self._bundle.path}: {self.backend} on {self.device}>"

    def _occupy(
        self, fill: Callable[[int], None], length: int, adapter: Adapter | None, held: bytes = b""
    ) -> Stream:
        self._check_open()
        if not self._free and self._set_aside:
            next(iter(self._set_aside))._release()
        if not self._free:
            raise PoolFullError(
                f"all {self.max_streams} streams are in use: close one, or load with a larger max_streams"
            )
        stream = Stream(self, self._free.pop(), length)
        try:
            stream._adapter, stream._held = adapter, held or bytes(self.manifest.held.itemsize)
            self._streams.add(stream)
            self._backend.assign_adapter(stream._slot, adapter.weights.index if adapter else 0)
            fill(stream._slot)
        except BaseException:
            stream._release()
            raise
        return stream

    def _clear(self, slot: int) -> None:
        with self._backend.states() as pool:
            pool.clear(slot)

    def _copy(self, source: int, target: int) -> None:
        with self._backend.states() as pool:
            pool.copy(source, target)

    def _check_parked(self, parked: Parked) -> None:
        self._adapters.find(parked.adapter)  # another runtime's has another number here
        if parked.resets not in (None, self._resets):
            raise StreamError("this state was parked before a reload without keep_state: open a new stream")

    def _fail_call(self) -> None:
        """Mark the streams of a call that did not end. Checks repeat this, as it can be interrupted too."""
        for stream in self._advancing:
            stream._fault = INTERRUPTED
        self._advancing = []

    def _check_open(self) -> None:
        if self._closed:
            raise StreamError(_FORKED if self._is_forked else "the runtime is closed: load the bundle again")

    def _check_stream(self, stream: Any, *, allow_failed: bool = False) -> None:
        self._check_open()
        self._fail_call()
        if not isinstance(stream, Stream) or stream._runtime is not self:
            raise StreamError(f"{stream!r} is not a stream of this runtime: get one from `open` or `restore`")
        if stream._closed:
            raise StreamError("the stream is closed: open a new one")
        if stream._fault and not allow_failed:
            raise StreamError(f"{stream!r} {stream._fault}, so its state is lost: reset or close it")

    def _check_language_model(self, what: str, instead: str = "plain `feed`") -> None:
        if self.manifest.kind != LANGUAGE_MODEL:
            raise ValueError(
                f"{what} is for language models, and {self._bundle.path} is not one: use {instead}"
            )

    def _check_streams(self, inputs: Mapping[Stream, Any]) -> tuple[list[Stream], list[int]]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            self._check_open()
            raise ValueError(f"give a dict from stream to {self._batcher.takes}, not {type(inputs).__name__}")
        return (streams := list(inputs)), self._check_each(streams)

    def _check_each(self, streams: list[Stream]) -> list[int]:
        """The streams' slots. At a large batch, each pass over the streams shows in a call's time."""
        self._check_open()
        if self._advancing:
            self._fail_call()
        slots = [
            x._slot
            for x in streams
            if type(x) is Stream and x._runtime is self and not (x._closed or x._fault)
        ]
        if len(slots) < len(streams):
            for stream in streams:
                self._check_stream(stream)
            slots = [stream._slot for stream in streams]  # of a subclass
        self._backend.check()
        return slots

    def _as_stacked(self, inputs: Mapping[Stream, Any], last_only: bool) -> StackedCall | None:
        """The call in its quicker form, if the streams' inputs are alike and sound."""
        if (stacked := stack(inputs.values())) is None:
            return None
        try:
            return self._stacker.check(stacked, len(inputs), last_only, False)
        except ValueError:  # the checks of one stream's input will say what is wrong with it
            return None

    def _run(
        self,
        streams: list[Stream],
        slots: list[int],
        rows: list[Any],
        lengths: list[int],
        last_only: bool,
        results: Results,
    ) -> dict[Stream, Any]:
        blocks, failed = list(self._batcher.plan(lengths, last_only)), []
        self._advancing = streams
        try:
            for block in blocks:
                failed += results.add(block, self._batcher.pack(block, rows, slots, last_only))
        except BaseException:
            self._fail_call()
            raise
        for stream, length in zip(streams, lengths, strict=True):
            stream._length += length
        values = dict(zip(streams, results.values, strict=True))
        if failed:
            raise self._non_finite(values, failed, lengths)
        self._advancing = []
        return values

    def _run_framed(
        self, framer: Framer, streams: list[Stream], steps: list[Step], last_only: bool
    ) -> dict[Stream, Any]:
        rows, hops = [step.inputs for step in steps], [step.hops for step in steps]
        check_total(sum(hops) * framer.hop)
        results, blocks = HostArrays(self._backend, rows, hops, False), list(self._batcher.plan(hops, False))
        lengths = [-step.before if step.frames is None else step.frames for step in steps]
        slots, failed, values = [stream._slot for stream in streams], [], dict[Stream, Any]()
        self._advancing = streams
        try:
            for block in blocks:
                failed += results.add(block, self._batcher.pack(block, rows, slots, False))
            for stream, step, outputs, length in zip(streams, steps, results.values, lengths, strict=True):
                values[stream] = framer.finish(step, outputs, last_only)
                stream._held, stream._length = step.held.tobytes(), stream._length + length
                if step.frames is None:
                    self._clear(stream._slot)
        except BaseException:
            self._fail_call()
            raise
        if failed:
            raise self._non_finite(values, failed, lengths)
        self._advancing = []
        return values

    def _run_stacked(
        self, streams: list[Stream], slots: list[int], call: StackedCall, on_device: bool
    ) -> None:
        self._advancing, time = streams, call.time
        try:
            failed = self._stacker.run(call, slots, on_device)
        except BaseException:
            self._fail_call()
            raise
        for stream in streams:
            stream._length += time
        if failed:
            raise self._non_finite(
                dict(zip(streams, call.by_row(), strict=True)), failed, [time] * len(streams)
            )
        self._advancing = []

    def _non_finite(self, values: dict[Stream, Any], failed: list[int], lengths: list[int]) -> NonFiniteError:
        """End the call with these rows' streams failed."""
        for row in set(failed):
            self._advancing[row]._fault = _WENT_NON_FINITE
            self._advancing[row]._length -= lengths[row]
        self._advancing = []
        bad = [stream for stream in values if stream._fault]
        which = repr(bad[0]) + (f" and {len(bad) - 1} more" if len(bad) > 1 else "")
        advice = ", and export as bf16 if f16 overflows" if self.manifest.dtype == "f16" else ""
        if self._backend.state_dtype == "f16":
            advice += ", and load with state_dtype='f32' if the state overflows"
        others = {stream: value for stream, value in values.items() if not stream._fault}
        return NonFiniteError(f"{which} {_WENT_NON_FINITE}: reset or close it{advice}", bad, others)


def _check_slots(max_streams: int) -> int:
    if not is_whole(max_streams) or not 1 <= max_streams <= MAX_STREAMS:
        raise ValueError(f"max_streams must be a whole number from 1 to {MAX_STREAMS}, not {max_streams!r}")
    return int(max_streams)

"""A handle on one slot of a runtime. It is the runtime's other half, and works under the runtime's lock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from mamba3_runtime.bundle import snapshot as snapshots
from mamba3_runtime.bundle.snapshot import Parked
from mamba3_runtime.streams.framing import no_frames
from mamba3_runtime.streams.inputs import Ids
from mamba3_runtime.updating.adapters import Adapter

if TYPE_CHECKING:
    from mamba3_runtime.streams.runtime import Runtime

INTERRUPTED = "was in a call that failed or was interrupted"


class Stream:
    """One sequence's state. It holds a slot of its runtime until it is closed or garbage-collected."""

    def __init__(self, runtime: Runtime, slot: int, length: int) -> None:
        """Use `Runtime.open`."""
        self._runtime = runtime
        self._slot = slot
        self._length = length
        self._fault: str | None = None
        self._adapter: Adapter | None = None
        self._held = b""  # see `Manifest.held`; its frames and arrays count as zeros while the length is 0
        self._closed = False

    @property
    def length(self) -> int:
        """How many tokens the state has taken in."""
        return self._length

    @property
    def adapter(self) -> str | None:
        """The name of its adapter, while it is open."""
        return adapter.name if (adapter := self._adapter) else None

    @overload
    def feed(self, ids: Ids, *, last_only: bool = False, on_device: Literal[False] = False) -> np.ndarray: ...

    @overload
    def feed(self, ids: Any, *, last_only: bool = False, on_device: bool = False) -> Any: ...

    def feed(self, ids: Any, *, last_only: bool = False, on_device: bool = False) -> Any:
        """`Runtime.feed` for this stream alone: ids to logits, or a module's inputs to its outputs."""
        return self._runtime.feed({self: ids}, last_only=last_only, on_device=on_device)[self]

    def flush(self) -> Any:
        """End the sequence: return the outputs that were waiting for later input, and reset the stream.

        They come as `feed` gave them, with no frames if the module has no delay. Raises what `feed` does.
        """
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self)
            if (framer := runtime._framer) and not runtime.manifest.whole_calls:
                return runtime._run_framed(framer, [self], [framer.flush(self._held, self._length)], False)[
                    self
                ]
        self.reset()
        return no_frames(runtime.manifest.public)

    def fork(self) -> Stream:
        """A new, independent stream with this one's state. Raises PoolFullError if there is no free slot."""
        with self._runtime._lock:
            return self._fork()

    def snapshot(self) -> bytes:
        """The state as bytes, for `Runtime.restore`. Raises StreamError if the stream is closed or failed."""
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self)
            backend, draft = (
                runtime._backend,
                snapshots.Draft(runtime.manifest.state_bytes, self._adapter, self._held),
            )
            backend.transfers.read_into(backend.states, self._slot, draft.body())
            return draft.finish(runtime._bundle.current_manifest(), self._length)

    def park(self) -> Parked:
        """Close the stream, and move its state to host memory for `Runtime.resume`: from a GPU, in the
        background."""
        with self._runtime._lock:
            parked = self._read(self._adapter)
            self._release()
        return parked

    # The prefix cache keeps states through the next four. It keys them by adapter, so they hold on to none.

    def copy_to_host(self) -> Parked:
        """The state as `park` gives it, while the stream goes on."""
        with self._runtime._lock:
            return self._read(None)

    def set_aside(self) -> None:
        """Leave the stream open only until a reload, or until another stream needs its slot."""
        with self._runtime._lock:
            self._set_aside()

    def fork_aside(self) -> Stream:
        """`fork` and `set_aside` at once, so that the fork never keeps another thread from a slot."""
        with self._runtime._lock:
            (fork := self._fork())._set_aside()
        return fork

    def assign(self, source: Stream | Parked) -> None:
        """Take a copy of another state, and keep the adapter. Raises StreamError if that state is lost."""
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self)
            self._fault = INTERRUPTED
            if isinstance(source, Stream):
                runtime._check_stream(source)
                runtime._copy(source._slot, self._slot)
                self._held = source._held
            else:
                runtime._check_parked(source)
                runtime._backend.transfers.write(runtime._backend.states, self._slot, source.state)
                self._held = source.held
            self._length, self._fault = source.length, None

    def reset(self) -> None:
        """Go back to zero state, which also makes a failed stream usable again."""
        runtime = self._runtime
        with runtime._lock:
            runtime._check_stream(self, allow_failed=True)
            self._fault = INTERRUPTED
            runtime._clear(self._slot)
            self._length, self._fault = 0, None

    def close(self) -> None:
        """Give the slot back. Closing twice is harmless."""
        with (runtime := self._runtime)._lock:
            self._release()
            if not runtime._closed:
                runtime._adapters.collect(runtime._backend)

    def _fork(self) -> Stream:
        (runtime := self._runtime)._check_stream(self)
        return runtime._occupy(
            lambda slot: runtime._copy(self._slot, slot), self._length, self._adapter, self._held
        )

    def _set_aside(self) -> None:
        self._adapter = None
        self._runtime._set_aside[self] = None

    def _read(self, adapter: Adapter | None) -> Parked:
        self._runtime._check_stream(self)
        backend = self._runtime._backend
        state = backend.transfers.read(backend.states, self._slot)
        return Parked(state, self._length, adapter, self._runtime._resets, self._held)

    def _release(self) -> None:
        if not self._closed:
            self._closed, self._adapter = True, None
            self._runtime._set_aside.pop(self, None)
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

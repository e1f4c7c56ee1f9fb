"""Moving streams' state between a back end's pool and host memory.

On a GPU, one kernel packs a slot into a device buffer, which frees the slot at once. A thread then copies
that buffer to the host, on a side stream and through pinned memory, while decoding goes on. Restoring is the
reverse. There is one such lane each way, so the memory that they hold is fixed at load.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.pools import Pool

PINNED_BYTES = 8 << 20  # for each lane
THREADED_BYTES = 1 << 20  # a smaller copy ends sooner than a thread could take it over
_COPIERS = 4  # filling new memory is bound by page faults, which threads take in parallel

State = Sequence[np.ndarray]
States = Callable[[], AbstractContextManager[Any]]  # a back end's `states`


class Transfers:
    """Copies in the caller's thread, for pools that can't be packed on a GPU."""

    def read(self, states: States, slot: int) -> State:
        """The slot's state. The slot may be reused at once, even if the state is still on its way."""
        with states() as pool:
            return pool.read(slot)

    def read_into(self, states: States, slot: int, target: np.ndarray) -> None:
        """Fill a flat float32 array with the slot's tensors, end to end."""
        if state := self.read(states, slot):
            np.concatenate(state, axis=None, out=target)

    def write(self, states: States, slot: int, state: State) -> None:
        with states() as pool:
            pool.write(slot, state)

    def prepare(self, incoming: State | None, outgoing: bool) -> bool:
        """Start what writing `incoming` needs. Whether that, and a read if `outgoing`, would now be quick."""
        return True

    def close(self) -> None:
        """Finish what is under way, and release the buffers."""


class _Arriving(Sequence[np.ndarray]):
    """A state that a lane is still copying. Reading it waits for that."""

    def __init__(self, arrays: list[np.ndarray], copied: Future[None]) -> None:
        self._arrays, self._copied = arrays, copied

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, index: Any) -> Any:
        self._copied.result()
        return self._arrays[index]

    def __reduce__(self) -> Any:
        return list, (list(self),)


def _submit(threads: ThreadPoolExecutor | None, work: Callable[[], Any]) -> Future[Any]:
    """Without threads, which Python also refuses once the main thread has ended, the work is done now."""
    if threads:
        with suppress(RuntimeError):
            return threads.submit(work)
    done: Future[Any] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done


class _Lane:
    """A device buffer for one packed state, and the means to copy it. It does one job at a time."""

    def __init__(self, size: int) -> None:
        self._queue = Queue(blocking=False)
        self._buffer = self._queue.allocate(size)
        self._memory, pinned = self._queue.allocate_pinned(max(4, min(size, PINNED_BYTES)))
        self.address, self._pinned = self._buffer.handle, pinned.view(np.float32)
        self._thread = ThreadPoolExecutor(1, "mamba3-transfer") if size >= THREADED_BYTES else None
        self._copiers = ThreadPoolExecutor(_COPIERS, "mamba3-copy")
        self.job = _submit(None, int)

    def start(self, work: Callable[[], None]) -> Future[Any]:
        self.job = _submit(self._thread, work)
        return self.job

    def wait(self) -> None:
        """Until the buffer is free, even if the last job failed, or was interrupted before it was noted."""
        wait([self.job, _submit(self._thread, int)])
        self._queue.synchronize()

    def download(self, target: np.ndarray) -> None:
        for at in range(0, len(target), len(self._pinned)):
            pinned = self._pinned[: len(target) - at]
            self._queue.copy(self._memory.handle, self.address + 4 * at, pinned.nbytes)
            self._queue.synchronize()
            self._copy(target[at : at + len(pinned)], pinned)

    def _copy(self, target: np.ndarray, source: np.ndarray) -> None:
        if source.nbytes < THREADED_BYTES:
            return np.copyto(target, source)
        # The threads take their slices from a list, so that none holds a view of `target` once it is done.
        pairs = list(zip(np.array_split(target, _COPIERS), np.array_split(source, _COPIERS), strict=True))
        for job in [_submit(self._copiers, lambda: np.copyto(*pairs.pop())) for _ in range(_COPIERS)]:
            job.result()

    def upload(self, state: State) -> None:
        sent = held = 0
        for array in state:
            values = array.reshape(-1)
            while len(values):
                count = min(len(values), len(self._pinned) - held)
                self._pinned[held : held + count], values = values[:count], values[count:]
                if (held := held + count) == len(self._pinned):
                    self._send(sent, held)
                    sent, held = sent + held, 0
        self._send(sent, held)

    def _send(self, at: int, count: int) -> None:
        self._queue.copy(self.address + 4 * at, self._memory.handle, 4 * count)
        self._queue.synchronize()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._copiers.shutdown()
        self._buffer.release()
        self._memory.release()


class PinnedTransfers(Transfers):
    """For a pool that has a `pack` method, and whose memory belongs to the CUDA `context`."""

    def __init__(self, pool: Pool, context: int) -> None:
        self._form = pool.form
        with entered(context):
            self._out, self._in = _Lane(4 * self._form.size), _Lane(4 * self._form.size)
        self._uploaded: State | None = None  # what the incoming lane holds, or is copying
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def read(self, states: States, slot: int) -> State:
        target = self._host_memory()
        self._pack(states, slot)
        copied = self._out.start(lambda: self._out.download(target))
        if copied.done():
            copied.result()
        return _Arriving(self._form.split(target), copied)

    def read_into(self, states: States, slot: int, target: np.ndarray) -> None:
        self._pack(states, slot)
        self._out.download(target)

    def write(self, states: States, slot: int, state: State) -> None:
        try:
            if self._uploaded is not state:
                self._start_upload(state)
            self._in.job.result()
        finally:
            self._uploaded = None
        with states() as pool:
            pool.pack(slot, self._in.address, back=True)

    def prepare(self, incoming: State | None, outgoing: bool) -> bool:
        if 4 * self._form.size < THREADED_BYTES:
            return True
        if incoming is not None and incoming is not self._uploaded and self._in.job.done():
            self._start_upload(incoming)
        arrived = incoming is None or (incoming is self._uploaded and self._in.job.done())
        return arrived and (not outgoing or self._out.job.done())

    def close(self) -> None:
        self._out.close()
        self._in.close()
        self._uploaded, self._spare = None, deque(maxlen=0)

    def _pack(self, states: States, slot: int) -> None:
        self._out.wait()
        with states() as pool:
            pool.pack(slot, self._out.address, back=False)

    def _start_upload(self, state: State) -> None:
        def upload() -> None:
            self._form.check(state)
            self._in.upload(state)

        self._uploaded = None
        self._in.wait()
        self._in.start(upload)
        self._uploaded = state

    def _host_memory(self) -> np.ndarray:
        """Mapping and unmapping a large array takes milliseconds, so the last one dropped is reused."""
        memory = self._spare.pop() if self._spare else np.empty(self._form.size, np.float32)
        lent = np.frombuffer(memory.data, np.float32)  # every view of it keeps it alive
        weakref.finalize(lent, self._spare.append, memory).atexit = False
        return lent

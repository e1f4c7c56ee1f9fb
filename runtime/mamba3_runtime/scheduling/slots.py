"""Assigns the runtime's slots to sessions, and swaps the least recently used ones out to host memory."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable

from mamba3_runtime.errors import PoolFullError
from mamba3_runtime.scheduling.checkpoints import Checkpoints
from mamba3_runtime.scheduling.jobs import Backup, OverloadedError, SessionState
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.stream import Stream


class Slots:
    def __init__(
        self,
        runtime: Runtime,
        cached: Checkpoints,
        max_temporary: int,
        lose: Callable[[SessionState, Exception], None],
    ) -> None:
        self._runtime, self._max_temporary, self._lose = runtime, max_temporary, lose
        self._cached = cached  # they lie in the slots that are not `used`
        self._idle: OrderedDict[SessionState, None] = OrderedDict()  # least recently used first
        self._temporary = 0  # parked states of calls without a session
        self.used = self.parked = self.swaps = 0

    @property
    def exhausted(self) -> bool:
        return self.used == self._runtime.max_streams and not self._idle

    def can_preempt(self, state: SessionState) -> bool:
        """Half of the room for temporary states is left to generations whose readers are slow."""
        return state.persistent or 2 * self._temporary < self._max_temporary

    def prepare(self, state: SessionState, reset: bool) -> bool:
        """Start the copy that `acquire` needs, if any. Whether it would now hold up no other stream."""
        parking = self.used == self._runtime.max_streams
        return state.stream is not None or self._runtime.prepare_swap(
            None if reset else state.parked, parking
        )

    def acquire(self, state: SessionState, reset: bool) -> bool:
        """Reserve a slot for the state until `mark_idle`. If all are busy, change nothing and give False."""
        self._idle.pop(state, None)
        if reset and state.stream is not None:
            state.stream.reset()
        while state.stream is None and not self._swap_in(state, reset):
            if not self._idle:
                return False
            victim = next(iter(self._idle))
            if victim.persistent or self._temporary < self._max_temporary:
                self.park(victim)
            else:
                message = "the generation was not being read, and its memory was needed"
                self._lose(victim, OverloadedError(message))
        state.length = 0 if reset else state.length
        return True

    def mark_idle(self, state: SessionState) -> None:
        if state.stream is not None:
            self._idle[state] = None
            self._idle.move_to_end(state)

    def park(self, state: SessionState) -> None:
        assert state.stream is not None
        try:
            parked = state.stream.park()
        except Exception as error:
            return self._lose(state, error)
        self.release(state)
        state.parked = parked
        self.parked += 1
        self._temporary += not state.persistent
        self.swaps += 1

    def back_up(self, state: SessionState) -> Backup:
        """Only a state that is in a slot, and is not zero, takes a copy."""
        if state.stream is None or not state.length:
            return Backup(state.parked, state.length)
        return Backup(state.stream.copy_to_host()._replace(adapter=state.adapter), state.length)

    def roll_back(self, state: SessionState, backup: Backup) -> None:
        self.release(state)
        state.parked, state.length = backup
        self.parked += state.parked is not None

    def take_stream(self, state: SessionState) -> Stream:
        """Count the state's slot as free, and leave it to the caller to close its stream."""
        stream, state.stream = state.stream, None
        assert stream is not None
        self._idle.pop(state, None)
        self.used -= 1
        return stream

    def release(self, state: SessionState) -> None:
        if state.stream is not None:
            self.take_stream(state).close()
        if state.parked is not None:
            self.parked -= 1
            self._temporary -= not state.persistent
        state.parked = None

    def _swap_in(self, state: SessionState, reset: bool) -> bool:
        runtime = self._runtime
        if self.used < runtime.max_streams:
            self._cached.free_slot()
            with contextlib.suppress(PoolFullError):  # the runtime has other users
                fresh = reset or state.parked is None
                stream = runtime.open(adapter=state.adapter) if fresh else runtime.resume(state.parked)
                self.release(state)
                state.stream = stream
                self.used += 1
        return state.stream is not None

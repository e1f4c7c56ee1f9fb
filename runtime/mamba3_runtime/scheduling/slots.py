"""Which lanes hold the runtime's slots. The others wait in host memory, as snapshots."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from mamba3_runtime.errors import PoolFullError
from mamba3_runtime.scheduling.jobs import Lane, OverloadedError
from mamba3_runtime.streams.runtime import Runtime


class Slots:
    def __init__(self, runtime: Runtime, max_parked: int, lose: Callable[[Lane, Exception], None]) -> None:
        self._runtime = runtime
        self._max_parked = max_parked
        self._lose = lose
        self._idle: OrderedDict[Lane, None] = OrderedDict()  # least recently used first
        self.used = 0
        self.parked = 0
        self.swaps = 0

    def adopt(self, lane: Lane) -> None:
        """Count a lane that was made from a snapshot."""
        self.parked += 1

    @property
    def exhausted(self) -> bool:
        return self.used == self._runtime.max_streams and not self._idle

    def acquire(self, lane: Lane) -> bool:
        """Give the lane a slot that is its own until `rest`, unless every slot is at work."""
        self._idle.pop(lane, None)
        while lane.stream is None:
            if self.used < self._runtime.max_streams and self._fill(lane):
                break
            if not self._idle:
                return False
            self._park(next(iter(self._idle)))
        return True

    def rest(self, lane: Lane) -> None:
        """The lane's slot may be taken, after those that have been idle for longer."""
        if lane.stream is not None:
            self._idle[lane] = None
            self._idle.move_to_end(lane)

    def release(self, lane: Lane) -> None:
        self._idle.pop(lane, None)
        if lane.stream is not None:
            lane.stream.close()
            self.used -= 1
        self.parked -= lane.parked is not None
        lane.stream = lane.parked = None

    def _fill(self, lane: Lane) -> bool:
        try:
            stream = self._runtime.open() if lane.parked is None else self._runtime.restore(lane.parked)
        except PoolFullError:  # the runtime has other users
            return False
        self.release(lane)
        lane.stream = stream
        self.used += 1
        return True

    def _park(self, lane: Lane) -> None:
        assert lane.stream is not None
        try:
            if not lane.kept and self.parked >= self._max_parked:
                raise OverloadedError("the generation was not being read, and its memory was needed")
            snapshot = lane.stream.snapshot()
        except Exception as error:
            self._lose(lane, error)
        else:
            self.release(lane)
            lane.parked = snapshot
            self.parked += 1
            self.swaps += 1

"""Sessions by the ids that clients give them. An id that isn't here is an error, never a fresh state."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from mamba3_runtime.scheduling import Scheduler, Session
from mamba3_runtime.server.wire import Parameters
from mamba3_runtime.updating.adapters import Adapter

NAMESPACE = "mamba3.namespace"  # in the ASGI scope: whose ids these are, if a router in front says so


class Key(NamedTuple):
    namespace: str
    id: int | str
    adapter: str = ""  # each model has its own ids


@dataclass
class _Entry:
    session: Session
    length: int  # counting the calls that are still queued
    used: float = field(default_factory=time.monotonic)
    calls: int = 0
    started: bool = True  # false until its first call has run
    ending: bool = False  # it stays here until its last call has run, and is saved if that never does

    def __post_init__(self) -> None:
        self.session.end_on_reset()  # its client must hear of that


class Sequences:
    """For one event loop. Idle sequences expire whenever the table is looked at."""

    def __init__(self, scheduler: Scheduler, idle_seconds: float) -> None:
        self._scheduler, self._idle_seconds = scheduler, idle_seconds
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # least recently used first

    def sessions(self) -> dict[Key, Session]:
        self.expire()
        return {key: x.session for key, x in self._entries.items() if x.started and not x.session.closed}

    def add(self, key: Key, session: Session) -> None:
        self._entries[key] = _Entry(session, session.length)

    def discard_model(self, adapter: str) -> None:
        for key in [key for key in self._entries if key.adapter == adapter]:
            self.discard(key)

    def discard(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            entry.session.close()

    def expire(self) -> None:
        expired, horizon = [], time.monotonic() - self._idle_seconds
        for key, entry in self._entries.items():
            if entry.used > horizon:
                break
            if not entry.calls:
                expired.append(key)
        for key in expired:
            self.discard(key)

    async def feed(
        self, key: Key, inputs: Any, length: int, options: Parameters, adapter: Adapter | None = None
    ) -> tuple[Any, int]:
        """The outputs, and the sequence's length after them. A refused call changes nothing."""
        self.expire()
        entry, start, offset = self._entries.get(key), options.sequence_start, options.sequence_offset
        if entry is not None and (entry.ending or entry.session.closed):
            entry = None
        if entry is not None and start and not entry.session.runs_on(adapter):
            entry = None  # it starts again on the adapter's newer weights
        if entry is None and not start:
            raise HTTPException(
                404,
                f"sequence {key.id!r} is not open: it was never started, has ended, was idle for "
                f"{self._idle_seconds:g} seconds, or was lost with a dropped request, a reload or a failed "
                "server. Send it from its beginning, with sequence_start",
            )
        before = entry.length if entry and not start else 0  # Triton too lets an open sequence start again
        if offset not in (None, before):
            raise HTTPException(
                409, f"sequence {key.id!r} has taken in {before} tokens, not sequence_offset {offset}"
            )
        entry = entry or _Entry(self._scheduler.open(adapter=adapter), 0, started=False)
        try:
            call = entry.session.feed(
                inputs, last_only=options.last_only, reset=start, close=options.sequence_end
            )
        except Exception:
            if not (entry.started or entry.calls):
                entry.session.close()
            raise
        self._entries[key], entry.ending = entry, options.sequence_end
        self._entries.move_to_end(key)
        entry.length = length = before + length
        entry.used, entry.calls = time.monotonic(), entry.calls + 1
        try:
            result = await call
            entry.started = True
            return result, length
        finally:
            entry.used, entry.calls = time.monotonic(), entry.calls - 1
            if self._entries.get(key) is entry:
                self._entries.move_to_end(key)
                if entry.session.closed:
                    del self._entries[key]

"""Sessions by the ids that clients give them. An id that isn't here is an error, never a fresh state."""

from __future__ import annotations

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from mamba3_runtime.scheduling import Scheduler, Session

NAMESPACE = "mamba3.namespace"  # in the ASGI scope: whose ids these are, where something in front knows


class Key(NamedTuple):
    namespace: str
    id: int | str


@dataclass
class _Entry:
    session: Session
    length: int  # counting the calls that are still queued
    used: float = field(default_factory=time.monotonic)
    calls: int = 0


class Sequences:
    """For one event loop. Idle sequences expire whenever the table is looked at."""

    def __init__(self, scheduler: Scheduler, idle_seconds: float) -> None:
        self._scheduler, self._idle_seconds = scheduler, idle_seconds
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # least recently used first

    def sessions(self) -> dict[Key, Session]:
        self.expire()
        return {key: entry.session for key, entry in self._entries.items() if not entry.session.closed}

    def add(self, key: Key, session: Session) -> None:
        self._entries[key] = _Entry(session, session.length)

    def expire(self) -> None:
        expired, horizon = [], time.monotonic() - self._idle_seconds
        for key, entry in self._entries.items():
            if entry.used > horizon:
                break
            if not entry.calls:
                expired.append(key)
        for key in expired:
            self._entries.pop(key).session.close()

    async def feed(
        self,
        key: Key,
        inputs: Any,
        length: int,
        *,
        start: bool,
        end: bool,
        offset: int | None,
        last_only: bool,
    ) -> tuple[Any, int]:
        """The outputs, and the sequence's length after them. A refused call changes nothing."""
        self.expire()
        entry = self._entries.get(key)
        if entry is not None and entry.session.closed:
            entry = None
        if entry is None and not start:
            raise self._not_open(key)
        before = entry.length if entry and not start else 0  # Triton too lets an open sequence start again
        if offset not in (None, before):
            raise HTTPException(
                409, f"sequence {key.id!r} has taken in {before} tokens, not sequence_offset {offset}"
            )
        session = entry.session if entry else self._scheduler.open()
        try:
            call = session.feed(inputs, last_only=last_only, reset=start)
        except Exception:
            if entry is None:
                session.close()
            raise
        entry = entry or _Entry(session, 0)
        self._entries.pop(key, None)
        if end:
            session.close()
        else:
            self._entries[key] = entry
        entry.length = length = before + length
        entry.used = time.monotonic()
        entry.calls += 1
        try:
            return await call, length
        finally:
            entry.calls -= 1
            entry.used = time.monotonic()
            if self._entries.get(key) is entry:
                self._entries.move_to_end(key)
                if entry.session.closed:
                    del self._entries[key]

    def _not_open(self, key: Key) -> HTTPException:
        return HTTPException(
            404,
            f"sequence {key.id!r} is not open: it was never started, has ended, was idle for "
            f"{self._idle_seconds:g} seconds, or was lost with a dropped request or a failed server. "
            "Send it from its beginning, with sequence_start",
        )

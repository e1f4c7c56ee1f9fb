"""The memory and the CPU time that requests take outside the scheduler."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from mamba3_runtime.scheduling import OverloadedError

T = TypeVar("T")
INLINE_BYTES = 1 << 14  # work on up to this much data is done on the event loop


class Budget:
    """What all of an app's requests share."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self.turns: defaultdict[int | str, asyncio.Lock] = defaultdict(asyncio.Lock)


class Resources(ExitStack):
    """One POST request's share, in `request.state.resources`. It unwinds when the response has been sent."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget, self._held = budget, 0
        self.body = bytearray()
        self.callback(lambda: self._count(-self._held))

    def reserve(self, size: int) -> None:
        """A request may take half of what the others leave free, so that smaller ones still find room."""
        others = self._budget.held - self._held
        if others and 2 * (self._held + size) > self._budget.limit - others:
            raise OverloadedError("other requests hold the memory that this one needs: try again later")
        self._count(size)

    async def compute(self, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """Do work on `size` bytes in a thread, unless that is few."""
        return work(*arguments) if size <= INLINE_BYTES else await self.in_thread(size, work, *arguments)

    async def in_thread(self, size: int | str, work: Callable[..., T], *arguments: Any) -> T:
        """Do work on `size` bytes, or of a named kind whose cost its size doesn't tell, in a thread.

        Sizes within a factor of 16 take turns, as does work of one kind. That bounds the temporary memory,
        and small work never waits for large work.
        """
        async with self._budget.turns[size if isinstance(size, str) else size.bit_length() // 4]:
            result = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
            try:
                return await asyncio.shield(result)
            finally:  # a thread can't be cancelled, so a request that is keeps its turn until the thread ends
                await asyncio.gather(result, return_exceptions=True)

    def _count(self, size: int) -> None:
        self._held += size
        self._budget.held += size

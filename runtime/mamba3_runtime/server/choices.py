"""Runs the choices of a text or chat completion on the scheduler."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from typing import Any

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.server.pieces import Choice
from mamba3_runtime.server.plans import Plan

_SPARE_CHOICES = 8  # queued beyond the number of slots, so that a freed slot is filled at once
_TOKENS_PER_TURN = 16  # of one choice, before other tasks get the event loop


class Choices:
    """The pieces of all of a request's choices, for `async for`. Unless it streams, a choice is one piece."""

    def __init__(self, scheduler: Scheduler, plan: Plan, kind: type[Choice], cleanup: ExitStack) -> None:
        self._scheduler, self._plan, self._kind = scheduler, plan, kind
        # The group ends with the last choice, so that a reload doesn't wait for the response to be read.
        self._running = cleanup.enter_context(ExitStack())
        self._group = self._running.enter_context(scheduler.group())
        # It holds one piece, so that a slow client slows its choices.
        self._pieces: asyncio.Queue[dict[str, Any] | Exception] = asyncio.Queue(1)
        self._starting = asyncio.Lock()  # other tasks get the event loop between two choices' starts
        self._unfinished = plan.asked.n * len(plan.prompts)
        self._unstarted = iter(range(self._unfinished))
        self._read, self._made = sum(len(prompt.ids) for prompt in plan.prompts), 0
        self._cached: dict[int, int] = {}  # of each prompt, the tokens that none of its choices had to feed
        for _ in range(min(self._unfinished, scheduler.runtime.max_streams + _SPARE_CHOICES)):
            cleanup.callback(asyncio.ensure_future(self._run_choices()).cancel)

    @property
    def usage(self) -> dict[str, Any]:
        """The counts so far."""
        return {
            "prompt_tokens": self._read,
            "completion_tokens": self._made,
            "total_tokens": self._read + self._made,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        openings = iter(self._kind.openings(self._plan))
        while self._unfinished:
            if isinstance(piece := await self._pieces.get(), Exception):
                raise piece
            self._unfinished -= piece["finish_reason"] is not None
            if not self._unfinished:
                self._running.close()
            for opening in openings:
                yield opening
            yield piece

    async def _run_choices(self) -> None:
        try:
            for index in self._unstarted:
                async with self._starting:  # a bias or a penalty takes milliseconds to set up
                    await asyncio.sleep(0)
                await self._run_choice(index)
        except Exception as error:
            await self._pieces.put(error)

    async def _run_choice(self, index: int) -> None:
        plan, asked = self._plan, self._plan.asked
        prompt = plan.prompts[which := index // asked.n]
        choice, seen, counted = self._kind(index, plan, prompt), 0, 0
        tokens = self._scheduler.generate(
            prompt.ids,
            max_tokens=plan.max_tokens,
            sampler=asked.sampler(index % asked.n, plan.schema),
            stop_ids=choice.completion.stop_ids,
            until=choice.completion.until,
            logprobs=asked.alternatives,
            echo=bool(prompt.offsets),
            group=self._group,
            adapter=plan.adapter,
            cache_salt=asked.cache_salt,
            checkpoints=prompt.checkpoints,
        )

        async def send(finish_reason: str | None) -> None:
            nonlocal counted
            self._made += choice.completion.tokens - counted
            if (counted := choice.completion.tokens) or finish_reason:
                self._cached[which] = min(tokens.cached_tokens, self._cached.get(which, len(prompt.ids)))
            await self._pieces.put(choice.take(finish_reason))

        with closing(tokens):
            async for token in tokens:
                if choice.push(token):
                    break
                if asked.stream and not tokens.ready and choice.pending:
                    await send(None)
                elif not (seen := seen + 1) % _TOKENS_PER_TURN:
                    await asyncio.sleep(0)
        await send(choice.completion.finish_reason)

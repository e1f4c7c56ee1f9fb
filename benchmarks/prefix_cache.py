"""What the prefix cache saves on a second turn and on eight choices, and what it costs the scheduler.

    python -m benchmarks.prefix_cache [--size siso-1.5b | --bundle FOLDER]
    python -m benchmarks.prefix_cache --bundle FOLDER --host-time

`--host-time` replaces the model's work with nothing, so any small bundle will do.
"""

from __future__ import annotations

import argparse
import asyncio
import time
from typing import Any

import numpy as np

from benchmarks.serving import CACHES, SHORT_PROMPT, SPARE_SLOTS, open_runtime, read
from mamba3_runtime import Runtime, Sampler, Scheduler
from mamba3_runtime.backends.base import Batch

REPLY, NEW_TOKENS, CHOICES = 16, 19, 8


def timed(scheduler: Scheduler, prompt: list[int], choices: int = 1) -> tuple[str, list[int]]:
    """A line on the time until each choice has its first token, and the last choice's reply."""
    start, before = time.perf_counter(), scheduler.stats().tokens
    with scheduler.group() as group:
        generations = [
            scheduler.generate(prompt, max_tokens=REPLY, sampler=Sampler(seed=seed), group=group)
            for seed in range(choices)
        ]
        firsts = [next(generation) for generation in generations]
        seconds = time.perf_counter() - start
        rests = [list(generation) for generation in generations]
    fed = scheduler.stats().tokens - before - choices * (REPLY - 1)
    line = f"{1e3 * seconds:,.1f} ms to the first token, {fed:,} prompt tokens fed"
    return line, [token.id for token in (firsts[-1], *rests[-1])]


def savings(runtime: Runtime, length: int, repeats: int) -> None:
    """The first repeat includes warming up."""
    random = np.random.default_rng(0)
    for _ in range(repeats):
        history, new, other = (
            random.integers(runtime.vocab_size, size=size).tolist()
            for size in (length - REPLY, NEW_TOKENS, length)
        )
        for name, limit in CACHES.items():
            with Scheduler(runtime, cache_bytes=limit) as scheduler:
                first, reply = timed(scheduler, history)
                print(f"cache {name}, first turn: {first}")
                print(f"cache {name}, second turn: {timed(scheduler, history + reply + new)[0]}")
                print(f"cache {name}, {CHOICES} choices: {timed(scheduler, other, CHOICES)[0]}", flush=True)


async def host_time(runtime: Runtime, streams: int, tokens: int, repeats: int) -> None:
    """The CPU time of the scheduler's thread, with the work of starting the generations."""
    clock: list[float] = []

    def pick(batch: Batch, *_: Any) -> list[int]:
        clock.append(time.thread_time())
        return [1] * len(batch.slots)

    async def run(scheduler: Scheduler, count: int) -> None:
        await asyncio.gather(*(read(scheduler, prompt, count) for prompt in prompts))

    runtime._backend.pick = pick  # type: ignore[method-assign, assignment]
    prompts = np.random.default_rng(0).integers(runtime.vocab_size, size=(streams, SHORT_PROMPT))
    seconds: dict[str, list[float]] = {name: [] for name in CACHES}
    for _ in range(repeats):
        for name, limit in CACHES.items():
            async with Scheduler(runtime, cache_bytes=limit) as scheduler:
                await run(scheduler, 64)
                start = clock[-1]
                await run(scheduler, tokens)
            seconds[name].append((clock[-1] - start) / tokens)
    for name, values in seconds.items():
        print(f"cache {name}: {1e6 * np.median(values):.0f} µs for a step of {streams}, at the median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", default="siso-1.5b")
    parser.add_argument("--bundle", help="in place of --size; it may run on a CPU")
    parser.add_argument("--history", type=int, default=2000, help="tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--host-time", action="store_true", help="of 128 generations of 768 tokens")
    options = parser.parse_args()
    with open_runtime(
        options.bundle, options.size, 128 + SPARE_SLOTS if options.host_time else 16
    ) as runtime:
        if options.host_time:
            asyncio.run(host_time(runtime, 128, 768, options.repeats))
        else:
            savings(runtime, options.history, options.repeats)


if __name__ == "__main__":
    main()

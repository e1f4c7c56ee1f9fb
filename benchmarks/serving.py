"""What the scheduler costs: many generations through it, against a bare loop over `Runtime.sample`.

    python -m benchmarks.serving [--quick] [--size siso-1.5b | --bundle FOLDER] [--streams 128]

It then measures the gaps between tokens, as their readers see them, while long prompts arrive. Both run with
the prefix cache off and on. No prompt ever hits, so the difference is what the cache costs.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import gc
import time
import uuid
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mamba3_runtime import Runtime, Sampler, Scheduler
from mamba3_runtime.scheduling.cache import DEFAULT_BYTES

SHORT_PROMPT = 16
SPARE_SLOTS = 4  # for the long prompts
CACHES = {"off": 0, "on": DEFAULT_BYTES}
QUICK = {"size": "siso-187m", "tokens": 192, "long_prompt": 2048, "period": 0.1}


def bare_rate(runtime: Runtime, prompts: np.ndarray, steps: int, temperature: float) -> float:
    """Tokens a second in decoding alone: opening the streams and reading the prompts are not timed."""
    inputs = {runtime.open(): prompt for prompt in prompts}
    samplers = {stream: Sampler(temperature, seed=0) for stream in inputs} if temperature else None
    warm_up = 8
    for step in range(warm_up + steps):
        if step == warm_up:
            start = time.perf_counter()
        inputs = {stream: [token] for stream, token in runtime.sample(inputs, samplers).items()}
    seconds = time.perf_counter() - start
    for stream in inputs:
        stream.close()
    return len(prompts) * steps / seconds


def swap_seconds(runtime: Runtime) -> float:
    """How long decoding waits while one state moves to host memory and one comes back."""
    times = []
    with runtime.open() as stream:
        for _ in range(5):
            start = time.perf_counter()
            runtime.restore(stream.snapshot()).close()
            times.append(time.perf_counter() - start)
    return float(np.median(times))


async def read(scheduler: Scheduler, prompt: np.ndarray, tokens: int, temperature: float = 0) -> list[float]:
    """When each token of one generation arrived."""
    sampler = Sampler(temperature, seed=0)
    generation = scheduler.generate(prompt, max_tokens=tokens, sampler=sampler, cache_salt=uuid.uuid4().hex)
    return [time.perf_counter() async for _ in generation]


async def scheduled_rates(
    scheduler: Scheduler, prompts: np.ndarray, tokens: int, temperature: float
) -> tuple[float, float]:
    """Tokens a second from the first call to the last token, and while all the generations are decoding."""
    start = time.perf_counter()
    times = np.array(await asyncio.gather(*(read(scheduler, p, tokens, temperature) for p in prompts)))
    first, last = times[:, 0].max(), times[:, -1].min()
    return times.size / (times.max() - start), ((times > first) & (times <= last)).sum() / (last - first)


async def gaps_under_load(
    scheduler: Scheduler, prompts: np.ndarray, tokens: int, long_prompt: np.ndarray, period: float
) -> tuple[np.ndarray, np.ndarray]:
    """Seconds between tokens once all are decoding, and each long prompt's time to its first token."""
    decoding = asyncio.gather(*(read(scheduler, prompt, tokens) for prompt in prompts))
    await read(scheduler, prompts[0], 8)
    begin, arrivals = time.perf_counter(), []
    while not decoding.done():
        arrivals.append((time.perf_counter(), asyncio.ensure_future(read(scheduler, long_prompt, 1))))
        await asyncio.wait([decoding], timeout=period)
    gaps = [b - a for times in decoding.result() for a, b in pairwise(times) if a > begin]
    return np.array(gaps), np.array([(await task)[0] - sent for sent, task in arrivals])


async def compare_rates(runtime: Runtime, prompts: np.ndarray, tokens: int, temperature: float) -> None:
    for rows in (1, 2, 4, *range(8, runtime.max_streams + 8, 8)):  # capture every step's CUDA graph
        batch = {runtime.open(): [0] for _ in range(min(rows, runtime.max_streams))}
        runtime.sample(batch, {stream: Sampler(temperature) for stream in batch})
        del batch
    bare, rates = bare_rate(runtime, prompts, tokens // 4, temperature), {}
    print(
        f"temperature {temperature}: Runtime {bare:,.0f} tokens/s ({1e3 * len(prompts) / bare:.2f} ms a step)"
    )
    for name, limit in CACHES.items():
        async with Scheduler(runtime, cache_bytes=limit) as scheduler:
            await asyncio.gather(*(read(scheduler, prompt, 8, temperature) for prompt in prompts))
            gc.collect()
            whole, steady = rates[name] = await scheduled_rates(scheduler, prompts, tokens, temperature)
        print(
            f"  cache {name}: {whole:,.0f} ({whole / bare:.1%}) from first call to last token, "
            f"{steady:,.0f} ({steady / bare:.1%}) while all decode"
        )
    whole, steady = np.divide(rates["on"], rates["off"]) - 1
    print(f"  on against off: {whole:+.1%} and {steady:+.1%}", flush=True)


async def measure(runtime: Runtime, streams: int, tokens: int, long_prompt: int, period: float) -> None:
    ids = np.random.default_rng(0).integers(runtime.vocab_size, size=streams * SHORT_PROMPT + long_prompt)
    prompts, long = ids[long_prompt:].reshape(streams, SHORT_PROMPT), ids[:long_prompt]
    for temperature in (0, 1):
        await compare_rates(runtime, prompts, tokens, temperature)
    for name, limit in CACHES.items():
        async with Scheduler(runtime, cache_bytes=limit) as scheduler:
            await read(scheduler, long, 1)
            gaps, waits = await gaps_under_load(scheduler, prompts, tokens // 2, long, period)
        median, p99, worst = 1e3 * np.percentile(gaps, [50, 99, 100])
        print(
            f"cache {name}, with a prompt of {long_prompt} tokens every {period} s ({len(waits)} in all): "
            "the gap between tokens is "
            f"{median:.1f} ms at the median, {p99:.1f} ms at the 99th percentile, {worst:.1f} ms at worst; "
            f"such a prompt's first token takes {1e3 * np.median(waits):.0f} ms at the median",
            flush=True,
        )
    print(f"a swap of one state out and one in takes {1e3 * swap_seconds(runtime):.0f} ms")


@contextlib.contextmanager
def open_runtime(bundle: str | None, size: str, max_streams: int) -> Iterator[Runtime]:
    """The bundle on the best back end here or, without one, random weights of that size on the GPU."""
    if bundle:
        with Runtime.load(bundle, max_streams=max_streams) as runtime:
            print(runtime, flush=True)
            yield runtime
        return

    import torch

    from benchmarks.sizes import random_runtime

    with random_runtime(size, max_streams) as runtime:
        print(f"{size}, {torch.cuda.get_device_name()}", flush=True)
        yield runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help=f"default to {QUICK}")
    parser.add_argument("--size", default="siso-1.5b")
    parser.add_argument("--bundle", help="in place of --size; it may run on a CPU")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=768, help="of each generation")
    parser.add_argument("--long-prompt", type=int, default=8192, help="tokens")
    parser.add_argument("--period", type=float, default=0.4, help="seconds between long prompts")
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    options = parser.parse_args()
    with open_runtime(options.bundle, options.size, options.streams + SPARE_SLOTS) as runtime:
        print(f"{options.streams} generations of {options.tokens} tokens", flush=True)
        asyncio.run(measure(runtime, options.streams, options.tokens, options.long_prompt, options.period))


if __name__ == "__main__":
    main()

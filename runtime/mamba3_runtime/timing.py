"""A runtime's latency and throughput by the wall clock, on random input."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from mamba3_runtime.bundle.manifest import TensorSpec
from mamba3_runtime.streams.runtime import Runtime

WARM_UP_CALLS = 2  # the first captures a graph or plans memory
MIN_CALLS = 3


@dataclass(frozen=True)
class Timing:
    streams: int
    tokens: int  # for each stream, in each call
    calls: int
    median_ms: float
    p99_ms: float  # the slowest call, where there were no more than 100
    tokens_per_second: float


def time_calls(runtime: Runtime, streams: int, tokens: int, seconds: float) -> Timing:
    """Time calls that feed `tokens` to each of `streams` streams, for `seconds`. A language model samples."""
    random = np.random.default_rng(0)
    times: list[float] = []
    opened = [runtime.open() for _ in range(streams)]
    try:
        inputs: dict[Any, Any] = {}
        for stream in opened:
            if runtime.vocab_size:
                inputs[stream] = random.integers(runtime.vocab_size, size=tokens).tolist()
            else:
                inputs[stream] = {spec.name: _random(spec, tokens, random) for spec in runtime.inputs}
        call = runtime.sample if runtime.vocab_size else runtime.feed
        for _ in range(WARM_UP_CALLS):
            call(inputs)
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < MIN_CALLS:
            call(inputs)
            times.append(1e3 * (time.perf_counter() - start))
    finally:
        for stream in opened:
            stream.close()
    p99 = float(np.percentile(times, 99, method="higher"))
    rate = 1e3 * streams * tokens / float(np.mean(times))
    return Timing(streams, tokens, len(times), float(np.median(times)), p99, rate)


def _random(spec: TensorSpec, tokens: int, random: np.random.Generator) -> np.ndarray:
    size = spec.batched(1, tokens)[1:]
    values = (
        random.random(size)
        if np.dtype(spec.dtype).kind == "f"
        else random.integers(spec.limit or 2, size=size)
    )
    return np.asarray(values, spec.dtype)

"""Prometheus metrics, in a registry of the app's own."""

from __future__ import annotations

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import Scope

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.server.resources import Budget

_GAUGES = {
    "calls": "Calls that are queued or running",
    "sessions": "Open sequences",
    "slots_used": "Slots that hold a state",
    "parked": "States that wait in host memory",
}
_COUNTERS = {
    "batches": "Batches run",
    "tokens": "Tokens taken in by the model",
    "swaps": "States moved to host memory",
}
_CACHE_GAUGES = {
    "limit": ("limit_bytes", "The prefix cache's memory limit"),
    "nbytes": ("bytes", "Memory of the cached states, with their ids and logprobs"),
    "states": ("states", "Cached states"),
    "slots": ("slots", "Cached states that lie in free slots"),
    "hit_rate": ("hit_rate", "The share of prompt tokens that came from the cache, since the start"),
}
_CACHE_COUNTERS = {
    "lookups": "Generations that looked in the prefix cache",
    "hits": "Generations that started from a cached state",
    "prompt_tokens": "Prompt tokens looked up",
    "cached_tokens": "Prompt tokens that came from the cache",
    "evictions": "Cached states dropped for room",
}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, budget: Budget) -> None:
        self._scheduler, self._budget = scheduler, budget
        self._registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "mamba3_requests", "Requests", ["route", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "mamba3_request_seconds", "Time to the last byte", ["route"], registry=registry, buckets=_BUCKETS
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("endpoint"), "__name__", "none")  # never the client's own text
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._scheduler.stats()._asdict()
        yield GaugeMetricFamily("mamba3_slots", "Slots", self._scheduler.runtime.max_streams)
        yield GaugeMetricFamily("mamba3_request_bytes", "Memory reserved by requests", self._budget.held)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"mamba3_{name}", meaning, stats[name])
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"mamba3_{name}", meaning, stats[name])
        cache = self._scheduler.cache_stats()
        for field, (name, meaning) in _CACHE_GAUGES.items():
            yield GaugeMetricFamily(f"mamba3_cache_{name}", meaning, getattr(cache, field))
        for name, meaning in _CACHE_COUNTERS.items():
            yield CounterMetricFamily(f"mamba3_cache_{name}", meaning, getattr(cache, name))

    def response(self) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

"""The server as a Ray Serve application, which pins each session to one replica. Needs the `ray` extra.

Ray's hash ring is keyed by replica id. A replica that replaces a dead one has a new id, and so would take
over sessions of healthy replicas, without their state. It inherits the rank, so we hash to ranks.
"""

from __future__ import annotations

import hashlib
import os
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mamba3_runtime.scheduling import Scheduler
from mamba3_runtime.scheduling.cache import DEFAULT_BYTES
from mamba3_runtime.scheduling.scheduler import check_count
from mamba3_runtime.server import Limits, create_app
from mamba3_runtime.server.app import check_settings
from mamba3_runtime.server.process import keep_usage_private
from mamba3_runtime.server.protocol import error_response
from mamba3_runtime.server.sequences import NAMESPACE
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.chat import read_template

__all__ = ["build_app"]

_HEADER = os.environ.get("RAY_SERVE_SESSION_ID_HEADER_KEY", "x-session-id")


def build_app(
    bundle: str | os.PathLike[str],
    *,
    replicas: int = 2,
    name: str | None = None,
    api_key: str | None = None,
    limits: Limits | None = None,
    backend: str = "auto",
    device: str = "auto",
    max_streams: int = 64,
    max_sequences: int | None = None,
    max_queue: int = 1024,
    chat_template: str | os.PathLike[str] | None = None,
    cache_bytes: int = DEFAULT_BYTES,
    ray_actor_options: dict[str, Any] | None = None,
) -> serve.Application:
    """An application for `serve.run`, with `replicas` servers. Every node must have the bundle at this path.

    `ray_actor_options` go to each replica. The other arguments are those of `mamba3_runtime.server.serve`.
    """
    check_count("replicas", replicas, 1)
    path = os.path.abspath(os.path.expanduser(bundle))
    name = os.path.basename(path) if name is None else name
    check_settings(name, api_key)
    check_count("cache_bytes", cache_bytes, 0)
    template = None if chat_template is None else read_template(chat_template)["default"]
    routing: dict[str, Any] = {
        "request_router_class": f"{__name__}.RankRouter",
        "request_router_kwargs": {"num_fallback_replicas": 0, "replicas": replicas},
        "request_routing_stats_period_s": 1,
    }
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="mamba3",
        num_replicas=replicas,
        max_ongoing_requests=2 * max_queue,  # so that overload meets our 429, and not Ray's endless queue
        ray_actor_options=ray_actor_options or {},
        request_router_config=RequestRouterConfig(**routing),
    )
    return deployment.bind(
        replicas,
        {"path": path, "backend": backend, "device": device, "max_streams": max_streams},
        {"max_queue": max_queue, "max_sessions": max_sequences, "cache_bytes": cache_bytes},
        {"name": name, "api_key": api_key, "limits": limits, "chat_template": template},
    )


def replica_rank(session: str, replicas: int) -> int:
    """The rank of the replica that keeps a session."""
    return int.from_bytes(hashlib.sha256(session.encode()).digest()[:8], "little") % replicas


class RankRouter(ConsistentHashRouter):
    def initialize_state(self, **options: Any) -> None:
        super().initialize_state(**options)
        self._ranks = options["replicas"]

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """The session's replica or, while that is down, any other, which will report that."""
        choice = await super().choose_replicas(candidate_replicas, pending_request)
        if pending_request is not None and (session := pending_request.metadata.session_id):
            rank = replica_rank(session, self._ranks)
            for replica in candidate_replicas:
                if (replica.routing_stats or replica.replica_metadata).get("rank") == rank:
                    return [[replica]]
        return choice


class Replica:
    def __init__(self, replicas: int, runtime: dict, scheduler: dict, app: dict) -> None:
        keep_usage_private()
        self._scheduler = Scheduler(Runtime.load(**runtime), **scheduler)
        self._app = _OwnSessionsOnly(create_app(self._scheduler, **app), replicas)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def record_routing_stats(self) -> dict[str, int]:
        return {"rank": _rank()}

    record_replica_metadata = record_routing_stats  # known from the start, while the stats follow a change

    async def check_health(self) -> None:
        if not self._scheduler.healthy:
            raise RuntimeError("the scheduler has stopped, or its back end keeps failing")


class _OwnSessionsOnly:
    """Refuses another replica's sessions. A copy kept here would be stale the next time it was used."""

    def __init__(self, app: ASGIApp, replicas: int) -> None:
        self._app, self._replicas = app, replicas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            session = scope[NAMESPACE] = Headers(scope=scope).get(_HEADER) or None
            if session and (rank := replica_rank(session, self._replicas)) != _rank():
                message = (
                    f"this session's replica ({rank}) is down or starting, and has none of its sequences: "
                    f"try again soon or under another {_HEADER}, with sequence_start"
                )
                return await error_response(scope, HTTPException(503, message))(scope, receive, send)
        await self._app(scope, receive, send)


def _rank() -> int:
    return serve.get_replica_context().rank.rank

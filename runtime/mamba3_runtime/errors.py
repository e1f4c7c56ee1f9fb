"""Failures that a caller may want to tell apart. Other bad input is a plain ValueError."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class BackendUnavailableError(RuntimeError):
    """The back end can't run on this machine."""


class BundleError(ValueError):
    """A bundle is missing, damaged, or too new for this release."""


class SnapshotError(ValueError):
    """A snapshot is damaged, too new, or from another model."""


class StreamError(RuntimeError):
    """A stream is closed, belongs to another runtime, or needs a reset."""


class PoolFullError(RuntimeError):
    """`max_streams` streams are open."""


class NonFiniteError(StreamError):
    """`streams` gave NaN or infinity. The call's other streams advanced, and `results` holds theirs."""

    def __init__(self, message: str, streams: Sequence[Any] = (), results: dict | None = None) -> None:
        super().__init__(message)
        self.streams = tuple(streams)
        self.results = results or {}

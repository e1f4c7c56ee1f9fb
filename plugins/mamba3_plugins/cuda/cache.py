"""The disk cache of kernels and self-check results. A damaged or read-only one only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from mamba3_files import atomic_file


def folder() -> Path:
    if given := os.environ.get("MAMBA3_CACHE"):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mamba3"


def cached(key: object, make: Callable[[], bytes]) -> bytes:
    """`make()`, or what it gave before for the same `repr(key)`. An entry starts with its own hash."""
    path = folder() / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    data = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with atomic_file(path) as temporary:
            temporary.write_bytes(hashlib.sha256(data).digest() + data)
    return data

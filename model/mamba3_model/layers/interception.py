"""Substituting the layers' scan, which is how export and the runtime carry a module's state for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


class _Substitute(threading.local):
    """One for each thread, so that other threads can go on using a module while it is streamed."""

    def __init__(self) -> None:
        self.scan: Callable[..., tuple[Tensor, Any]] | None = None


substitute = _Substitute()


@contextmanager
def intercepted(replacement: Callable[..., tuple[Tensor, Any]]) -> Iterator[None]:
    """Make layers call `replacement(layer, proj, state, lengths, cu_seqlens)` in place of their scan."""
    before, substitute.scan = substitute.scan, replacement
    try:
        yield
    finally:
        substitute.scan = before

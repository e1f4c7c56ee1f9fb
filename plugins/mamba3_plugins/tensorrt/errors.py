"""TensorRT only prints what a Python callback raises. These helpers record it and raise it afterwards."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_thread = threading.local()


def recorded(callback: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(callback)
    def wrapper(*args: Any) -> Any:
        try:
            return callback(*args)
        except BaseException as error:  # Ctrl-C too, which may land in any Python code
            vars(_thread).setdefault("error", error)
            raise

    return wrapper


@contextmanager
def plugin_errors() -> Iterator[None]:
    """Wrap TensorRT calls, and on exit raise the first exception that a plugin raised on this thread."""
    vars(_thread).pop("error", None)
    try:
        yield
    finally:
        if "error" in vars(_thread):
            raise vars(_thread).pop("error")

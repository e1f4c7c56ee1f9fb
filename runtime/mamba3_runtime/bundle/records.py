"""Dataclasses from parsed JSON, with errors that name the key."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def parse_record(cls: type[T], value: Any) -> T:
    """Unknown keys are ignored, so that a later release may add some within one format version."""
    try:
        return msgspec.convert(value, cls)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).partition(" - at `$.")
        raise ValueError(f"{key.removesuffix('`')}: {reason}" if key else reason) from None

"""Dataclasses from parsed JSON, with errors that name the key."""

from typing import Any, TypeVar, get_args, get_type_hints

import msgspec

T = TypeVar("T")


def parse_record(cls: type[T], value: Any) -> T:
    """Unknown keys are ignored, so that a later release may add some within one format version."""
    try:
        return msgspec.convert(value, cls)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).partition(" - at `$.")
        key = key.removesuffix("`")
        field, in_dict, rest = key.partition("[...]")  # msgspec does not say which entry of a dict it is
        if in_dict and isinstance(entries := value.get(field), dict):
            kind = get_args(get_type_hints(cls)[field])[1]
            key = f"{field}[{next(name for name, x in entries.items() if not _fits(kind, x))!r}]{rest}"
        raise ValueError(f"{key}: {reason}" if key else reason) from None


def _fits(cls: type, value: Any) -> bool:
    try:
        msgspec.convert(value, cls)
    except msgspec.ValidationError:
        return False
    return True

"""Dataclasses from parsed JSON, with errors that name the key."""

from __future__ import annotations

import dataclasses
import reprlib
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
_JSON_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((float, int), "a number"),
    str: ((str,), "a string"),
    tuple: ((list,), "a list"),
    dict: ((dict,), "an object"),
}


def parse_record(cls: type[T], value: Any) -> T:
    """Unknown keys are ignored, so that a later release may add some within one format version."""
    return _parse(cls, value, "")


def _parse(hint: Any, value: Any, key: str) -> Any:
    origin, args = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return value
    if origin is UnionType:  # X | None
        return None if value is None else _parse(args[0], value, key)
    types, wanted = _JSON_TYPES[dict if dataclasses.is_dataclass(hint) else origin]
    if type(value) not in types:
        raise ValueError(f"{key} must be {wanted}, not {reprlib.repr(value)}")
    if origin is tuple:
        return tuple(_parse(args[0], item, f"{key}[{index}]") for index, item in enumerate(value))
    if origin is dict:
        return {name: _parse(args[1], item, f"{key}[{name!r}]") for name, item in value.items()}
    return _parse_fields(hint, value, key) if dataclasses.is_dataclass(hint) else value


def _parse_fields(cls: Any, value: dict[str, Any], key: str) -> Any:
    hints, prefix, fields = get_type_hints(cls), f"{key}." if key else "", {}
    for field in dataclasses.fields(cls):
        if field.name in value:
            fields[field.name] = _parse(hints[field.name], value[field.name], prefix + field.name)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is missing")
    try:
        return cls(**fields)
    except ValueError as error:
        raise ValueError(f"{key}: {error}" if key else str(error)) from None

"""Refuses or rewrites the parts of a JSON schema that llguidance would accept, and then not keep a reply to.

It runs in the child process of schema_trial.py, so it imports nothing of ours.
"""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

MAX_PATTERN_CHARACTERS = 4096  # in all; llguidance's own limits don't bound the steps that long ones cause
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples", "example")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def prepare(root: dict[str, Any]) -> None:
    """Rewrite a schema in place, so that it allows no more than before, or raise ValueError."""
    _check_keywords(root)
    _check_ends(root)
    for schema in list(_subschemas(root)):
        _make_inclusive(schema, "exclusiveMinimum", "minimum", 1)
        _make_inclusive(schema, "exclusiveMaximum", "maximum", -1)


def _make_inclusive(schema: dict[str, Any], exclusive: str, inclusive: str, inwards: int) -> None:
    """Move an exclusive bound inwards by a hair.

    llguidance allows 0 in the range (0, 0.5), and a reader rounds 0.99999999999999999 up to a bound of 1.
    """
    bound = schema.get(inclusive) if schema.get(exclusive) is True else schema.get(exclusive)  # True: draft 4
    if type(bound) in (int, float):
        exact = Decimal(repr(bound))
        moved = float(exact + inwards * Decimal(10) ** (min(exact.adjusted() - 13, 0) if exact else -20))
        if type(other := schema.get(inclusive, moved)) in (int, float):
            schema[inclusive] = max(moved, other) if inwards > 0 else min(moved, other)
            del schema[exclusive]


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Every object that could be a schema. A reference may point into a keyword that is not a known one."""
    if isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword not in ("const", "enum", *_ANNOTATIONS):
                is_named = keyword in _NAMED_SCHEMAS and isinstance(value, dict)
                yield from _subschemas(list(value.values()) if is_named else value)
    elif isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)


def _check_keywords(root: dict[str, Any]) -> None:
    if "x-guidance" in root:  # its options could have keywords ignored, or allow text that is not JSON
        raise ValueError("x-guidance is not supported")
    for schema in _subschemas(root):
        required = set(map(str, _typed(schema, "required", list)))
        if isinstance(least := schema.get("minProperties"), int | float) and least > len(required) + 1:
            raise ValueError(
                "minProperties may exceed the required properties by at most 1, as keys can repeat"
            )
        for keyword in ("const", "enum", *_BOUNDS):
            _check_numbers(keyword, schema.get(keyword))
    if (characters := _pattern_characters(root)) > MAX_PATTERN_CHARACTERS:
        raise ValueError(
            f"its patterns have {characters} characters, and the limit is {MAX_PATTERN_CHARACTERS}"
        )


def _pattern_characters(value: Any) -> int:
    """Counted everywhere, since a reference may point anywhere, even into a `default`."""
    if isinstance(value, dict):
        own = sum(map(len, [_typed(value, "pattern", str), *_typed(value, "patternProperties", dict)]))
        return own + _pattern_characters(list(value.values()))
    return sum(map(_pattern_characters, value)) if isinstance(value, list) else 0


def _check_numbers(keyword: str, value: Any) -> None:
    """llguidance holds numbers as doubles, and reads at most 15 digits of a fraction exactly."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(keyword, item)
    elif (isinstance(value, int | float) and abs(value) >= 2**53) or (
        isinstance(value, float) and keyword not in _BOUNDS and float(f"{value:.15g}") != value
    ):
        raise ValueError(f"{keyword} has {value}, which has too many digits to be kept exactly")


def _check_ends(root: dict[str, Any]) -> None:
    """Refuse a reference that requires itself, directly or not: a reply that enters it could never end."""
    endless = {x["$ref"] for x in _subschemas(root) if _typed(x, "$ref", str).startswith("#")}
    targets = {reference: _resolve(root, reference) for reference in endless}
    while ending := {reference for reference in endless if _can_end(targets[reference], endless)}:
        endless -= ending
    if endless:
        raise ValueError(f"$ref {min(endless)} requires itself, so no finite value satisfies it")


def _can_end(schema: Any, endless: set[str]) -> bool:
    if not isinstance(schema, dict):
        return True
    needed = list(_typed(schema, "allOf", list))
    if schema.get("type") == "object":
        needed += [_typed(schema, "properties", dict).get(str(x)) for x in _typed(schema, "required", list)]
    if schema.get("type") == "array" and (least := _typed(schema, "minItems", int)):
        first = _typed(schema, "prefixItems", list)
        needed += [*first, schema.get("items")][:least]
    choices = filter(None, (_typed(schema, keyword, list) for keyword in ("anyOf", "oneOf")))
    return (
        _typed(schema, "$ref", str) not in endless
        and all(_can_end(x, endless) for x in needed)
        and all(any(_can_end(x, endless) for x in choice) for choice in choices)
    )


def _resolve(root: Any, reference: str) -> Any:
    """The target of a JSON pointer through objects, or None for any other reference."""
    anchor, *keys = unquote(reference).split("/")
    for key in keys:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if anchor == "#" else None


def _typed(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is absent or malformed, which llguidance reports."""
    return value if isinstance(value := schema.get(keyword), kind) else kind()

"""Writing files whole or not at all, and reading JSON as people save it."""

from __future__ import annotations

import json
import os
from typing import Any

from mamba3_files.atomic import atomic_file, atomic_folder, recover

__all__ = ["atomic_file", "atomic_folder", "read_json", "recover"]

MAX_JSON_BYTES = 64 << 20


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a file in UTF-8, UTF-16 or UTF-32, with or without a BOM. Every error names the file."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file")
        return parse_json(file.read(), path)


def parse_json(data: bytes, path: str | os.PathLike[str]) -> Any:
    """`read_json` for the contents of `path`."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        reason = f"{error.msg} at line {error.lineno}, column {error.colno}" if data else "it is empty"
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not {error.encoding}; save it as UTF-8"
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"{path} is not valid JSON: {reason}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r} appears twice with different values")
        result[key] = value
    return result

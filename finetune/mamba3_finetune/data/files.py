"""Finding the data files in a folder, and choosing each one's reader."""

from __future__ import annotations

import gzip
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from mamba3_finetune.data.columns import Columns
from mamba3_finetune.data.rows import json_rows, text_blocks
from mamba3_finetune.data.tables import csv_rows, is_tab_separated, parquet_rows

_JSON, _TABLES, _PARQUET = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), ".parquet"
_IN_FOLDERS = (*_JSON, *_TABLES, _PARQUET, ".txt", ".md", ".rst")
_REFUSED = (".xlsx", ".xls", ".ods", ".arrow", ".zst", ".bz2", ".xz", ".zip", ".tar", ".tgz", ".pdf", ".docx")
_LOOKS_LIKE_ROWS = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\.\w+)?$|\.|__macosx$|~\$", re.I)
_SPLIT = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|test|valid(?:ation)?|val|dev|eval)(?![a-z])", re.I)


class Contents(NamedTuple):
    """One document's text in blocks or, with a `unit`, pairs of a number in that unit and a row."""

    items: Iterator[Any]
    unit: str | None = None


def files_in(folder: Path) -> list[Path]:
    """The data files at any depth, in the order of their names. Links add no file twice."""
    found: list[Path] = []
    seen: dict[Path, str] = {}
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if seen.setdefault(Path(parent).resolve(), parent) != parent:
            folders.clear()
            continue
        # A run's own output may lie among its data.
        folders[:] = [x for x in folders if not any(Path(parent, x).glob("*.safetensors"))]
        folders[:] = sorted(x for x in folders if not _ABOUT_THE_DATA.match(x))
        found += [Path(parent, name) for name in names if not _ABOUT_THE_DATA.match(name)]
    files = sorted(path for path in found if _suffix(path) in _IN_FOLDERS)
    if not files:
        raise ValueError(f"{folder} holds no data file: none ends in {', '.join(_IN_FOLDERS)}")
    if others := sorted(set(found) - set(files)):
        warnings.warn(f"{len(others)} file(s) of other types are left out, from {others[0]} on", stacklevel=3)
    splits = {bool(x[1]): path for path in files if (x := _SPLIT.search(str(path.relative_to(folder))))}
    if len(splits) > 1:
        raise ValueError(
            f"{folder} seems to hold several splits, {splits[True]} and {splits[False]}: give the files of "
            "one to --data, and those of another to --eval-data"
        )
    return list({path.resolve(): path for path in files}.values())


@contextmanager
def open_data(path: Path, columns: Columns) -> Iterator[Contents]:
    if (suffix := _suffix(path)) in _REFUSED:
        raise ValueError(f"{path} is a {suffix} file; convert it to text, JSON Lines, CSV or Parquet")
    with open(path, "rb") as raw, ExitStack() as stack:
        if suffix == _PARQUET or raw.peek(5).startswith(b"PAR1\x15"):
            yield Contents(parquet_rows(path, raw, columns), "row")
            return
        try:
            file = stack.enter_context(gzip.open(raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            blocks = text_blocks(path, file)
            blocks = chain([head := next(blocks, "")], blocks)
            if suffix in _JSON or _LOOKS_LIKE_ROWS.match(head):
                yield Contents(json_rows(path, blocks), "line")
            elif suffix in _TABLES or is_tab_separated(head, columns):
                yield Contents(csv_rows(path, blocks, columns), "line")
            else:
                if columns.named:
                    note = f"{path} is read as plain text, with no columns: name a table .csv or .tsv"
                    warnings.warn(note, stacklevel=3)
                yield Contents(blocks)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is damaged or cut short ({error}); copy it again") from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _raise(error: OSError) -> None:
    raise error

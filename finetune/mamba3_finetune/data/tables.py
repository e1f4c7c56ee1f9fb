"""Reading the rows of CSV, TSV and Parquet files, a few at a time."""

from __future__ import annotations

import csv
import io
import json
import re
import reprlib
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from mamba3_finetune.data.columns import STRUCTURED, Columns, folded
from mamba3_finetune.data.rows import BLOCK, MAX_ROW

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = (
    "\x1f"  # for a table of one column, whose cells a spreadsheet quotes for its own separator only
)
_TITLE_LINES = 50  # above the header
_PARQUET_ROWS = 64
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""", re.I)


class _Header(NamedTuple):
    names: list[str]
    separator: str

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def csv_rows(path: Path, blocks: Iterator[str], columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row under the header, with the line on which it starts. An empty cell is null."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = _lines(path, blocks)
    top = list(islice(lines, _TITLE_LINES + 1))
    skipped, (names, separator) = _find_header(path, top, columns)
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    keys, line = [folded(name) for name in names], skipped + 1
    usual = [columns.usual(name) for name in names]
    if twice := [key for key in keys if keys.count(key) > 1 and columns.reads(key)]:
        raise ValueError(f"{path}, line {skipped}: two columns are named {twice[0]!r}; rename one")
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: a cell's quotes are broken ({error}); put a cell that has a quotation "
                "mark between quotation marks, and double those within it"
            ) from None
        if "".join(cells[len(keys) :]).strip():
            raise ValueError(
                f"{path}, line {line}: this row has {len(cells)} cells, and the header {len(keys)}; put "
                f"quotation marks around a cell that holds {separator!r}"
            )
        if "".join(cells).strip() and list(map(folded, cells)) != keys:  # joined files repeat the header
            try:
                values = _values(list(zip(usual, cells, strict=False)))
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {error}") from None
            yield line, dict.fromkeys(keys) | dict(zip(keys, values, strict=False))
        line = skipped + reader.line_num + 1


def is_tab_separated(head: str, columns: Columns) -> bool:
    """Whether text is a table with tabs, as Excel's "Unicode Text" is under the name .txt.

    A spreadsheet fills any titles above the header with tabs too.
    """
    top = takewhile(lambda line: "\t" in line, head.split("\n")[: _TITLE_LINES + 1])
    return any("\t" in line.strip() and columns.suffice(line.replace('"', "").split("\t")) for line in top)


def _lines(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    parts: list[str] = []
    for block in blocks:
        for part in io.StringIO(block):
            parts.append(part)
            if part.endswith("\n"):
                yield "".join(parts)
                parts = []
        if len(parts) * BLOCK > MAX_ROW:
            raise ValueError(f"{path}: a row is limited to {MAX_ROW:,} characters")
    yield "".join(parts)


def _find_header(path: Path, top: list[str], columns: Columns) -> tuple[int, _Header]:
    """The first line that names the columns, and its number.

    csv.Sniffer guesses from how often characters occur, which prose misleads. The names leave no doubt.
    """
    filled = [(number, line) for number, line in enumerate(top, 1) if line.strip(_SEPARATORS + ' "\n')]
    found = [(number, _header(line, columns)) for number, line in filled]
    for (number, header), (_, following) in zip(found, [*found[1:], (0, None)], strict=False):
        if header is None or (following and header.width == 1):  # a title may be just "Text"
            continue
        above = (_split(line, header.separator).width for line in top[: number - 1])
        if 1 < header.width <= max(above, default=0) and any(columns.suffice([x]) for x in header.names):
            break  # a row of data in which one cell reads "text", under a header of other names
        return number, header
    widest = max((_split(line, x).names for _, line in filled[:2] for x in _SEPARATORS), key=len, default=[])
    raise ValueError(f"{path}: {columns.missing(widest, 'the header')}")


def _header(line: str, columns: Columns) -> _Header | None:
    options = [_split(line, separator) for separator in (_NO_SEPARATOR, *_SEPARATORS)]
    return max((x for x in options if columns.suffice(x.names)), key=lambda x: len(x.names), default=None)


def _split(line: str, separator: str) -> _Header:
    return _Header(
        [name.replace('"', "") for name in next(csv.reader([line], delimiter=separator))], separator
    )


def _values(cells: list[tuple[str, str]]) -> list[Any]:
    """A prompt that is a list of messages makes the row a conversation."""
    lists = {key for key, cell in cells if key in ("prompt", "completion") and _MESSAGES.match(cell)}
    return [_value(key, cell, key in STRUCTURED or {key, "prompt"} <= lists) for key, cell in cells]


def _value(key: str, cell: str, structured: bool) -> Any:
    if not cell or not structured:
        return cell if cell or key == "text" else None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise ValueError(f'the cell for "{key}" must hold JSON, not {reprlib.repr(cell)}') from None


def parquet_rows(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row that is not all null, with its number. Columns that mean nothing to us are not read."""
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if not columns.suffice(names := table.schema_arrow.names):
            raise ValueError(f"{path}: {columns.missing(names, 'the table')}")
        unread = {name: ... for name in names if not columns.reads(name)}  # their names may earn a warning
        read = [name for name in names if name not in unread]
        batches = table.iter_batches(_PARQUET_ROWS, columns=read, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            if any(value is not None for value in row.values()):
                yield number, row | unread
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}); copy it again") from None

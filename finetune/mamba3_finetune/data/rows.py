"""Reading data files as people save them, a block at a time."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

BLOCK = 1 << 16  # characters
MAX_ROW = 64 << 20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".pdf", ".docx")
_LOOKS_LIKE_ROWS = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined have a BOM in the middle
_LAST_WORD = re.compile(r".*\w(?= \w)", re.S)


@contextmanager
def open_data(path: Path) -> Iterator[tuple[bool, Iterator[str]]]:
    """Whether the file holds JSON rows, and its text in blocks, with every line ending as "\\n"."""
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise ValueError(f"{path} is a {path.suffix} file; convert it to plain text or JSON Lines")
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        with io.TextIOWrapper(raw, encoding, errors) as file:
            blocks = _blocks(path, file)
            head = next(blocks, "")
            yield (
                path.suffix.lower() in _JSON_SUFFIXES or bool(_LOOKS_LIKE_ROWS.match(head)),
                chain([head], blocks),
            )


def _blocks(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    line = 1
    try:
        while block := file.read(BLOCK):
            if bad := _NOT_TEXT.search(block):
                line += block.count("\n", 0, bad.start())
                raise ValueError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8")
            line += block.count("\n")
            yield block
    except UnicodeError:
        raise ValueError(
            f"{path}, after line {line}: broken {file.encoding}; save the file as UTF-8"
        ) from None


def passages(blocks: Iterator[str]) -> Iterator[str]:
    """The same text, cut where tokenizers cut anyway: before the single space between two words."""
    text = next(blocks, "")
    for block in blocks:
        cut = match.end() if (match := _LAST_WORD.match(text)) else text.rfind("\n") + 1 or len(text)
        yield text[:cut]
        text = text[cut:] + block
    yield text


def json_rows(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines or of a JSON array, with the line on which it starts."""
    scanner = _Scanner(path, blocks)
    while first := scanner.peek():
        if first != "[":
            yield scanner.value()
            continue
        opened = scanner.line
        scanner.skip()
        while (first := scanner.peek()) != "]":
            if not first:
                raise ValueError(f"{path}, line {opened}: the array never ends; the file may be cut short")
            yield scanner.value()
        scanner.skip()


class _Scanner:
    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self.path, self.blocks = path, blocks
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            gap = _GAP.match(self.text, self.at)
            self.skip(len(gap[0]) if gap else 0)
            if self.at < len(self.text) or not self._extend():
                return self.text[self.at : self.at + 1]

    def skip(self, count: int = 1) -> None:
        self.line += self.text.count("\n", self.at, self.at + count)
        self.at += count

    def value(self) -> tuple[int, Any]:
        """The next value and its line. A comma after it is passed over."""
        line = self.line
        while True:
            try:
                value, end = self.decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can help only if the error is on the last one.
                if self.text.find("\n", error.pos) >= 0 or not self._extend():
                    last = line + error.doc.count("\n", self.at, error.pos)
                    reason = error.msg.removesuffix(" at") + (f" on line {last}" if last != line else "")
                    raise ValueError(
                        f"{self.path}, line {line}: this row is not valid JSON: {reason}"
                    ) from None
            except (RecursionError, ValueError):
                raise ValueError(f"{self.path}, line {line}: too deep a row, or too long a number") from None
        self.skip(end - self.at)
        if self.peek() == ",":
            self.skip()
        return line, value

    def _extend(self) -> bool:
        """Double what is unread, so that a long row is parsed only a few times. False at the end."""
        parts = [self.text[self.at :]]
        if len(parts[0]) > MAX_ROW:
            raise ValueError(f"{self.path}, line {self.line}: a row is limited to {MAX_ROW:,} characters")
        wanted = min(len(parts[0]), MAX_ROW - len(parts[0]))
        while wanted >= 0 and (block := next(self.blocks, None)) is not None:
            parts.append(block)
            wanted -= len(block)
        if parts[1:]:
            self.text, self.at = "".join(parts), 0
        return bool(parts[1:])

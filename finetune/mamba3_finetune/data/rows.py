"""Reading plain text and JSON rows from data files, a block at a time."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, cast

BLOCK = 1 << 16  # characters
MAX_ROW = 64 << 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined have a BOM in the middle
_LAST_WORD = re.compile(r".*\w(?= \w)", re.S)


def text_blocks(path: Path, raw: Any) -> Iterator[str]:
    """The text of a binary file that can `peek`, with every line ending as "\\n"."""
    encoding = json.detect_encoding(raw.peek(4)[:4])
    file = io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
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
    finally:
        file.close()


def in_blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def passages(blocks: Iterator[str]) -> Iterator[str]:
    """The same text, cut where tokenizers cut anyway: before the single space between two words."""
    text = next(blocks, "")
    for block in blocks:
        cut = match.end() if (match := _LAST_WORD.match(text)) else text.rfind("\n") + 1 or len(text)
        yield text[:cut]
        text = text[cut:] + block
    yield text


def json_rows(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines or of a JSON array, with the line on which it starts.

    The standard library parses each row. Streaming parsers such as ijson give no line numbers, and refuse
    the NaN that Python itself writes, and a comma after a row.
    """
    decode = json.JSONDecoder().raw_decode
    text, at, line, array_line = "", 0, 1, 0
    while True:
        gap = cast(re.Match[str], _BETWEEN_ROWS.match(text, at))
        at, line = gap.end(), line + gap[0].count("\n")
        if text.startswith("]" if array_line else "[", at):
            at, array_line = at + 1, 0 if array_line else line
            continue
        try:
            row, end = decode(text, at)
        except json.JSONDecodeError as error:
            if (unread := len(text) - at) > MAX_ROW:
                raise ValueError(f"{path}, line {line}: a row is limited to {MAX_ROW:,} characters") from None
            # No token spans lines, so more text can help only if the error is on the last one.
            # Doubling the unread text keeps the time for a long row linear.
            count = 1 + min(unread, MAX_ROW - unread) // BLOCK
            if text.find("\n", error.pos) < 0 and (more := "".join(islice(blocks, count))):
                text, at = text[at:] + more, 0
                continue
            if not unread:
                break
            last = line + text.count("\n", at, error.pos)
            reason = error.msg.removesuffix(" at") + (f" on line {last}" if last != line else "")
            raise ValueError(f"{path}, line {line}: this row is not valid JSON: {reason}") from None
        except (RecursionError, ValueError):
            raise ValueError(f"{path}, line {line}: too deep a row, or too long a number") from None
        yield line, row
        at, line = end, line + text.count("\n", at, end)
    if array_line:
        raise ValueError(f"{path}, line {array_line}: the array never ends; the file may be cut short")

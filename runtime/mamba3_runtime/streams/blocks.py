"""Cutting a ragged call into rectangular blocks of bounded size and little padding."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

Piece = tuple[int, int, int]  # row, first token, length
_SHORT = 16  # rows up to this long share a block, since one more call costs more than their padding


def plan_blocks(
    lengths: Sequence[int], max_tokens: int, max_rows: int, max_time: int | None = None
) -> Iterator[list[Piece]]:
    """Blocks of at most `max_tokens`, padding included, that cover every row in order.

    A long row runs alone until its tail fits a block. Tails share a block with others of about their length,
    so padding at most doubles the work. Single tokens get blocks of their own, which cost one step.
    """
    if 0 < lengths.count(1) == len(lengths) <= min(max_tokens, max_rows):
        yield _single_tokens(len(lengths))
        return
    tails: dict[int, list[Piece]] = {}
    time = min(max_tokens, max_time or max_tokens)
    for row, length in enumerate(lengths):
        start = 0
        while length - start > time:
            yield [(row, start, time)]
            start += time
        if rest := length - start:
            group = 0 if rest == 1 else (max(rest, _SHORT) - 1).bit_length()
            tails.setdefault(group, []).append((row, start, rest))
    for group, pieces in tails.items():
        rows = min(max_rows, max_tokens // max(piece[2] for piece in pieces) if group else max_tokens)
        for first in range(0, len(pieces), rows):
            yield pieces[first : first + rows]


@functools.lru_cache(maxsize=256)
def _single_tokens(rows: int) -> list[Piece]:
    """Decoding asks for the same block again and again. Callers never modify a block."""
    return [(row, 0, 1) for row in range(rows)]

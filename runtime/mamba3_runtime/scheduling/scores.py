"""Tokens with their log-probabilities, and the packed form in which a prompt's are cached."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from mamba3_runtime.text.sampling import Sampler


class Token(NamedTuple):
    id: int
    logprob: float | None = None  # the model's own, before penalties, temperature and filters
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids and their logprobs, best first

    @property
    def final(self) -> bool:
        """Whether it finishes a reply to a schema."""
        return type(self) is FinalToken


class FinalToken(Token):
    """A class of its own, so that a token still unpacks into three values."""


class Scorer(NamedTuple):
    """Reduces each row of logits to its logprobs at once, so that a prompt's logits are never all held."""

    vocab_size: int
    top: int

    def choose(self, logits: np.ndarray, sampler: Sampler) -> Token:
        return self.score(logits, sampler.choose(logits, self.vocab_size))

    def score(self, logits: np.ndarray, token: int) -> Token:
        logits = logits[: self.vocab_size]
        best = logits.argmax()
        total = float(logits[best]) + float(np.log(np.exp(logits - logits[best]).sum(dtype=np.float64)))
        count = min(self.top, len(logits))
        ids = [best][:count] if count < 2 else np.argpartition(logits, -count)[-count:]
        top = sorted(((int(id), float(logits[id]) - total) for id in ids), key=lambda pair: -pair[1])
        return Token(int(token), float(logits[token]) - total, tuple(top))


class PromptScores(NamedTuple):
    """What a checkpoint needs to echo its prefix, and to score whichever token follows it."""

    rows: np.ndarray  # from `pack`, for each token but the first
    logits: np.ndarray  # after the last token

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.logits.nbytes


def pack(tokens: Iterable[Token], top: int) -> np.ndarray:
    """A row for each token: its id and logprob, and then those of its `top` alternatives."""
    rows = [(token.id, token.logprob, *chain(*token.top)) for token in tokens]
    return np.array(rows, np.float64).reshape(len(rows), 2 + 2 * top)


class PackedTokens:
    """Rows from `pack`, which their reader turns back into tokens one at a time."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows, self.left = rows, len(rows)

    def pop(self) -> Token:
        id, logprob, *top = self._rows[-self.left].tolist()
        self.left -= 1
        return Token(int(id), logprob, tuple(zip(map(int, top[::2]), top[1::2], strict=True)))

"""Choosing the next token.

A choice is a pure function of one row of adjusted logits and four numbers, so it can be made on any device
and in any batch. Probabilities are added up as integers, which makes the order of addition irrelevant.
"""

from __future__ import annotations

import copy
import math
import random
import reprlib
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from mamba3_runtime.streams.inputs import Ids, check_ids
from mamba3_runtime.text.adjustment import Adjustment, Options
from mamba3_runtime.text.schema import Schema

NON_FINITE = -1  # in place of a token
WEIGHT_SCALE = 2.0**35  # the likeliest token's weight
_COLDEST, _HOTTEST = 1e-6, 1e30
_MAX_VOCAB_SIZE = 1 << 24  # for ids that are checked before the model is known


class Draw(NamedTuple):
    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0 keeps all
    top_p: float
    uniform: float  # in [0, 1)

    @property
    def filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


GREEDY = Draw(0.0, 0, 1.0, 0.0)


class Sampler:
    """Sampling settings, and the random numbers and history of one generation.

    The options from `schema` on apply first, in their order, then temperature, min-p, top-k and top-p.

    Args:
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Keeps so many of the likeliest tokens, and any tied with the last. 0 keeps all.
        top_p: Keeps the fewest tokens whose probabilities add up to this, and any tied with the last.
        seed: Fixes the random numbers.
        min_p: Keeps the tokens that have at least this share of the likeliest one's probability.
        schema: Allows only tokens that lead to JSON that is valid under it.
        logit_bias: By token id, a number from -100 to 100 that is added to its logit.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the tokens in
            the prompt or generated so far.
        frequency_penalty: From -2 to 2. Subtracted from a token's logit for each time it has been generated.
        presence_penalty: From -2 to 2. Subtracted once if the token has been generated.

    Raises:
        ValueError: A setting is out of range. The message names it.
    """

    adjustment: Adjustment | None = None  # unless every option after `seed` is neutral

    def __init__(
        self,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        *,
        min_p: float = 0.0,
        schema: Schema | None = None,
        logit_bias: Mapping[int, float] | None = None,
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {temperature!r}")
        if not is_whole(top_k) or top_k < 0:
            raise ValueError(f"top_k must be a whole number, 0 to keep every token, not {top_k!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not is_whole(seed):
            raise ValueError(f"seed must be a whole number, not {seed!r}")
        if not _is_number(repetition_penalty) or not 0 < repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be finite and above 0, not {repetition_penalty!r}")
        if not isinstance(schema, Schema | None):
            raise ValueError(f"schema must be a Schema(json_schema, tokenizer), not {type(schema).__name__}")
        min_p = _within("min_p", min_p, 0, 1)
        self._greedy = temperature < _COLDEST or top_k == 1
        self._settings = (float(min(temperature, _HOTTEST)), min(int(top_k), 2**31), float(top_p))
        self._random = random.Random(None if seed is None else int(seed) % 2**64)
        options = Options(
            _check_bias(logit_bias),
            float(min(max(repetition_penalty, 1 / _HOTTEST), _HOTTEST)),  # within float32
            _within("frequency_penalty", frequency_penalty, -2, 2),
            _within("presence_penalty", presence_penalty, -2, 2),
            self._settings[0] * math.log(min_p) if min_p and not self._greedy else -math.inf,
            schema,
        )
        self.schema = schema
        self._last_biased = max(logit_bias or (), default=-1)
        if options != Options():
            self.adjustment = Adjustment(options)

    @property
    def finished(self) -> bool:
        """Whether the tokens chosen so far are a whole reply to the schema.

        Raises ValueError if the reply can't be finished, because the schema has proved too complex.
        """
        return bool(self.adjustment and self.adjustment.reply and self.adjustment.reply.is_finished())

    def start(self, prompt: Ids, stop_ids: Collection[int] = ()) -> Sampler:
        """A sampler for a new generation after `prompt`, which shares this one's settings and random numbers.

        `Runtime.sample` needs this only for a prompt that it is not given itself, as after a fork. `stop_ids`
        may end a reply to a schema, as EOS may.
        """
        if self.adjustment is None:
            return self
        started = copy.copy(self)
        started.adjustment = Adjustment(self.adjustment.options, stop_ids)
        started.adjustment.see(check_ids(prompt, _MAX_VOCAB_SIZE))
        return started

    def check(self, vocab_size: int) -> None:
        """Raise ValueError if it can't choose a token for a model whose vocabulary has this size."""
        if self._last_biased >= vocab_size:
            raise ValueError(
                f"logit_bias has token id {self._last_biased}, outside the vocabulary, 0 to {vocab_size - 1}"
            )
        if self.schema:
            self.schema.tokenizer.check_fits(vocab_size)

    def draw(self) -> Draw:
        """The numbers that decide the next token."""
        return GREEDY if self._greedy else Draw(*self._settings, self._random.random())

    def choose(self, logits: np.ndarray, vocab_size: int) -> int:
        """The next token, or NON_FINITE, from one row of logits on the host."""
        token = pick(logits, self.draw(), vocab_size, self.adjustment)
        if self.adjustment and token != NON_FINITE:
            self.adjustment.accept(token)
        return token


def draw_batch(
    streams: Sequence[Any], samplers: Mapping[Any, Sampler] | None, ids: Sequence[Ids], vocab_size: int
) -> tuple[list[Draw], dict[int, Adjustment]]:
    """Each stream's draw and, by row, any adjustments, which see the row's `ids`.

    Raises ValueError, before any sampler has changed, if one can't be used.
    """
    if samplers is None:
        return [GREEDY] * len(streams), {}
    if not isinstance(samplers, Mapping):
        raise ValueError(f"samplers must be a dict from stream to Sampler, not {type(samplers).__name__}")
    chosen, adjustments = list(map(samplers.get, streams)), {}
    for row, sampler in enumerate(chosen):
        if sampler is None:
            continue
        if not isinstance(sampler, Sampler):
            raise ValueError(f"each value of samplers must be a Sampler, not {type(sampler).__name__}")
        if sampler.adjustment:
            sampler.check(vocab_size)
            if sampler.finished:
                raise ValueError("the reply to the schema is finished: use `sampler.start` for another")
            adjustments[row] = sampler.adjustment
    if adjustments:
        histories = [x for x in adjustments.values() if x.has_history]
        if len(set(histories)) < len(histories):
            raise ValueError("a Sampler with penalties or a schema follows one stream: give each its own")
        for row, adjustment in adjustments.items():
            adjustment.see(ids[row])
    return [sampler.draw() if sampler else GREEDY for sampler in chosen], adjustments


def _within(name: str, value: Any, least: int, most: int) -> float:
    if not _is_number(value) or not least <= value <= most:
        raise ValueError(f"{name} must be a number from {least} to {most}, not {reprlib.repr(value)}")
    return float(value)


def _check_bias(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping | None):
        raise ValueError(f"logit_bias must be a dict from token id to bias, not {type(logit_bias).__name__}")
    checked = {}
    for token, bias in (logit_bias or {}).items():
        if not is_whole(token) or not 0 <= token < _MAX_VOCAB_SIZE:
            raise ValueError(f"each key of logit_bias must be a token id, not {reprlib.repr(token)}")
        if bias := _within(f"logit_bias for token {token}", bias, -100, 100):
            checked[int(token)] = bias
    return checked


def _is_number(value: Any) -> bool:
    return isinstance(value, Real)


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def pick(logits: np.ndarray, draw: Draw, vocab_size: int, adjustment: Adjustment | None = None) -> int:
    """The token that `draw` takes from one row of logits. Ids from `vocab_size` up are padding."""
    if not np.isfinite(logits).all():
        return NON_FINITE
    logits = adjustment.apply(logits[:vocab_size]) if adjustment else logits[:vocab_size]
    if draw.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(draw.temperature)) * np.float32(WEIGHT_SCALE)
    if draw.filters:
        ranked = np.sort(weights)[::-1][: draw.top_k or None]
        mass = ranked.astype(np.int64).cumsum()
        last = min(int(mass.searchsorted(math.ceil(draw.top_p * mass[-1]))), len(ranked) - 1)
        weights[weights < ranked[last]] = 0
    mass = weights.astype(np.int64).cumsum()
    return int(mass.searchsorted(min(int(draw.uniform * mass[-1]), mass[-1] - 1), side="right"))

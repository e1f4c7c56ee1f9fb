"""Streaming text generation."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.streams.inputs import Ids, check_ids
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.sampling import Sampler, is_whole
from mamba3_runtime.text.schema import Schema
from mamba3_runtime.text.tokenizer import Tokenizer, load_tokenizer


class Turn(NamedTuple):
    """What a chat template writes around an answer, and so what a model that was trained on it writes."""

    lead: str = ""  # white space before the answer
    end_ids: tuple[int, ...] = ()
    end_text: str = ""  # if no special token ends it


_NO_TURN = Turn()


class Completion:
    """Turns one generation's tokens into text, and knows when it ends.

    It holds back unfinished characters and any possible start of a stop string. Special tokens never
    appear in the text, but a stop string that spells one out matches it. Nor does the token that ends it
    appear, which is one of `stop_ids`. The end of a chat's `turn` counts as an EOS, and its lead is left out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Ids,
        max_tokens: int,
        stop: str | Sequence[str] = (),
        *,
        stop_token_ids: Iterable[int] = (),
        ignore_eos: bool = False,
        schema: Schema | None = None,
        turn: Turn = _NO_TURN,
    ) -> None:
        if not is_whole(max_tokens) or max_tokens < 0:
            raise ValueError(f"max_tokens must be a whole number, at least 0, not {max_tokens!r}")
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(text, str) and text for text in self._stops):
            raise ValueError(f"each stop text must be a string that is not empty, not {stop!r}")
        if not isinstance(ignore_eos, bool):
            raise ValueError(f"ignore_eos must be True or False, not {ignore_eos!r}")
        ends = () if ignore_eos else (*tokenizer.eos_ids, *turn.end_ids)
        self.stop_ids = _check_stop_ids(stop_token_ids).union(ends)
        if schema:
            if self._stops or ignore_eos:
                name = "stop" if self._stops else "ignore_eos"
                raise ValueError(f"{name} can't be used with a schema: the reply ends when its JSON is whole")
            schema.check_stop_ids(self.stop_ids)
        # For `generate`, which then stops with the turn, and leaves a state that the next turn can use.
        self.until: Callable[[int], bool] | None = None
        self._spelled = self._stops  # a special token counts as text only if one of these spells it
        if turn.end_text and not (ignore_eos or schema):
            ahead = Completion(tokenizer, prompt, max_tokens, turn.end_text, turn=Turn(turn.lead))
            self._stops = self._spelled = ahead._spelled = (*self._stops, turn.end_text)
            self.until = ahead._ends
        self._lead = turn.lead
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder(() if schema else prompt)
        self._max_tokens = max_tokens
        self._held = ""  # what stop strings are matched against
        self._shown: list[str] = []  # each character of that, or "" for one of a special token
        self.tokens = 0
        self.finish_reason = None if max_tokens else "length"  # or "stop", for any other end

    def check(self, vocab_size: int) -> None:
        """Raise ValueError for a stop token that a model with this many tokens lacks."""
        if (last := max(self.stop_ids, default=-1)) >= vocab_size:
            raise ValueError(f"stop_token_ids has {last}, outside the vocabulary, 0 to {vocab_size - 1}")

    def lead(self, tokens: Sequence[int]) -> str:
        """Take the prompt's last tokens, whose text is to be shown too, and give what is whole of it."""
        return "".join(map(self._decoder.push, tokens))

    def push(self, token: int, final: bool = False) -> str:
        """The text that this token settles. It is `final` if it finishes a reply to a schema."""
        self.tokens += 1
        eos = token in self.stop_ids
        if eos or final or self.tokens == self._max_tokens:
            self.finish_reason = "stop" if eos or final else "length"
        hidden = self._tokenizer.spell(token) if eos else self._tokenizer.special_tokens.get(token, "")
        hidden = hidden if any(hidden in stop for stop in self._spelled) else ""
        new = "" if eos else self._decoder.push(token)
        if self.finish_reason or hidden:
            new += self._decoder.flush()
        while self._lead and new:
            new, self._lead = (new[1:], self._lead[1:]) if new[0] == self._lead[0] else (new, "")
        text, shown = self._held + new + hidden, [*self._shown, *new, *[""] * len(hidden)]
        # The stop string that ends first wins, however the text is split into tokens.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.finish_reason, end = "stop", min(found)[1]
        else:
            end = len(text) if self.finish_reason or not self._stops else self._first_partial_match(text)
        self._held, self._shown = text[end:], shown[end:]
        return "".join(shown[:end])

    def _ends(self, token: int) -> bool:
        self.push(token)
        return self.finish_reason == "stop"

    def _first_partial_match(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))


def _check_stop_ids(given: Any) -> frozenset[int]:
    ids: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(is_whole(token) and token >= 0 for token in ids):
        raise ValueError(f"stop_token_ids must be a list of token ids, not {reprlib.repr(given)}")
    return frozenset(map(int, ids))


def generate(
    runtime: Runtime,
    prompt: str | Ids,
    *,
    max_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    min_p: float = 0.0,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    presence_penalty: float = 0.0,
    schema: Mapping[str, Any] | None = None,
    stop: str | Sequence[str] = (),
    stop_token_ids: Iterable[int] = (),
    ignore_eos: bool = False,
    tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
) -> Generator[str, None, str]:
    """The text that follows `prompt`, in pieces of whole characters, up to EOS, `stop` or `max_tokens`.

    The options from `temperature` to `presence_penalty` are those of `Sampler`. One stream is in use from the
    first piece until the end.

    Args:
        schema: A JSON schema that the text follows. It is whole unless `max_tokens` cuts it short.
        stop: Strings before which the text ends.
        stop_token_ids: Tokens before which it ends, as it does before EOS.
        ignore_eos: Go on after EOS.
        tokenizer: One to use in place of the bundle's.

    Returns:
        A generator of the pieces. Its return value is the finish reason, "stop" or "length".

    Raises:
        ValueError: At once, for a bad argument.
    """
    if runtime.manifest.kind != LANGUAGE_MODEL:
        raise ValueError("generate is for language models, and this bundle is not one: use plain `feed`")
    codec = runtime.tokenizer if tokenizer is None else load_tokenizer(tokenizer)
    if codec is None:
        raise ValueError("the bundle has no tokenizer: give one (--tokenizer NAME|PATH|bytes)")
    codec.check_fits(runtime.vocab_size)
    ids = check_ids(codec.encode(prompt) if isinstance(prompt, str) else prompt, runtime.vocab_size)
    if not len(ids):
        raise ValueError(
            f"the prompt is empty, and tokenizer {codec.name} has no BOS to start from: give text"
        )
    compiled = None if schema is None else Schema(schema, codec)
    completion = Completion(
        codec, ids, max_tokens, stop, stop_token_ids=stop_token_ids, ignore_eos=ignore_eos, schema=compiled
    )
    sampler = Sampler(
        temperature,
        top_k,
        top_p,
        seed,
        min_p=min_p,
        schema=compiled,
        logit_bias=logit_bias,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
    ).start(ids, completion.stop_ids)
    completion.check(runtime.vocab_size)
    sampler.check(runtime.vocab_size)

    def pieces(ids: Ids) -> Generator[str, None, str]:
        with runtime.open() as stream:
            while not completion.finish_reason:
                ids = [runtime.sample({stream: ids}, {stream: sampler})[stream]]
                if text := completion.push(ids[0], sampler.finished):
                    yield text
        return completion.finish_reason

    return pieces(ids)

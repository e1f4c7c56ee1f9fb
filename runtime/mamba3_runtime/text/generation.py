"""Streaming text generation."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence

from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL
from mamba3_runtime.streams.inputs import Ids, check_ids
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.sampling import Sampler, is_whole
from mamba3_runtime.text.tokenizer import Tokenizer, load_tokenizer


class Completion:
    """Turns one generation's tokens into text, and knows when it ends.

    It holds back unfinished characters and any possible start of a stop string. Special tokens never
    appear in the text, but a stop string that spells one out matches it.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Ids, max_tokens: int, stop: str | Sequence[str] = ()
    ) -> None:
        if not is_whole(max_tokens) or max_tokens < 0:
            raise ValueError(f"max_tokens must be a whole number, at least 0, not {max_tokens!r}")
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(text, str) and text for text in self._stops):
            raise ValueError(f"each stop text must be a string that is not empty, not {stop!r}")
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder(prompt)
        self._max_tokens = max_tokens
        self._held = ""  # what stop strings are matched against
        self._shown: list[str] = []  # each character of that, or "" for one of a special token
        self.tokens = 0
        self.finish_reason = None if max_tokens else "length"  # or "stop", for EOS and stop text

    def lead(self, tokens: Sequence[int]) -> str:
        """Take the prompt's last tokens, whose text is to be shown too, and give what is whole of it."""
        return "".join(map(self._decoder.push, tokens))

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        self.tokens += 1
        eos = token in self._tokenizer.eos_ids
        if eos or self.tokens == self._max_tokens:
            self.finish_reason = "stop" if eos else "length"
        hidden = self._tokenizer.spell(token) if eos else self._tokenizer.special_tokens.get(token, "")
        hidden = hidden if any(hidden in stop for stop in self._stops) else ""
        new = "" if eos else self._decoder.push(token)
        if self.finish_reason or hidden:
            new += self._decoder.flush()
        text, shown = self._held + new + hidden, [*self._shown, *new, *[""] * len(hidden)]
        # The stop string that ends first wins, however the text is split into tokens.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.finish_reason, final = "stop", min(found)[1]
        else:
            final = len(text) if self.finish_reason or not self._stops else self._first_partial_match(text)
        self._held, self._shown = text[final:], shown[final:]
        return "".join(shown[:final])

    def _first_partial_match(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))


def generate(
    runtime: Runtime,
    prompt: str | Ids,
    *,
    max_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
) -> Generator[str, None, None]:
    """The text that follows `prompt`, in pieces of whole characters, up to EOS, `stop` or `max_tokens`.

    `temperature`, `top_k`, `top_p` and `seed` are those of `Sampler`, and `tokenizer` replaces the bundle's.
    A bad argument raises ValueError at once. One stream is in use from the first piece until the end.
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
    sampler, completion = Sampler(temperature, top_k, top_p, seed), Completion(codec, ids, max_tokens, stop)

    def pieces(ids: Ids) -> Generator[str, None, None]:
        with runtime.open() as stream:
            while not completion.finish_reason:
                ids = [runtime.sample({stream: ids}, {stream: sampler})[stream]]
                if text := completion.push(ids[0]):
                    yield text

    return pieces(ids)

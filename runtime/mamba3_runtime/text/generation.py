"""Text generation, handed out as it comes."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence

from mamba3_runtime.streams.inputs import Ids, check_ids
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.text.sampling import Sampler, is_whole
from mamba3_runtime.text.tokenizer import Tokenizer, load_tokenizer


class Completion:
    """Turns one generation's tokens into text, and knows when it ends.

    It holds back unfinished characters, and whatever may yet prove to be the start of a stop text.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Ids, max_tokens: int, stop: str | Sequence[str] = ()
    ) -> None:
        if not is_whole(max_tokens) or max_tokens < 0:
            raise ValueError(f"max_tokens must be a whole number, at least 0, not {max_tokens!r}")
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(text, str) and text for text in self._stops):
            raise ValueError(f"each stop text must be a string that is not empty, not {stop!r}")
        self._decoder = tokenizer.decoder([int(token) for token in prompt[-8:]])
        self._eos_ids = tokenizer.eos_ids
        self._max_tokens = max_tokens
        self._held = ""
        self.tokens = 0
        self.finish_reason = None if max_tokens else "length"  # or "stop", for EOS and stop text

    def lead(self, tokens: Sequence[int]) -> str:
        """Take the prompt's last tokens, whose text is to be shown too, and give what is whole of it."""
        return "".join(map(self._decoder.push, tokens))

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        self.tokens += 1
        text = self._held
        if token in self._eos_ids:
            self.finish_reason = "stop"
        else:
            text += self._decoder.push(token)
            if self.tokens == self._max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            text += self._decoder.flush()
        # The stop text that ends first wins, however the text falls into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.finish_reason = "stop"
            return text[: min(found)[1]]
        final = len(text) if self.finish_reason or not self._stops else self._first_open_match(text)
        self._held = text[final:]
        return text[:final]

    def _first_open_match(self, text: str) -> int:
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

    Arguments are checked at once. One stream is in use from the first piece until the generator ends.
    """
    runtime._check_language_model("generate")
    codec = runtime.tokenizer if tokenizer is None else load_tokenizer(tokenizer)
    if codec is None:
        raise ValueError("the bundle has no tokenizer: give one (--tokenizer NAME|PATH|bytes)")
    codec.check_fits(runtime.vocab_size)
    ids = check_ids(codec.encode(prompt) if isinstance(prompt, str) else prompt, runtime.vocab_size)
    if not len(ids):
        raise ValueError(
            f"the prompt is empty, and tokenizer {codec.name} has no BOS to start from: give text"
        )
    return _pieces(
        runtime, ids, Sampler(temperature, top_k, top_p, seed), Completion(codec, ids, max_tokens, stop)
    )


def _pieces(
    runtime: Runtime, ids: Ids, sampler: Sampler, completion: Completion
) -> Generator[str, None, None]:
    with runtime.open() as stream:
        samplers = {stream: sampler}
        while not completion.finish_reason:
            token = runtime.sample({stream: ids}, samplers)[stream]
            if text := completion.push(token):
                yield text
            ids = [token]

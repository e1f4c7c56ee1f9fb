"""What a request to either OpenAI route asks for, once it has been tokenized and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from pydantic_core import to_json
from starlette.exceptions import HTTPException

from mamba3_runtime.scheduling.worker import MAX_UNREAD
from mamba3_runtime.server.openai_schema import CompletionRequest, GenerationRequest
from mamba3_runtime.server.protocol import MAX_JSON_VALUES, Limits
from mamba3_runtime.streams.inputs import Ids
from mamba3_runtime.text.generation import Completion, Turn
from mamba3_runtime.text.schema import Schema
from mamba3_runtime.text.tokenizer import Tokenizer
from mamba3_runtime.updating.adapters import Adapter

# Estimates, as Python objects.
TOKEN_BYTES, _PENALTY_BYTES, _LOGPROB_BYTES, _CHOICE_BYTES = 64, 200, 256, 1 << 13


class Prompt(NamedTuple):
    ids: Ids
    whole: int  # how many of the ids `echo` covers: the rest begin a character that the completion finishes
    echo: str = ""
    offsets: Sequence[int] = ()  # where each id starts in `echo`, if its logprob is wanted
    checkpoints: Sequence[int] = ()  # for the prefix cache


def read_prompt(tokenizer: Tokenizer, given: str | list[int], ids: Ids, asked: CompletionRequest) -> Prompt:
    if not asked.echo:
        return Prompt(ids, len(ids))
    scored = asked.logprobs is not None
    if isinstance(given, str):
        return Prompt(ids, len(ids), given, tokenizer.offsets(given) if scored else ())
    whole = tokenizer.whole_prefix(given) if asked.token_limit(1) else len(given)
    ends = accumulate(map(len, map(tokenizer.decoder(special=True).push, given[:-1])))
    return Prompt(ids, whole, tokenizer.decode(given[:whole], special=True), [0, *ends] if scored else ())


@dataclass
class Plan:
    asked: GenerationRequest
    tokenizer: Tokenizer
    adapter: Adapter | None
    prompts: list[Prompt]
    max_tokens: int
    turn: Turn = field(default_factory=Turn)
    schema: Schema | None = None

    def completion(self, prompt: Prompt) -> Completion:
        return Completion(
            self.tokenizer,
            prompt.ids[: prompt.whole],
            self.max_tokens,
            self.asked.stop,
            stop_token_ids=self.asked.stop_token_ids,
            ignore_eos=self.asked.ignore_eos,
            schema=self.schema,
            turn=self.turn,
        )

    def check_size(self, limits: Limits) -> int:
        """Refuse too large a response, and return an estimate of the memory that the request takes."""
        asked, prompts = self.asked, self.prompts
        count = asked.n * len(prompts)
        read, made = asked.n * sum(len(prompt.ids) for prompt in prompts), count * self.max_tokens
        echo = asked.n * sum(len(to_json(prompt.echo)) for prompt in prompts)
        if echo > (limit := limits.response_bytes):
            raise HTTPException(413, f"the echoed prompts would take {echo} bytes, and the limit is {limit}")
        held = asked.n * sum(len(prompt.offsets) for prompt in prompts) + made
        held = min(held, count * 2 * MAX_UNREAD) if asked.stream else held
        values = 0 if asked.alternatives is None else (asked.alternatives + 1) * held
        if values > (most := MAX_JSON_VALUES // asked.logprob_size) and not asked.stream:
            raise HTTPException(413, f"{values} logprobs exceed the {most} of a response: set stream")
        per_logprob = asked.logprob_size * _LOGPROB_BYTES
        per_token = TOKEN_BYTES + _PENALTY_BYTES * (asked.repetition_penalty != 1)
        return count * _CHOICE_BYTES + (read + made) * per_token + values * per_logprob + 2 * echo

"""The request bodies of the OpenAI and tokenizer routes."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from mamba3_runtime.text.sampling import Sampler

MAX_CHOICES = 1024
MAX_STOPS, MAX_STOP_LENGTH = 32, 256


class _StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = None
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # not OpenAI's; other servers' clients send -1 for all
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Any = ()
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None
    # Clients send these at their defaults. Ignoring another value would be silently wrong.
    best_of: int = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict = {}
    suffix: str = ""

    def sampler(self, choice: int) -> Sampler:
        seed = None if self.seed is None else self.seed + choice
        return Sampler(self.temperature, max(self.top_k, 0), self.top_p, seed)

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, record: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in record.items() if value is not None}

    @field_validator("best_of", "frequency_penalty", "presence_penalty", "logit_bias", "suffix")
    @classmethod
    def _check_unused(cls, value: Any, info: ValidationInfo) -> Any:
        if value not in (1, info.data.get("n")) if info.field_name == "best_of" else value:
            raise ValueError("this server does not support it, so leave it out")
        return value

    @field_validator("prompt")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[str | list[int]]:
        prompts = prompt if type(prompt) is list and prompt and type(prompt[0]) is not int else [prompt]
        if all(type(one) is str or (type(one) is list and set(map(type, one)) <= {int}) for one in prompts):
            return prompts
        raise ValueError("must be a string, a list of token ids, or a list of either")

    @field_validator("stop")
    @classmethod
    def _list_stops(cls, stop: Any) -> list[str]:
        stops = stop if type(stop) is list else [stop]
        if len(stops) <= MAX_STOPS and all(type(one) is str and len(one) <= MAX_STOP_LENGTH for one in stops):
            return [one for one in stops if one]
        raise ValueError(
            f"must be a string or up to {MAX_STOPS}, of at most {MAX_STOP_LENGTH} characters each"
        )


class TokenizeRequest(BaseModel):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(BaseModel):
    tokens: Annotated[list[int], Field(fail_fast=True)]

"""The request bodies of the OpenAI and tokenizer routes. What could change a result is never ignored."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from mamba3_runtime.server.protocol import parse
from mamba3_runtime.text.sampling import Sampler
from mamba3_runtime.text.schema import Schema, serialize

MAX_CHOICES = 1024
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_TOKEN_IDS = 1024  # in `logit_bias` or `stop_token_ids`
_MAX_KEYS = 1 << 16  # a conversation has several for each message
_UNSUPPORTED = "this server does not support it, so leave it out"
R = TypeVar("R", bound="GenerationRequest")
_Count = Annotated[int, Field(ge=0)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")
    # Fields of features that we lack, and the values with which clients say that they don't want them.
    idle: ClassVar[dict[str, tuple]] = {}
    labels: ClassVar[tuple[str, ...]] = ()  # fields that can't change a result

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, record: Any) -> Any:
        if not isinstance(record, dict):
            raise ValueError("must be a JSON object")
        return {
            key: value
            for key, value in record.items()
            if value is not None and key not in cls.labels and value not in cls.idle.get(key, ())
        }


class _StreamOptions(_Record):
    model_config = ConfigDict(extra="ignore")  # none of them can change a result
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _JsonSchema(_Record):
    labels = ("name", "description", "strict")  # a schema is always enforced
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class _ResponseFormat(_Record):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> "_ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given if the type is "json_schema", and only then')
        if self.json_schema:
            serialize(self.json_schema.definition)  # so that a huge one is not held while it waits its turn
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        """The JSON schema that a reply must meet, if there is one."""
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(_Record):
    """What both routes take. Those from `top_k` on are vLLM's, not OpenAI's."""

    idle = {
        "min_tokens": (0,),
        "bad_words": ([],),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
    }
    labels = ("user", "safety_identifier", "prompt_cache_key", "metadata")
    logprob_size: ClassVar[int] = 1  # about how many JSON values each takes
    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_TOKEN_IDS)] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Any = ()
    response_format: _ResponseFormat = _ResponseFormat()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    top_k: Annotated[int, Field(ge=-1)] = 0  # clients send -1 for all
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_TOKEN_IDS, fail_fast=True)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    @classmethod
    def read(cls: type[R], body: bytes) -> R:
        return parse(cls, body, _MAX_KEYS, _UNSUPPORTED)

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to give beside each token's logprob, or None for no logprobs."""
        raise NotImplementedError

    def token_limit(self, default: int) -> int:
        return min(
            (x for x in (self.max_tokens, self.max_completion_tokens) if x is not None), default=default
        )

    def sampler(self, choice: int, schema: Schema | None = None) -> Sampler:
        return Sampler(
            self.temperature,
            max(self.top_k, 0),
            self.top_p,
            None if self.seed is None else self.seed + choice,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(id): bias for id, bias in self.logit_bias.items()},
            schema=schema,
        )

    @field_validator("logit_bias")
    @classmethod
    def _check_ids(cls, biases: dict[str, float]) -> dict[str, float]:
        if not all(key.isascii() and key.isdigit() and len(key) < 19 for key in biases):
            raise ValueError("each key must be a token id")
        return biases

    @field_validator("stop")
    @classmethod
    def _list_stops(cls, stop: Any) -> list[str]:
        stops = stop if type(stop) is list else [stop]
        if len(stops) <= MAX_STOPS and all(type(one) is str and len(one) <= MAX_STOP_LENGTH for one in stops):
            return [one for one in stops if one]
        raise ValueError(
            f"must be a string or up to {MAX_STOPS}, of at most {MAX_STOP_LENGTH} characters each"
        )


class CompletionRequest(GenerationRequest):
    idle = GenerationRequest.idle | {"suffix": ("",)}
    prompt: Any
    echo: bool = False
    logprobs: _Alternatives | None = None
    best_of: int = 1

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("best_of")
    @classmethod
    def _check_unused(cls, best_of: int, info: ValidationInfo) -> int:
        if best_of not in (1, info.data.get("n")):
            raise ValueError(_UNSUPPORTED)
        return best_of

    @field_validator("prompt")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[str | list[int]]:
        prompts = prompt if type(prompt) is list and prompt and type(prompt[0]) is not int else [prompt]
        if all(type(one) is str or (type(one) is list and set(map(type, one)) <= {int}) for one in prompts):
            return prompts
        raise ValueError("must be a string, a list of token ids, or a list of either")


class _Message(_Record):
    idle = {"tool_calls": ([],), "annotations": ([],), "refusal": ("",)}
    labels = ("parsed",)  # the openai client's copy of the content
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def for_template(self) -> dict[str, str]:
        message = {"role": self.role, "content": self.content or ""}
        if self.name is not None:
            message["name"] = self.name
        if (reasoning := self.reasoning_content or self.reasoning) is not None:
            message |= {"thinking": reasoning, "reasoning_content": reasoning}  # templates read either
        return message

    @field_validator("content")
    @classmethod
    def _join_parts(cls, content: Any) -> str:
        parts = content if type(content) is list else [content]
        return "".join(part if type(part) is str else _text_of(part) for part in parts)

    @model_validator(mode="after")
    def _check_content(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self


def _text_of(part: Any) -> str:
    if type(part) is dict and type(kind := part.get("type")) is str and kind != "text":
        raise ValueError(f"this server takes only text, and no part of type {kind[:32]!a}")
    if type(part) is not dict or type(part.get("text")) is not str:
        raise ValueError('must be a string, or a list of parts such as {"type": "text", "text": "Hello"}')
    if other := [key for key, value in part.items() if key not in ("type", "text") and value is not None]:
        raise ValueError(f"a part has {other[0][:32]!a}: {_UNSUPPORTED}")
    return part["text"]


class ChatRequest(GenerationRequest):
    idle = GenerationRequest.idle | {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "echo": (False,),
    }
    logprob_size = 4
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @field_validator("top_logprobs")
    @classmethod
    def _check_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("it needs logprobs to be true")
        return count

    @field_validator("continue_final_message")
    @classmethod
    def _check_no_new_message(cls, continues: bool, info: ValidationInfo) -> bool:
        if continues and info.data.get("add_generation_prompt"):
            raise ValueError("it can't be combined with add_generation_prompt")
        return continues


class TokenizeRequest(BaseModel):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(BaseModel):
    tokens: Annotated[list[int], Field(fail_fast=True)]

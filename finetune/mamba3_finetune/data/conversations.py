"""Chat rows in their usual layouts, as one list of messages. Keys leave a row as they are read."""

from __future__ import annotations

import json
import reprlib
from typing import Any, NamedTuple

from mamba3_finetune.data.columns import CHAT_KEYS

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    turns: list[int]  # the messages to predict
    variables: dict[str, Any]  # for the template


def chat_row(row: dict[str, Any]) -> Conversation:
    """A row with a list of messages, or with one each as its prompt and its completion."""
    if "completion" not in row:
        key = next(key for key in CHAT_KEYS if key in row)
        return _conversation(row, [], _messages(row.pop(key), key))
    prompt, completion = row.pop("prompt", None), row.pop("completion", None)
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    elif isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return _conversation(row, _messages(prompt, "prompt"), _messages(completion, "completion"))


def alpaca_row(row: dict[str, Any]) -> Conversation:
    """The instruction and its input are the user's message, after any `history` of pairs."""
    parts = text(row, "instruction"), text(row, "input", "")
    history = row.pop("history", [])
    if not isinstance(history, list) or not all(isinstance(x, list) and len(x) == 2 for x in history):
        raise ValueError('"history" must be a list of [instruction, output] pairs')
    pairs = [*history, ("\n\n".join(filter(None, parts)), text(row, "output"))]
    roles = "user", "assistant"
    messages = [{"role": role, "content": x} for pair in pairs for role, x in zip(roles, pair, strict=True)]
    return _conversation(row, [], _messages(messages, "history"))


def alpaca_prompt(row: dict[str, Any]) -> str:
    """The prompt for a model that has no chat template."""
    system, instruction, given = text(row, "system", ""), text(row, "instruction"), text(row, "input", "")
    parts = system, f"### Instruction:\n{instruction}", given and f"### Input:\n{given}", "### Response:\n"
    return "\n\n".join(filter(None, parts))


def text(row: dict[str, Any], key: str, default: str | None = None) -> str:
    if not isinstance(value := row.pop(key, default), str):
        raise ValueError(f'"{key}" must be a string, and is {_shown(value)}')
    return value


def _conversation(row: dict[str, Any], prompt: list[Any], rest: list[Any]) -> Conversation:
    if (system := text(row, "system", "")) and all(x["role"] != "system" for x in (prompt + rest)[:1]):
        prompt = [{"role": "system", "content": system}, *prompt]
    turns = [i for i, x in enumerate(rest, len(prompt)) if x["role"] == "assistant" and x.get("weight", 1)]
    tools, variables = _parsed(row, "tools", list), _parsed(row, "chat_template_kwargs", dict)
    variables = {k: v for k, v in variables.items() if v is not None}
    return Conversation(prompt + rest, turns, variables | {"tools": tools or None})


def _messages(values: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(values, list) or not values or not all(isinstance(x, dict) for x in values):
        raise ValueError(f'"{key}" must be a list of messages, and is {_shown(values)}')
    return [_message(value, f'message {number} of "{key}"') for number, value in enumerate(values, 1)]


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    names = {"from": "role", "value": "content"}  # ShareGPT's
    message = {names.get(k.lower(), k.lower()): value for k, value in given.items() if value is not None}
    if (role := _ROLES.get(str(message.get("role")).lower())) is None:
        raise ValueError(
            f'{where} needs a "role" of system, user, assistant or tool, not {_shown(message.get("role"))}'
        )
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(x, dict) and type(x.get("text")) is str for x in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'{where} needs text as its "content", which is {_shown(content)}')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'the "weight" of {where} must be 0 or 1')
    if reasoning := next((message[key] for key in _REASONING if key in message), None):
        message |= dict.fromkeys(_REASONING[:2], reasoning)  # templates differ in which they read
    return message | {"role": role, "content": content}


def _parsed(row: dict[str, Any], key: str, kind: type) -> Any:
    """Tables often hold these as JSON in a string, since their shape varies from row to row."""
    value = row.pop(key, None) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = str(value)
    if not isinstance(value, kind):
        raise ValueError(
            f'"{key}" must be a JSON {"array" if kind is list else "object"}, not {_shown(value)}'
        )
    return value


def _shown(value: Any) -> str:
    return "missing" if value is None else reprlib.repr(value)

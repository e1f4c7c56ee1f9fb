"""A conversation as the prompt for its next answer.

Templates don't declare how an answer ends, or what the next turn's prompt will keep of this one. Both are
found by rendering the conversation again, with marks in place of the messages that are still to come.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from mamba3_runtime.text.chat import ChatTemplate, Message, shared_length
from mamba3_runtime.text.generation import Turn
from mamba3_runtime.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 4096  # of an answer; the model has no context length to run up against
# Arguments of transformers' `apply_chat_template` that are not variables, and variables that we set.
_RESERVED = (
    *("messages", "conversation", "tools", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "truncation", "max_length", "raise_exception", "strftime_now"),
)
_SYSTEM, _ANSWER, _QUESTION = "Xsystemmarkx", "Yanswermarky", "Zquestionmarkz"
_END = re.compile(r"\s*(<[^>\n]*>|\[[^]\n]*]|.*\S)")  # a marker such as <|im_end|> or [INST], else a line
_LOOKAHEAD = 64  # characters that are read past an answer, or past the point where two texts part
_WINDOW = 1 << 15  # characters in one search, which holds the GIL


class ChatPrompt(NamedTuple):
    ids: list[int]
    turn: Turn
    resume_points: list[int]  # where other conversations, and the next turn, will part from these ids


def chat_prompt(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    variables: Mapping[str, Any] = {},
    limit: int | None = None,
) -> ChatPrompt:
    """The ids that transformers' `apply_chat_template` gives, and how the answer to them begins and ends.

    Raises TooManyTokensError for more than `limit` ids, and ValueError if the template refuses the messages
    or would leave some of them out.
    """
    if reserved := [name for name in _RESERVED if name in variables]:
        raise ValueError(f"chat_template_kwargs can't set {reserved[0]}")
    if template.sanitize or variables.get("sanitize_control_tokens"):
        _refuse_special_tokens(tokenizer, messages, variables)
    if not re.search("""["']developer["']""", template.sources["default"]):
        messages = [{**x, "role": "system"} if x["role"] == "developer" else x for x in messages]
    renderer = _Renderer(tokenizer, template, variables)
    system = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    turn = renderer.turn(system[:1])
    if continue_final_message or not add_generation_prompt:
        turn = turn._replace(lead="")
    text = (
        renderer.continued(messages)
        if continue_final_message
        else renderer.render(messages, add_generation_prompt)
    )
    ids = tokenizer.encode(text, bos=False, limit=limit)

    answered = messages if continue_final_message else [*messages, _message("assistant", _ANSWER)]
    points = {renderer.shared(text, ids, [*x, _message("user", _QUESTION)]) for x in (system, answered)}
    return ChatPrompt(ids, turn, sorted(point for point in points if 0 < point < len(ids)))


class _Renderer(NamedTuple):
    tokenizer: Tokenizer
    template: ChatTemplate
    variables: Mapping[str, Any]

    def render(self, messages: Sequence[Message], prompt: bool) -> str:
        return self.template.render(messages, prompt, **self.variables)

    def attempt(self, messages: Sequence[Message], prompt: bool) -> str:
        """A rendering of messages that we made up, or nothing if the template refuses them."""
        try:
            return self.render(messages, prompt)
        except ValueError:
            return ""

    def continued(self, messages: Sequence[Message]) -> str:
        """The text up to the end of the last message's content."""
        *earlier, last = messages
        whole = self.render([*earlier, {**last, "content": f"{last['content']}{_ANSWER} "}], False)
        text, mark, rest = whole.rpartition(_ANSWER)
        if not mark or last["content"].strip() not in text:
            raise ValueError("continue_final_message: the chat template leaves out part of the last message")
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims would trim this too

    def shared(self, text: str, ids: list[int], messages: Sequence[Message]) -> int:
        """How many of the `ids` of `text` the prompt for other `messages` begins with."""
        other = self.attempt(messages, True)
        end = shared_length(text, other) + _LOOKAHEAD
        return shared_length(ids, self.tokenizer.encode(other[:end], bos=False))

    def turn(self, system: Sequence[Message]) -> Turn:
        """What stands before and after an answer, in a short conversation that opens as `system` does."""
        asked = [*({**x, "content": _SYSTEM} for x in system), _message("user", _QUESTION)]
        answered = [*asked, _message("assistant", _ANSWER)]
        prompt, whole = self.attempt(asked, True), self.attempt(answered, False)
        if prompt and _QUESTION not in prompt:
            raise ValueError("the chat template leaves out the user's text; is it one for images?")
        if prompt and system and _SYSTEM not in prompt:
            raise ValueError("the chat template leaves out system messages: put that text in the user's")
        before, _, after = whole.partition(_ANSWER)
        lead = before[len(prompt) :] if before.startswith(prompt) and before[len(prompt) :].isspace() else ""
        if not after.strip():  # then an answer ends where the next message begins
            longer = self.attempt([*answered, _message("user", _QUESTION)], False)
            after = longer.partition(_ANSWER)[2].partition(_QUESTION)[0]
        after = after[:_LOOKAHEAD]
        ids = self.tokenizer.encode(after.lstrip(), bos=False)
        special = next((id for id in ids if id in self.tokenizer.special_tokens), None)
        text = after if special is None else after.partition(self.tokenizer.special_tokens[special])[0]
        if end := _END.match(text):
            return Turn(lead, end_text=end[0])
        return Turn(lead, end_ids=() if special is None else (special,))


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _refuse_special_tokens(tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping) -> None:
    pattern = re.compile("|".join(map(re.escape, tokenizer.special_tokens.values())) or "(?!)")
    overlap = max(map(len, tokenizer.special_tokens.values()), default=0)
    texts = {f"messages.{at}.{key}": text for at, x in enumerate(messages) for key, text in x.items()}
    for place, text in (texts | {"chat_template_kwargs": json.dumps(variables, ensure_ascii=False)}).items():
        for start in range(0, len(text), _WINDOW):
            if found := pattern.search(text, start, start + _WINDOW + overlap):
                raise ValueError(
                    f"{place} spells the special token {found[0]}, and sanitize_control_tokens is set"
                )

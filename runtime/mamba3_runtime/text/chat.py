"""Chat templates: a conversation as text, rendered as transformers renders it, and where the answers lie.

A template is code from a model's author. It runs in Jinja's sandbox, with limits on its time and output.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mamba3_files import tokenizer_files as layout
from mamba3_files.sources import open_source
from mamba3_runtime.text.tokenizer import Tokenizer, load_tokenizer

MAX_SECONDS, MAX_CHARACTERS = 10, 128 << 20  # of one rendering; the seconds are of CPU time
MAX_TURNS = 1000  # answers to find without {% generation %}, each of which takes two more renderings
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>\\n' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TAG = re.compile(r"\{\{.*?}}|\{%.*?%}|\{#.*?#}")
Message = Mapping[str, Any]
Span = tuple[int, int]  # of characters


@dataclass(frozen=True)
class _Allowance:
    seconds: float
    characters: int
    start: float = field(default_factory=time.thread_time)


@dataclass
class _Rendering:
    allowance: _Allowance
    length: int = 0  # of the output so far
    marked: list[tuple[int, str]] = field(default_factory=list)  # each generation block's place and text


_current: ContextVar[_Rendering] = ContextVar("rendering")
_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def limited(seconds: float, characters: int) -> Iterator[None]:
    """Give this thread's renderings `seconds` of CPU time together, and `characters` of output each."""
    token = _allowance.set(_Allowance(seconds, characters))
    try:
        yield
    finally:
        _allowance.reset(token)


class ChatTemplate:
    """`sources` are Jinja templates by name: "default", and perhaps "tool_use". `tokens` are variables.

    `sanitize` is the tokenizer's `sanitize_control_tokens`: its author wants no special tokens from messages.
    """

    def __init__(self, sources: Mapping[str, str], tokens: Mapping[str, str], sanitize: bool = False) -> None:
        self.sources, self._tokens, self.sanitize = sources, tokens, sanitize
        self._templates = {name: _SANDBOX.bounded(source) for name, source in sources.items()}

    def render(self, messages: Sequence[Message], prompt: bool = False, /, **variables: Any) -> str:
        """The text to tokenise, without adding a BOS. With `prompt` it ends where the assistant begins.

        Raises ValueError if the template refuses the messages, fails or passes a limit.
        """
        return self._render(messages, prompt, variables)[0]

    def answers(
        self, messages: Sequence[Message], turns: Sequence[int], /, **variables: Any
    ) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the model writes in the assistant's messages `turns`."""
        text, marked = self._render(messages, False, variables)
        content = str(messages[turns[-1]].get("content")) if turns else ""
        if not all(word in text for word in re.findall(r"\w+", content[-40:])):
            raise ValueError("the chat template leaves out the last answer's text; is it one for images?")
        if not all(text.startswith(block, start) for start, block in marked):
            marked = []  # inside a macro, a block's place is not known
        spans = [(start, start + len(block)) for start, block in marked]
        if spans and len(turns) == sum(message["role"] == "assistant" for message in messages):
            return text, spans
        if len(turns) > MAX_TURNS:
            raise ValueError(f"a conversation is limited to {MAX_TURNS} answers: split it")
        # An opening message of the assistant's answers nothing.
        found = [self._find_answer(text, messages[: turn + 1], variables) for turn in turns if turn]
        return text, [x for x in spans if any(x[0] < end and start < x[1] for start, end in found)] or found

    def _find_answer(self, text: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> Span:
        """The last of `messages` is what its rendering adds to the prompt for it."""
        prompt, whole = self.render(messages[:-1], True, **variables), self.render(messages, **variables)
        start = shared_length(prompt, text)
        # Some templates end the prompt with more than the transcript keeps, such as an opening <think>.
        if start == len(prompt) or start >= shared_length(prompt, self.render(messages[:-1], **variables)):
            for ending in (whole, whole.removesuffix(self._tokens.get("eos_token", ""))):
                if text.startswith(ending):
                    return start, len(ending)
            # Some keep an answer's reasoning only while it is the last, so its beginning may be gone.
            at = start
            while (at := whole.find(text[start : start + 4], at)) >= 0:
                if text.startswith(whole[at:], start):
                    return start, start + len(whole) - at
                at += 1
        raise ValueError(
            f"the chat template rewrites earlier messages, so the answer in message {len(messages)} cannot "
            "be found: give a template that puts answers between {% generation %} and {% endgeneration %}"
        )

    def _render(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> tuple[str, list[tuple[int, str]]]:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        given = {**self._tokens, "tools": None, "documents": None, **variables}
        given |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        rendering, pieces = _Rendering(_allowance.get() or _Allowance(MAX_SECONDS, MAX_CHARACTERS)), []
        token = _current.set(rendering)
        try:
            for piece in self._templates[name].generate(given):
                rendering.length = _checked_size(rendering.length + len(piece))
                pieces.append(piece)
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template failed: {str(error)[:300]}") from None
        finally:
            _current.reset(token)
        return "".join(pieces), rendering.marked


def find_template(tokenizer: Tokenizer, given: str | os.PathLike[str] | None = None) -> ChatTemplate | None:
    """The template `given`, as for `read_template`, else the tokenizer's, if it has one."""
    return select_template([tokenizer.files], None if given is None else read_template(given))


def select_template(
    layers: Sequence[Mapping[str, bytes]], sources: Mapping[str, str] | None = None
) -> ChatTemplate | None:
    """`sources` as a template, else the one in the last of `layers` that has one.

    Each layer is a set of tokenizer files, such as a model's and then its adapter's.
    """
    if not (sources := sources or next(filter(None, map(_sources, reversed(layers))), None)):
        return None
    settings = {key: value for files in layers for key, value in layout.read_settings(files).items()}
    tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    variables = {k: v for k, v in tokens.items() if k.endswith("_token") and type(v) is str}
    return ChatTemplate(sources, variables, settings.get("sanitize_control_tokens") is True)


def read_template(given: str | os.PathLike[str]) -> dict[str, str]:
    """A template's sources by name. Raises OSError or ValueError if there are none, or they are not Jinja.

    `given` is "chatml", a template's text or file, a JSON file with a `chat_template`, or another model's
    folder or Hugging Face id.
    """
    if isinstance(given, str) and (given == "chatml" or "{{" in given or "{%" in given):
        sources = {"default": CHATML if given == "chatml" else given}
    else:
        try:
            sources = _sources(_read_files(given))
        except ValueError as error:
            raise ValueError(f"{given}: {error}") from None
    if not re.search(r"\{[{%]", sources.get("default", "")):
        raise ValueError(f"{given} has no chat template")
    ChatTemplate(sources, {})
    return sources


def _read_files(given: str | os.PathLike[str]) -> Mapping[str, bytes]:
    path = Path(given).expanduser()
    if path.name == layout.VOCABULARY and path.is_file():
        path = path.parent
    if path.is_dir():
        return layout.read_files(open_source(path))
    if path.suffix.lower() == ".json":
        return {layout.SETTINGS: path.read_bytes()}
    if path.exists() or path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt"):
        files = {layout.TEMPLATE: path.read_bytes()}
        if _is_json(_sources(files)["default"]):
            raise ValueError(
                "the template is written as JSON, so its quotes and \\n would reach the model: give the "
                "JSON file that it came from, with a name that ends in .json"
            )
        return files
    return load_tokenizer(given).files


def _is_json(source: str) -> bool:
    """Whether it was copied out of JSON. Without its quotes, it is one line with escapes outside the tags."""
    with suppress(ValueError, RecursionError):
        value = json.loads(source)
        return isinstance(value, str) or (isinstance(value, dict) and "chat_template" in value)
    return "\n" not in source.strip() and "\\n" in _TAG.sub("", source)


def _sources(files: Mapping[str, bytes]) -> dict[str, str]:
    if (data := files.get(layout.TEMPLATE)) is not None:
        return {"default": data.decode(json.detect_encoding(data))}
    settings = layout.read_object(files, "chat_template.json") | layout.read_object(files, layout.SETTINGS)
    if not isinstance(found := settings.get("chat_template") or [], list):
        found = [{"name": "default", "template": found}]
    named = {x.get("name"): x.get("template") for x in found if isinstance(x, dict)}
    if found and not ("default" in named and all(isinstance(text, str) for text in named.values())):
        raise ValueError(f'chat_template in {layout.SETTINGS} must be text, or list one named "default"')
    return {name: str(named[name]) for name in ("default", "tool_use") if name in named}


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the common beginning of two texts, or of two lists of ids."""
    low, high = 0, min(len(a), len(b))
    while low < high:  # by halves, so that the comparing is done in C
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _checked_size(size: int) -> int:
    if size > (limit := _current.get().allowance.characters):
        raise TemplateError(f"its output is limited to {limit:,} characters")
    return size


def _check_time() -> None:
    allowance = _current.get().allowance
    if time.thread_time() - allowance.start > allowance.seconds:
        raise TemplateError(f"it is limited to {allowance.seconds} seconds")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class _Generation(Extension):
    """{% generation %}, with which a template marks what the model writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("mark"), [], [], body, lineno=line)

    def mark(self, caller: Callable[[], str]) -> str:
        (rendering := _current.get()).marked.append((rendering.length, text := caller()))
        return text


class _Sandbox(ImmutableSandboxedEnvironment):
    """With the settings and the functions that templates on the Hub are written for."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        self.filters["timed"] = _timed
        self.filters["tojson"] = lambda x, ensure_ascii=False, **options: json.dumps(
            x, ensure_ascii=ensure_ascii, **options
        )

    def bounded(self, source: str) -> Any:
        """Compile a template in which every turn of a loop looks at the clock."""
        try:
            tree = self.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(self)
            return self.from_string(tree)
        except (TemplateError, RecursionError, SyntaxError) as error:
            line = getattr(error, "lineno", 1)
            raise ValueError(f"the chat template is not valid Jinja, at line {line}: {error}") from None

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and isinstance(count, int):
                _checked_size(len(repeated) * count)
        if operator == "**":
            float(left) ** right  # overflows where a huge integer would take minutes
        return super().call_binop(context, operator, left, right)


_SANDBOX = _Sandbox()

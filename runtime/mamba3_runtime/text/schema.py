"""Replies that follow a JSON schema. llguidance says which tokens may come next."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mamba3_runtime.text.schema_trial import new_matcher, reason, try_in_child
from mamba3_runtime.text.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 128 << 10
CACHED_SCHEMAS = 16
# Masks are computed between a batch's steps, so a reply fails once it has fallen this far behind this pace.
_SPARE_SECONDS, _SECONDS_A_TOKEN = 1.0, 0.02
_indexing = threading.Lock()


class Schema:
    """A JSON schema, compiled for one tokenizer. Any number of samplers and threads may share it.

    Compiling starts a child process, and may take seconds, so call this in a thread if an event loop is
    running. The most recently used schemas are not compiled again.

    Raises:
        ValueError: The schema is too large, has a keyword that is not supported, or can't be satisfied; or
            the `schema` extra is not installed.
    """

    def __init__(self, schema: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, Tokenizer):
            raise ValueError(f"a schema needs the model's tokenizer, not {type(tokenizer).__name__}")
        text = serialize(schema)
        with _indexing:
            self._vocabulary = _vocabulary(tokenizer)
        self._matcher = _compile(text, self._vocabulary)
        self.tokenizer = tokenizer

    def check_stop_ids(self, stop_ids: Collection[int]) -> None:
        """Raise ValueError for a stop token that could be part of a reply, and so cut it short."""
        for token in stop_ids:
            if token not in self.tokenizer.special_tokens and token not in self.tokenizer.eos_ids:
                raise ValueError(
                    f"with a schema, stop_token_ids may hold only special tokens, and {token} is not one: "
                    "the reply ends by itself"
                )

    def begin(self, stop_ids: Collection[int]) -> Reply:
        """The state of a new reply. EOS and `stop_ids` may end it where it is whole."""
        self.check_stop_ids(stop_ids)
        return Reply(self._matcher, self._vocabulary, stop_ids)


class Reply:
    """How far one generation has come through its schema.

    It is finished as soon as nothing could follow. A bare number could always go on, so it ends at a stop
    token or, since a model need not have one, at a newline.
    """

    def __init__(self, start: Any, vocabulary: _Vocabulary, stop_ids: Collection[int]) -> None:
        self._start, self._end = start, vocabulary.eos_token_id
        self._endings = {*stop_ids, *vocabulary.endings}
        self._is_ended, self._spare_seconds = False, _SPARE_SECONDS

    @functools.cached_property
    def _matcher(self) -> Any:
        return self._start.deep_copy()  # late, so that a generation that is only queued holds none

    def mask(self) -> np.ndarray:
        """A bit for each of the tokenizer's ids, lowest first, which is set if it may come next."""
        bits = np.frombuffer(bytearray(self._timed(self._matcher.compute_bitmask)), np.uint8)
        byte, bit = divmod(self._end, 8)
        if bits[byte] >> bit & 1:
            bits[byte] ^= 1 << bit
            for token in self._endings:
                bits[token // 8] |= 1 << token % 8
        return bits

    def accept(self, token: int) -> None:
        if token in self._endings and self._matcher.is_accepting():
            self._is_ended = True
        else:
            self._spare_seconds = min(self._spare_seconds + _SECONDS_A_TOKEN, _SPARE_SECONDS)
            self._timed(self._matcher.consume_token, token)

    def is_finished(self) -> bool:
        if self._matcher.is_error():
            raise ValueError(f"the reply could not be kept to the schema: {reason(self._matcher)}")
        if self._is_ended or self._matcher.is_stopped():
            return True
        if self._spare_seconds < 0:
            raise ValueError("the reply could not be kept to the schema: each token takes too long to check")
        return False

    def _timed(self, method: Callable[..., Any], *arguments: int) -> Any:
        start = time.thread_time()
        result = method(*arguments)
        self._spare_seconds -= time.thread_time() - start
        return result


class _Vocabulary:
    """A tokenizer as llguidance takes it. It insists on an EOS, so it is given one past the last real id."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        library, self._tokenizer = _llguidance(), tokenizer
        self.tokens = [*tokenizer.token_bytes(), b"<end>"]
        for token in tokenizer.eos_ids:
            self.tokens[token] = b""
        self.eos_token_id, self.special_token_ids = tokenizer.size, [tokenizer.size]
        self.endings = [*tokenizer.eos_ids, *(id for id, data in enumerate(self.tokens) if data == b"\n")]
        self._of_byte = {data[0]: id for id, data in enumerate(self.tokens) if len(data) == 1}
        self.index = library.LLTokenizer(
            library.TokenizerWrapper(self), slices=library.LLTokenizer.json_slices()
        )

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that the schema forces. They must spell it exactly, with no space put first."""
        ids = self._tokenizer.encode(data.decode(), bos=False)
        if b"".join(self.tokens[id] for id in ids) == data:
            return ids
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


_vocabulary = functools.lru_cache(maxsize=2)(_Vocabulary)


@functools.lru_cache(maxsize=CACHED_SCHEMAS)
def _compile(text: str, vocabulary: _Vocabulary) -> Any:
    """A matcher at the start of a reply. It is only ever copied."""
    library = _llguidance()
    try:
        return new_matcher(library, try_in_child(library, text), vocabulary.index)
    except ValueError as error:
        raise ValueError(f"the schema can't be used: {error}") from None


def index_ahead(tokenizer: Tokenizer) -> None:
    """Do now what would hold the GIL during the tokenizer's first schema, if it can have schemas."""
    with contextlib.suppress(ValueError), _indexing:
        _vocabulary(tokenizer)


def serialize(schema: Any) -> str:
    """Raises ValueError unless it is a JSON object within the size limit."""
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be a JSON object, not {type(schema).__name__}")
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema takes {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return text


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ValueError("a schema needs llguidance: pip install 'mamba3-runtime[schema]'") from None
    return llguidance

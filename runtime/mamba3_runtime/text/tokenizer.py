"""Text to token ids and back: the built-in `bytes`, or a Hugging Face tokenizer.json."""

from __future__ import annotations

import codecs
import json
import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from mamba3_files import atomic_file
from mamba3_files import tokenizer_files as layout
from mamba3_files.sources import HubRepository, open_source

# The official checkpoints ship no tokenizer. Theirs is gated, hence the ungated copy after it.
OFFICIAL = ("meta-llama/Llama-3.1-8B", "NousResearch/Meta-Llama-3.1-8B")
OFFICIAL_VOCAB_SIZE, OFFICIAL_BOS = 128256, 128000

_USUAL_EOS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
_CHOICES = "give a Hugging Face id, the path of a tokenizer.json, or `bytes`"
_CONTEXT = 8  # tokens that a decoder looks back: more than one character can take
_SLICE, _TOKENS_PER_CUT = 16384, 64  # characters counted at once, and the most that a cut may add
# Byte-level BPE writes a printable byte as itself, and the others, in order, as U+0100 and up.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class TooManyTokensError(ValueError):
    """A text has more tokens than the limit that `encode` was given."""


class Tokenizer(ABC):
    name: str
    size: int  # one more than the largest id
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()  # each ends a generation, and training appends the first
    special_tokens: Mapping[int, str] = {}
    files: Mapping[str, bytes] = {}

    def encode(self, text: str, *, bos: bool = True, limit: int | None = None) -> list[int]:
        """The ids of `text`, after the BOS if there is one. Pass `bos=False` to continue a stream.

        Raises TooManyTokensError for more than `limit` ids, in time and memory that the limit bounds,
        and ValueError for text that is not valid Unicode.
        """
        _check_unicode(text)
        too_many, at_least = TooManyTokensError(f"the text has more than {limit} tokens"), 0
        if limit is not None and len(text) > _SLICE:
            for start in range(0, len(text), _SLICE):
                at_least += len(self._encode(text[start : start + _SLICE])) - _TOKENS_PER_CUT
                if at_least > limit:
                    raise too_many
        ids = self._encode(text)
        if bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if limit is not None and len(ids) > limit:
            raise too_many
        return ids

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    def offsets(self, text: str) -> list[int]:
        """For each id of `encode(text)`, the character at which it starts in `text`."""
        ids, spans = self.spans(text)
        added_bos = self.bos_id is not None and ids[:1] != [self.bos_id]
        return [0] * added_bos + [start for start, _ in spans]

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of `encode(text, bos=False)`, and the characters at which each starts and ends."""
        ids = self.encode(text, bos=False)
        return ids, [(index, index + 1) for index, character in enumerate(text) for _ in character.encode()]

    @abstractmethod
    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of `ids`. Special tokens are left out, unless `special` is set."""

    def decoder(self, context: Sequence[int] | np.ndarray = (), *, special: bool = False) -> Decoder:
        """Decodes, a token at a time, what follows the tokens in `context`."""
        decoder = Decoder(self, special)
        for token in context[-_CONTEXT:]:
            decoder.push(int(token))
        return decoder

    def spell(self, token: int) -> str:
        """One token's text, also if it is a special one."""
        return self.decode([token], special=True)

    def raw_bytes(self, token: int) -> bytes | None:
        """The bytes of a token that may hold part of a character, or None for any other token."""
        return None

    def token_bytes(self) -> list[bytes]:
        """By id, what a token adds in the middle of a text. A special token adds nothing."""
        ids, found = range(self.size), []
        texts = self._decode_each([[id] for id in ids]), self._decode_each([[id, id] for id in ids])
        for id, alone, twice in zip(ids, *texts, strict=True):
            raw = self.raw_bytes(id) if "\ufffd" in alone else None
            found.append(b"" if id in self.special_tokens else raw or twice[len(alone) :].encode())
        return found

    def _decode_each(self, rows: list[list[int]]) -> list[str]:
        return [self.decode(ids, special=True) for ids in rows]

    def whole_prefix(self, ids: Sequence[int]) -> int:
        """How many of `ids` come before a character that they leave unfinished: usually all."""
        for end in range(len(ids), max(len(ids) - _CONTEXT, -1), -1):
            if not self.decoder(ids[max(end - _CONTEXT, 0) : end]).flush():
                return end
        return len(ids)

    def save(self, path: Path) -> None:
        """Write tokenizer.json at `path` and the other files beside it. `bytes` has no files."""
        for name, data in self.files.items():
            with atomic_file(path if name == layout.VOCABULARY else path.with_name(name)) as temporary:
                temporary.write_bytes(data)

    def check_fits(self, vocab_size: int) -> None:
        """Raise ValueError if a model with this many tokens lacks some of the ids."""
        if self.size > vocab_size:
            raise ValueError(
                f"tokenizer {self.name} has {self.size} ids, but the model's vocabulary has only "
                f"{vocab_size}: give the tokenizer that the model was trained with"
            )


class Decoder:
    """Incremental decoding, in constant time a token.

    The library's DecodeStream can't flush, and raises on invalid bytes, which a model is free to produce.
    """

    def __init__(self, tokenizer: Tokenizer, special: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = {} if special else tokenizer.special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._started, self._previous = False, list[int]()

    def push(self, token: int) -> str:
        """The whole characters that this token completes."""
        if token in self._skipped:
            return ""
        if (data := self._tokenizer.raw_bytes(token)) is not None:
            self._started, self._previous = self._started or bool(data), []
            return self._utf8.decode(data)
        # A token's leading space depends on what precedes it. After raw bytes, any whole token will do.
        before = self._previous or [token] * self._started
        head, text = (self._tokenizer.decode(ids, special=True) for ids in (before, [*before, token]))
        self._started, self._previous = True, [token]
        return self.flush() + text[len(head) :]

    def flush(self) -> str:
        """What is left at the end: U+FFFD for an unfinished character."""
        return self._utf8.decode(b"", final=True)


class ByteTokenizer(Tokenizer):
    """UTF-8: ids 0 to 255, with no BOS or EOS."""

    name = "bytes"
    size = 256

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return bytes(int(token) for token in ids if token < self.size).decode(errors="replace")

    def raw_bytes(self, token: int) -> bytes:
        return bytes([token]) if token < self.size else b""


class FileTokenizer(Tokenizer):
    """A tokenizer.json among `files`. `special` is (BOS, EOS ids), by default as the files declare."""

    def __init__(
        self, files: Mapping[str, bytes], name: str, special: tuple[int | None, tuple[int, ...]] | None = None
    ) -> None:
        data = files[layout.VOCABULARY]
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"tokenizer.json is not a readable tokenizer ({error}): {_CHOICES}") from None
        # Files saved after training often set these, which would silently cut or pad a prompt.
        inner.no_truncation()
        inner.no_padding()
        self.name, self.size = name, max(inner.get_vocab().values(), default=-1) + 1
        added = inner.get_added_tokens_decoder()
        self.special_tokens = {id: token.content for id, token in added.items() if token.special}

        settings = layout.read_settings(files)
        bos, eos = (settings.get(key) for key in ("bos_token", "eos_token"))
        bos, eos = (token.get("content") if isinstance(token, dict) else token for token in (bos, eos))
        listed = layout.read_object(files, layout.GENERATION).get("eos_token_id")
        self.bos_id, self.eos_ids = special or (
            self._find_bos(bos, settings.get("add_bos_token")),
            self._find_eos(eos, listed),
        )
        # What was inferred is written down, since the files may go where it can't be inferred again.
        inferred: dict = {"eos_token": inner.id_to_token(self.eos_ids[0])} if self.eos_ids and not eos else {}
        if self.bos_id is not None and not bos:
            inferred |= {"bos_token": inner.id_to_token(self.bos_id), "add_bos_token": True}
        self.files = layout.with_settings(files, inferred) if inferred else files

    def _find_bos(self, declared: object, wanted: object) -> int | None:
        official = OFFICIAL_BOS if self._inner.token_to_id("<|begin_of_text|>") == OFFICIAL_BOS else None
        if wanted is not None and (declared or not wanted):
            return self._inner.token_to_id(str(declared)) if wanted else None
        probe = self._inner.encode("a")
        return probe.ids[0] if probe.special_tokens_mask[:1] == [1] else official

    def _find_eos(self, declared: object, listed: Any) -> tuple[int, ...]:
        find, listed = self._inner.token_to_id, [listed] if type(listed) is int else listed or []
        if not isinstance(listed, list) or not all(type(id) is int for id in listed):
            raise ValueError(f"{layout.GENERATION} must give eos_token_id as an id or a list of ids")
        if not declared and not listed:
            return tuple(id for id in map(find, _USUAL_EOS) if id is not None)[:1]
        ids = {str(declared): find(str(declared))} if declared else {}
        ids |= {id: id if 0 <= id < self.size else None for id in listed if id not in ids.values()}
        if unknown := [token for token, id in ids.items() if id is None]:
            warnings.warn(f"tokenizer {self.name} lacks its declared EOS {unknown[0]!r}", stacklevel=2)
        return tuple(id for id in ids.values() if id is not None)

    def _encode(self, text: str) -> list[int]:
        # The library's batch calls release the GIL, and its single ones don't.
        return self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return self._inner.decode_batch([[int(token) for token in ids]], skip_special_tokens=not special)[0]

    def _decode_each(self, rows: list[list[int]]) -> list[str]:
        return self._inner.decode_batch(rows, skip_special_tokens=False)

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        _check_unicode(text)
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def raw_bytes(self, token: int) -> bytes | None:
        if (piece := self._inner.id_to_token(token)) is None:
            return b""
        if "\ufffd" in piece or "\ufffd" not in self.spell(token):
            return None
        if byte_fallback := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(byte_fallback[1])
        return piece.translate(_BYTE_LEVEL).encode("latin-1", "replace")


def _check_unicode(text: str) -> None:
    if match := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the text is not valid Unicode at character {match.start()}: use UTF-8")


def load_tokenizer(source: str | os.PathLike[str] | Tokenizer) -> Tokenizer:
    """Load `bytes`, a tokenizer.json with the files beside it, a folder that holds one, or a Hugging Face id.

    Raises OSError if there is none or it can't be downloaded, and ValueError if a file is damaged.
    """
    if isinstance(source, Tokenizer):
        return source
    if source == ByteTokenizer.name:
        return ByteTokenizer()
    name, path = os.fspath(source), Path(source).expanduser()
    if name and path.exists():
        path = path / layout.VOCABULARY if path.is_dir() else path
        find, file, name = open_source(path.parent), path if path.is_file() else None, path.name
    elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.model)", name):
        file = (find := HubRepository(name))(layout.VOCABULARY)
    else:
        raise FileNotFoundError(f"there is no tokenizer at {name!r}: {_CHOICES}")
    if file is None:
        raise FileNotFoundError(f"{source} has no {layout.VOCABULARY}: {_CHOICES}")
    try:
        return FileTokenizer(layout.read_files(find) | {layout.VOCABULARY: file.read_bytes()}, name)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def find_tokenizer(
    given: str | os.PathLike[str] | Tokenizer | None,
    *,
    vocab_size: int,
    recorded: str | None = None,
    files: Mapping[str, bytes] = {},
) -> Tokenizer | None:
    """A model's tokenizer: `given`, else the one among its `files`, else the name `recorded` in its config,
    else the official one for a vocabulary of that size, or None."""
    source = recorded if given is None else given
    try:
        if given is None and layout.VOCABULARY in files:
            source = FileTokenizer(files, layout.VOCABULARY)
    except ValueError as error:
        raise ValueError(f"the model's {error}") from None
    if source is None and (vocab_size != OFFICIAL_VOCAB_SIZE or (source := _official()) is None):
        return None
    tokenizer = load_tokenizer(source)
    if tokenizer.files and layout.GENERATION in files and layout.VOCABULARY not in files:
        # The model says where its text ends, and leaves the vocabulary to another source.
        merged = {**tokenizer.files, layout.GENERATION: files[layout.GENERATION]}
        tokenizer = FileTokenizer(merged, tokenizer.name)
    tokenizer.check_fits(vocab_size)
    return tokenizer


def _official() -> Tokenizer | None:
    for name in OFFICIAL:
        try:
            return load_tokenizer(name)
        except OSError as error:
            reason = error
    warnings.warn(f"going on without a tokenizer, since {reason}", stacklevel=3)
    return None

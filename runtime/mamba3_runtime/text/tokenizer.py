"""Text to token ids and back: the built-in `bytes`, or a Hugging Face tokenizer.json."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mamba3_files import atomic_file, read_json

# The official checkpoints ship no tokenizer. Theirs is gated, hence the ungated copy after it.
OFFICIAL = ("meta-llama/Llama-3.1-8B", "NousResearch/Meta-Llama-3.1-8B")
OFFICIAL_VOCAB_SIZE = 128256
OFFICIAL_BOS, OFFICIAL_EOS = 128000, 128001

_FILE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_USUAL_EOS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CHOICES = "give a Hugging Face id, the path of a tokenizer.json, or `bytes`"
_BROKEN = "\ufffd"


class Tokenizer(ABC):
    name: str
    size: int  # one more than the largest id
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """The ids of `text`, after the BOS if there is one. Pass `bos=False` to continue a stream."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}: use UTF-8") from None
        ids = self._encode(text)
        if bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abstractmethod
    def decoder(self, context: Sequence[int] = ()) -> Decoder:
        """Decodes, a token at a time, what follows the tokens in `context`."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the tokenizer.json, if this kind of tokenizer needs one."""

    def spell(self, token: int) -> str:
        """One token's text, also if it is a special one."""
        return self.decode([token])

    def whole_prefix(self, ids: Sequence[int]) -> int:
        """How many of `ids` come before a character that they leave unfinished: as a rule, all."""
        for end in range(len(ids), max(len(ids) - 8, -1), -1):
            # With byte fallback, a tail that starts inside a character is broken throughout.
            tails = (ids[max(end - count, 0) : end] for count in range(1, 5))
            if any(not self.decode(tail).endswith(_BROKEN) for tail in tails):
                return end
        return len(ids)

    def check_fits(self, vocab_size: int) -> None:
        if self.size > vocab_size:
            raise ValueError(
                f"tokenizer {self.name} has {self.size} ids, but the model's vocabulary has only "
                f"{vocab_size}: give the tokenizer that the model was trained with"
            )


class Decoder(ABC):
    @abstractmethod
    def push(self, token: int) -> str:
        """The whole characters that this token completes."""

    @abstractmethod
    def flush(self) -> str:
        """What is left at the end, with U+FFFD for an unfinished character."""


class ByteTokenizer(Tokenizer):
    """UTF-8: ids 0 to 255, with no BOS or EOS."""

    name = "bytes"
    size = 256

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(token) for token in ids if token < self.size).decode(errors="replace")

    def decoder(self, context: Sequence[int] = ()) -> Decoder:
        return _ByteDecoder(context)

    def save(self, path: Path) -> None:
        """Its name is all there is to record."""


class _ByteDecoder(Decoder):
    def __init__(self, context: Sequence[int]) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for token in context[-3:]:
            self.push(token)

    def push(self, token: int) -> str:
        return self._utf8.decode(bytes([token])) if token < ByteTokenizer.size else ""

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class FileTokenizer(Tokenizer):
    """A tokenizer.json. `special` is (BOS, EOS ids), by default from it and its tokenizer_config.json."""

    def __init__(
        self, path: Path, name: str, special: tuple[int | None, tuple[int, ...]] | None = None
    ) -> None:
        self.name = name
        self._inner = _parse_tokenizer(path)
        # Files saved after training often carry these, and would cut or pad a prompt without a word.
        self._inner.no_truncation()
        self._inner.no_padding()
        self.size = max(self._inner.get_vocab().values(), default=-1) + 1
        self.bos_id, self.eos_ids = special or self._find_special(path.with_name(_SETTINGS))

    def _find_special(self, path: Path) -> tuple[int | None, tuple[int, ...]]:
        find = self._inner.token_to_id
        if (find("<|begin_of_text|>"), find("<|end_of_text|>")) == (OFFICIAL_BOS, OFFICIAL_EOS):
            return OFFICIAL_BOS, (OFFICIAL_EOS,)
        settings = read_json(path) if path.is_file() else {}
        if not isinstance(settings, dict):
            raise ValueError(f"{path} must hold a JSON object")

        def named(key: str) -> int | None:
            token = settings.get(key)
            token = token.get("content") if isinstance(token, dict) else token
            return find(token) if isinstance(token, str) else None

        if settings.get("add_bos_token") is not None:
            bos = named("bos_token") if settings["add_bos_token"] else None
        else:
            probe = self._inner.encode("a")
            bos = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        eos = [token for token in (named("eos_token"), *map(find, _USUAL_EOS)) if token is not None]
        return bos, tuple(eos[:1])

    def _encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode([int(token) for token in ids])

    def decoder(self, context: Sequence[int] = ()) -> Decoder:
        return _WindowDecoder(self, context)

    def spell(self, token: int) -> str:
        return self._inner.decode([token], skip_special_tokens=False)

    def save(self, path: Path) -> None:
        with atomic_file(path) as temporary:
            temporary.write_text(self._inner.to_str(), encoding="utf-8")


class _WindowDecoder(Decoder):
    """Decodes new tokens behind a few old ones, since a token's leading space depends on what precedes it.

    The library's DecodeStream can't flush, and raises on invalid bytes, which a model is free to produce.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        cut = tokenizer.whole_prefix(context)
        context, self._new = context[:cut], list(context[cut:])
        # The old tokens must be whole characters, or they spoil the run of byte tokens that follows.
        tails = (list(context[-count:]) for count in range(8, 0, -1))
        self._old = next((tail for tail in tails if _BROKEN not in self._decode(tail)), [])
        self._given = self._text() if self._new else ""  # the context's share of the new tokens' text

    def _pending(self) -> str:
        text, given = self._text(), self._given
        while not text.startswith(given):
            given = given[:-1]
        return text[len(given) :]

    def _text(self) -> str:
        before, after = self._decode(self._old), self._decode(self._old + self._new)
        return after[len(before) :] if after.startswith(before) else self._decode(self._new)

    def push(self, token: int) -> str:
        self._new.append(token)
        text = self._pending()
        if not text or text.endswith(_BROKEN):
            return ""
        self._old, self._new, self._given = self._new, [], ""
        return text

    def flush(self) -> str:
        text, self._new = self._pending(), []
        return text


def load_tokenizer(source: str | os.PathLike[str] | Tokenizer) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that holds one, or a Hugging Face id."""
    if isinstance(source, Tokenizer):
        return source
    if source == ByteTokenizer.name:
        return ByteTokenizer()
    name, path = os.fspath(source), Path(source).expanduser()
    if name and path.exists():
        file = path / _FILE if path.is_dir() else path
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing: {_CHOICES}")
        return FileTokenizer(file, file.name)
    if not isinstance(source, str) or not _HUB_ID.fullmatch(name) or name.endswith((".json", ".model")):
        raise FileNotFoundError(f"there is no tokenizer at {name!r}: {_CHOICES}")
    return FileTokenizer(_download(name), name)


def find_tokenizer(
    given: str | os.PathLike[str] | Tokenizer | None,
    *,
    vocab_size: int,
    recorded: str | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Tokenizer | None:
    """A checkpoint's tokenizer: `given`, else the tokenizer.json in its `folder` or Hugging Face repository,
    else the name `recorded` in its config, else the official one for a vocabulary of that size, or None."""
    if given is None and recorded != ByteTokenizer.name and folder:
        given = _own_file(Path(folder))
    source = recorded if given is None else given
    if source is not None:
        tokenizer = load_tokenizer(source)
        tokenizer.check_fits(vocab_size)
        return tokenizer
    if vocab_size != OFFICIAL_VOCAB_SIZE:
        return None
    for name in OFFICIAL:
        try:
            return load_tokenizer(name)
        except OSError as error:
            reason = error
    warnings.warn(f"going on without a tokenizer, since {reason}", stacklevel=2)
    return None


def _own_file(checkpoint: Path) -> Path | None:
    name = checkpoint.as_posix()
    if checkpoint.exists() or "/" not in name or not _HUB_ID.fullmatch(name):
        return checkpoint if (checkpoint / _FILE).is_file() else None
    try:
        return _download(name)
    except OSError:
        from huggingface_hub import try_to_load_from_cache

        if try_to_load_from_cache(name, _FILE) is None:  # else it remembers that there is no such file
            warnings.warn(f"{name} may have a tokenizer, but none could be fetched from it", stacklevel=3)
        return None


def _parse_tokenizer(path: Path) -> Any:
    import tokenizers

    data = path.read_bytes()
    try:
        return tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a readable tokenizer.json ({error}): {_CHOICES}") from None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

    try:
        path = Path(hf_hub_download(name, _FILE))
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, _SETTINGS)  # lands beside it
    except GatedRepoError:
        raise PermissionError(
            f"tokenizer {name} is gated: accept its terms on Hugging Face and run `hf auth login`"
        ) from None
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(
            f"tokenizer {name!r} is not a local path and could not be fetched from Hugging Face "
            f"({reason}): {_CHOICES}"
        ) from None
    return path

"""The files that make up a Hugging Face tokenizer, read whole so that they can be passed on."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import Any

from mamba3_files import parse_json
from mamba3_files.sources import Finder

VOCABULARY, SETTINGS, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
SPECIAL_TOKENS, TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
CHAT_NAMES = (SETTINGS, SPECIAL_TOKENS, TEMPLATE, "chat_template.json")  # a template and its variables
NAMES = (
    *(VOCABULARY, *CHAT_NAMES, GENERATION, "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)


def read_files(find: Finder) -> dict[str, bytes]:
    """The contents of a source's tokenizer files, by name. Offline, uncached ones are left out."""
    files, templates, unreachable = {}, {}, ""
    for name in (*NAMES, "additional_chat_templates/"):
        try:
            if name in NAMES and (path := find(name)):
                files[name] = path.read_bytes()
            elif name not in NAMES and TEMPLATE in files and (path := find(name)):
                templates = {file.stem: file.read_bytes() for file in sorted(path.glob("*.jinja"))}
        except ConnectionError as error:
            unreachable += f", {name}" if unreachable else f"{error}; going on without {name}"
    if unreachable:
        logging.getLogger(__name__).warning(unreachable)
    if templates:  # a bundle has no subfolders, and transformers also reads named templates from this list
        templates["default"] = files.pop(TEMPLATE)
        listed = [{"name": name, "template": text.decode()} for name, text in templates.items()]
        return with_settings(files, {"chat_template": listed})
    return files


def read_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The JSON object in one of `files`, or an empty one if that file is absent."""
    if not isinstance(value := parse_json(files.get(name, b"{}"), name), dict):
        raise ValueError(f"{name} must hold a JSON object")
    return value


def read_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    """tokenizer_config.json, overridden by special_tokens_map.json where transformers lets it be."""
    settings = read_object(files, SETTINGS)
    return settings if "added_tokens_decoder" in settings else settings | read_object(files, SPECIAL_TOKENS)


def with_settings(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, bytes]:
    """A copy of `files` whose tokenizer_config.json also has `settings`."""
    return {**files, SETTINGS: json.dumps({**read_object(files, SETTINGS), **settings}, indent=2).encode()}

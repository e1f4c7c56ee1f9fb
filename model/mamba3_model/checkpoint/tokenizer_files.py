"""A checkpoint's tokenizer files, which travel with the model that was loaded from it."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import NamedTuple

from mamba3_files.sources import Finder, open_source
from mamba3_files.tokenizer_files import (
    GENERATION,
    SETTINGS,
    VOCABULARY,
    read_files,
    read_object,
    with_settings,
)
from mamba3_model.checkpoint.config import Mamba3Config

_log = logging.getLogger(__name__)


class TokenizerFiles(NamedTuple):
    contents: dict[str, bytes]
    recorded: str | None  # the config's `tokenizer` when they were read

    def under(self, config: Mamba3Config) -> dict[str, bytes]:
        """The files by name, or none if the config has since been given another tokenizer."""
        return self.contents if config.tokenizer == self.recorded else {}


def read_tokenizer_files(find: Finder, config: Mamba3Config) -> TokenizerFiles:
    """A checkpoint's tokenizer files. A failure is only a warning, since work on token ids needs none."""
    try:
        return TokenizerFiles({} if config.tokenizer == "bytes" else read_files(find), config.tokenizer)
    except (OSError, ValueError) as error:
        _log.warning("If the checkpoint has a tokenizer, saves and exports will lack it: %s", error)
        return TokenizerFiles({}, config.tokenizer)


def merge_tokenizer_files(base: dict[str, bytes], adapter: dict[str, bytes]) -> dict[str, bytes]:
    """An adapter's tokenizer files, with what it left out of its base's if the vocabulary is the same."""
    if VOCABULARY in base and _vocabulary(base) != _vocabulary(adapter):
        return adapter
    settings = read_object(adapter, SETTINGS)
    cut = adapter.keys() == {VOCABULARY, SETTINGS} and settings.keys() <= {
        "add_bos_token",
        "bos_token",
        "eos_token",
    }
    if cut and VOCABULARY in base:  # release 0.1.0 kept no more than that
        return with_settings(base, settings)
    return {name: data for name, data in base.items() if name == GENERATION} | adapter


def _vocabulary(files: dict[str, bytes]) -> object:
    return read_object(files, VOCABULARY).get("model", {}).get("vocab")


def files_to_add(folder: Path, contents: dict[str, bytes], replacing: bool) -> dict[str, bytes]:
    """What a save adds to `folder`. A tokenizer that is there stays, since it may be the user's only copy."""
    present = read_files(open_source(folder)) if folder.is_dir() else {}
    others = [name for name, data in present.items() if contents.get(name) != data]
    if others and (contents or replacing):
        _log.warning(
            "%s did not come with this model, and will be used with it: remove it and save again if it is "
            "the wrong one",
            folder / others[0],
        )
    return {} if VOCABULARY in others else {k: data for k, data in contents.items() if k not in present}

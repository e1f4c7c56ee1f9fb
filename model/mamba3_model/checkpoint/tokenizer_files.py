"""A checkpoint's tokenizer files, which travel with the model that was loaded from it."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import NamedTuple

from mamba3_files.sources import Finder
from mamba3_model.checkpoint.config import Mamba3Config

_NAMES = ("tokenizer.json", "tokenizer_config.json")
_log = logging.getLogger(__name__)


class TokenizerFiles(NamedTuple):
    contents: dict[str, bytes]
    recorded: str | None  # the config's `tokenizer` when they were read

    def under(self, config: Mamba3Config) -> dict[str, bytes]:
        """The files by name, or none if the config has since been given another tokenizer."""
        return self.contents if config.tokenizer == self.recorded else {}


def read_tokenizer_files(find: Finder, config: Mamba3Config) -> TokenizerFiles:
    contents = {}
    try:
        if config.tokenizer != "bytes" and find(_NAMES[0]):
            contents = {name: path.read_bytes() for name in _NAMES if (path := find(name))}
    except OSError as error:  # work on token ids needs none
        _log.warning("If the checkpoint has a tokenizer, saves and exports will lack it: %s", error)
    return TokenizerFiles(contents, config.tokenizer)


def files_to_add(folder: Path, contents: dict[str, bytes], replacing: bool) -> dict[str, bytes]:
    """What a save adds to `folder`. A tokenizer that is there stays, since it may be the user's only copy."""
    present = {name: (folder / name).read_bytes() for name in _NAMES if (folder / name).is_file()}
    strangers = [name for name, data in present.items() if contents.get(name) != data]
    if strangers and (contents or replacing):
        _log.warning(
            "%s did not come with this model, and will be used with it: remove it and save again if it is "
            "the wrong one",
            folder / strangers[0],
        )
    return {} if _NAMES[0] in strangers else {k: data for k, data in contents.items() if k not in present}

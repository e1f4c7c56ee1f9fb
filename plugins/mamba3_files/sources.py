"""Finding a checkpoint's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

Finder = Callable[[str], Path | None]  # a file's name to its local path, or None if the source lacks it


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> Finder:
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder; revision applies only to a Hugging Face id")
        return lambda name: folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise NotADirectoryError(
            f"{source} is a file; give the folder that holds config.json and the weights "
            "(or, for a file of mamba-rs, call mamba3_model.load_mamba_rs)"
        )
    # A name inside an existing folder is a mistyped path, and is not sent to the Hub.
    if (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        and not folder.parent.is_dir()
    ):
        return _Hub(source, revision)
    raise FileNotFoundError(
        f"{source}: no such folder; give a checkpoint folder or a Hugging Face owner/name"
    )


class _Hub:
    """Downloads files as they are asked for, all from the commit that the first one came from."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision

    def __call__(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            path = Path(hf_hub_download(self.repo, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            problem = "is gated; ask for access on its Hugging Face page, then run `hf auth login`"
        except errors.RepositoryNotFoundError:
            problem = "is neither a folder nor a Hugging Face model; if it is private, run `hf auth login`"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}"
        except errors.LocalEntryNotFoundError:
            if try_to_load_from_cache(self.repo, name, revision=self.revision) is not None:
                return None  # the cache remembers that the Hub has no such file
            problem = f"is not a folder, {name} is not cached, and the Hugging Face Hub cannot be reached"
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            problem = f"could not be downloaded: {name}: {' '.join(str(error).split())}"
        else:
            self.revision = path.parent.name  # the cache keeps files under snapshots/<commit>/
            return path
        raise OSError(f"{self.repo} {problem}")

"""Finding a model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

Finder = Callable[[str], Path | None]  # a file's name to its local path, or None if the source lacks it
_ADVICE = {
    401: "the token is missing or has expired, so run `hf auth login`",
    403: "check that your token has access to it, and that no proxy blocks it",
    404: "check the name, and HF_ENDPOINT if it is set",
    429: "there were too many requests, so wait a few minutes",
}


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> Finder:
    """The finder for a folder or for a Hugging Face owner/name. Anything else raises OSError."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder; revision applies only to a Hugging Face id")
        return lambda name: folder / name if (folder / name).exists() else None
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
        return HubRepository(source, revision)
    raise FileNotFoundError(
        f"{source}: no such folder; give a checkpoint folder or a Hugging Face owner/name"
    )


class HubRepository:
    """Downloads files, or folders ending in "/", all from the commit that the first one came from.

    Raises ConnectionError if the Hub gives no answer, and another OSError if it refuses.
    """

    def __init__(self, repo: str, revision: str | None = None) -> None:
        self.repo, self.revision, self._exists = repo, revision, False

    def __call__(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache

        try:
            if name.endswith("/"):
                path = Path(snapshot_download(self.repo, revision=self.revision, allow_patterns=name), name)
            else:
                path = Path(hf_hub_download(self.repo, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.repo} is gated; ask for access on its Hugging Face page, then run `hf auth login`"
            ) from None
        except errors.RepositoryNotFoundError:
            problem = "is neither a folder nor a Hugging Face model; if it is private, run `hf auth login`"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}"
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if uncached and try_to_load_from_cache(self.repo, name, revision=self.revision) is not None:
                return None  # the cache remembers that the Hub has no such file
            cause = error.__cause__ if uncached else error  # the client hides most HTTP errors in that one
            if isinstance(cause, errors.HfHubHTTPError):
                if (status := cause.response.status_code) == 404 and self._exists:
                    return None  # a mirror does not say what it was that it could not find
                reason = f"the Hub answered HTTP {status}; {_ADVICE.get(status, 'try again later')}"
            elif uncached and not isinstance(cause, errors.FileMetadataError):
                raise ConnectionError(
                    f"{self.repo} may have {name}, but it is not cached and the Hub cannot be reached"
                ) from None
            else:
                reason = " ".join(str(cause).split())
            problem = f"could not be downloaded: {name}: {reason}"
        else:
            self.revision, self._exists = path.parent.name, True  # it is under snapshots/<commit>/
            return path
        raise OSError(f"{self.repo} {problem}")

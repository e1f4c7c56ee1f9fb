"""Reading and writing the files of a checkpoint."""

from __future__ import annotations

import json
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mamba3_files import atomic_folder, read_json, recover
from mamba3_files.sources import Finder, open_source
from mamba3_model.checkpoint.config import Mamba3Config
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles, files_to_add, read_tokenizer_files
from mamba3_model.interop import fla

CONFIG = "config.json"
# In order of preference.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OWN_FILES = (CONFIG, *WEIGHTS, "model-*-of-*.safetensors", "pytorch_model-*-of-*.bin")  # globs


def read_checkpoint(
    source: str | os.PathLike[str], a_activation: str | None = None, revision: str | None = None
) -> tuple[Mamba3Config, dict[str, Tensor], Path, TokenizerFiles]:
    """The config, the tensors (mapped from disk if possible), the file that lists them and the tokenizer."""
    find = open_source(source, revision)
    if (path := find(CONFIG)) is None:
        raise FileNotFoundError(_not_a_checkpoint(source, find))
    config = read_config(path, a_activation)
    for name in WEIGHTS:
        if (path := find(name)) is not None:
            tensors = _read_shards(path, find) if name.endswith(".json") else read_tensors(path)
            return config, fla.official_names(tensors), path, read_tokenizer_files(find, config)
    raise FileNotFoundError(f"{source} has no weights: expected one of {', '.join(WEIGHTS)}")


def _not_a_checkpoint(source: str | os.PathLike[str], find: Finder) -> str:
    if find("adapter_config.json"):
        return (
            f"{source} is a LoRA adapter, not a checkpoint: give the checkpoint or bundle that it was "
            f"trained on, and --adapter {source}"
        )
    if find("manifest.json"):
        return f"{source} is a bundle, not a checkpoint: `mamba3 merge BUNDLE -o FOLDER` makes one of it"
    return f"{source} has no {CONFIG}, so it is not a checkpoint"


def read_config(path: str | os.PathLike[str], a_activation: str | None = None) -> Mamba3Config:
    data = read_json(path)
    try:
        return Mamba3Config.from_dict(data, a_activation)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_shards(index: Path, find: Finder) -> dict[str, Tensor]:
    data = read_json(index)
    places = data.get("weight_map") if isinstance(data, dict) else None
    if not isinstance(places, dict):
        raise ValueError(f"{index}: 'weight_map' must be an object that gives each tensor's file")
    for key, name in places.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:\0]{1,200}\.(safetensors|bin)", name):
            raise ValueError(
                f"{index}: tensor {key!r} must be in a weights file in this folder, not {name!r}"
            )
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(places.values())):
        if (path := find(name)) is None:
            raise FileNotFoundError(f"{index} names the shard {name!r}, which is missing")
        shard = read_tensors(path)
        listed = {key for key, place in places.items() if place == name}
        if strays := listed ^ shard.keys():
            raise ValueError(f"{path} and {index.name} disagree on whether it holds tensor {min(strays)!r}")
        tensors |= shard
    return tensors


def read_tensors(path: Path, safetensors: bool = False) -> dict[str, Tensor]:
    safetensors |= path.suffix == ".safetensors"
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        tensors = load_file(path) if safetensors else _unpickle(path, start[:2] == b"PK")
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ValueError(
                f"{path} holds Python objects, which are never loaded; save only the model's state_dict()"
            ) from None
        detail = "not a pickle of tensors" if isinstance(error, pickle.UnpicklingError) else str(error)
        detail = detail.partition("\n")[0][:160] or type(error).__name__
        raise ValueError(f"{path} is damaged or cut short ({detail}); copy or download it again") from None
    if not isinstance(tensors, Mapping):
        raise ValueError(f"{path} holds a {type(tensors).__name__}; save only the model's state_dict()")
    for key, value in tensors.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise ValueError(f"{path}: {key!r} is not a named tensor; save only the model's state_dict()")
    return dict(tensors)


def _unpickle(path: Path, zipped: bool) -> object:
    if zipped:
        # torch.load ignores the archive's checksums. zipfile checks each as it reaches the entry's end.
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # zero where the writer turned checksums off
                    with archive.open(entry) as file:
                        while file.read(1 << 20):
                            pass
                # torch would map a compressed entry's bytes as if they were the values.
                zipped &= entry.compress_type == zipfile.ZIP_STORED
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def write_checkpoint(
    folder: str | os.PathLike[str],
    config: Mamba3Config,
    tensors: Mapping[str, Tensor],
    tokenizer: dict[str, bytes],
) -> None:
    """Replace the Mamba-3 checkpoint in `folder`, if there is one, and keep everything else there."""
    folder = Path(folder).expanduser()
    recover(folder)
    clash = next((path for glob in _OWN_FILES for path in folder.glob(glob)), None)
    if clash is not None and not _is_mamba3(folder / CONFIG):
        raise FileExistsError(f"{clash} is not part of a Mamba-3 checkpoint in our layout; save elsewhere")
    added = {} if config.tokenizer == "bytes" else files_to_add(folder, tokenizer, clash is not None)
    with atomic_folder(folder, replaces=_OWN_FILES) as staging:
        for name, data in added.items():
            (staging / name).write_bytes(data)
        (staging / CONFIG).write_text(json.dumps(config.to_dict(), indent=2) + "\n", encoding="utf-8")
        metadata = {"format": "pt", "a_activation": config.a_activation}
        try:
            write_tensors(staging / WEIGHTS[0], tensors, metadata)
        except OSError as error:
            raise OSError(f"nothing was saved to {folder}: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file whose bytes depend on its contents alone."""
    path.touch()
    mode = path.stat().st_mode  # safetensors may ignore the umask
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from None
    path.chmod(mode)
    with path.open("r+b") as file:  # safetensors puts the metadata's keys in a random order
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(metadata.items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text) <= size:
            file.seek(8)
            file.write(text.ljust(size))


def _is_mamba3(config: Path) -> bool:
    try:
        return read_json(config)["ssm_cfg"]["layer"] == "Mamba3"
    except (OSError, ValueError, KeyError, TypeError):
        return False

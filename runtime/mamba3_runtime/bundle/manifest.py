"""The bundle folder and its manifest. No file of a bundle is used before its hash has been checked."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mamba3_files import atomic_file, read_json, tokenizer_files
from mamba3_plugins.scan.shape import ITEM_BYTES, LayerShape
from mamba3_plugins.tensors import TensorSpec
from mamba3_runtime.bundle.records import parse_record
from mamba3_runtime.text.tokenizer import ByteTokenizer, FileTokenizer, Tokenizer

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
GRAPH = "model.onnx"
STEP_GRAPH = "step.onnx"
PLUGIN_GRAPH = "model.plugin.onnx"
ENGINE, ENGINE_RECORD = "model.engine", "engine.json"  # added by `mamba3 build`, and not in the manifest
EXPECTED = "expected.safetensors"
TOKENIZER = "tokenizer.json"
KINDS = LANGUAGE_MODEL, MODULE = "language_model", "module"

_FILE_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
_FIX = "copy the bundle afresh or export it again"


class BundleError(ValueError):
    """A bundle is missing, damaged, or too new for this release."""


@dataclass(frozen=True)
class LayerSpec:
    """A Mamba-3 layer that carries state."""

    name: str  # the module's name in the model
    shape: LayerShape
    rows: int = 1  # state rows a stream

    def __post_init__(self) -> None:
        if self.rows < 1:
            raise ValueError(f"rows must be at least 1, not {self.rows}")


@dataclass(frozen=True)
class TokenizerSpec:
    name: str  # "bytes", or where the bundle's tokenizer.json came from
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class FileSpec:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """What a bundle holds. `write_manifest` fills in `tokenizer`, `files` and `fingerprint`."""

    kind: str
    dtype: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    layers: tuple[LayerSpec, ...]
    config: dict[str, Any] = field(default_factory=dict)
    vocab_size: int | None = None  # without padding
    tokenizer: TokenizerSpec | None = None
    files: dict[str, FileSpec] = field(default_factory=dict)
    fingerprint: str = ""  # of the weights and layers; a snapshot must carry the same
    whole_calls: bool = False  # whether a frame's result depends on the rest of its call, which is never cut

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, not {self.kind!r}")
        if self.dtype not in ITEM_BYTES:
            raise ValueError(f"dtype must be one of {tuple(ITEM_BYTES)}, not {self.dtype!r}")
        if not self.inputs or not self.outputs:
            raise ValueError("inputs and outputs must not be empty")
        if self.kind == LANGUAGE_MODEL:
            logits = self.outputs[0].shape
            if len(logits) != 1 or not 0 < (self.vocab_size or 0) <= logits[0]:
                raise ValueError(f"vocab_size {self.vocab_size} does not fit logits of shape {list(logits)}")
        for name in self.files:
            if not _FILE_NAME.fullmatch(name):
                raise ValueError(f"files names {name!r}, which is not a plain file name inside the bundle")

    @classmethod
    def for_language_model(
        cls,
        config: dict[str, Any],
        dtype: str,
        layers: tuple[LayerSpec, ...],
        vocab_size: int,
        padded_vocab_size: int,
    ) -> Manifest:
        inputs = (TensorSpec("input_ids", "int64"),)
        outputs = (TensorSpec("logits", "float32", (padded_vocab_size,)),)
        return cls(LANGUAGE_MODEL, dtype, inputs, outputs, tuple(layers), config, vocab_size)

    @property
    def timed_input(self) -> str:
        """The name of an input that has a time axis."""
        return next(spec.name for spec in self.inputs if spec.per == "token")

    @property
    def state(self) -> dict[str, tuple[int, ...]]:
        """One stream's float32 state: (rows, ...) by graph input name. The output is "next_" + that name."""
        return {
            f"state.{index}.{part}": (layer.rows, *shape)
            for index, layer in enumerate(self.layers)
            for part, shape in layer.shape.state.items()
        }


class Bundle:
    """An open bundle. Opening checks the manifest and every file's size; `file` checks its content."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = read_manifest(self.path)
        self._checked: set[str] = set()
        for name, spec in self.manifest.files.items():
            file = self.path / name
            if not file.is_file():
                raise BundleError(f"{file} is missing: {_FIX}")
            if (size := file.stat().st_size) != spec.size:
                raise BundleError(f"{file} has {size} bytes, but was written with {spec.size}: {_FIX}")

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, once its hash has matched."""
        if name not in self.manifest.files:
            raise BundleError(f"{self.path / MANIFEST} lists no {name}: {_FIX}")
        if name not in self._checked:
            if _describe(self.path / name) != self.manifest.files[name]:
                raise BundleError(f"{self.path / name} has changed since it was written: {_FIX}")
            self._checked.add(name)
        return self.path / name

    def tokenizer(self) -> Tokenizer | None:
        spec = self.manifest.tokenizer
        if spec is None:
            return None
        if spec.name == ByteTokenizer.name and TOKENIZER not in self.manifest.files:
            return ByteTokenizer()
        names = {TOKENIZER, *self.manifest.files.keys() & tokenizer_files.NAMES}
        files = {name: self.file(name).read_bytes() for name in names}
        return FileTokenizer(files, spec.name, special=(spec.bos_id, spec.eos_ids))


def write_manifest(folder: Path, manifest: Manifest, tokenizer: Tokenizer | None = None) -> Manifest:
    """Finish a bundle whose other files are in `folder`: store the tokenizer and hash every file."""
    spec = manifest.tokenizer
    if tokenizer is not None:
        tokenizer.check_fits(manifest.vocab_size or 0)
        tokenizer.save(folder / TOKENIZER)
        spec = TokenizerSpec(tokenizer.name, tokenizer.bos_id, tokenizer.eos_ids)
    files = {
        file.name: _describe(file)
        for file in sorted(folder.iterdir())
        if file.is_file() and file.name != MANIFEST and not file.name.startswith(".")
    }
    if WEIGHTS not in files:
        raise BundleError(f"{folder / WEIGHTS} must be written before the manifest")
    mark = fingerprint(files[WEIGHTS].sha256, manifest.layers)
    manifest = dataclasses.replace(manifest, tokenizer=spec, files=files, fingerprint=mark)
    record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    with atomic_file(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(record | {"checksum": _digest(record)}, indent=1) + "\n")
    return manifest


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise BundleError(f"{folder} is not a folder: give a bundle, which `mamba3 export` writes")
    if not path.is_file():
        if (folder / "config.json").is_file():
            raise BundleError(f"{folder} is a checkpoint, not a bundle: run `mamba3 export` on it first")
        raise BundleError(f"{path} is missing: give a bundle, which `mamba3 export` writes")
    try:
        record = read_json(path)
    except ValueError as error:
        raise BundleError(f"{error}; {_FIX}") from None
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise BundleError(f"{path} has no valid format_version, so it is not a bundle's manifest: {_FIX}")
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade mamba3-runtime"
        )
    checksum = record.pop("checksum", None)
    try:
        manifest = parse_record(Manifest, {k: v for k, v in record.items() if k != "format_version"})
    except ValueError as error:
        raise BundleError(f"{path}: {error}; {_FIX}") from None
    if checksum != _digest(record):
        raise BundleError(f"{path} does not match its checksum, so it was edited or damaged: {_FIX}")
    return manifest


def fingerprint(weights_sha256: str, layers: tuple[LayerSpec, ...]) -> str:
    return _digest([weights_sha256, [dataclasses.asdict(layer) for layer in layers]])


def tensor_metadata(**notes: object) -> dict[str, str]:
    """One key, since safetensors writes several in a random order, and a file's hash must repeat."""
    return {"mamba3": json.dumps({"format_version": FORMAT_VERSION, **notes})}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _describe(path: Path) -> FileSpec:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
        return FileSpec(file.tell(), digest.hexdigest())

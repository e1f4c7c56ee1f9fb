"""A bundle's manifest: what the model takes, gives and carries, and the hash of each file."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from mamba3_files import atomic_file, read_json
from mamba3_plugins.pools import Layout, PlainLayout, RingLayout
from mamba3_plugins.quantized import MODES, Packing
from mamba3_plugins.scan.shape import ITEM_BYTES, LayerShape
from mamba3_plugins.state import StateSpec
from mamba3_plugins.tensors import Framing, TensorSpec
from mamba3_runtime.bundle.records import parse_record
from mamba3_runtime.errors import BundleError
from mamba3_runtime.text.tokenizer import Tokenizer

FORMAT_VERSION = (
    3  # a manifest gets the lowest that describes it, so that earlier releases open what they can
)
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
FIX = "copy the bundle afresh or export it again"


@dataclass(frozen=True)
class LayerSpec:
    """A layer that carries state. A Mamba-3 layer's follows from its `shape`; any other lists its `state`."""

    name: str  # the module's name in the model
    shape: LayerShape | None
    rows: int = 1  # state rows per stream
    state: tuple[StateSpec, ...] = ()

    def __post_init__(self) -> None:
        if self.rows < 1:
            raise ValueError(f"rows must be at least 1, not {self.rows}")
        if (self.shape is None) != bool(self.state):
            raise ValueError("a layer must have a shape or a list of state, and not both")

    @property
    def state_spec(self) -> tuple[StateSpec, ...]:
        """The tensors of one row of state."""
        return self.state if self.shape is None else self.shape.state_spec

    def layout(self, ring_dtype: str | None = None) -> Layout:
        """How a pool stores this layer's state. A Mamba-3 layer gets rings if `ring_dtype` is given."""
        if self.shape is None or ring_dtype is None:
            return PlainLayout(self.state_spec, self.rows)
        return RingLayout(self.shape, ring_dtype, self.rows)


@dataclass(frozen=True)
class TokenizerSpec:
    name: str  # "bytes", or where the bundle's tokenizer.json came from
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Quantization:
    """Which matrices are stored in 8 or 4 bits, and how far that moved the model's outputs."""

    mode: str  # "int8" or "int4"
    weights: dict[str, Packing]
    cost: dict[str, float] = field(default_factory=dict)  # by the name of the measure

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {tuple(MODES)}, not {self.mode!r}")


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
    min_frames: int = 1  # the shortest call that the module accepts
    framing: Framing | None = None  # if a stream's arrays differ from the graphs' `inputs` and `outputs`
    quantization: Quantization | None = None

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
    def packings(self) -> dict[str, Packing]:
        """The quantised matrices by name, if there are any."""
        return self.quantization.weights if self.quantization else {}

    @property
    def timed_input(self) -> str:
        """The name of an input that has a time axis."""
        return next(spec.name for spec in self.inputs if spec.per == "token")

    @property
    def fixed_shapes(self) -> bool:
        """Whether every call has the same shapes but for the batch, and so `min_frames` frames."""
        return any(spec.frames for spec in self.inputs)

    @cached_property
    def public(self) -> Manifest:
        """With the inputs and outputs that a stream takes and gives."""
        own = self.framing
        return dataclasses.replace(self, inputs=own.inputs, outputs=own.outputs) if own else self

    @cached_property
    def held(self) -> np.dtype:
        """What a stream keeps on the host: an unfinished hop, and its latest per-call arrays."""
        if not (own := self.framing):
            return np.dtype([])
        fields: list[Any] = [("#named", "<i4")]  # whether the latest inputs came as a dict
        for spec in (*own.inputs, *own.outputs):
            dtype = np.dtype(spec.dtype).newbyteorder("<")
            if spec.per == "call" and not spec.rate:
                fields.append((spec.name, dtype, spec.shape))
            elif spec in own.inputs and own.hop > 1:
                fields.append((spec.name, dtype, (own.hop - 1, *spec.shape)))
        return np.dtype(fields, align=True)

    @property
    def state(self) -> dict[str, tuple[int, ...]]:
        """One stream's float32 state: (rows, ...) by graph input name. The output is "next_" + that name."""
        return {
            f"state.{index}.{spec.name}": (layer.rows, *spec.shape)
            for index, layer in enumerate(self.layers)
            for spec in layer.state_spec
        }

    @property
    def state_bytes(self) -> int:
        """The size of one stream's state, in a snapshot or in host memory."""
        return 4 * sum(map(math.prod, self.state.values())) + self.held.itemsize


def write_manifest(folder: Path, manifest: Manifest, tokenizer: Tokenizer | None = None) -> Manifest:
    """Finish a bundle whose other files are in `folder`: store the tokenizer and hash every file."""
    spec = manifest.tokenizer
    if tokenizer is not None:
        tokenizer.check_fits(manifest.vocab_size or 0)
        tokenizer.save(folder / TOKENIZER)
        spec = TokenizerSpec(tokenizer.name, tokenizer.bos_id, tokenizer.eos_ids)
    files = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.name != MANIFEST and not path.name.startswith("."):
            with path.open("rb") as file:
                files[path.name] = describe_file(file)
    if WEIGHTS not in files:
        raise BundleError(f"{folder / WEIGHTS} must be written before the manifest")
    mark = fingerprint(files[WEIGHTS].sha256, manifest.layers)
    manifest = dataclasses.replace(manifest, tokenizer=spec, files=files, fingerprint=mark)
    version = 3 if manifest.quantization else 2 if manifest.framing else 1
    record = {"format_version": version, **_as_json(manifest)}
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
        raise BundleError(f"{error}; {FIX}") from None
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise BundleError(f"{path} has no valid format_version, so it is not a bundle's manifest: {FIX}")
    if version > FORMAT_VERSION:
        raise BundleError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade mamba3-runtime"
        )
    checksum = record.pop("checksum", None)
    try:
        manifest = parse_record(Manifest, record)
    except ValueError as error:
        raise BundleError(f"{path}: {error}; {FIX}") from None
    if checksum != _digest(record):
        raise BundleError(f"{path} does not match its checksum, so it was edited or damaged: {FIX}")
    return manifest


def fingerprint(weights_sha256: str, layers: tuple[LayerSpec, ...]) -> str:
    return _digest([weights_sha256, [_as_json(layer) for layer in layers]])


def tensor_metadata(**notes: object) -> dict[str, str]:
    """One key, since safetensors writes several in a random order, and a file's hash must repeat."""
    return {"mamba3": json.dumps({"format_version": 1, **notes})}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _as_json(record: Any) -> dict[str, Any]:
    """Leaves out unused keys that would change the fingerprints and manifests of earlier versions."""
    unused = ("state", ()), ("quantization", None)
    return dataclasses.asdict(record, dict_factory=lambda items: dict(x for x in items if x not in unused))


def describe_file(file: IO[bytes], copy: IO[bytes] | None = None) -> FileSpec:
    """Hash an open file, and write the same bytes to `copy`."""
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
        if copy is not None:
            copy.write(block)
    return FileSpec(file.tell(), digest.hexdigest())

"""A bundle's TensorRT engine: its limits, the shapes that follow from them, and the record kept beside it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from mamba3_files import atomic_folder, read_json
from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.tensorrt import library
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import (
    ENGINE,
    ENGINE_RECORD,
    GRAPH,
    LANGUAGE_MODEL,
    PLUGIN_GRAPH,
    Manifest,
)
from mamba3_runtime.bundle.records import parse_record
from mamba3_runtime.errors import BackendUnavailableError
from mamba3_runtime.text.sampling import is_whole

FORMAT_VERSION = 1
DECODE, PREFILL = 0, 1  # the optimization profiles
GRAPHS = {library.FULL: PLUGIN_GRAPH, library.RTX: GRAPH}  # what each library builds from
MAX_BATCH = 4096
MAX_PREFILL_TOKENS = 1 << 18  # over all rows; it keeps every tensor's size within 32 bits
LOGITS_BYTES = 256 << 20  # the most logits that one prefill returns


class Size(NamedTuple):
    rows: int
    time: int
    positions: int  # how many of a row's tokens get logits


@dataclass(frozen=True)
class Limits:
    """The most that one run of the engine takes. The runtime cuts larger calls to fit."""

    max_batch: int = 64
    prefill_batch: int = 4
    prefill_tokens: int = 2048

    def __post_init__(self) -> None:
        ranges = (1, MAX_BATCH), (1, MAX_BATCH), (2, MAX_PREFILL_TOKENS)
        for (name, value), (least, most) in zip(vars(self).items(), ranges, strict=True):
            if not is_whole(value) or not least <= value <= most:
                raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
            object.__setattr__(self, name, int(value))
        if self.prefill_batch * self.prefill_tokens > MAX_PREFILL_TOKENS:
            raise ValueError(f"prefill_batch times prefill_tokens must be at most {MAX_PREFILL_TOKENS}")

    def profiles(self, manifest: Manifest) -> dict[int, tuple[Size, Size, Size]]:
        """The minimum, optimum and maximum size of each optimization profile."""
        time, positions = self.prefill_tokens, 1
        if manifest.kind == LANGUAGE_MODEL:
            row_bytes = 4 * manifest.outputs[0].shape[0]
            positions = max(1, min(LOGITS_BYTES // (row_bytes * self.prefill_batch), time))
        least = manifest.min_frames
        if (time := least if manifest.fixed_shapes else time) < least:
            raise ValueError(f"prefill_tokens must be at least {least}, this module's shortest call")
        one = Size(1, least, 1)
        return {
            DECODE: (one, one._replace(rows=min(8, self.max_batch)), one._replace(rows=self.max_batch)),
            PREFILL: (one, Size(1, min(max(512, least), time), 1), Size(self.prefill_batch, time, positions)),
        }


def input_shapes(manifest: Manifest, graph: str, size: Size) -> dict[str, tuple[int, ...]]:
    """The shape of every input of `graph` that has a free axis."""
    rows, time, positions = size
    shapes = {x.name: x.batched(rows, time) for x in manifest.inputs} | {"lengths": (rows,)}
    if manifest.kind == LANGUAGE_MODEL:
        shapes["positions"] = (rows, positions)
    in_place = graph == PLUGIN_GRAPH and any(layer.shape for layer in manifest.layers)
    for index, layer in enumerate(manifest.layers):
        if not (in_place and layer.shape):
            shapes |= {f"state.{index}.{x.name}": (rows * layer.rows, *x.shape) for x in layer.state_spec}
    return shapes | {"slots": (rows,)} if in_place else shapes


def output_shapes(manifest: Manifest, size: Size) -> dict[str, tuple[int, ...]]:
    time = size.positions if manifest.kind == LANGUAGE_MODEL else size.time
    return {x.name: x.batched(size.rows, time) for x in manifest.outputs}


@dataclass(frozen=True)
class Origin:
    """What an engine was built with and from. It runs only where all of it is the same."""

    library: str
    version: str
    gpu: str
    model: str

    def __post_init__(self) -> None:
        if self.library not in GRAPHS:
            raise ValueError(f"library must be one of {tuple(GRAPHS)}, not {self.library!r}")

    @classmethod
    def here(cls, bundle: Bundle, name: str, queue: Queue) -> Origin:
        gpu, target = driver.inspect(driver.call("cuDeviceGet", queue.ordinal))
        graph = bundle.manifest.files.get(GRAPHS[name])
        model = hashlib.sha256(f"{bundle.manifest.fingerprint} {graph and graph.sha256}".encode()).hexdigest()
        gpu = f"{gpu} (sm_{target.arch}, {target.multiprocessors} multiprocessors)"
        return cls(name, library.load(name).__version__, gpu, model)

    def __str__(self) -> str:
        return f"{library.TITLES[self.library]} {self.version} on {self.gpu}"


@dataclass(frozen=True)
class Record:
    origin: Origin
    limits: Limits
    sha256: str  # of the engine


def has_engine(bundle: Bundle) -> bool:
    return (bundle.path / ENGINE_RECORD).exists()


def write_engine(bundle: Bundle, origin: Origin, limits: Limits, plan: Any) -> None:
    """Add the engine and its record to the bundle together, in place of any earlier ones."""
    record = dataclasses.asdict(Record(origin, limits, hashlib.sha256(plan).hexdigest()))
    with atomic_folder(bundle.path) as folder:
        (folder / ENGINE).write_bytes(plan)
        (folder / ENGINE_RECORD).write_text(
            json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1)
        )


def read_engine(bundle: Bundle, queue: Queue) -> tuple[Record, bytes]:
    """The engine, if it is whole and was built from this bundle, by this TensorRT, for this GPU."""
    path, engine = bundle.path / ENGINE_RECORD, bundle.path / ENGINE
    try:
        stored = read_json(path)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if type(version) is not int or version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}"
            )
        try:
            record = parse_record(Record, stored)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if record.origin.library not in library.installed():
            raise ValueError(f"{engine} was built by {record.origin}, and that library is not installed")
        here = Origin.here(bundle, record.origin.library, queue)
        if record.origin.model != here.model:
            raise ValueError(f"{engine} was built from another model")
        if record.origin != here:
            raise ValueError(f"{engine} was built by {record.origin}, and this is {here}")
        plan = engine.read_bytes()
        if hashlib.sha256(plan).hexdigest() != record.sha256:
            raise ValueError(f"{engine} has changed since it was built")
    except (OSError, ValueError, ImportError) as error:
        raise BackendUnavailableError(f"{error}: rebuild it with `mamba3 build`") from None
    return record, plan

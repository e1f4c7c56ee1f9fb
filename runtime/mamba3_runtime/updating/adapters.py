"""A runtime's LoRA adapters by name. Weights stay in the back end while a name or a stream has them."""

from __future__ import annotations

import hashlib
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from mamba3_files import adapters as files
from mamba3_files.adapters import MAX_LOADED, Base, Factors
from mamba3_files.sources import open_source
from mamba3_files.tokenizer_files import CHAT_NAMES
from mamba3_runtime.backends.base import Backend
from mamba3_runtime.bundle.folder import read_floats
from mamba3_runtime.bundle.manifest import TOKENIZER, Manifest
from mamba3_runtime.bundle.snapshot import AdapterMark
from mamba3_runtime.errors import SnapshotError

_MAX_NAME = 128


@dataclass(eq=False)
class Weights:
    layers: dict[str, Factors]
    record: dict[str, str]  # the file's metadata
    digest: bytes  # of what it computes
    index: int = 0  # its number in the back end
    chat_files: dict[str, bytes] = field(default_factory=dict)  # those that may hold its chat template


@dataclass(eq=False)
class Adapter:
    """What a stream holds. Loading under the same name again makes another, unless state is to be kept."""

    name: str
    weights: Weights = field(repr=False)

    @property
    def digest(self) -> bytes:
        return self.weights.digest


class Adapters:
    """Methods that take a back end need the runtime's lock. Reading needs none, as tables are replaced."""

    def __init__(self) -> None:
        self.named: dict[str, Adapter] = {}
        self._in_use: WeakSet[Adapter] = WeakSet()
        self._weights: WeakValueDictionary[int, Weights] = WeakValueDictionary()
        self._indices: set[int] = set()  # those that the back end holds

    def find(self, adapter: str | Adapter | None) -> Adapter | None:
        if adapter is None or (isinstance(adapter, Adapter) and adapter in self._in_use):
            return adapter
        if not isinstance(adapter, str) or (found := self.named.get(adapter)) is None:
            loaded = ", ".join(map(repr, list(self.named)[:16])) or "none"
            raise ValueError(f"no adapter is named {adapter!r}: call load_adapter first (loaded: {loaded})")
        return found

    def match(self, mark: AdapterMark, keep_state: bool) -> Adapter:
        """The adapter that a snapshot's stream goes on with."""
        named = self.named.get(mark.name)
        if named and (keep_state or named.digest == mark.digest):
            return named
        for adapter in list(self._in_use):
            if (adapter.name, adapter.digest) == mark:
                return adapter
        if named is None:
            raise SnapshotError(f"the snapshot was made with adapter {mark.name!r}: load that one first")
        raise SnapshotError(
            f"the snapshot was made with other weights of adapter {mark.name!r}: load those or, to carry its "
            "state over as an approximation, pass keep_state=True"
        )

    def place(self, backend: Backend, weights: Weights) -> None:
        """Give new weights to the back end. No stream uses them until they have a name."""
        self.collect(backend)
        if len(self._indices) == MAX_LOADED:
            raise ValueError(
                f"{MAX_LOADED} adapters are loaded or still in use, which is the limit: unload one"
            )
        weights.index = min(set(range(1, MAX_LOADED + 1)) - self._indices)
        backend.load_adapter(weights.index, weights.layers)
        self._indices.add(weights.index)
        self._weights[weights.index] = weights

    def name(self, name: str, weights: Weights, keep_state: bool) -> None:
        for adapter in list(self._in_use) if keep_state else ():
            if adapter.name == name:
                adapter.weights = weights
        self._in_use = WeakSet([*self._in_use, adapter := Adapter(name, weights)])
        self.named = self.named | {name: adapter}

    def forget(self, name: str) -> None:
        if not isinstance(name, str):
            raise ValueError(f"give the adapter's name, not {name!r}")
        self.find(name)
        self.named = {key: adapter for key, adapter in self.named.items() if key != name}

    def collect(self, backend: Backend) -> None:
        """Free the weights that nothing uses."""
        if len(self._weights) < len(self._indices):
            for index in self._indices - set(self._weights):
                backend.unload_adapter(index)
                self._indices.remove(index)

    def held(self, backend: Backend) -> list[Weights]:
        """All that the back end holds."""
        weights = list(self._weights.values())
        self.collect(backend)
        return weights

    def warn_of_other_base(self, backend: Backend) -> None:
        if self.named:
            base = backend.adapter_base()
            for name, adapter in self.named.items():
                files.warn_of_other_base(f"adapter {name!r}", adapter.weights.record, base)


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name.isprintable() or "/" in name or not name.strip("."):
        raise ValueError(f"an adapter's name must be printable text without a slash, not {name!r}")
    if len(name) > _MAX_NAME:
        raise ValueError(f"an adapter's name may have {_MAX_NAME} characters, not {len(name)}")


def read_weights(source: str | os.PathLike[str], base: Base, manifest: Manifest) -> Weights:
    checked, record = files.read_layers(source, base, _read_contents)
    layers, digest = {}, hashlib.sha256()
    for name, (a, b, alpha) in sorted(checked.items()):
        with np.errstate(over="ignore"):
            layers[name] = Factors(
                np.array(a, order="C"), np.multiply(b.T, np.float32(alpha / len(a)), order="C")
            )
        if not np.isfinite(layers[name].up).all():
            raise ValueError(f"{source}: {name} overflows once it is scaled by lora_alpha")
        digest.update(f"{name} {len(a)}".encode())
        for factor in layers[name]:
            digest.update(factor.data)
    find = open_source(source)
    if manifest.tokenizer and (path := find(TOKENIZER)):
        own = manifest.files.get(TOKENIZER)
        if own is None or own.sha256 != hashlib.sha256(path.read_bytes()).hexdigest():
            warnings.warn(
                f"{source} has another {TOKENIZER} than the bundle, whose own is used", stacklevel=4
            )
    chat_files = {name: path.read_bytes() for name in CHAT_NAMES if (path := find(name))}
    return Weights(layers, record, digest.digest(), chat_files=chat_files)


def _read_contents(path: Path) -> files.Contents:
    if path.name != files.WEIGHTS[0]:
        raise ValueError(f"{path} is a pickle, which a runtime never loads: save it as {files.WEIGHTS[0]}")
    try:
        return read_floats(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); copy or download it again") from None

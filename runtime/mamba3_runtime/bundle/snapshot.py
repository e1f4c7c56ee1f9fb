"""One stream's state as bytes: a header, the float32 tensors in the manifest's order, and a CRC-32.

A stream with an adapter has that adapter's digest and name after its tensors. Only such a snapshot is of
version 2, so every other still opens in release 0.1.0.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.errors import SnapshotError

FORMAT_VERSION = 2
_MAGIC = b"MAMBA3ST"
_HEADER = struct.Struct("<8sI32sQQI")  # magic, version, fingerprint, tokens fed, bytes of state and adapter
_DIGEST_BYTES = 32
_CRC = struct.Struct("<I")


class AdapterMark(NamedTuple):
    name: str
    digest: bytes


class Parked(NamedTuple):
    """A stream's state in host memory."""

    state: Sequence[np.ndarray]  # in the order of `Manifest.state`
    length: int  # tokens fed
    adapter: Any = None  # the runtime's `Adapter`; from `decode`, an `AdapterMark`
    resets: int | None = None  # how many reloads had reset the runtime's streams by then
    held: bytes = b""  # a `Manifest.held` record, which a snapshot has after its tensors


class Draft:
    """A snapshot that is filled in place, since a copy of a large state takes longer than all the rest."""

    def __init__(self, size: int, adapter: Any = None, held: bytes = b"") -> None:
        self._held = held
        self._mark = adapter.digest + adapter.name.encode() if adapter else b""
        self._size, self._file = size, BytesIO(bytes(_HEADER.size + size + len(self._mark) + _CRC.size))

    def body(self) -> np.ndarray:
        """Where the tensors go, end to end. `finish` makes a copy only if a view of this is still alive."""
        return np.frombuffer(self._file.getbuffer(), "<f4", (self._size - len(self._held)) // 4, _HEADER.size)

    def finish(self, manifest: Manifest, length: int) -> bytes:
        fingerprint, marked = bytes.fromhex(manifest.fingerprint), len(self._mark)
        end = _HEADER.size + self._size + marked
        with self._file.getbuffer() as data:
            _HEADER.pack_into(data, 0, _MAGIC, 2 if marked else 1, fingerprint, length, self._size, marked)
            data[end - marked - len(self._held) : end] = self._held + self._mark
            _CRC.pack_into(data, end, crc32(data[:end]))
        return self._file.getvalue()


def encode(
    manifest: Manifest, state: Sequence[np.ndarray], length: int, adapter: Any = None, held: bytes = b""
) -> bytes:
    draft = Draft(4 * sum(tensor.size for tensor in state) + len(held), adapter, held)
    if state:
        np.concatenate(list(state), axis=None, out=draft.body())
    return draft.finish(manifest, length)


def decode(manifest: Manifest, snapshot: bytes, any_weights: bool = False) -> Parked:
    """The state, as views of `snapshot`."""
    if not isinstance(snapshot, bytes | bytearray | memoryview):
        raise SnapshotError(f"a snapshot is the bytes from `Stream.snapshot`, not {type(snapshot).__name__}")
    data = bytes(snapshot)
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise SnapshotError("this is not a snapshot: give the bytes from `Stream.snapshot`")
    if len(data) < _HEADER.size:
        raise SnapshotError(f"the snapshot is cut short: its {len(data)} bytes don't even hold a header")
    _, version, fingerprint, length, size, marked = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise SnapshotError(
            f"the snapshot has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade mamba3-runtime"
        )
    end = _HEADER.size + size + (marked if version > 1 else 0)
    if len(data) != end + _CRC.size:
        fault = "is cut short" if len(data) < end + _CRC.size else "has bytes after its end"
        raise SnapshotError(
            f"the snapshot {fault}: it has {len(data)} bytes, and should have {end + _CRC.size}"
        )
    if _CRC.unpack_from(data, end) != (crc32(memoryview(data)[:end]),):
        raise SnapshotError("the snapshot is damaged: it does not match its checksum")
    shapes = list(manifest.state.values())
    counts = [math.prod(shape) for shape in shapes]
    fits = size == manifest.state_bytes
    if not fits or not (any_weights or fingerprint.hex() == manifest.fingerprint):
        other = " or, to carry its state over as an approximation, pass keep_state=True"
        raise SnapshotError(
            f"the snapshot was made with other weights (fingerprint {fingerprint.hex()[:12]}, this bundle "
            f"{manifest.fingerprint[:12]}): restore it on the bundle that made it"
            + (other if fits else ", since this model has a state of another size")
        )
    parts = np.split(np.frombuffer(data, "<f4", size // 4, _HEADER.size), np.cumsum(counts, dtype=int))[:-1]
    mark = data[_HEADER.size + size : end]
    adapter = (
        AdapterMark(mark[_DIGEST_BYTES:].decode(errors="replace"), mark[:_DIGEST_BYTES]) if mark else None
    )
    state = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return Parked(state, length, adapter, held=data[_HEADER.size + 4 * sum(counts) : _HEADER.size + size])

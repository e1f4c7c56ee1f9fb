"""One stream's state as bytes: a header, the float32 tensors in the manifest's order, and a CRC-32."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.errors import SnapshotError

FORMAT_VERSION = 1
_MAGIC = b"MAMBA3ST"
_HEADER = struct.Struct("<8sI32sQQ4x")  # magic, version, fingerprint, tokens fed, bytes of state
_CRC = struct.Struct("<I")


class Parked(NamedTuple):
    """A stream's state in host memory."""

    state: Sequence[np.ndarray]  # in the order of `Manifest.state`
    length: int  # tokens fed


class Draft:
    """A snapshot that is filled in place, since a copy of a large state takes longer than all the rest."""

    def __init__(self, size: int) -> None:
        self._size, self._file = size, BytesIO(bytes(_HEADER.size + size + _CRC.size))

    def body(self) -> np.ndarray:
        """Where the tensors go, end to end. `finish` makes a copy only if a view of this is still alive."""
        return np.frombuffer(self._file.getbuffer(), "<f4", self._size // 4, _HEADER.size)

    def finish(self, manifest: Manifest, length: int) -> bytes:
        mark, end = bytes.fromhex(manifest.fingerprint), _HEADER.size + self._size
        with self._file.getbuffer() as data:
            _HEADER.pack_into(data, 0, _MAGIC, FORMAT_VERSION, mark, length, self._size)
            _CRC.pack_into(data, end, crc32(data[:end]))
        return self._file.getvalue()


def encode(manifest: Manifest, state: Sequence[np.ndarray], length: int) -> bytes:
    draft = Draft(4 * sum(tensor.size for tensor in state))
    if state:
        np.concatenate(list(state), axis=None, out=draft.body())
    return draft.finish(manifest, length)


def decode(manifest: Manifest, snapshot: bytes) -> Parked:
    """The state, as views of `snapshot`."""
    if not isinstance(snapshot, bytes | bytearray | memoryview):
        raise SnapshotError(f"a snapshot is the bytes from `Stream.snapshot`, not {type(snapshot).__name__}")
    data = bytes(snapshot)
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise SnapshotError("this is not a snapshot: give the bytes from `Stream.snapshot`")
    if len(data) < _HEADER.size:
        raise SnapshotError(f"the snapshot is cut short: its {len(data)} bytes don't even hold a header")
    _, version, fingerprint, length, size = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise SnapshotError(
            f"the snapshot has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade mamba3-runtime"
        )
    end = _HEADER.size + size
    if len(data) != end + _CRC.size:
        fault = "is cut short" if len(data) < end + _CRC.size else "has bytes after its end"
        raise SnapshotError(
            f"the snapshot {fault}: it has {len(data)} bytes, and should have {end + _CRC.size}"
        )
    if _CRC.unpack_from(data, end) != (crc32(memoryview(data)[:end]),):
        raise SnapshotError("the snapshot is damaged: it does not match its checksum")
    shapes = list(manifest.state.values())
    counts = [math.prod(shape) for shape in shapes]
    if fingerprint.hex() != manifest.fingerprint or size != 4 * sum(counts):
        raise SnapshotError(
            f"the snapshot was made with other weights (fingerprint {fingerprint.hex()[:12]}, this bundle "
            f"{manifest.fingerprint[:12]}): restore it on the bundle that made it"
        )
    parts = np.split(np.frombuffer(data, "<f4", size // 4, _HEADER.size), np.cumsum(counts, dtype=int))[:-1]
    return Parked([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)], length)

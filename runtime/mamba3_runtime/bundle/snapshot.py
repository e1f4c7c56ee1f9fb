"""One stream's state as bytes: a header, the float32 tensors in the manifest's order, and a CRC-32."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.errors import SnapshotError

FORMAT_VERSION = 1
_MAGIC = b"MAMBA3ST"
_HEADER = struct.Struct("<8sI32sQQ4x")  # magic, version, fingerprint, tokens fed, bytes of state
_CRC = struct.Struct("<I")


class Parked(NamedTuple):
    """A stream's state in host memory."""

    state: list[np.ndarray]  # in the order of `Manifest.state`
    length: int  # tokens fed


def encode(manifest: Manifest, state: Sequence[np.ndarray], length: int) -> bytes:
    tensors = [np.ascontiguousarray(tensor, "<f4").reshape(-1).data for tensor in state]
    size = sum(tensor.nbytes for tensor in tensors)
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, bytes.fromhex(manifest.fingerprint), length, size)
    crc = zlib.crc32(header)
    for tensor in tensors:
        crc = zlib.crc32(tensor, crc)
    return b"".join([header, *tensors, _CRC.pack(crc)])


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
    if _CRC.unpack_from(data, end) != (zlib.crc32(memoryview(data)[:end]),):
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

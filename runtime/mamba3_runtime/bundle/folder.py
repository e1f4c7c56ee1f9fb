"""Reading a bundle's files.

A file is read once, into storage that only this process holds, and that copy is both hashed and used. So
nothing that happens to the folder afterwards, or in between, can change what runs.
"""

from __future__ import annotations

import json
import mmap
import os
import tempfile
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from mamba3_files import tokenizer_files
from mamba3_runtime.bundle.manifest import FIX, MANIFEST, TOKENIZER, Manifest, describe_file, read_manifest
from mamba3_runtime.errors import BundleError
from mamba3_runtime.text.tokenizer import ByteTokenizer, FileTokenizer, Tokenizer

_DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.int16}


class Bundle:
    """An open bundle. Opening checks the manifest and each file's size, and reading checks its hash."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = read_manifest(self.path)
        for name, spec in self.manifest.files.items():
            file = self.path / name
            if not file.is_file():
                raise BundleError(f"{file} is missing: {FIX}")
            if (size := file.stat().st_size) != spec.size:
                raise BundleError(f"{file} has {size} bytes, but was written with {spec.size}: {FIX}")
        # The tokenizer is parsed on first use, by when the folder may be gone.
        names = self.manifest.files.keys() & tokenizer_files.NAMES
        self._held = {name: (self.path / name).read_bytes() for name in names}

    def current_manifest(self) -> Manifest:
        """The manifest with the fingerprint of the weights as they are now. A bundle's never change."""
        return self.manifest

    def check(self, name: str, copy: IO[bytes] | None = None) -> None:
        """Raise BundleError unless the file matches the manifest. The bytes hashed are written to `copy`."""
        if name not in self.manifest.files:
            raise BundleError(f"{self.path / MANIFEST} lists no {name}: {FIX}")
        try:
            file = BytesIO(self._held[name]) if name in self._held else (self.path / name).open("rb")
        except FileNotFoundError:
            raise BundleError(f"{self.path / name} is missing: {FIX}") from None
        with file:
            if describe_file(file, copy) != self.manifest.files[name]:
                raise BundleError(f"{self.path / name} has changed since it was written: {FIX}")

    def read(self, name: str) -> bytes:
        """A file's checked content."""
        self.check(name, copy := BytesIO())
        return copy.getvalue()

    def copy(self, name: str, folder: Path) -> Path:
        """Write a checked copy of a file into `folder`, for a library that takes only a path."""
        with (folder / name).open("wb") as copy:
            self.check(name, copy)
        return folder / name

    def map(self, name: str) -> mmap.mmap | memoryview:
        """A large file's checked content, mapped from an unnamed temporary file.

        Pages that are not in use then take no memory. Without room for that file, the content is in memory.
        """
        try:
            with tempfile.TemporaryFile() as copy:
                self.check(name, copy)
                copy.flush()
                return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:
            self.check(name, memory := BytesIO())
            return memory.getbuffer()

    def tensors(self, name: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """A small safetensors file's checked arrays, and the notes that `tensor_metadata` stored in it."""
        data = self.read(name)
        metadata = _header(data)[0].get("__metadata__", {})
        return safetensors.numpy.load(data), json.loads(metadata.get("mamba3", "{}"))

    def tokenizer(self) -> Tokenizer | None:
        spec = self.manifest.tokenizer
        if spec is None:
            return None
        if spec.name == ByteTokenizer.name and TOKENIZER not in self.manifest.files:
            return ByteTokenizer()
        names = {TOKENIZER, *self.manifest.files.keys() & tokenizer_files.NAMES}
        return FileTokenizer(
            {name: self.read(name) for name in names}, spec.name, (spec.bos_id, spec.eos_ids)
        )


def view_tensors(data: Any) -> dict[str, np.ndarray]:
    """The weights as views of their file's content, which safetensors would copy. bf16 comes as int16."""
    header, start = _header(data)
    header.pop("__metadata__", None)
    dtypes = _DTYPES | {"U8": np.uint8}
    return {
        name: np.ndarray(entry["shape"], dtypes[entry["dtype"]], data, start + entry["data_offsets"][0])
        for name, entry in header.items()
    }


def widen(x: np.ndarray) -> np.ndarray:
    """A stored float tensor in float32."""
    return (x.astype(np.int32) << 16).view(np.float32) if x.dtype == np.int16 else x.astype(np.float32)


def read_floats(data: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Any safetensors file's tensors and metadata. Floats come as float32, and others as their bytes."""
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None
    dtypes, tensors = _DTYPES | {"F64": np.float64}, {}
    for name, entry in entries:
        x = np.frombuffer(entry["data"], dtypes.get(entry["dtype"], np.uint8))
        tensors[name] = widen(x).reshape(entry["shape"]) if entry["dtype"] in dtypes else x
    return tensors, _header(data)[0].get("__metadata__") or {}


def _header(data: Any) -> tuple[dict[str, Any], int]:
    """The header of a safetensors file, and the position from which its `data_offsets` count."""
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(bytes(data[8:start])), start

"""Run a bundle as many independent streams, on whichever back end this machine has."""

from mamba3_plugins.cuda.arrays import DeviceArray
from mamba3_runtime.errors import (
    BackendUnavailableError,
    BundleError,
    NonFiniteError,
    PoolFullError,
    SnapshotError,
    StreamError,
)
from mamba3_runtime.scheduling import OverloadedError, Scheduler, Session
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.stream import Stream
from mamba3_runtime.text.generation import generate
from mamba3_runtime.text.sampling import Sampler
from mamba3_runtime.text.schema import Schema
from mamba3_runtime.text.tokenizer import load_tokenizer

__all__ = [
    "BackendUnavailableError",
    "BundleError",
    "DeviceArray",
    "NonFiniteError",
    "OverloadedError",
    "PoolFullError",
    "Runtime",
    "Sampler",
    "Scheduler",
    "Schema",
    "Session",
    "SnapshotError",
    "Stream",
    "StreamError",
    "generate",
    "load_tokenizer",
]

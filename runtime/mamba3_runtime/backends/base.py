"""What a back end must do. The runtime checks every argument, and makes one call at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.streams.blocks import Piece, plan_blocks
from mamba3_runtime.text.sampling import Draw, pick

# Tokens in one batch, padding included. A CPU gains nothing from more, and loses its cache.
CPU_BLOCK_TOKENS = 512
GPU_BLOCK_TOKENS = 16384


class Batch(NamedTuple):
    inputs: dict[str, np.ndarray]  # by the manifest's names, each (rows, time, ...)
    slots: list[int]  # all different
    lengths: list[int]  # from 0 to time; what lies past a row's length is padding
    positions: np.ndarray  # int64 (rows, count): where logits are wanted; a module has none


class DeviceLogits(NamedTuple):
    """A batch's float32 logits where they were computed, finished, and valid until the next call."""

    address: int
    row_bytes: int  # from one row of the batch to the next
    finite: np.ndarray  # bool (rows, count), on the host
    owner: Any


class Backend(ABC):
    """A model and `slots` states. A state is a list of float32 arrays, in the order of `Manifest.state`.

    A call that fails may spoil the slots that it was given, and no others.
    """

    name: str
    queue: Queue | None = None  # the caller's context and stream, where device arrays are taken and given
    state_dtype = "f32"
    max_time: int | None = None  # the longest row of a batch, if there is a limit

    def __init__(self, manifest: Manifest, device: str, slots: int) -> None:
        self.manifest = manifest
        self.device = device  # "cpu" or "cuda:N"
        self.slots = slots
        self.block_tokens = CPU_BLOCK_TOKENS if device == "cpu" else GPU_BLOCK_TOKENS
        # A GPU's `pick` calls this between launching a batch and waiting for it, when the host has time.
        self.on_launch: Callable[[], None] = lambda: None

    @abstractmethod
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        """Advance the batch's slots. Outputs are by the manifest's names, and valid until the next call."""

    def run_on_device(self, batch: Batch) -> DeviceLogits:
        """`run`, for a back end that has a queue."""
        raise NotImplementedError

    def plan(self, lengths: Sequence[int], tokens: int, rows: int, last_only: bool) -> Iterator[list[Piece]]:
        """Cut a call into batches that this back end takes, of at most `tokens` tokens and `rows` rows."""
        return plan_blocks(lengths, tokens, rows)

    def pick(self, batch: Batch, draws: Sequence[Draw]) -> list[int]:
        """Advance the batch's slots, and choose a token (or NON_FINITE) at each row's one position."""
        logits, vocab_size = self.run(batch)["logits"], self.manifest.vocab_size or 0
        return [pick(row[0], draw, vocab_size) for row, draw in zip(logits, draws, strict=True)]

    @abstractmethod
    def clear(self, slot: int) -> None: ...

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read(self, slot: int) -> list[np.ndarray]:
        """The slot's state, in arrays that later calls leave alone."""

    @abstractmethod
    def write(self, slot: int, state: Sequence[np.ndarray]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Release the model and the states."""

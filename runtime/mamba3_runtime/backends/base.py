"""The interface of a back end. The runtime checks every argument, and makes one call at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from mamba3_files.adapters import Base, Factors
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.pools import Pool
from mamba3_runtime.backends.transfers import Transfers
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.bundle.manifest import Manifest
from mamba3_runtime.streams.blocks import Piece, plan_blocks
from mamba3_runtime.text.adjustment import Adjustment
from mamba3_runtime.text.sampling import Draw, pick

# Tokens in one batch, padding included. A CPU gains nothing from more, and loses its cache.
CPU_BLOCK_TOKENS = 512
GPU_BLOCK_TOKENS = 16384

OnLaunch = Callable[[], None] | None
Adjustments = Mapping[int, Adjustment]  # by row, for the rows that have one


class Batch(NamedTuple):
    inputs: dict[str, Any]  # arrays by name, (rows, time, ...); with a queue, a module's may be `View`s
    slots: list[int]  # all different
    lengths: list[int]  # from 0 to time; what lies past a row's length is padding
    positions: np.ndarray  # int64 (rows, count): where logits are wanted; a module ignores them


class DeviceOutputs(NamedTuple):
    """A batch's outputs in device memory. They are complete, and valid until the next call."""

    places: dict[str, tuple[int, int]]  # by name: the address, and the bytes from one row to the next
    finite: np.ndarray  # bool on the host: (rows, count) for logits, and (rows, 1) for a module
    owner: Any


class Backend(ABC):
    """A model and a pool of `slots` states. A call that fails may spoil its own slots, and no others."""

    name: str
    pool: Pool
    queue: Queue | None = None  # the caller's context and stream, where device arrays are taken and given
    transfers = Transfers()
    state_dtype = "f32"
    max_time: int | None = None  # the longest row of a batch, if there is a limit

    def __init__(self, manifest: Manifest, device: str, slots: int) -> None:
        self.manifest = manifest
        self.device = device  # "cpu" or "cuda:N"
        self.slots = slots
        self.block_tokens = CPU_BLOCK_TOKENS if device == "cpu" else GPU_BLOCK_TOKENS
        self._timed_input = manifest.timed_input
        self.slot_adapters: dict[int, int] = {}  # the number of each slot's adapter, if it has one

    def size_of(self, batch: Batch) -> Size:
        rows, positions = batch.positions.shape
        return Size(rows, batch.inputs[self._timed_input].shape[1], positions)

    def check(self) -> None:  # noqa: B027
        """Raise ValueError if a call can't run now. The runtime asks before any stream has moved."""

    @abstractmethod
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        """Advance the batch's slots. Outputs are by the manifest's names, and valid until the next call."""

    def run_on_device(self, batch: Batch) -> DeviceOutputs:
        """`run`, for a back end that has a queue."""
        raise NotImplementedError

    def plan(self, lengths: Sequence[int], tokens: int, rows: int, last_only: bool) -> Iterator[list[Piece]]:
        """Cut a call into batches that this back end takes, of at most `tokens` tokens and `rows` rows."""
        return plan_blocks(lengths, tokens, rows)

    def pick(
        self, batch: Batch, draws: Sequence[Draw], on_launch: OnLaunch, adjustments: Adjustments
    ) -> list[int]:
        """Advance the batch's slots, and sample a token (or NON_FINITE) at each row's one position.

        A back end that samples on the GPU calls `on_launch` between queueing that work and waiting for it.
        """
        logits, vocab_size = self.run(batch)["logits"], self.manifest.vocab_size or 0
        return [
            pick(logits[row, 0], draw, vocab_size, adjustments.get(row)) for row, draw in enumerate(draws)
        ]

    def adapter_base(self) -> Base:
        """What adapters are checked against. A back end that overrides this takes the next two calls."""
        if not self.manifest.vocab_size:
            raise ValueError(
                f"on the {self.name} back end, only a language model runs unmerged adapters: run a bundle on "
                "onnxruntime, or merge this one with mamba3_finetune.merge_adapter and, for a bundle, write "
                "it with mamba3_export.save_weights and `reload` that"
            )
        raise ValueError(
            f"the {self.name} back end can't run unmerged adapters: use backend='torch', or merge one with "
            "`mamba3 export BUNDLE --adapter DIR -o NEW`, run `mamba3 build NEW`, and `reload` that"
        )

    def load_adapter(self, index: int, layers: Mapping[str, Factors]) -> None:
        raise NotImplementedError

    def unload_adapter(self, index: int) -> None:
        raise NotImplementedError

    def assign_adapter(self, slot: int, index: int) -> None:
        """From now on this slot's rows run with that adapter, or with none for 0."""
        if index:
            self.slot_adapters[slot] = index
        else:
            self.slot_adapters.pop(slot, None)

    def is_adapted(self, batch: Batch) -> bool:
        return bool(self.slot_adapters) and not self.slot_adapters.keys().isdisjoint(batch.slots)

    def states(self) -> AbstractContextManager[Pool]:
        """The pool, in whatever CUDA context it needs. Leaving the block waits for the work done on it."""
        return nullcontext(self.pool)

    @abstractmethod
    def close(self) -> None:
        """Release the model and the pool."""

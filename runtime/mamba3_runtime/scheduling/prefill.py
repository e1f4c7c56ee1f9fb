"""How much of the long inputs runs between two decoding steps."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from mamba3_runtime.scheduling.jobs import CallJob, Job
from mamba3_runtime.streams.runtime import Runtime
from mamba3_runtime.streams.tensors import size_in_bytes

_BLOCK_RESULT_BYTES = 32 << 20
_QUIET_SECONDS, _QUIET_BLOCKS = 1.0, 8  # with no decoding for this long, blocks are this many times larger
_CPU_SHORT_BLOCKS, _GPU_SHORT_BLOCKS = 1, 8  # suspending finishes an input of so many, and undoes longer ones


class Prefill:
    def __init__(self, runtime: Runtime, block_tokens: int) -> None:
        manifest = runtime.manifest
        self.block_tokens = block_tokens * (manifest.framing.hop if manifest.framing else 1)
        self.last_step = -math.inf  # when something last decoded
        self._can_cut = not manifest.whole_calls
        self._short_blocks = _CPU_SHORT_BLOCKS if runtime.device == "cpu" else _GPU_SHORT_BLOCKS
        # What a token takes of a block's budget if its outputs are wanted.
        self._output_cost = math.ceil(block_tokens * size_in_bytes(manifest.outputs, 1) / _BLOCK_RESULT_BYTES)

    def next_block(self, jobs: Iterable[Job]) -> list[Job]:
        """Take jobs in order until the block is full, and set how much of each runs."""
        quiet = time.monotonic() - self.last_step > _QUIET_SECONDS
        budget, chosen = self.block_tokens * (_QUIET_BLOCKS if quiet else 1), []
        for job in jobs:
            cost = self._output_cost if job.mode == "all" else 1
            job.size = min(job.before_cut, math.ceil(budget / cost)) if self._can_cut else job.remaining
            chosen.append(job)
            if (budget := budget - job.size * cost) <= 0:
                break
        return chosen

    def needs_backup(self, job: Job) -> bool:
        """Whether it is a session's input that would take too long to finish if the scheduler stopped."""
        is_long = self._can_cut and job.length > self._short_blocks * self.block_tokens
        return is_long and job.state.persistent and isinstance(job, CallJob)

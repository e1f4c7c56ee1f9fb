"""One call of a module's streams: into blocks, through the back end, and back together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from mamba3_runtime.backends.base import Backend, Batch
from mamba3_runtime.streams.blocks import Piece

Arrays = dict[str, np.ndarray]


def check_length(backend: Backend, time: int) -> None:
    if backend.manifest.whole_calls and backend.max_time is not None and time > backend.max_time:
        raise ValueError(
            f"this module's calls can't be cut, and {time} frames are more than the engine's "
            f"{backend.max_time}: build it with a larger --prefill-tokens"
        )


def run_frames(
    backend: Backend, rows: Sequence[Arrays], times: Sequence[int], slots: Sequence[int], last_only: bool
) -> tuple[list[Arrays], set[int]]:
    """Each row's outputs, and the rows that went non-finite. An output per call is the last piece's."""
    specs, failed = backend.manifest.outputs, set()
    results = [
        {x.name: np.empty(x.batched(1, min(time, 1) if last_only else time)[1:], x.dtype) for x in specs}
        for time in times
    ]
    for block in _plan(backend, times):
        outputs = backend.run(_pack(backend, block, rows, slots))
        for spec in specs:
            output = outputs[spec.name]
            suspect = output.dtype.kind == "f" and not np.isfinite(output).all()  # perhaps only in padding
            for index, (row, start, length) in enumerate(block):
                part, result = output[index], results[row][spec.name]
                if spec.per == "call":
                    result[...] = part
                elif last_only:
                    result[0] = part[length - 1]
                else:
                    result[start : start + length] = part[:length]
                if suspect and not np.isfinite(part if spec.per == "call" else part[:length]).all():
                    failed.add(row)
    return results, failed


def _plan(backend: Backend, times: Sequence[int]) -> Iterator[list[Piece]]:
    manifest, tokens = backend.manifest, backend.block_tokens
    if manifest.whole_calls:
        tokens = max([tokens, *times])
    # A head that reads the last frame, or a pass that runs backwards, would read padding.
    exact = manifest.whole_calls or any(spec.per == "call" for spec in manifest.outputs)
    for block in backend.plan(times, tokens, tokens, True):
        groups: dict[int, list[Piece]] = {}
        for piece in block:
            groups.setdefault(piece[2] if exact else 0, []).append(piece)
        yield from groups.values()


def _pack(backend: Backend, block: list[Piece], rows: Sequence[Arrays], slots: Sequence[int]) -> Batch:
    lengths = [length for _, _, length in block]
    time, inputs = max(lengths), {}
    for spec in backend.manifest.inputs:
        inputs[spec.name] = packed = np.empty(spec.batched(len(block), time), spec.dtype)
        for index, (row, start, length) in enumerate(block):
            given = rows[row][spec.name]
            if spec.per == "call":
                packed[index] = given
                continue
            packed[index, :length] = given[start : start + length]
            if length < time:  # with a frame that the module is sure to accept
                packed[index, length:] = given[start]
    return Batch(inputs, [slots[row] for row, _, _ in block], lengths, np.zeros((len(block), 1), np.int64))

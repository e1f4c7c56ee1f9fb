"""Launch lists of the kernels that choose the next token."""

from __future__ import annotations

import functools

import numpy as np

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant

_PIECE = 2048  # logits for one block
_BINS, _RUN = 561, 256  # see pick.cuh

# As in adjust.cu. A barred token's logit is finite, and so far below any other that it has no weight.
BARRED, LARGEST = np.finfo(np.float32).min, np.float32(1e38)
ENTRY = np.dtype([("token", "i4"), ("bias", "f4"), ("repetition", "f4"), ("penalty", "f4")])
_ROW_INTEGERS = ("row", "entries", "first_change", "changes", "mask")
ROW = np.dtype([("table", "u8"), *((name, "i4") for name in _ROW_INTEGERS), ("least_gap", "f4")])


@functools.lru_cache(maxsize=1024)
def adjust(rows: int, width: int, vocab_size: int) -> Plan:
    """Bias, penalties, masks and min-p for so many of a batch's rows. It goes before `pick`."""
    constants = {"DTYPE": dtype_constant("f32"), "WIDTH": width, "VOCAB": vocab_size}
    return Plan((Launch(Kernel.of("sampling/adjust", _threads(width, 1024), 128, **constants), rows),))


@functools.lru_cache(maxsize=1024)
def pick(rows: int, width: int, vocab_size: int, draws: bool = True) -> Plan:
    """A token, or -1 if any logit is not finite, for each row. Without `draws` it is the likeliest."""
    pieces = ceil_div(width, _PIECE)
    constants = {"WIDTH": width, "VOCAB": vocab_size, "PIECE": _PIECE, "PIECES": pieces, "BINS": _BINS}

    def launch(name: str, most_threads: int, shared_bytes: int, blocks: int) -> Launch:
        threads = _threads(width, most_threads)
        kernel = Kernel.of(
            f"sampling/{name}", threads, shared_bytes, DTYPE=dtype_constant("f32"), **constants
        )
        return Launch(kernel, blocks, overlap=True)

    launches = [launch("block_maxima", 128, 32, rows * pieces)]
    launches += [launch("weights", 256, 16 * _BINS, rows * pieces)] if draws else []
    scratch = {"keys": 8 * rows * pieces}
    scratch |= (
        {"histograms": 16 * rows * _BINS, "run_maxima": 4 * rows * pieces * _PIECE // _RUN} if draws else {}
    )
    return Plan((*launches, launch("pick", 1024, 17 * 1024, rows)), scratch)


def _threads(width: int, most: int) -> int:
    return min(most, max(32, 1 << (width // 8).bit_length()))

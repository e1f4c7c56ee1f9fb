"""Launch lists of the kernels that choose the next token."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant

_PIECE = 2048  # logits for one block
_BINS, _RUN = 561, 256  # see pick.cuh


@functools.lru_cache(maxsize=1024)
def pick(rows: int, width: int, vocab_size: int, draws: bool = True) -> Plan:
    """A token, or -1 if any logit is not finite, for each row. Without `draws` it is the likeliest."""
    pieces = ceil_div(width, _PIECE)
    constants = {"WIDTH": width, "VOCAB": vocab_size, "PIECE": _PIECE, "PIECES": pieces, "BINS": _BINS}

    def launch(name: str, most_threads: int, shared_bytes: int, blocks: int) -> Launch:
        threads = min(most_threads, max(32, 1 << (width // 8).bit_length()))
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

"""Launch lists of the kernels that choose the next token."""

from __future__ import annotations

import functools

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, ceil_div, dtype_constant

_PIECE_LOGITS = 2048


@functools.lru_cache(maxsize=1024)
def pick(rows: int, width: int, vocab_size: int) -> Plan:
    """A token, or -1 if any logit is not finite, for each row: see pick.cu."""
    pieces = ceil_div(width, _PIECE_LOGITS)
    constants = {"DTYPE": dtype_constant("f32"), "WIDTH": width, "VOCAB": vocab_size, "PIECES": pieces}

    def launch(name: str, most_threads: int, blocks: int) -> Launch:
        threads = min(most_threads, max(32, 1 << (width // 8).bit_length()))
        return Launch(Kernel.of(f"sampling/{name}", threads, 8 * threads, **constants), blocks, overlap=True)

    return Plan(
        (launch("block_maxima", 128, rows * pieces), launch("pick", 1024, rows)), {"keys": 8 * rows * pieces}
    )

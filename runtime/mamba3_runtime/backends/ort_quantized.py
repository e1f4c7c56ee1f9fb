"""8-bit weights on ONNX Runtime's CPU provider, without widening them and without rounding the activations.

Its MatMulNBits has a float32 kernel for 4 bits only. With 8 it widens the whole matrix on every call, unless
it may round x to 8 bits too, which errs by 0.5% in each product. So each byte is read as two 4-bit codes:

    (byte - 128) x = (low - 8) x + (high - 8) 16 x + 8 x

The first two terms are one product at 4 bits, of twice the depth. The last needs only each block's sum of x.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mamba3_plugins.native.cpu.proto import N_BITS, Adder, attributes, bodies, parse_model

_RUN = 16  # divides every block


def in_nibbles(data: bytes) -> bytes:
    """The same graph, with each MatMulNBits of 8 bits as one of 4 on the same codes and scales."""
    model = parse_model(data)
    _rewrite(model.graph)
    return model.SerializeToString()


def _rewrite(graph: Any) -> None:
    for node in list(graph.node):
        for body in bodies(node):
            _rewrite(body)
        if node.op_type == N_BITS and attributes(node)["bits"].i == 8:
            _split_bytes(graph, node)


def _split_bytes(graph: Any, node: Any) -> None:
    (x, _, scales), (y,), given = node.input, node.output, attributes(node)
    add, depth, block = Adder(graph, f"{y}/nibbles"), given["K"].i, given["block_size"].i
    if padding := -depth % block:
        x, depth = add("Pad", x, [0, 0, 0, padding]), depth + padding
    # A small product interleaves x with 16 x much faster than broadcasting or concatenating does.
    spread = np.kron(np.eye(_RUN), [1, 16])
    pairs = add("MatMul", add("Reshape", x, [-1, _RUN]), spread)
    node.input[0], node.output[0] = add("Reshape", pairs, [-1, 2 * depth]), f"{y}/nibbles"
    given["bits"].i, given["K"].i, given["block_size"].i = 4, 2 * depth, 2 * block
    sums = add("ReduceSum", add("Reshape", x, [-1, depth // block, block]), [2], keepdims=0)
    add("Gemm", sums, scales, node.output[0], transB=1, alpha=8.0, output=y)

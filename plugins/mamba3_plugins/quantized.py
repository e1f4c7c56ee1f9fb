"""How a matrix is stored in 8 or 4 bits. The layout is the one that ONNX Runtime's MatMulNBits reads."""

from __future__ import annotations

from dataclasses import dataclass

MODES = {"int8": 8, "int4": 4}  # the bits of most weights
PARTS = CODES, SCALES, TAIL = "codes", "scales", "tail"  # a matrix W is stored as W.codes and so on


@dataclass(frozen=True)
class Packing:
    """One quantised matrix of (rows, columns), whose weights are (code - zero) * scale.

    Each row is cut into blocks that have one positive scale each, and its last block is padded with `zero`.
    Codes are unsigned, and of two in a byte the first is in the low bits.
    """

    bits: int
    block: int
    rows: int
    columns: int
    tail: int = 0  # how many of the last rows are stored as plain floats instead

    def __post_init__(self) -> None:
        if self.bits not in MODES.values() or self.block not in (32, 64, 128):
            raise ValueError(f"{self.bits} bits in blocks of {self.block} is not a known packing")
        if self.columns < 1 or not 0 <= self.tail < self.rows:
            raise ValueError(
                f"({self.rows}, {self.columns}) with a tail of {self.tail} leaves nothing to pack"
            )

    @property
    def blocks(self) -> int:
        """The number of blocks in a row."""
        return -(-self.columns // self.block)

    @property
    def zero(self) -> int:
        """The code that stands for 0."""
        return 1 << (self.bits - 1)

    @property
    def highest(self) -> int:
        """The largest code. For TensorRT, 8 bits become two signed 4-bit codes, which reach 16 * 7 + 7."""
        return self.zero + (7 if self.bits == 4 else 119)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The stored tensors. The codes are bytes, and the others have the model's float type."""
        packed = self.rows - self.tail
        shapes = {CODES: (packed, self.blocks, self.block * self.bits // 8), SCALES: (packed, self.blocks)}
        return shapes | ({TAIL: (self.tail, self.columns)} if self.tail else {})

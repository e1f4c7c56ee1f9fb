"""How a model's inputs and outputs are described."""

from dataclasses import dataclass

TENSOR_DTYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class TensorSpec:
    """A named input or output: (batch, time, *shape) if it comes per token, (batch, *shape) if per call."""

    name: str
    dtype: str  # NumPy's name
    shape: tuple[int, ...] = ()
    per: str = "token"
    limit: int | None = None  # of an input that indexes a table: its values are from 0 to one less

    def __post_init__(self) -> None:
        if self.dtype not in TENSOR_DTYPES:
            raise ValueError(f"dtype must be one of {TENSOR_DTYPES}, not {self.dtype!r}")
        if self.per not in ("token", "call"):
            raise ValueError(f"per must be 'token' or 'call', not {self.per!r}")
        if any(size < 1 for size in self.shape):
            raise ValueError(f"shape must be positive, not {list(self.shape)}")

    def batched(self, rows: int, time: int) -> tuple[int, ...]:
        return (rows, time, *self.shape) if self.per == "token" else (rows, *self.shape)

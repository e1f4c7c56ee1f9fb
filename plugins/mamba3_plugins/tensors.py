"""How a model's inputs and outputs are described."""

from dataclasses import dataclass

TENSOR_DTYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class Rate:
    """An output's length after strides and upsampling: (time + offset) // stride * factor + extra."""

    stride: int
    offset: int
    factor: int
    extra: int

    def __post_init__(self) -> None:
        if min(self.stride, self.factor) < 1:
            raise ValueError(f"stride and factor must be at least 1, not {self.stride} and {self.factor}")


@dataclass(frozen=True)
class TensorSpec:
    """A named input or output: (batch, time, *shape) if it comes per token, (batch, *shape) if per call."""

    name: str
    dtype: str  # NumPy's name
    shape: tuple[int, ...] = ()
    per: str = "token"
    limit: int | None = None  # of an input that indexes a table: its values are from 0 to one less
    rate: Rate | None = None  # of a per-call output that has a time axis of its own before `shape`
    frames: int | None = None  # of a per-token input that takes this one length

    def __post_init__(self) -> None:
        if self.dtype not in TENSOR_DTYPES:
            raise ValueError(f"dtype must be one of {TENSOR_DTYPES}, not {self.dtype!r}")
        if self.per not in ("token", "call"):
            raise ValueError(f"per must be 'token' or 'call', not {self.per!r}")
        if any(size < 1 for size in self.shape):
            raise ValueError(f"shape must be positive, not {list(self.shape)}")

    @property
    def axes(self) -> tuple[int, ...]:
        """The shape without the batch axis, with -1 for time."""
        return (self.frames or -1, *self.shape) if self.per == "token" or self.rate else self.shape

    def batched(self, rows: int, time: int) -> tuple[int, ...]:
        """The shape in a call of `rows` streams and `time` input frames."""
        if rate := self.rate:
            time = max((time + rate.offset) // rate.stride * rate.factor + rate.extra, 0)
        return (rows, *(time if size < 0 else size for size in self.axes))

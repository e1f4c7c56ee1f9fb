"""How a model's inputs and outputs are described."""

from dataclasses import dataclass, field

TENSOR_DTYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
PADDING = "past_end"  # the graphs' input that says how many frames each hop reaches past its stream's end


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
    rate: Rate | None = None  # of an output whose time axis has another length than the input's
    frames: int | None = None  # of a per-token input that takes this one length
    time_axis: int = 1  # counting the batch axis; `shape` has the other axes, in their order
    delay: int = 0  # the most input frames that follow an output frame's own before it is returned

    def __post_init__(self) -> None:
        if self.dtype not in TENSOR_DTYPES:
            raise ValueError(f"dtype must be one of {TENSOR_DTYPES}, not {self.dtype!r}")
        if self.per not in ("token", "call"):
            raise ValueError(f"per must be 'token' or 'call', not {self.per!r}")
        if any(size < 1 for size in self.shape):
            raise ValueError(f"shape must be positive, not {list(self.shape)}")
        if not 1 <= self.time_axis <= len(self.shape) + 1:
            raise ValueError(f"time_axis must be from 1 to {len(self.shape) + 1}, not {self.time_axis}")

    @property
    def axes(self) -> tuple[int, ...]:
        """The shape without the batch axis, with -1 for time."""
        if self.per == "call" and not self.rate:
            return self.shape
        return (*self.shape[: self.time_axis - 1], self.frames or -1, *self.shape[self.time_axis - 1 :])

    def batched(self, rows: int, time: int) -> tuple[int, ...]:
        """The shape in a call of `rows` streams and `time` input frames."""
        if rate := self.rate:
            time = max((time + rate.offset) // rate.stride * rate.factor + rate.extra, 0)
        return (rows, *(time if size < 0 else size for size in self.axes))


@dataclass(frozen=True)
class Framing:
    """How a stream's arrays, `inputs` and `outputs`, map to those of graphs that advance by hops."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    hop: int = 1  # input frames for each step of the graphs' time axis
    lead: int = 0  # zero frames that precede a stream, so that its hops end where outputs are complete
    flush: int = 0  # zero frames that follow it, of which only whole hops are run
    skips: dict[str, int] = field(default_factory=dict)  # each output's frames before its first real one
    whole_hops: bool = False  # whether the module refuses a sequence that ends within a hop

    def __post_init__(self) -> None:
        if not 0 <= self.lead < self.hop or min([self.flush, *self.skips.values()]) < 0:
            raise ValueError("lead must be from 0 to one less than hop, and flush and skips at least 0")

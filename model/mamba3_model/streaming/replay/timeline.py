"""Values that run along time, and what one piece of a stream knows of its past and its end.

A stream advances by hops: the fewest input frames after which every value has gained whole frames. Each value
gains a fixed number of frames a hop, and lags by a fixed delay: the frame at position p of the stream is
frame p - delay of the whole sequence. Frames that fall before the sequence or after it hold garbage, which is
replaced before it can reach any state or output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

_WORD = 1 << 16  # the count of hops is kept in two floats, so that it stays exact
_FAR = 1e9  # frames to the end of a stream that has not ended


class Unsupported(Exception):
    """A call can't be replayed on a piece of a stream. The text, if any, says what kind it is."""


@dataclass(frozen=True)
class Size:
    """A whole number that depends on the call: fixed + per_stream * streams, and more for each hop."""

    recorded: int  # in the recording that is replayed
    fixed: int
    per_stream: int
    per_hop: int
    per_both: int

    @property
    def grows(self) -> bool:
        return bool(self.per_hop or self.per_both)


@dataclass(frozen=True)
class Layout:
    """Where a value's time and batch axes are, and how many frames it has.

    A value without a batch axis, such as `arange(time)`, differs between streams all the same. In a replay,
    its time axis holds the frames of each stream in turn.
    """

    shape: tuple[int, ...]  # of one stream's share, with 1 for time
    axis: int
    batch: int | None  # equal to `axis` where time is folded into the batch
    inner: int  # the batch axis is (rows / inner, streams, inner), flattened
    frames: int  # a hop
    lengths: tuple[int, ...]  # on a whole sequence, for each remainder of the input's length, less whole hops

    def length(self, time: int) -> int:
        hops, rest = divmod(time, len(self.lengths))
        return hops * self.frames + self.lengths[rest]

    @property
    def back(self) -> int:
        """The time axis, counted from the end."""
        return self.axis - len(self.shape)

    def sized(self, frames: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], frames, *self.shape[self.axis + 1 :])

    def spread(self, x: Tensor) -> Tensor:
        """From (streams, *shape), in which axes may have size 1 to broadcast, to the value's own axes."""
        if (batch := self.batch) is None:
            return x.movedim(0, self.axis).flatten(self.axis, self.axis + 1)
        if batch == self.axis:
            raise Unsupported("a step along time that is folded into the batch axis")
        if (rows := self.shape[batch]) == 1:
            return (x.movedim(0, batch) if batch else x).squeeze(batch + 1)
        x = x.expand(*(rows if axis == batch + 1 else -1 for axis in range(x.ndim)))
        return x.unflatten(batch + 1, (-1, self.inner)).movedim(0, batch + 1).flatten(batch, batch + 2)

    def collect(self, x: Tensor, streams: int) -> Tensor:
        """The inverse of `spread`."""
        if (batch := self.batch) is None:
            return x.unflatten(self.axis, (streams, -1)).movedim(self.axis, 0)
        if (rows := self.shape[batch]) == 1:
            return x.unsqueeze(batch + 1).movedim(batch, 0) if batch else x.unsqueeze(1)
        x = x.unflatten(batch, (rows // self.inner, streams, self.inner))
        return x.movedim(batch + 1, 0).flatten(batch + 1, batch + 2)

    def along(self, x: Tensor) -> Tensor:
        """From (streams, time) to a shape that broadcasts with the value."""
        return self.spread(x[(slice(None), *(slice(None) if i == self.axis else None for i in self._axes))])

    @property
    def _axes(self) -> range:
        return range(len(self.shape))


@dataclass(frozen=True)
class Span:
    """Which frames of a stream are within the sequence."""

    layout: Layout
    delay: int

    def missing(self, lead: int, padding: int) -> int:
        """How many frames are still to come after a hop that ends `padding` input frames past the end."""
        return self.layout.length(-lead - padding) + self.delay


@dataclass(frozen=True)
class Padding:
    """Padding that has yet to be written around the frames in `span`. The next window reads through it."""

    span: Span
    mode: str = "constant"
    value: float = 0.0
    left: int = 0
    right: int = 0
    prefix: Tensor | None = None  # the `left` frames before the sequence, in place of the constant


@dataclass(frozen=True)
class Timed:
    x: Tensor
    layout: Layout
    delay: int
    padding: Padding | None = None

    @property
    def span(self) -> Span:
        return Span(self.layout, self.delay)


@dataclass(frozen=True)
class Summary:
    """A value without a time axis, which stands for all the frames so far of the values in `spans`."""

    x: Tensor
    spans: frozenset[Span]


@dataclass(frozen=True)
class Zeros:
    """A part of a concatenation along time that is zeros whatever the weights and inputs are."""

    x: Tensor


class Opening(Summary):
    """Stands for a sequence's first frame, which a stream has only as a pattern for padding."""


class Piece:
    """One call of a replay. It makes the state and constants that it lacks, which is how they are found.

    `lead` input frames of garbage precede a stream. `padding` is (streams, hops): how many input frames each
    hop reaches past the end, up to `flush`. Without it, no output waits for the end.
    """

    def __init__(
        self,
        lengths: Tensor,
        hops: int,
        lead: int,
        padding: Tensor | None,
        flush: int,
        state: dict[str, Tensor],
        constants: dict[Hashable, Tensor],
        recorded_time: int,
    ) -> None:
        self.recorded_time = recorded_time  # the length that sizes were recorded at
        self.wanted: list[bool] = []  # which results of the present call lead to an output
        self.streams, self.hops, self.lead, self.device = lengths.shape[0], hops, lead, lengths.device
        self.before, self.after = state, dict[str, Tensor]()
        self.reach = 0.0  # the sum of all histories, in hops
        self._lengths, self._padding, self._flush, self._constants = lengths, padding, flush, constants
        self._bounds: dict[Hashable, Tensor] = {}

    def read(self, kind: str, shape: tuple[int, ...]) -> tuple[str, Tensor]:
        """The name and value, (streams, *shape), of the next state tensor."""
        name = f"{kind}{len(self.after)}"
        if name not in self.before:
            self.before[name] = torch.zeros(self.streams, *shape)
        self.after[name] = self.before[name]
        return name, self.before[name]

    def write(self, name: str, x: Tensor) -> None:
        before = self.before[name]
        self.after[name] = torch.where(self._idle[(..., *[None] * (before.ndim - 1))], before, x.float())

    @cached_property
    def _idle(self) -> Tensor:
        return self._lengths == 0

    @cached_property
    def clock(self) -> Tensor:
        """How many hops each stream had taken before this piece, as int64 (streams, 1)."""
        name, words = self.read("hops", (2,))
        high, low = words.split(1, 1)
        later = low + self._lengths[:, None].float()
        carry = (later / _WORD).floor()
        self.after[name] = torch.cat([high + carry, later - carry * _WORD], 1)
        return high.long() * _WORD + low.long()

    def positions(self, frames: int, history: int = 0) -> Tensor:
        """Of the frames of this piece and its history, with 0 for the piece's first."""
        return torch.arange(-history, self.hops * frames, device=self.device).float()

    def first(self, span: Span) -> Tensor:
        """The position of the sequence's first frame, (streams, 1)."""
        if (key := (span.layout.frames, span.delay)) not in self._bounds:
            self._bounds[key] = span.delay - self.clock.float() * span.layout.frames
        return self._bounds[key]

    def end(self, span: Span) -> Tensor | None:
        """The position after the sequence's last frame, (streams, 1), if the end ever matters."""
        if self._padding is None:
            return None
        if (key := (span.layout.frames, span.delay, span.layout.lengths)) not in self._bounds:
            if key not in self._constants:
                missing = [span.missing(self.lead, padding) for padding in range(1, self._flush + 1)]
                self._constants[key] = torch.tensor([_FAR, *missing])
            ahead = self._constants[key].index_select(0, self._padding[:, -1].long())
            self._bounds[key] = ahead[:, None] + self.hops * span.layout.frames
        return self._bounds[key]

    def within(self, span: Span, history: int = 0) -> Tensor | None:
        """Which frames are within the sequence, (streams, time), or None if all always are."""
        starts, end = span.delay + history > 0, self.end(span)
        if not starts and end is None:
            return None
        at = self.positions(span.layout.frames, history)
        if end is None:
            return at >= self.first(span)
        return (at >= self.first(span)) & (at < end) if starts else at < end

    def clean(self, value: Timed, fill: float = 0.0) -> Tensor:
        """The frames, with `fill` in place of garbage."""
        within = self.within(value.padding.span if value.padding else value.span)
        return value.x if within is None else filled(value.x, ~value.layout.along(within), fill)

    def least_delay(self, layout: Layout) -> int:
        """With less, a value could give a frame that the sequence turns out not to have."""
        return max(0, -layout.length(-self.lead))

    def slide(
        self,
        value: Timed,
        out: Layout,
        function: Callable[[Tensor], Tensor] = lambda x: x,
        size: int = 1,
        stride: int = 1,
        least: int | None = None,
    ) -> Timed:
        """Apply `function`, whose frame j reads `size` frames from j * stride on, with the least delay.

        It must count axes from the end, since a value without a batch axis gains one.
        """
        layout, padding = value.layout, value.padding or Padding(value.span)
        reflects = padding.mode == "reflect"
        # The first window waits for the furthest frame that its padding copies.
        first = {"constant": 0, "replicate": padding.left + 1, "reflect": 2 * padding.left + 1}[padding.mode]
        delay = math.ceil((value.delay + max(size, first) - stride) / stride)
        delay = max(delay, self.least_delay(out) if least is None else least)
        lag = delay * stride - value.delay  # from the first window's start to the piece's
        history = max(0, lag + (padding.mode != "constant") * (1 + 2 * padding.right * reflects))
        x = self._extend(value, history) if history or value.padding else _lifted(value, self.streams).x
        start, spare = history - lag, lag - size + stride
        if start or spare:
            x = x[(..., slice(start, -spare or None), *[slice(None)] * (-1 - layout.back))]
        return Timed(function(x) if layout.batch is not None else out.spread(function(x)), out, delay)

    def delayed(self, value: Timed, delay: int | None = None) -> Timed:
        """With its padding written, and at least this delay."""
        if value.padding is None and delay in (None, value.delay):
            return value
        return self.slide(value, value.layout, least=delay)

    def _extend(self, value: Timed, history: int) -> Tensor:
        """The piece's frames after the `history` before them, with any padding written."""
        value = _lifted(value, self.streams)
        if value.x.is_complex():
            layout = replace(value.layout, shape=(*value.layout.shape, 2))
            parts = replace(value, x=torch.view_as_real(value.x), layout=layout)
            return torch.view_as_complex(self._extend(parts, history).contiguous())
        layout, padding, x = value.layout, value.padding or Padding(value.span), self.clean(value)
        if history:
            self.reach += history / layout.frames
            name, before = self.read("history", layout.sized(history))
            x = torch.cat([layout.spread(before).to(x.dtype), x], layout.axis)
            self.write(
                name, layout.collect(x[(*[slice(None)] * layout.axis, slice(-history, None))], self.streams)
            )
        if padding.mode != "constant":
            at, first, end = (
                self.positions(layout.frames, history),
                self.first(padding.span),
                self.end(padding.span),
            )
            times = 2 if padding.mode == "reflect" else 1
            source = at + times * (first - at).clamp(min=0)
            if end is not None:
                source = source - times * (at - end + 1).clamp(min=0)
            source = torch.minimum(source, at[-1:]).clamp(min=-history) + history
            return x.gather(layout.axis, layout.along(source.long()).expand(x.shape))
        if padding.prefix is not None:
            at = self.positions(layout.frames, history) - self.first(padding.span)
            index = layout.along((at + padding.left).clamp(0, padding.left - 1).long()).expand(x.shape)
            return torch.where(layout.along(at < 0), padding.prefix.gather(layout.axis, index), x)
        if padding.value and (within := self.within(padding.span, history)) is not None:
            return filled(x, ~layout.along(within), padding.value)
        return x


def filled(x: Tensor, where: Tensor, fill: float) -> Tensor:
    """`masked_fill`, also for the types that ONNX Runtime's `Where` lacks."""
    if x.dtype in (torch.bool, torch.int8, torch.int16):
        return x.int().masked_fill(where, fill).to(x.dtype)
    return x.masked_fill(where, fill)


def _lifted(value: Timed, streams: int) -> Timed:
    """With a batch axis in front, if it has none."""
    if (layout := value.layout).batch is not None:
        return value
    batched = replace(layout, shape=(1, *layout.shape), axis=layout.axis + 1, batch=0)
    return replace(value, x=layout.collect(value.x, streams), layout=batched)

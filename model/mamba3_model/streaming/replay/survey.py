"""Compares recordings of several sizes, to find the hop, each value's layout, and each argument's size."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from mamba3_model.streaming.analysis import FIXED_SHAPES, ModuleAnalysis, NotStreamable
from mamba3_model.streaming.replay.recording import Call, Recording, Ref, leaves, map_leaves
from mamba3_model.streaming.replay.spellings import each
from mamba3_model.streaming.replay.timeline import Layout, Size
from mamba3_model.streaming.replay.windows import CONCATENATIONS, time_index
from mamba3_model.streaming.signature import Tensors

MAX_HOP = 1 << 14
_HOPS = 24  # in the recording that is replayed, at least
_FAR_HOPS, _FAR_FRAMES = 1024, 1 << 16  # of a further one, which a decision on the length would change
_STRIDE_AT = {"conv": 3, "max_pool": 2, "avg_pool": 2, "unfold": 3}  # by the start of the function's name
_CARRIED = (*_STRIDE_AT, "gru", "lstm", "rnn_", "cumsum", "declared_state")


class Survey:
    """`looks_back` is whether forward has a call along time that needs state. `complete` finds the rest."""

    def __init__(self, analysis: ModuleAnalysis) -> None:
        self._analysis, example = analysis, analysis.signature.time
        self.time = example * math.ceil(64 / example)  # a module may take only multiples of some size
        self._short, self._long = self._record(2, self.time), self._record(2, 3 * self.time)
        self.looks_back = False
        self.hop = self._find_hop()

    def _record(self, streams: int, time: int, inputs: Tensors | None = None) -> Recording:
        analysis = self._analysis
        drawn = inputs or analysis.signature.draw(streams, time)
        with analysis.trying(drawn):
            return Recording(analysis.module, analysis.signature, drawn, keep=inputs is not None)

    def _find_hop(self) -> int:
        """Follows each value's frames per input frame through the strides."""
        short, long = self._short, self._long
        rates = {index: Fraction(1) for index in short.inputs.values()}
        for key, call in short.calls.items():
            source = next((index for index in call.reads if index in rates), None)
            if source is None:
                continue
            if (other := long.calls.get(key)) is None or len(other.reads) != len(call.reads):
                rates |= dict.fromkeys(call.results, rates[source])  # padding that only some lengths need
                continue
            before = short.shapes[source], long.shapes[other.reads[call.reads.index(source)]]
            for result, same in zip(call.results, other.results, strict=False):
                after = short.shapes[result], long.shapes[same]
                if (axes := _changed(*before)) and (own := _changed(*after)):
                    ratios = {
                        Fraction(y[own[0]], x[axes[0]] or 1) for x, y in zip(before, after, strict=True)
                    }
                    ratio = self._ratio(call, axes[0], len(before[0]))
                    if ratio or len(ratios) == 1:
                        rates[result] = rates[source] * (ratio or ratios.pop())
        return math.lcm(*(rate.denominator for rate in rates.values()))

    def _ratio(self, call: Call, axis: int, rank: int) -> Fraction | None:
        """Of the result's frames to the input's, for the calls that may add or drop some at the ends."""
        args, kwargs = call.arguments
        if call.name in ("pad", *CONCATENATIONS):
            return Fraction(1)
        if call.name == "getitem":
            items, at = time_index(args[1], axis, rank)
            return Fraction(1, getattr(items[at], "step", None) or 1)
        if not (kind := next((kind for kind in _CARRIED if call.name.startswith(kind)), None)):
            return None
        if kind not in _STRIDE_AT:
            along = kwargs.get("dim", args[-1]) == axis or kwargs.get("dim", args[-1]) == axis - rank
            self.looks_back |= along if kind == "cumsum" else axis == (kind == "declared_state" or args[-1])
            return Fraction(1)
        given = (*args, None, None, None)
        size: Any
        stride: Any = kwargs.get("step" if kind == "unfold" else "stride", given[_STRIDE_AT[kind]])
        if kind == "unfold":
            size, dimension = 2, kwargs.get("dimension", given[1])
            if not isinstance(dimension, int) or dimension % rank != axis:
                return None
        elif rank - axis > (count := int(call.name[-2]) if call.name[-2].isdigit() else 0):
            return None
        else:
            size = (
                self._short.shapes[call.reads[1]] if kind == "conv" else kwargs.get("kernel_size", given[1])
            )
            stride = each(stride or (1 if kind == "conv" else size), count)[axis - rank]
            size = each(size, count)[axis - rank]
        self.looks_back |= max(size, stride) > 1
        return Fraction(stride) if "transpose" in call.name else Fraction(1, stride)

    def complete(self) -> None:
        """Choose `base`, the recording to replay, and describe its `calls` and its values' `layouts`."""
        if (hop := self.hop) > MAX_HOP:
            raise NotStreamable(f"forward's strides multiply to {hop} frames, and the most is {MAX_HOP}")
        self.time += hop * max(0, _HOPS - self.time // hop)
        # Some modules pad only if they must, so take a length at which they do.
        tried = {time: self._try(time) for time in range(self.time, self.time + min(hop, 3))}
        self.time = time = max(tried, key=lambda time: len(getattr(tried[time], "calls", ())))
        draw = self._analysis.signature.draw
        self.inputs, others = draw(2, time), draw(2, time)
        self.base = base = self._record(2, time, self.inputs)
        changed = {name: torch.stack([x[0], others[name][1]]) for name, x in self.inputs.items()}
        far = max(min(_FAR_HOPS, _FAR_FRAMES // hop), 2)
        sizes = (3, time), (2, time + hop), (3, time + hop), (2, time + far * hop)
        recordings = [self._record(*size) for size in sizes]
        if any(
            list(one.calls) != list(base.calls) or len(one.shapes) != len(base.shapes) for one in recordings
        ):
            raise NotStreamable(
                "forward's steps depend on the batch size or length, as with a loop over time"
            )
        self.calls = [_with_sizes([one.calls[key] for one in (base, *recordings)], far) for key in base.calls]
        moved, self.layouts = self._record(2, time, changed), dict[int, Layout]()
        origins = {index: call for call in self.calls for index in call.results}
        for index, shapes in enumerate(zip(*(one.shapes for one in (base, *recordings[:2])), strict=True)):
            shape, wider, longer = shapes
            if not (axes := _changed(shape, longer)):
                continue
            if (
                len(axes) > 1
                or len(batch := _changed(shape, wider)) > 1
                or index not in {*origins, *base.inputs.values()}
            ):
                where = origins[index].where if index in origins else "a tensor that it makes"
                raise NotStreamable(f"forward relates every frame to every other, as attention does: {where}")
            own = [1 if axis in axes else n // (1 + (axis in batch)) for axis, n in enumerate(shape)]
            frames = (longer[axes[0]] - shape[axes[0]]) // (1 + (axes == batch))
            inner = (
                _inner(base.values[index], moved.values[index], batch[0]) if batch and batch != axes else 1
            )
            self.layouts[index] = Layout(tuple(own), axes[0], batch[0] if batch else None, inner, frames, ())
        self._find_lengths()

    def _try(self, time: int) -> Recording | None:
        try:
            return self._record(2, time)
        except NotStreamable:
            return None

    def _lengths_at(self, time: int) -> np.ndarray | None:
        """Each value's frames. A call that this length leaves out changes nothing."""
        if (other := self._try(time)) is None:
            return None
        shapes = {index: other.shapes[other.inputs[name]] for name, index in self.base.inputs.items()}
        for key, call in self.base.calls.items():
            if key in other.calls:
                shapes |= zip(call.results, (other.shapes[i] for i in other.calls[key].results), strict=False)
            elif call.reads and call.reads[0] in shapes:
                shapes |= dict.fromkeys(call.results, shapes[call.reads[0]])
        own = self.layouts.items()
        try:
            return np.array([shapes[index][x.axis] // (1 + (x.axis == x.batch)) for index, x in own])
        except (KeyError, IndexError):
            raise NotStreamable("forward's steps depend on the length") from None

    def _find_lengths(self) -> None:
        """Bisects one hop for the lengths at which any value stops growing evenly."""
        hop, time = self.hop, self.time
        frames = np.array([layout.frames for layout in self.layouts.values()])
        table = np.zeros((hop + 1, len(frames)), np.int64)
        table[0] = np.asarray(self._lengths_at(time))
        table[hop] = table[0] + frames

        def fill(low: int, high: int) -> bool:
            gain, middle = table[high] - table[low], (low + high) // 2
            if (
                middle == low
                or ((gain == 0) | (frames % hop == 0) & (gain == frames // hop * (high - low))).all()
            ):
                table[low:high] = table[low] + np.arange(high - low)[:, None] * (gain // (high - low))
                return True
            if (found := self._lengths_at(time + middle)) is None:
                return False
            table[middle] = found
            return fill(low, middle) and fill(middle, high)

        # Whether forward refuses some lengths. It is then taken to need whole hops.
        self.whole_hops = hop > 1 and (self._try(time + 1) is None or not fill(0, hop))
        if self.whole_hops:
            table[:hop] = table[0]
        hops, rests = np.divmod(np.arange(time, time + hop), hop)
        table = (table[:hop] - hops[:, None] * frames)[np.argsort(rests)]
        for (index, layout), lengths in zip(self.layouts.items(), table.T.tolist(), strict=True):
            self.layouts[index] = replace(layout, lengths=tuple(lengths))


def _changed(shape: tuple[int, ...], other: tuple[int, ...]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b]


def _inner(x: torch.Tensor, moved: torch.Tensor, batch: int) -> int:
    """How many adjacent rows of a batch axis are one stream's. `moved` has the second stream changed."""
    if (rows := x.shape[batch] // 2) <= 1:
        return 1
    x, moved = (y.movedim(batch, 0).flatten(1).to(torch.complex64) for y in (x, moved))
    changed = ((x - moved).norm(dim=1) > 1e-5 * x.norm(dim=1)).nonzero()
    return next((n for n in range(rows, 0, -1) if rows % n == 0 and (changed // n % 2 == 1).all()), rows)


def _with_sizes(calls: list[Call], far: int) -> Call:
    """From one call with 2 and 3 streams, the same with one more hop, and with 2 streams and `far` more."""

    def fit(own: Any, wider: Any, longer: Any, both: Any, distant: Any) -> Any:
        if (
            isinstance(own, Ref)
            or own is wider is longer is distant
            or own == wider == longer == both == distant
        ):
            return own
        if all(type(n) is int for n in (own, wider, longer, both)) and distant == own + far * (longer - own):
            per_stream, per_both = wider - own, both - longer - wider + own
            return Size(own, own - 2 * per_stream, per_stream, longer - own - 2 * per_both, per_both)
        raise NotStreamable(
            f"an argument of {calls[0].where} depends on the batch size or length in a way that a stream "
            f"can't follow: change that, or {FIXED_SHAPES}"
        )

    columns = zip(*(leaves(call.arguments) for call in calls), strict=False)
    return replace(calls[0], arguments=map_leaves(lambda _: fit(*next(columns)), calls[0].arguments))

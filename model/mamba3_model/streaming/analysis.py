"""Finds a module's inputs and outputs, and how it calls its layers, by running a float32 copy of it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import textwrap
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model import Mamba3
from mamba3_model.layers.interception import intercepted
from mamba3_model.layers.quantized import quantized_weights
from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.streaming.carried_state import Use
from mamba3_model.streaming.explicit_state import ExplicitState
from mamba3_model.streaming.precision import InFloat32
from mamba3_model.streaming.signature import Signature, Tensors, TimeAxis, describe
from mamba3_plugins.state import StateSpec
from mamba3_plugins.tensors import Framing, Rate, TensorSpec

DTYPES = {name: dtype for dtype, name in gpu.DTYPES.items()}
WHOLE_SEQUENCE = "pass whole_sequence=True, to carry no state and take each call as a sequence of its own"
FIXED_SHAPES = "pass fixed_shapes=True, to take the example's shapes only, in a batch of any size"
_SHORTEST, _LONGEST = 75, 256  # frames to test on: more than two chunks, and as many as the example has
_Projections = list[tuple[str, Tensor]]  # each layer call's name and `in_proj` output


class NotStreamable(ValueError):
    """Fed in pieces, or beside other streams, the module would not give what it gives on a whole sequence."""


class SizeRefused(NotStreamable):
    """`forward` raised an error at some batch size or length."""


class NotCausal(NotStreamable):
    """A result depends on all the later frames, or on where the sequence ends."""


@contextmanager
def plain_torch() -> Iterator[None]:
    """Suspend the caller's autocast, autograd and default device, which would affect the reference."""
    autocast = torch.autocast("cpu", enabled=False)
    with torch.device("cpu"), autocast, torch.inference_mode(False), torch.no_grad():
        yield


def summary(error: BaseException) -> str:
    """An exception on one line. PyTorch often gives the cause only after its first line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 500).rstrip(".:")


def own_dtype(module: nn.Module) -> str:
    layer = next((layer for layer in module.modules() if isinstance(layer, Mamba3)), None)
    if layer is None:
        raise ValueError(
            f"{type(module).__name__} holds no mamba3_model.Mamba3 layer; "
            "if it has mamba_ssm's, call mamba3_model.convert on it first"
        )
    weights: list[Any] = [*quantized_weights(layer.in_proj).values(), *layer.in_proj.parameters()]
    return gpu.DTYPES.get(weights[0].dtype, "f32")


class ModuleAnalysis:
    """`weights` are the tensors to store, and `module`, the copy, holds exactly their values.

    `inputs`, `outputs`, `draw` and the lengths are the graphs'. `describe` or a `Framer` completes them.
    """

    def __init__(
        self,
        module: nn.Module,
        example_inputs: Any,
        dtype: str | None,
        whole_sequence: bool,
        fixed_shapes: bool = False,
        time_axis: TimeAxis = None,
    ) -> None:
        own = own_dtype(module)
        self.dtype, self.whole_calls = dtype or own, bool(whole_sequence or fixed_shapes)
        self.fixed_shapes = bool(fixed_shapes)
        self.signature = signature = Signature(module, example_inputs, fixed_shapes, time_axis)
        self.module = _private_copy(module)
        self.weights = _store(self.module, self.dtype, _kept_wide(module) if self.dtype == own else set())
        self._shapes = functools.cache(self._output_shapes)
        self.time = min(max(signature.time, _SHORTEST), _LONGEST)
        if not self._shapes(2, self.time):  # a table of positions, say, which only a whole sequence can use
            self.time = max(signature.time, 4)
        self.long_time = max(2 * self.time + 1, 4 * _SHORTEST + 1, signature.time)
        if fixed_shapes:
            self.time = self.long_time = signature.time
        self.inputs = signature.inputs = self._inputs_with_limits()
        if not fixed_shapes:
            self._find_output_axes()
        self.stateful: dict[str, Use] = {}  # the layer calls that carry state, by a unique label
        self.draw, self.min_frames = signature.draw, 1
        self.framing: Framing | None = None
        self.program: Any = None  # the replay that takes the place of forward, if it needs one
        self.carried: tuple[StateSpec, ...] = ()  # the replay's state

    def describe(self) -> None:
        """Complete the analysis of a module that runs as it is written."""
        signature, fixed_shapes = self.signature, self.fixed_shapes
        self.uses = list(self._find_uses())
        outputs = self._observe(signature.draw(2, self.time))[1]
        self.outputs = tuple(self._describe_output(name, x) for name, x in outputs.items())
        if clash := signature.dtypes.keys() & outputs.keys():
            raise ValueError(f"{min(clash)!r} names both an input and an output: rename one")
        # A module that streams must take a single frame, which the comparison of pieces checks.
        self.min_frames = self.time if fixed_shapes else 1
        if self.whole_calls and not fixed_shapes:
            self.min_frames = bisect_left(range(self.time), True, 1, key=self._accepts)
        timed = next(spec.name for spec in self.inputs if spec.per == "token")
        self.run = ExplicitState(self.module, self.uses, timed, self.forward)
        laid_out = signature.laid_out(self.inputs), signature.laid_out(self.outputs)
        self.framing = None if laid_out == (self.inputs, self.outputs) else Framing(*laid_out)

    def _find_output_axes(self) -> None:
        """An output's time axis is the one that follows the length."""
        now, sizes = self._shapes(2, self.time), (2 * self.time, self.time - 1)
        other = next(filter(None, (self._shapes(2, time) for time in sizes)), {})
        found = {
            name: [axis for axis, (a, b) in enumerate(zip(now[name], shape, strict=False)) if a != b]
            for name, shape in other.items()
            if name in now
        }
        self.signature.place_outputs(found, {name: len(shape) for name, shape in now.items()})
        self._shapes.cache_clear()

    def label(self, use: Use) -> Use:
        """Give a layer call that carries state its place in `stateful`."""
        earlier = sum(other.name == use.name for other in self.stateful.values())
        self.stateful[(use.name or "layer") + (f"#{earlier + 1}" if earlier else "")] = use
        return use

    @contextmanager
    def trying(self, inputs: Tensors) -> Iterator[None]:
        """Report the module's own errors as NotStreamable, with the shapes that caused them."""
        try:
            yield
        except NotStreamable:
            raise
        except Exception as error:
            axes = self.signature.axes
            shapes = ", ".join(
                f"{name} {tuple((x.movedim(1, axes[name]) if name in axes else x).shape)}"
                for name, x in inputs.items()
            )
            if self.fixed_shapes:
                problem = f"forward must take any batch size, and on {shapes} it gave {summary(error)}"
                raise NotStreamable(problem) from error
            timed = [spec.name for spec in self.signature.inputs if spec.per == "token"]
            where = f"The second axis of {', '.join(timed)}"
            if axes.keys() & timed:
                where = "Axis " + ", and ".join(f"{axes.get(name, 1)} of {name}" for name in timed)
            raise SizeRefused(
                f"forward must take any batch and length, and on {shapes} it gave {summary(error)}. "
                f"{where} is taken to be time. If it takes one size only, {FIXED_SHAPES}"
            ) from error

    def forward(self, inputs: Tensors) -> Tensors:
        own = {name: inputs[name].clone() for name in self.signature.dtypes}  # forward may write to them
        with InFloat32():
            return self.signature.call(self.module, own)

    def _observe(self, inputs: Tensors, shapes_only: bool = False) -> tuple[_Projections, Tensors]:
        names, projections = {layer: name for name, layer in self.module.named_modules()}, []

        def scan(layer: Mamba3, proj: Tensor, *given: object) -> tuple[Tensor, Any]:
            if layer not in names:
                raise NotStreamable("forward calls a Mamba3 that is not a submodule: use an nn.ModuleList")
            if any(argument is not None for argument in given):
                raise NotStreamable(
                    f"forward gives layer {names[layer]!r} its own state, lengths or sequence boundaries, "
                    "which the runtime supplies: call it with its input alone. In place of a loop over "
                    "`step`, write `y = layer(x)` once, on (batch, time, width); a stream can still be fed "
                    "one frame a call"
                )
            projections.append((names[layer], proj))
            if shapes_only:
                return proj[..., : layer.shape.inner], None
            return scan_chunked(proj, layer.scan_parameters(), layer.shape)[0], None

        with self.trying(inputs), intercepted(scan), InFloat32():
            outputs = self.signature.call(self.module, inputs)
        if not projections:
            raise NotStreamable("forward calls none of the module's Mamba3 layers")
        return projections, outputs

    def _inputs_with_limits(self) -> tuple[TensorSpec, ...]:
        """Note which inputs index an embedding unchanged, so that the runtime can refuse ids outside it."""
        drawn, limits = self.signature.draw(2, self.time), dict[str, int]()
        inputs = {name: x.clone() for name, x in drawn.items()}

        def note(table: Any, args: tuple) -> None:
            for name, x in inputs.items():
                whole = args and (args[0].data_ptr(), args[0].numel()) == (x.data_ptr(), x.numel())
                if whole and x.equal(drawn[name]):
                    limits[name] = min(table.num_embeddings, limits.get(name, table.num_embeddings))

        with ExitStack() as hooks:
            for table in (part for part in self.module.modules() if type(part) is nn.Embedding):
                hooks.enter_context(table.register_forward_pre_hook(note))
            self._observe(inputs)
        return tuple(dataclasses.replace(x, limit=limits.get(x.name)) for x in self.signature.inputs)

    def _find_uses(self) -> Iterator[Use]:
        sizes = (2, self.time), (3, self.time - (not self.fixed_shapes)), (2, self.time)
        inputs, shorter, others = (self.signature.draw(*size) for size in sizes)
        changed = {name: torch.stack([x[0], others[name][1]]) for name, x in inputs.items()}
        calls = [self._observe(given)[0] for given in (inputs, shorter, changed)]
        if len({tuple(name for name, _ in call) for call in calls}) > 1:
            raise NotStreamable("forward must call the same Mamba3 layers, whatever its batch and length")
        for (name, proj), (_, fewer), (_, moved) in zip(*calls, strict=True):
            if self.whole_calls or self.module.get_submodule(name).starts_fresh:
                yield Use(name, None)
                continue
            yield self.label(self._batch_layout(name, proj, fewer, moved))

    def _batch_layout(self, name: str, proj: Tensor, shorter: Tensor, moved: Tensor) -> Use:
        """From a layer's input for 2 streams, for 3 of a frame fewer, and for 2 with the second changed."""
        rows, steps = max(len(proj) // 2, 1), max(proj.shape[1] // self.time, 1)
        found = [tuple(proj.shape[:2]), tuple(shorter.shape[:2])]
        if found != [(2 * rows, steps * self.time), (3 * rows, steps * (self.time - 1))]:
            raise NotStreamable(
                f"layer {name!r} does not run along time, frame by frame: for 2 streams of {self.time} "
                f"frames it gets (batch, time) = {found[0]}. If it runs along another axis, set its "
                f"starts_fresh = True; otherwise {WHOLE_SEQUENCE}"
            )
        changed = ((proj - moved).flatten(1).norm(dim=1) > 1e-5 * proj.flatten(1).norm(dim=1)).nonzero()
        fits = (n for n in range(rows, 0, -1) if rows % n == 0 and (changed // n % 2 == 1).all())
        # Where none fits, streams affect one another, and the comparison of outputs will say so.
        return Use(name, len(self.stateful), rows, next(fits, rows), steps)

    def _output_shapes(self, batch: int, time: int) -> dict[str, tuple[int, ...]]:
        """Empty if the module refuses this size."""
        try:
            outputs = self._observe(self.signature.draw(batch, time), shapes_only=True)[1]
        except NotStreamable:
            return {}
        return {name: tuple(x.shape) for name, x in outputs.items()}

    def _accepts(self, time: int) -> bool:
        return self._shapes(1, time) == {spec.name: spec.batched(1, time) for spec in self.outputs}

    def _describe_output(self, name: str, x: Tensor) -> TensorSpec:
        def fits(spec: TensorSpec, sizes: list[tuple[int, int]]) -> bool:
            return all(self._shapes(*size).get(name) == spec.batched(*size) for size in sizes)

        if self.fixed_shapes:
            spec = describe(name, x, False)
            for batch in (2, 1, 3):
                if not fits(spec, [(batch, self.time)]):
                    shape = tuple(self._observe(self.signature.draw(batch, self.time))[1].get(name, x).shape)
                    raise NotStreamable(
                        f"output {name!r} must be (batch, ...), and for a batch of {batch} it is {shape}"
                        + ": give `squeeze` the axis to drop" * (len(shape) < x.ndim)
                    )
            return spec
        sizes, per_frame = [(2, self.time), (3, self.time - 1)], describe(name, x, per_token=True)
        if fits(per_frame, sizes):
            return per_frame
        # After a stride, neighbouring lengths give the same shape, so a distant one is needed too.
        sizes += [(2, self.long_time)] * bool(self._shapes(2, self.long_time))
        rate = self._rate(name)
        spec = dataclasses.replace(per_frame, per="call", rate=rate) if rate else describe(name, x, False)
        if not fits(spec, sizes):
            raise NotStreamable(
                f"output {name!r} must be (batch, time, ...) or (batch, ...), and for 2 streams of "
                f"{self.time} frames it is {tuple(x.shape)}: move its axes, give a result for each frame, "
                f"or {FIXED_SHAPES}"
            )
        if rate and not self.whole_calls:
            raise NotStreamable(f"output {name!r} has another length than the input: {WHOLE_SEQUENCE}")
        return spec

    def _rate(self, name: str) -> Rate | None:
        """Find the next two lengths at which an output's second axis grows, if it does."""

        def frames(time: int) -> tuple[int, ...]:
            return self._shapes(2, time).get(name, ())[1:2]

        def next_change(time: int) -> int:
            return bisect_left(range(2 * self.long_time), True, time, key=lambda t: frames(t) != frames(time))

        if frames(self.time) == frames(self.long_time):
            return None
        second = next_change(first := next_change(self.time))
        if not () < frames(first) < frames(second):
            return None
        stride, factor = second - first, frames(second)[0] - frames(first)[0]
        offset = -first % stride
        return Rate(stride, offset, factor, frames(first)[0] - (first + offset) // stride * factor)


def _private_copy(module: nn.Module) -> nn.Module:
    for name, part in module.named_modules():
        if isinstance(part, Mamba3) and "_orig_mod" in name.split("."):
            raise ValueError(f"layer {name!r} is wrapped by torch.compile: give the module without that")
    try:
        copied = copy.deepcopy(module)
    except Exception as error:
        raise ValueError(f"the module is checked on a copy, and deepcopy gave {summary(error)}") from error
    for part in copied.modules():  # tensors that were never registered as buffers
        loose = {name: x.cpu() for name, x in vars(part).items() if isinstance(x, Tensor)}
        vars(part).update({name: x.float() if x.is_floating_point() else x for name, x in loose.items()})
    return copied.cpu().float().eval().requires_grad_(False)


def _kept_wide(module: nn.Module) -> set[str]:
    """The weights that are not in the layers' own type, such as a float32 head on a bfloat16 layer."""
    own = DTYPES[own_dtype(module)]
    return {name for name, x in module.named_parameters() if x.dtype != own}


def _store(module: nn.Module, dtype: str, wide: set[str]) -> Tensors:
    """Matrices take `dtype`, and are rounded in the module too. `wide` and all other floats stay float32."""
    layers = (part for part in module.modules() if isinstance(part, nn.Linear | nn.Embedding))
    matrices = {id(dict(layer.named_parameters()).get("weight")) for layer in layers}
    weights, seen = {}, set()
    for name, x in module.state_dict(keep_vars=True).items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel() and id(x) not in seen:
            seen.add(id(x))
            stored = DTYPES[dtype] if id(x) in matrices and name not in wide else x.dtype
            weights[name] = x.detach().to(stored, copy=True).contiguous()
            if (weights[name].isinf() != x.isinf()).any():
                raise ValueError(f"{name} holds a value too large for {dtype}: use bf16 or f32")
            x.data = weights[name].float()
    return weights

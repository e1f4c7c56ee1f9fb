"""Finding out, on a private float32 copy, what a module takes and gives and how it uses its layers."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mamba3_model import LayerState, Mamba3
from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.streaming.carried_state import Use, intercepted, threaded
from mamba3_model.streaming.signature import Signature, Tensors, describe
from mamba3_plugins.scan.shape import STATE_PARTS
from mamba3_plugins.tensors import TensorSpec

Scan = Callable[[Use, Mamba3, Tensor, Any, Any], tuple[Tensor, Any]]  # then a state and lengths, or None
WHOLE_SEQUENCE = "pass whole_sequence=True, to carry no state and take each call as a sequence of its own"
_SHORTEST, _LONGEST = 75, 256  # frames to try it on: more than two chunks, and as many as the example has


class NotStreamable(ValueError):
    """Fed in pieces, or beside other streams, the module would not give what it gives on a whole sequence."""


class _Sighting(NamedTuple):
    projections: list[tuple[str, Tensor]]  # each layer call's name and `in_proj` output
    outputs: Tensors


def reference(use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any) -> tuple[Tensor, LayerState]:
    return scan_chunked(proj, layer.scan_parameters(), layer.shape, state, lengths)


@contextmanager
def plain_torch() -> Iterator[None]:
    """The caller's modes would change the reference's arithmetic, or where it runs."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.inference_mode(False):
        yield


def own_dtype(module: nn.Module) -> str:
    layer = next((layer for layer in module.modules() if isinstance(layer, Mamba3)), None)
    if layer is None:
        raise ValueError(
            f"{type(module).__name__} holds no mamba3_model.Mamba3 layer; "
            "if it has mamba_ssm's, call mamba3_model.convert on it first"
        )
    return gpu.DTYPES.get(next(layer.in_proj.parameters()).dtype, "f32")


class ModuleAnalysis:
    """`weights` are the tensors to store, and `module`, the copy, holds exactly their values."""

    def __init__(
        self, module: nn.Module, example_inputs: Any, dtype: str | None, whole_sequence: bool
    ) -> None:
        own = own_dtype(module)
        self.signature = signature = Signature(module, example_inputs)
        self.module = _private_copy(module)
        self.weights = _store(self.module, dtype or own)
        self._generator = torch.Generator().manual_seed(0)
        self.time = min(max(signature.time, _SHORTEST), _LONGEST)
        try:
            inputs = self._first_inputs()
        except NotStreamable:  # a table of positions, say, which only a whole sequence can use
            self.time = max(signature.time, 4)
            inputs = self._first_inputs()
        first, second = self._watch(inputs), self._watch(self.draw(3, self.time - 1))
        if [name for name, _ in first.projections] != [name for name, _ in second.projections]:
            raise NotStreamable("forward must call the same Mamba3 layers, whatever its batch and length")
        others = self.draw(2, self.time)
        changed = self._watch({name: torch.stack([x[0], others[name][1]]) for name, x in inputs.items()})

        self.uses: list[Use] = []
        self.stateful: dict[str, Use] = {}  # the uses that carry state, by a unique label
        self.state: dict[str, tuple[int, ...]] = {}  # one stream's, as (rows, ...), by graph input name
        seen = Counter[str]()
        for (name, proj), (_, shorter), (_, moved) in zip(
            first.projections, second.projections, changed.projections, strict=True
        ):
            layer: Any = self.module.get_submodule(name)
            if whole_sequence or layer.starts_fresh:
                self.uses.append(Use(name, None))
                continue
            self.uses.append(use := self._folding(name, len(self.stateful), proj, shorter, moved))
            seen[name] += 1
            label = (name or "layer") + (f"#{seen[name]}" if seen[name] > 1 else "")
            self.stateful[label] = use
            self.state |= {f"state.{use.index}.{k}": (use.rows, *v) for k, v in layer.shape.state.items()}
        outputs = tuple(self._output(name, x, second.outputs.get(name)) for name, x in first.outputs.items())
        if clash := inputs.keys() & first.outputs.keys():
            raise ValueError(f"{min(clash)!r} names both an input and an output: rename one")
        self.dtype, self.inputs, self.outputs = dtype or own, signature.inputs, outputs
        self.whole_calls, self.min_frames = bool(whole_sequence), 1

    def draw(self, batch: int, time: int) -> Tensors:
        return self.signature.draw(batch, time, self._generator)

    def run(self, inputs: Tensors, scan: Scan = reference) -> Tensors:
        """The module as its graphs are called: with `lengths` and the state, giving the next state too."""
        after = {}

        def advance(use: Use, layer: Mamba3, proj: Tensor, lengths: Tensor | None) -> Tensor:
            if use.index is None:
                return scan(use, layer, proj, None, None)[0]
            names = [f"state.{use.index}.{part}" for part in STATE_PARTS]
            out, state = scan(use, layer, proj, LayerState(*(inputs[name] for name in names)), lengths)
            after.update({f"next_{name}": part for name, part in zip(names, state, strict=True)})
            return out

        own = {spec.name: inputs[spec.name].clone() for spec in self.inputs}  # forward may write
        time = next(own[spec.name].shape[1] for spec in self.inputs if spec.per == "token")
        with threaded(self.module, self.uses, inputs["lengths"], time, advance):
            outputs = self.signature.call(self.module, own)
        return outputs | after

    @contextmanager
    def trying(self, inputs: Tensors) -> Iterator[None]:
        """Puts the module's own errors in context."""
        try:
            with torch.no_grad():
                yield
        except NotStreamable:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in inputs.items())
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            timed = ", ".join(spec.name for spec in self.signature.inputs if spec.per == "token")
            raise NotStreamable(
                f"forward must take any batch and length, and on {shapes} it gave {type(error).__name__}: "
                f"{reason}. The second axis of {timed} is taken to be time"
            ) from error

    def _first_inputs(self) -> Tensors:
        """Also notes which inputs index an embedding, so that the runtime can refuse ids outside it."""
        inputs, limits = self.draw(2, self.time), dict[str, int]()
        lent = {name: x.clone() for name, x in inputs.items()}

        def note(table: Any, args: tuple) -> None:
            for name, x in lent.items():
                whole = args and (args[0].data_ptr(), args[0].numel()) == (x.data_ptr(), x.numel())
                if whole and not x._version:
                    limits[name] = min(table.num_embeddings, limits.get(name, table.num_embeddings))

        hooks = [m.register_forward_pre_hook(note) for m in self.module.modules() if type(m) is nn.Embedding]
        try:
            self._watch(lent, lend=True)
        finally:
            for hook in hooks:
                hook.remove()
        specs = self.signature.inputs
        self.signature.inputs = tuple(dataclasses.replace(x, limit=limits.get(x.name)) for x in specs)
        return self.draw(2, self.time)

    def _watch(self, inputs: Tensors, lend: bool = False) -> _Sighting:
        names, projections = {layer: name for name, layer in self.module.named_modules()}, []

        def note(layer: Mamba3, proj: Tensor, *given: object) -> tuple[Tensor, None]:
            if layer not in names:
                raise NotStreamable("forward calls a Mamba3 that is not a submodule: use an nn.ModuleList")
            if any(argument is not None for argument in given):
                raise NotStreamable(
                    f"forward gives layer {names[layer]!r} its own state, lengths or sequence boundaries, "
                    "which the runtime supplies: call it with its input alone"
                )
            projections.append((names[layer], proj))
            return scan_chunked(proj, layer.scan_parameters(), layer.shape)[0], None

        with self.trying(inputs), intercepted(note):
            outputs = self.signature.call(
                self.module, {k: x if lend else x.clone() for k, x in inputs.items()}
            )
        if not projections:
            raise NotStreamable("forward calls none of the module's Mamba3 layers")
        return _Sighting(projections, outputs)

    def _folding(self, name: str, index: int, proj: Tensor, shorter: Tensor, moved: Tensor) -> Use:
        """`proj` is of two streams, `shorter` of three and a frame fewer, `moved` of another second one."""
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
        return Use(name, index, rows, next(fits, rows), steps)

    def _output(self, name: str, x: Tensor, shorter: Tensor | None) -> TensorSpec:
        shapes = [tuple(x.shape), () if shorter is None else tuple(shorter.shape)]
        per_token = shapes == [(2, self.time, *x.shape[2:]), (3, self.time - 1, *x.shape[2:])]
        if not per_token and shapes != [(2, *x.shape[1:]), (3, *x.shape[1:])]:
            raise NotStreamable(
                f"output {name!r} must be (batch, time, ...) or (batch, ...), and for 2 streams of "
                f"{self.time} frames it is {shapes[0]}: move its axes, or give a result for each frame"
            )
        return describe(name, x, per_token)


def _private_copy(module: nn.Module) -> nn.Module:
    for name, part in module.named_modules():
        if isinstance(part, Mamba3) and "_orig_mod" in name.split("."):
            raise ValueError(f"layer {name!r} is wrapped by torch.compile: give the module without that")
    try:
        copied = copy.deepcopy(module)
    except Exception as error:
        raise ValueError(
            f"the module is checked on a copy, and copy.deepcopy fails on it: {error}"
        ) from error
    for part in copied.modules():  # tensors that were never registered as buffers
        loose = {name: x.cpu() for name, x in vars(part).items() if isinstance(x, Tensor)}
        vars(part).update({name: x.float() if x.is_floating_point() else x for name, x in loose.items()})
    return copied.cpu().float().eval().requires_grad_(False)


def _store(module: nn.Module, dtype: str) -> Tensors:
    """Matrices take `dtype`, and are rounded in the module too. All other floats stay float32."""
    narrow = next(own for own, name in gpu.DTYPES.items() if name == dtype)
    kinds = nn.Linear | nn.Embedding
    matrices = {id(part._parameters.get("weight")) for part in module.modules() if isinstance(part, kinds)}
    weights, seen = {}, set()
    for name, x in module.state_dict(keep_vars=True).items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel() and id(x) not in seen:
            seen.add(id(x))
            weights[name] = x.detach().to(narrow if id(x) in matrices else x.dtype, copy=True).contiguous()
            if (weights[name].isinf() != x.isinf()).any():
                raise ValueError(f"{name} holds a value too large for {dtype}: use bf16 or f32")
            x.data = weights[name].float()
    return weights

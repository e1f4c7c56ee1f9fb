"""Unmerged LoRA adapters on ONNX Runtime: a copy of the graph that takes their factors as inputs.

Each linear layer gains `where(mask, x @ down.T, 0) @ up`. The factors of a batch's adapters are joined along
the rank, and a row's mask picks its own. So loading an adapter changes no session.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mamba3_files.adapters import Base, Factors, sample_places
from mamba3_plugins.native.cpu.proto import (
    BOOL,
    FLOAT,
    FLOAT16,
    INT64,
    LINEAR,
    N_BITS,
    Adder,
    Index,
    numbers,
    parse_model,
)
from mamba3_plugins.quantized import CODES, SCALES, TAIL, Packing
from mamba3_runtime.bundle.folder import view_tensors, widen
from mamba3_runtime.bundle.manifest import LANGUAGE_MODEL, Manifest

_PARTS = {"down": FLOAT, "up": FLOAT, "mask": BOOL, "shape": INT64}  # each layer's inputs
_PLAIN = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}  # Gemm's defaults
_ZERO = "adapter/zero"
EMBEDDING, _HEAD = "backbone.embedding.weight", "lm_head.weight"
_Joined = dict[str, tuple[Factors, tuple[int, ...]]]  # by layer, the factors and each adapter's rank


def describe(manifest: Manifest, weights: Any) -> Base:
    """A model, from the content of its weights file. Any matrix may be a linear layer's."""
    tensors, packings, tied = view_tensors(weights), manifest.packings, set()
    shapes = {name: x.shape for name, x in tensors.items() if x.ndim == 2}
    shapes |= {name: (packing.rows, packing.columns) for name, packing in packings.items()}
    if manifest.kind == LANGUAGE_MODEL and _HEAD not in shapes:
        shapes[_HEAD], tied = shapes[EMBEDDING], {_HEAD, EMBEDDING}
    linears = {name.removesuffix(".weight"): x for name, x in shapes.items() if name.endswith(".weight")}

    def sample(name: str) -> list[float]:
        name = EMBEDDING if name in tied else name
        if packing := packings.get(name):
            parts = {part: tensors[f"{name}.{part}"] for part in packing.shapes}
            return [_weight_at(place, packing, parts) for place in sample_places(math.prod(shapes[name]))]
        x = tensors.get(name, np.zeros(0)).reshape(-1)
        return widen(x[sample_places(x.size)]).tolist()

    forms = {layer.shape.a_activation for layer in manifest.layers if layer.shape}
    mode = manifest.quantization.mode if manifest.quantization else ""
    return Base(linears, tied, "+".join(sorted(forms)), sample, mode, packings)


def _weight_at(place: int, packing: Packing, parts: Mapping[str, np.ndarray]) -> float:
    row, column = divmod(place, packing.columns)
    if row >= len(parts[CODES]):
        return widen(parts[TAIL][row - len(parts[CODES]), column, None]).item()
    block, index = divmod(column, packing.block)
    byte, shift = divmod(index * packing.bits, 8)
    code = (int(parts[CODES][row, block, byte]) >> shift) % (1 << packing.bits)
    return (code - packing.zero) * widen(parts[SCALES][row, block, None]).item()


class AdaptedSession:
    def __init__(self, graph: bytes, base: Base, open_session: Callable[[bytes], Any]) -> None:
        graph, names = _with_adapters(graph, base.linears)
        self._sizes, self.session = {name: base.linears[name] for name in names}, open_session(graph)
        self._adapters: dict[int, Mapping[str, Factors]] = {}
        self._joined: dict[bool, tuple[list[int], _Joined]] = {}  # the last for decoding, and for prompts

    def add(self, index: int, layers: Mapping[str, Factors]) -> None:
        if others := layers.keys() - self._sizes.keys():
            raise ValueError(
                f"the graph does not use {min(others)}.weight in exactly one linear layer, so it can't be "
                "adapted unmerged: merge the adapter into a new bundle, and `reload` that"
            )
        self._adapters[index] = layers

    def remove(self, index: int) -> None:
        del self._adapters[index]
        self._joined.clear()

    def feeds(self, adapters: list[int], decoding: bool = False) -> dict[str, np.ndarray]:
        """The added inputs for a batch whose rows have these adapters, or all the one. 0 is none."""
        present = sorted(set(adapters) - {0})
        if self._joined.get(decoding, ([],))[0] != present:
            self._joined[decoding] = present, {name: self._join(name, present) for name in self._sizes}
        feeds: dict[str, np.ndarray] = {_ZERO: np.zeros((), np.float32)}
        masks = {}
        for name, ((down, up), ranks) in self._joined[decoding][1].items():
            if ranks not in masks:
                owners = np.repeat(present, ranks) if any(ranks) else np.array([-1])
                masks[ranks] = np.array(adapters)[:, None, None] == owners
            values = down, up, masks[ranks], np.array([len(adapters), -1, down.shape[1]], np.int64)
            feeds.update(zip((f"{name}/{part}" for part in _PARTS), values, strict=True))
        return feeds

    def _join(self, name: str, present: list[int]) -> tuple[Factors, tuple[int, ...]]:
        each = [self._adapters[index].get(name) for index in present]
        outputs, inputs = self._sizes[name]
        found = [x for x in each if x] or [
            Factors(*(np.zeros((1, n), np.float32) for n in (inputs, outputs)))
        ]
        joined = found[0] if len(found) == 1 else Factors(*map(np.concatenate, zip(*found, strict=True)))
        return joined, tuple(len(x.down) if x else 0 for x in each)


def _with_adapters(data: bytes, layers: Mapping[str, Any]) -> tuple[bytes, list[str]]:
    """The graph, and the layers that it can adapt: those whose weight is read by one product alone."""
    model = parse_model(data)
    graph, index, names = model.graph, Index(model.graph), []
    graph.input.add(name=_ZERO).type.tensor_type.elem_type = FLOAT
    joins = {node.input[0]: node for node in graph.node if node.op_type == "Concat"}
    for node in [node for node in graph.node if node.op_type in ("Gemm", LINEAR, N_BITS)]:
        cast = index.made_by(read := node.input[1], "Cast")
        weight = cast.input[0] if cast else read
        is_linear = node.op_type != "Gemm" or _PLAIN | numbers(node) == _PLAIN | {"transB": 1}
        name = weight.removesuffix(f".{CODES}").removesuffix(".weight")
        if is_linear and name in layers and index.uses[weight] == index.uses[read] == 1:
            names.append(name)
            in_f16 = node.op_type == "Gemm" and not cast and index.constants[weight].data_type == FLOAT16
            has_tail = node.op_type == N_BITS and numbers(node)["N"] < layers[name][0]
            _adapt(graph, node.input[0], joins[node.output[0]] if has_tail else node, name, in_f16)
    return model.SerializeToString(), names


def _adapt(graph: Any, x: str, linear: Any, name: str, in_f16: bool) -> None:
    """`linear` is the node that gives the layer's whole product with `x`."""
    add = Adder(graph, name)
    down, up, mask, shape = inputs = [f"{name}/{part}" for part in _PARTS]
    for value, kind in zip(inputs, _PARTS.values(), strict=True):
        graph.input.add(name=value).type.tensor_type.elem_type = kind
    result, linear.output[0] = linear.output[0], (plain := f"{name}/plain")
    x = add("Reshape", add("Cast", x, to=FLOAT) if in_f16 else x, shape)  # (rows, time, inputs)
    low = add("Where", mask, add("MatMul", x, add("Transpose", down)), _ZERO)
    delta = add("Reshape", add("MatMul", low, up), add("Shape", plain))
    delta = add("Cast", delta, to=FLOAT16) if in_f16 else delta
    add("Add", plain, delta, output=result)

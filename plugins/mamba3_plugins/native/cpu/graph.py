"""From a bundle's plugin graph, of any dtype, to the graph that our CPU operators run.

All arithmetic becomes float32, and each linear layer becomes one Mamba3Linear node that reads its weight as
it is stored, in floats or quantised.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from mamba3_plugins.native.cpu.proto import (
    BFLOAT16,
    EXTERNAL,
    FLOAT,
    FLOAT16,
    INT_ATTRIBUTE,
    LINEAR,
    UINT8,
    Index,
    LinearInputs,
    attributes,
    bodies,
    linear_inputs,
    numbers,
    parse_model,
    remove_unused,
    set_numbers,
)
from mamba3_plugins.quantized import CODES, TAIL
from mamba3_plugins.tensorrt.fields import FIELD, NAME, NAMESPACE, Layer

_NARROW = (FLOAT16, BFLOAT16)
_UINT4 = 21


def for_cpu(plugin_graph: bytes, metadata: Mapping[str, str] | None = None) -> bytes:
    """The same inputs and outputs, and the same references into the weights file."""
    model = parse_model(plugin_graph)
    _Rewriter(model.graph, {}).run()
    remove_unused(model.graph)
    for key, value in (metadata or {}).items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


def stored_matrices(graph: bytes) -> list[str]:
    """The names of the matrices that a graph reads from the weights file, and of their codes."""
    stored = [x for x in parse_model(graph).graph.initializer if x.data_location == EXTERNAL]
    return [x.name for x in stored if len(x.dims) == 2 or x.data_type == UINT8]


class _Rewriter(Index):
    """One pass, in the nodes' order. A node that is bypassed stays until `remove_unused`."""

    def __init__(self, graph: Any, outer_constants: dict[str, Any]) -> None:
        super().__init__(graph)
        self.constants = outer_constants | self.constants
        self.same: dict[str, str] = {}  # the outputs of casts that no longer change anything

    def run(self) -> None:
        del self.graph.value_info[:]  # it holds the 16-bit types
        rules = {
            NAME: self.scan,
            "Gemm": self.gemm,
            "Cast": self.cast,
            "Concat": self.concat,
            "Add": self.add,
            "Reshape": self.reshape,
        }
        for node in list(self.graph.node):
            node.input[:] = [self.same.get(name, name) for name in node.input]
            for body in bodies(node):
                _Rewriter(body, self.constants).run()
            if rule := rules.get(node.op_type):
                rule(node)

    def scan(self, node: Any) -> None:
        self.widen_input(node)
        field = attributes(node)[FIELD]
        field.s = dataclasses.replace(Layer.decode(field.s), dtype="f32").encode().encode()

    def gemm(self, node: Any) -> None:
        x, name, *bias = filter(None, node.input)
        if dequantize := self.made_by(name, "DequantizeLinear"):
            return self.quantized_gemm(node, dequantize)
        if (weight := self.constants.get(name)) is None or weight.data_type not in (FLOAT, *_NARROW):
            return
        if weight.data_type in _NARROW:
            x = self.widen_input(node)
        given = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1} | numbers(node)
        is_linear = given == {"transA": 0, "transB": 1, "alpha": 1, "beta": 1}
        if is_linear and all(self.is_bias(one, weight.dims[0]) for one in bias):
            _make_linear(node, LinearInputs(x, name, *bias))
        elif weight.data_type in _NARROW:
            node.input[1] = f"{node.output[0]}/weight"
            cast = self.graph.node.add(op_type="Cast", input=[name], output=[node.input[1]])
            cast.attribute.add(name="to", type=INT_ATTRIBUTE, i=FLOAT)  # ONNX Runtime sorts the nodes

    def quantized_gemm(self, node: Any, dequantize: Any) -> None:
        """Export views the codes as a matrix of whole blocks, and pads x to fit. This undoes both."""
        codes, scales = (self.constants.get(name) for name in dequantize.input[:2])
        if not (codes and scales and codes.name.endswith(f".{CODES}")):
            return  # the module's own
        block = int(numbers(dequantize)["block_size"])
        if len(codes.dims) == 2:  # a layer that is called twice comes here twice
            codes.dims[:] = [*scales.dims, block // 2 if codes.data_type == _UINT4 else block]
            codes.data_type = UINT8
        scope = dequantize.output[0].rpartition("/")[0]  # which a Pad of the module's own is not in
        if (pad := self.made_by(node.input[0], "Pad")) and pad.output[0].startswith(f"{scope}/"):
            node.input[0] = pad.input[0]
        inputs = LinearInputs(self.widen_input(node), codes.name, scales=scales.name)
        _make_linear(node, inputs, bits=8 * codes.dims[2] // block)

    def concat(self, node: Any) -> None:
        """Export multiplies a quantised weight's tail by itself, and joins the two products."""
        products = [self.made_by(name, LINEAR) for name in node.input]
        if len(products) == 2 and all(products) and numbers(node) == {"axis": 1}:
            main, last = map(linear_inputs, products)
            if last.weight == main.weight.removesuffix(CODES) + TAIL:
                _make_linear(node, main._replace(tail=last.weight), **numbers(products[0]))

    def cast(self, node: Any) -> None:
        if numbers(node)["to"] == FLOAT and (
            self.made_by(node.input[0], LINEAR) or self.made_by(node.input[0], NAME)
        ):
            self.same[node.output[0]] = node.input[0]
            self.uses[node.input[0]] += self.uses[node.output[0]] - 1

    def add(self, node: Any) -> None:
        """In 16 bits or fewer, export adds a layer's bias after its product."""
        product, bias = node.input
        linear = self.made_by(product, LINEAR)
        if (
            linear
            and not linear_inputs(linear).bias
            and self.uses[product] == 1
            and self.is_bias(bias, self.outputs(linear))
        ):
            _make_linear(node, linear_inputs(linear)._replace(bias=bias), **numbers(linear))

    def reshape(self, node: Any) -> None:
        """Export flattens x for Gemm, and reshapes the product to Concat(Shape(x)[:-1], [out])."""
        linear, sizes = self.made_by(node.input[0], LINEAR), self.made_by(node.input[1], "Concat")
        if not linear or not sizes or len(sizes.input) != 2 or self.uses[node.input[0]] != 1:
            return
        flat, leading = self.made_by(linear.input[0], "Reshape"), self.made_by(sizes.input[0], "Shape")
        last, columns = self.constants.get(sizes.input[1]), self.outputs(linear)
        if (
            flat
            and leading
            and last
            and leading.input[0] == flat.input[0]
            and {"start": 0} | numbers(leading) == {"start": 0, "end": -1}
            and last.raw_data == columns.to_bytes(8, "little")
        ):
            _make_linear(node, linear_inputs(linear)._replace(x=flat.input[0]), **numbers(linear))

    def widen_input(self, node: Any) -> str:
        """Bypass the cast to 16 bits before a node's first input. Without one, the input is wide by now."""
        cast = self.made_by(node.input[0], "Cast")
        if cast and numbers(cast)["to"] in _NARROW:
            node.input[0] = cast.input[0]
        return node.input[0]

    def is_bias(self, name: str, outputs: int) -> bool:
        bias = self.constants.get(name)
        return bias is not None and bias.data_type == FLOAT and list(bias.dims) == [outputs]


def _make_linear(node: Any, inputs: LinearInputs, **given: float) -> None:
    node.domain, node.op_type, node.input[:] = NAMESPACE, LINEAR, inputs
    del node.attribute[:]
    set_numbers(node, **given)

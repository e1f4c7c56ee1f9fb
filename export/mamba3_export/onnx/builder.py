"""A small way to write ONNX nodes as expressions: `g.Mul(x, 2.0)`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Value = ir.Value


class Builder:
    """Collects nodes and the constants they read. Python floats become float32, and integers int64."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix  # of every name; ONNX wants names unique across nested graphs too
        self.nodes: list[ir.Node] = []
        self.constants: dict[tuple[Any, ...], Value] = {}
        self._count = itertools.count()

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return functools.partial(self.node, op)

    def node(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add one node, and return its output, or a tuple of them if there are several."""
        name = f"{self.prefix}/{op}_{next(self._count)}"
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        results = [Value(name=f"{name}:{i}") for i in range(outputs)]
        self.nodes.append(ir.node(op, values, attributes, outputs=results, name=name))
        return results[0] if outputs == 1 else tuple(results)

    def constant(self, data: Any) -> Value:
        array = np.asarray(data)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            name = f"{self.prefix}/constant_{next(self._count)}"
            self.constants[key] = ir.val(name, const_value=ir.tensor(array, name=name))
        return self.constants[key]

    def dims(self, *sizes: int | Value) -> Value:
        """A shape tensor from integers and one-element tensors."""
        return self.Concat(*(x if isinstance(x, Value) else [x] for x in sizes), axis=0)

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Graph:
        constants = list(self.constants.values())
        return ir.Graph(inputs, outputs, nodes=self.nodes, initializers=constants, name=self.prefix)

    def insert_before(self, node: ir.Node) -> None:
        """Move what has been built into the graph that holds `node`."""
        graph = node.graph
        assert graph is not None
        graph.insert_before(node, self.nodes)
        for value in self.constants.values():
            graph.register_initializer(value)

    def replace(self, node: ir.Node, outputs: Sequence[Value]) -> None:
        """Put what has been built in the place of `node`. The outputs take over the old names and types."""
        graph = node.graph
        assert graph is not None
        self.insert_before(node)
        for old, new in zip(node.outputs, outputs, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node, safe=True)

"""Rewrites the `Scan` over a layer's chunks for runtimes that take no loop, or none that captures values."""

from __future__ import annotations

import onnx_ir as ir

from mamba3_export.onnx.builder import Builder, Value


def scans(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.op_type == "Scan"]


def iterations(scan: ir.Node) -> int | None:
    """How often the body runs, if the shapes say so."""
    last = scan.inputs[-1]
    return count if last and last.shape and isinstance(count := last.shape[0], int) else None


def body_of(scan: ir.Node) -> ir.Graph:
    return scan.attributes["body"].as_graph()


def declare_types(scan: ir.Node) -> None:
    """Inference would otherwise stop at the loop."""
    for value, inner in zip(scan.outputs, body_of(scan).outputs, strict=True):
        value.type = inner.type


def unroll(scan: ir.Node, count: int) -> None:
    """Replace the loop with `count` copies of its body."""
    g, body = Builder(f"{scan.name}/unrolled"), body_of(scan)
    carried = len(scan.inputs) - scan.attributes["num_scan_inputs"].as_int()
    state, pieces = list(scan.inputs[:carried]), []
    for name in list(body.initializers):
        assert scan.graph is not None
        scan.graph.register_initializer(body.initializers.pop(name))
    for index in range(count):
        given = [*state, *(g.Gather(x, index, axis=0) for x in scan.inputs[carried:])]
        copies = dict(zip(body.inputs, given, strict=True))
        for node in body:
            inputs = (x and copies.get(x, x) for x in node.inputs)
            made = g.node(node.op_type, *inputs, outputs=len(node.outputs), **node.attributes)
            copies.update(zip(node.outputs, made if isinstance(made, tuple) else [made], strict=True))
        results = [copies.get(x, x) for x in body.outputs]
        state = results[:carried]
        pieces.append([g.Unsqueeze(x, [0]) for x in results[carried:]])
    joined = [g.Concat(*own, axis=0) for own in zip(*pieces, strict=True)]
    g.replace(scan, [*map(g.Identity, state), *joined])


def pass_captured_values(scan: ir.Node) -> None:
    """Give the body what it reads from the outer graph as further state, which it hands on unchanged."""
    g, body = Builder(f"{scan.name}/closed"), body_of(scan)
    reads = (x for node in body for x in node.inputs if x is not None and x.graph is not body)
    captured, inner, handed_on = list(dict.fromkeys(reads)), list[Value](), Builder(f"{g.prefix}/body")
    for index, outer in enumerate(captured):
        inner.append(ir.val(f"{g.prefix}/captured_{index}", type=outer.type))
        for node, position in list(outer.uses()):
            if node.graph is body:
                node.replace_input_with(position, inner[-1])
        body.inputs.insert(index, inner[-1])
        body.outputs.insert(index, handed_on.Identity(inner[-1]))
        body.outputs[index].type = outer.type
    body.extend(handed_on.nodes)
    results = g.Scan(*captured, *scan.inputs, outputs=len(body.outputs), **scan.attributes)
    g.replace(scan, results[len(captured) :])

"""The `code` field of an engine's node: its compiled kernels, and a program that says how to launch them.

The program is `node.plan`, traced for every batch and length, so the native library repeats none of its
choices. native/tensorrt/program.cpp reads it. Every number is a little-endian int64, and a list or a
string of bytes starts with its length:

    MAGIC, FORMAT_VERSION, the CRC-32 of the `layer` field's text followed by the rest of this field
    the GPU's compute capability
    ports:       name, type, axes: (kind, size)
    how many of the ports are inputs
    kernels:     entry point, machine code, threads, shared bytes, how many arguments
    expressions: operation, left, right
    cases:       conditions: (expression, outcome), launches: (kernel, blocks, overlap, *arguments), workspace

Blocks, arguments and the workspace's size are indexes of expressions. The variables are the batch, the
length, the workspace's address, and then each port's.
"""

from __future__ import annotations

import struct
import zlib
from typing import Any

from mamba3_plugins.cuda.launch import Device, Kernel
from mamba3_plugins.scan import forward
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.tensorrt import node
from mamba3_plugins.tensorrt.fields import Layer
from mamba3_plugins.tensorrt.symbolic import Trace

MAGIC, FORMAT_VERSION = int.from_bytes(b"M3CODE", "little"), 1
TYPES = ("f32", "f16", "bf16", "int32", "int64")


def encode(layer: Layer, route: Route, device: Device) -> bytes:
    trace, target, (inputs, outputs) = Trace(), device.target, node.ports(layer)
    variables: list[Any] = [trace.variable(number) for number in range(3 + len(inputs + outputs))]
    batch, time, workspace, *addresses = variables
    kernels: dict[Kernel, int] = {}

    def case() -> tuple[Any, ...]:
        plan, launches = node.plan(layer, route, target, batch, time), []
        for launch, values in plan.bind(workspace, node.arguments(layer, batch, addresses)):
            if "d" in launch.kernel.fields[1].format:
                raise TypeError(f"{launch.kernel.name} takes a double, and a program has only whole numbers")
            kernel, overlap = kernels.setdefault(launch.kernel, len(kernels)), launch.overlaps_on(target)
            launches.append((kernel, trace.index(launch.blocks), overlap, *map(trace.index, values)))
        return launches, trace.index(forward.workspace_bound(route, target, batch * time))

    cases = [([*conditions.items()], result) for conditions, result in trace.cases(case)]
    ports = [(x.name.encode(), TYPES.index(x.dtype), [*map(_axis, x.axes)]) for x in inputs + outputs]
    compiled = [
        (x.entry.encode(), device.machine_code(x), x.threads, x.shared_bytes, len(x.fields[0]))
        for x in kernels
    ]
    return seal(layer, _pack((target.arch, ports, len(inputs), compiled, [*trace.expressions], cases)))


def seal(layer: Layer, body: bytes) -> bytes:
    return _pack((MAGIC, FORMAT_VERSION, zlib.crc32(layer.encode().encode() + body))) + body


def _axis(axis: int | str | node.AtLeast) -> tuple[int, int]:
    if isinstance(axis, str):
        return 1 + (node.BATCH, node.TIME).index(axis), 0
    return (0, axis) if isinstance(axis, int) else (3, axis.size)


def _pack(value: Any) -> bytes:
    """A tuple is a record, whose length the reader knows."""
    if isinstance(value, int):
        return struct.pack("<q", value)
    items = value if isinstance(value, bytes) else b"".join(map(_pack, value))
    return items if isinstance(value, tuple) else _pack(len(value)) + items

"""What the node takes, gives and launches. The Python plugin and the native library both follow this file.

Both forms take `in_proj`'s output and the layer's small parameters, and give the gated result. In the pooled
form the state stays in a pool, which is updated in place, out of TensorRT's sight. In the other form it is
four more inputs and four more outputs.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mamba3_plugins.cuda.launch import Kernel, Launch, Plan, Target, ceil_div, dtype_constant
from mamba3_plugins.scan import forward
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.tensorrt.fields import NAME, POOL_WORDS, Layer

BATCH, TIME = "batch", "time"
COPY_STATE = Kernel.of("pools/copy_state", 256, DTYPE=dtype_constant("f32"))
_COPY_FLOATS = 2048  # for each block


@dataclass(frozen=True)
class AtLeast:
    size: int


class Port(NamedTuple):
    name: str
    dtype: str
    axes: tuple[int | str | AtLeast, ...]


@functools.cache
def ports(layer: Layer) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs, and the outputs."""
    shape = layer.shape
    proj = Port("proj", layer.dtype, (BATCH, TIME, shape.width))
    params = Port("params", "f32", (sum(map(math.prod, shape.parameters.values())),))
    lengths, out = Port("lengths", "int32", (BATCH,)), Port("out", layer.dtype, (BATCH, TIME, shape.inner))
    if layer.pool is not None:
        pools = Port("pools", "int64", (AtLeast(layer.pool + 1), POOL_WORDS))
        return (proj, params, Port("slots", "int32", (BATCH,)), lengths, pools), (out,)
    state = [Port(part, "f32", (BATCH, *size)) for part, size in shape.state.items()]
    return (proj, params, lengths, *state), (out, *(x._replace(name=f"next_{x.name}") for x in state))


def check_shapes(layer: Layer, shapes: Sequence[tuple[int, ...]]) -> None:
    """The kernels trust their inputs' sizes, and a graph may have been edited."""
    free = dict(zip((BATCH, TIME), shapes[0], strict=False))
    wanted = [
        tuple(max((x.size, *given[:1])) if isinstance(x, AtLeast) else free.get(str(x), x) for x in port.axes)
        for port, given in zip(ports(layer)[0], shapes, strict=True)
    ]
    if wanted != list(shapes):
        raise ValueError(f"{NAME} needs inputs of shapes {wanted}, not {shapes}")


def plan(layer: Layer, route: Route, target: Target, batch: int, time: int) -> Plan:
    """The node's launches. `batch` and `time` may be the symbols of a trace, which a cache can't hold."""
    if time == 0:  # which no profile allows
        raise ValueError(f"{NAME} needs at least one token")
    planner = forward.plan if isinstance(batch, int) else inspect.unwrap(forward.plan)
    scan = planner(route, target, batch, time, rings=layer.pool is not None)
    if layer.pool is not None or batch == 0:
        return scan
    sizes = {f"{part}_floats": batch * math.prod(size) for part, size in layer.shape.state.items()}
    blocks = ceil_div(sum(sizes.values()), _COPY_FLOATS)
    return Plan((Launch(COPY_STATE, blocks, sizes | {"blocks": blocks}), *scan.launches), scan.scratch)


def arguments(layer: Layer, batch: int, addresses: Sequence[int]) -> Mapping[str, int]:
    """The kernels' arguments, from the addresses of the inputs and then the outputs."""
    inputs, outputs = ports(layer)
    given = {port.name: address for port, address in zip(inputs + outputs, addresses, strict=True)}
    if layer.pool is not None:
        given["table"] = given.pop("pools") + 8 * POOL_WORDS * layer.pool
        return given
    for part in layer.shape.state:  # the outputs are the pool
        given[f"first_{part}"], given[part] = given[part], given.pop(f"next_{part}")
    return given | {"capacity": batch}

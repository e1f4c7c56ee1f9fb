"""The first-use check: a tuned route against the general one, on a device that we have not tested."""

from __future__ import annotations

import math

import numpy as np

from mamba3_plugins.cuda import cache, trial
from mamba3_plugins.cuda.launch import Device, Kernel, Plan, Target, ceil_div
from mamba3_plugins.scan import backward, forward
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.scan.shape import STATE_PARTS, LayerShape, Mamba2Shape

QUALIFIED = frozenset({"NVIDIA H200, NVRTC 13.0"})  # where the whole GPU test suite has passed
# Relative L2 error, by the parts of an operand. Rounding gives about a quarter of it or less, and a wrong
# kernel over ten times it.
BOUNDS = {1: 2e-2, 2: 1e-3, 3: 1e-4}


def fault(device: Device, route: Route, training: bool = False) -> str:
    """What is wrong with the route's forward or backward pass here, or "". The verdict is kept on disk."""
    if device.identity in QUALIFIED:
        return ""
    kernels = _kernels(route, training)
    key = ("verdict", device.identity, [(kernel.source, kernel.files) for kernel in kernels])
    try:
        device.load(*kernels)
    except RuntimeError as error:  # not a verdict: the cause, such as a lack of memory, may pass
        return str(error)
    return cache.cached(key, lambda: _compare(device, route, training).encode()).decode()


def _kernels(route: Route, training: bool) -> list[Kernel]:
    return [*backward.kernels(route).values()] if training else forward.kernels(route)


def _compare(device: Device, route: Route, training: bool) -> str:
    assert route.tiling is not None
    shape, dtype, general = route.shape, route.dtype, Route("general", route.shape, route.dtype)
    device.load(*_kernels(general, training), *_kernels(route, training))
    time = 2 * forward.MIN_SEGMENT_CHUNKS * route.tiling.chunk_tokens + 3
    # The gradient of a tiny layer's state has so few elements that two rows would not average its rounding.
    rows = 2 * min(8, ceil_div(32, shape.heads * min(shape.head_dim, shape.state_size)))
    arrays = _inputs(shape, rows, time, training)
    dtypes = {name: dtype if name.endswith(("proj", "out")) else "f32" for name in arrays}
    inputs = {name: trial.encode(array, dtypes[name]) for name, array in arrays.items()}
    inputs["lengths"] = np.array([time, 21] * (rows // 2), np.int32).tobytes()
    outputs = (
        ["d_proj", "d_params", *(f"d_first_{part}" for part in STATE_PARTS)]
        if training
        else ["out", *STATE_PARTS]
    )

    def results(plan: Plan) -> dict[str, np.ndarray]:
        values = {
            name: trial.decode(data, dtypes[name])
            for name, data in trial.run(device, plan, inputs, outputs, capacity=rows).items()
        }
        return {name: np.exp(1j * value) if name == "angle" else value for name, value in values.items()}

    planner = backward.plan if training else forward.plan
    wanted = results(planner(general, device.target, rows, time))
    for multiprocessors in (1, 4 * rows * shape.heads):  # whole rows, and then segments
        plan = planner(route, Target(device.target.arch, multiprocessors), rows, time)
        for name, got in results(plan).items():
            error = float(np.linalg.norm(got - wanted[name]) / (np.linalg.norm(wanted[name]) + 1e-30))
            if math.isnan(error) or error > BOUNDS[route.tiling.parts]:
                return f"{name} is off by {error:.2g}"
    return ""


def _inputs(shape: LayerShape, rows: int, time: int, training: bool) -> dict[str, np.ndarray]:
    """Every tensor of a call, by field of Args."""
    random = np.random.default_rng(0)
    params = {name: random.normal(0.5, 0.5, size) for name, size in shape.parameters.items()}
    params["dt_bias"] -= 4  # a long memory, so that the carried state counts
    arrays = {
        "proj": random.normal(size=(rows, time, shape.width)),
        "params": np.concatenate([value.ravel() for value in params.values()]),
        **{part: random.normal(size=(rows, *size)) for part, size in shape.state.items()},
    }
    if isinstance(shape, Mamba2Shape):  # which takes dt as it is, so it must not be negative
        dt = arrays["proj"][..., sum(shape.splits[:4]) :]
        dt[:] = 0.003 * abs(dt)
    if training:
        arrays |= {
            "first_k": arrays["k"],
            "first_v": arrays["v"],
            "d_out": random.normal(size=(rows, time, shape.inner)),
        }
        arrays |= {f"d_last_{part}": random.normal(size=arrays[part].shape) for part in STATE_PARTS}
        arrays |= {f"d_first_{part}": arrays[part] * np.nan for part in STATE_PARTS}
        arrays |= {"d_proj": arrays["proj"] * 0, "d_params": arrays["params"] * np.nan}
    else:
        arrays["out"] = np.full((rows, time, shape.inner), np.nan)
    return arrays

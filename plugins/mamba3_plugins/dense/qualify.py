"""The launch lists for quantised weights, each after a first-use check of its kernel against NumPy."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mamba3_plugins.cuda import cache, trial
from mamba3_plugins.cuda.launch import Device, Kernel, Plan
from mamba3_plugins.dense import MATVEC_TOKENS, quantized
from mamba3_plugins.dense import matmul as matmuls
from mamba3_plugins.dense.quantized import LINEAR_TOKENS
from mamba3_plugins.quantized import Packing

QUALIFIED = frozenset({"NVIDIA H200, NVRTC 13.0"})  # where the whole GPU test suite has passed
# Relative L2 error. Rounding gives about a quarter of it or less.
BOUNDS = {"f32": 1e-5, "f16": 3e-3, "bf16": 2e-2}
_ROWS, _TAIL = 142, 11  # more than one block of any kernel, and no whole number of tiles
_PRODUCTS = [("out", False), ("out", True), ("logits", False)]  # the ways to give a plain product

_verdicts: dict[tuple[Device, Kernel], bool] = {}


def dequantize(
    device: Device, dtype: str, packing: Packing, rows: int, wide: bool = False, overlap: bool = False
) -> Plan | None:
    """`quantized.dequantize`, loaded. None, with one RuntimeWarning, if its kernel fails the check."""
    plan = quantized.dequantize(dtype, packing, rows, wide, overlap)
    return _checked(device, plan, functools.partial(dequantize_fault, device, dtype, packing, wide))


def _matvecs(
    device: Device,
    kind: str,
    dtype: str,
    packing: Packing,
    layer_norm: bool,
    eps: float,
    overlap: bool = True,
) -> tuple[Plan, ...]:
    """`quantized.matvec` for one token, two and so on, loaded, as far as it takes them and passes."""
    sizes = kind, dtype, packing, layer_norm, eps
    most = LINEAR_TOKENS if kind == "linear" else MATVEC_TOKENS
    plans = [plan for n in range(most) if (plan := quantized.matvec(*sizes, n + 1, device.target.arch))]
    device.load(*(kernel for plan in plans for kernel in plan.kernels))
    # Each kernel is checked with the most tokens that it takes, or with a last group that is not full.
    counts = {plan.kernels[0]: min(n + 1, LINEAR_TOKENS - 1) for n, plan in enumerate(plans)}
    passed = []
    for plan in plans:
        if not _checked(
            device, plan, functools.partial(matvec_fault, device, *sizes, counts[plan.kernels[0]])
        ):
            break
        passed.append(_overlapping(plan, overlap))
    return tuple(passed)


matvecs: Callable[..., tuple[Plan, ...]] = functools.cache(_matvecs)


def _tilings(device: Device, dtype: str, packing: Packing) -> list[matmuls.Tiling]:
    """Loads matmul.cu in each tiling for these sizes, and returns those that pass."""
    arch = device.target.arch
    plans = {  # split, so that they have both kernels
        tiling: matmuls.matmul(dtype, packing, 1, arch, matmuls.Layout(tiling, 2, 1))
        for tiling in matmuls.tilings(dtype, packing, arch)
    }
    device.load(*(kernel for plan in plans.values() for kernel in plan.kernels))  # which compile in parallel
    find_fault = functools.partial(matmul_fault, device, dtype, packing, arch)
    return [x for x, plan in plans.items() if _checked(device, plan, functools.partial(find_fault, x))]


tilings: Callable[..., list[matmuls.Tiling]] = functools.cache(_tilings)


def _matmul(device: Device, dtype: str, packing: Packing, tokens: int, overlap: bool) -> Plan | None:
    """The launches of matmul.cu, loaded, if it is the way for these sizes and passes."""
    layout = matmuls.choose(dtype, packing, tokens, device.target)
    if layout is None or layout.tiling not in tilings(device, dtype, packing):
        return None
    return _overlapping(matmuls.matmul(dtype, packing, tokens, device.target.arch, layout), overlap)


matmul: Callable[..., Plan | None] = functools.lru_cache(maxsize=4096)(_matmul)


def _overlapping(plan: Plan, overlap: bool) -> Plan:
    """The plan, whose first launch may or may not start before the previous one ends."""
    return replace(plan, launches=(replace(plan.launches[0], overlap=overlap), *plan.launches[1:]))


def _checked(device: Device, plan: Plan, find_fault: Callable[[], str]) -> Plan | None:
    kernel = plan.launches[0].kernel
    if (device, kernel) not in _verdicts:
        device.load(*plan.kernels)
        key = "verdict", device.identity, *((each.source, each.files) for each in plan.kernels)
        fault = b"" if device.identity in QUALIFIED else cache.cached(key, lambda: find_fault().encode())
        if fault:
            message = f"the quantised {kernel.name} kernel failed its check on {device.identity}"
            warnings.warn(f"{message} ({fault.decode()}); using a slower way", RuntimeWarning, stacklevel=3)
        _verdicts[device, kernel] = not fault
    return plan if _verdicts[device, kernel] else None


def dequantize_fault(device: Device, dtype: str, packing: Packing, wide: bool = False) -> str:
    """What is wrong with this loaded kernel, or "". It takes a range of rows, and then chosen ones."""
    packing, random = (
        Packing(packing.bits, packing.block, _ROWS, packing.columns, 0),
        np.random.default_rng(0),
    )
    weight, inputs = _random_weight(random, dtype, packing)
    plan, ids = quantized.dequantize(dtype, packing, _ROWS - 3, wide), random.integers(_ROWS, size=_ROWS - 3)
    stored = "f32" if wide else dtype
    inputs["out"] = trial.encode(weight[3:] * np.nan, stored)
    ranged = trial.run(device, plan, inputs, ["out"], first=3)["out"]
    chosen = trial.run(device, plan, inputs | {"ids": ids.astype(np.int64).tobytes()}, ["out"])["out"]
    return _fault(trial.decode(ranged + chosen, stored), np.concatenate([weight[3:], weight[ids]]), stored)


def matvec_fault(
    device: Device, kind: str, dtype: str, packing: Packing, layer_norm: bool, eps: float, tokens: int
) -> str:
    """What is wrong with this loaded kernel, or ""."""
    packing = Packing(packing.bits, packing.block, _ROWS, packing.columns, _TAIL if packing.tail else 0)
    plan = quantized.matvec(kind, dtype, packing, layer_norm, eps, tokens, device.target.arch)
    assert plan is not None
    weight, inputs = _random_weight(random := np.random.default_rng(0), dtype, packing)
    x = _rounded(random.normal(0.5, size=(tokens, packing.columns)), dtype)
    if kind in ("add", "linear"):
        inputs["input"] = trial.encode(x, dtype)
    else:
        gain, bias = random.normal(size=(2, packing.columns))
        operands = {"residual": x, "norm_weight": gain, "norm_bias": bias}
        inputs |= {name: trial.encode(value, "f32") for name, value in operands.items()}
        x = x - layer_norm * x.mean(1, keepdims=True)
        x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + eps) * gain + layer_norm * bias
    want = x @ weight.T
    if kind == "gate":
        value, gate = np.split(want, 2, 1)
        want = value * gate * (1 + np.tanh(gate / 2)) / 2
    outputs = {"linear": _PRODUCTS, "add": [("residual", True)], "logits": [("logits", False)]}
    return _output_fault(device, plan, inputs, want, dtype, outputs.get(kind, [("out", False)]))


def matmul_fault(device: Device, dtype: str, packing: Packing, arch: int, tiling: matmuls.Tiling) -> str:
    """What is wrong with these loaded kernels, or "". They take full and ragged bands, whole and split."""
    ragged = 4 if matmuls.is_aligned(packing) else 3
    tail, tokens = (tiling.rows + ragged) * (packing.tail > 0), tiling.tokens + 3
    packing = Packing(packing.bits, packing.block, 2 * (tiling.rows + ragged) + tail, packing.columns, tail)
    weight, inputs = _random_weight(random := np.random.default_rng(0), dtype, packing)
    x = _rounded(random.normal(0.5, size=(tokens, packing.columns)), dtype)
    inputs["input"] = trial.encode(x, dtype)
    layouts = matmuls.Layout(tiling), matmuls.Layout(tiling, 3, 4 if tail else 2)
    plans = (matmuls.matmul(dtype, packing, tokens, arch, layout) for layout in layouts)
    faults = (_output_fault(device, plan, inputs, x @ weight.T, dtype, _PRODUCTS) for plan in plans)
    return next(filter(None, faults), "")


def _output_fault(
    device: Device,
    plan: Plan,
    inputs: dict[str, bytes],
    want: np.ndarray,
    dtype: str,
    outputs: list[tuple[str, bool]],
) -> str:
    """Runs the plan once for each of `outputs`: a field of Args, and whether the result is added to it."""
    before = _rounded(np.random.default_rng(1).normal(size=want.shape), dtype)
    for name, adds in outputs:
        stored = dtype if name == "out" else "f32"
        given = inputs | {name: trial.encode(before, stored)}
        got = trial.run(device, plan, given, [name], accumulate=int(adds))[name]
        if fault := _fault(trial.decode(got, stored), want + adds * before, dtype):
            return fault
    return ""


def _random_weight(
    random: np.random.Generator, dtype: str, packing: Packing
) -> tuple[np.ndarray, dict[str, bytes]]:
    """A weight whose products are about as large as their inputs, and its tensors by field of Args."""
    rows, blocks = packing.rows - packing.tail, packing.blocks
    zero, size = packing.zero, packing.columns**-0.5
    codes = random.integers(2 * zero, size=(rows, blocks, packing.block), dtype=np.uint8)
    scales = _rounded(random.normal(size=(rows, blocks, 1)) * size / zero, dtype)
    weight = ((codes.astype(float) - zero) * scales).reshape(rows, -1)[:, : packing.columns]
    packed = codes if packing.bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    inputs = {"codes": packed.tobytes(), "scales": trial.encode(scales, dtype)}
    tail = _rounded(random.normal(size=(packing.tail, packing.columns)) * size, dtype)
    if packing.tail:
        inputs["weight"] = trial.encode(tail, dtype)
    return np.concatenate([weight, tail]), inputs


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return trial.decode(trial.encode(values, dtype), dtype).reshape(values.shape)


def _fault(got: np.ndarray, want: np.ndarray, dtype: str) -> str:
    error = float(np.linalg.norm(got - want.ravel()) / np.linalg.norm(want))
    return "" if error <= BOUNDS[dtype] else f"it is off by {error:.2g}"

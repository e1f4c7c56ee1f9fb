"""How far a result may lie from the reference, and how that is measured."""

from __future__ import annotations

import math

import numpy as np

from mamba3_runtime.bundle.manifest import Quantization

# Relative L2 errors, by the type of the arithmetic.
OUTPUT_BOUND = {"f32": 1e-4, "f16": 3e-2, "bf16": 3e-2}
# However sensitive a model is to rounding, a result further off is refused. The wrong form of A gives 0.1.
MAX_BOUND = {"f32": 1e-2, "f16": 5e-2, "bf16": 5e-2}
# The keys of a quantised bundle's cost: the first two for a language model, and the last for a module.
DIVERGENCE, AGREEMENT, ERROR = "kl_divergence", "top_token_agreement", "relative_error"


def error(got: np.ndarray, want: np.ndarray) -> float:
    """Relative L2 error. A wrong shape or a NaN gives infinity.

    For integers, such as a chosen class, it is the share that differ.
    """
    if got.shape != want.shape or not np.isfinite(got).all():
        return math.inf
    if want.dtype.kind != "f":
        return float(np.mean(got != want))
    got, want = got.astype(np.float64), want.astype(np.float64)
    return float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))


def bound(dtype: str, least: float, rounding: float, fault: float = math.inf) -> float:
    """The bound for a result that plain rounding was seen to move by `rounding`, which depth amplifies.

    It never rises above a third of `fault`, the distance of a result that is known to be wrong.
    """
    return max(least, min(4 * rounding, fault / 3, MAX_BOUND[dtype]))


def raised(dtype: str, limit: float) -> str:
    """What to tell the user of a bound above the usual one, or "" of any other."""
    if limit <= OUTPUT_BOUND[dtype]:
        return ""
    usual = OUTPUT_BOUND[dtype]
    return f"the {dtype} bound is raised from {usual:.0e} to {limit:.1e}: the model amplifies rounding"


def describe_cost(quantization: Quantization) -> str:
    """What to tell the user of how far quantising moved the model."""
    cost, start = quantization.cost, f"Quantising to {quantization.mode}"
    if ERROR in cost:
        return f"{start} moved the outputs by {cost[ERROR]:.1e} of their size, on inputs like the example"
    if DIVERGENCE in cost:
        return (
            f"{start} cost a KL divergence of {cost[DIVERGENCE]:.1e} nats a token from the original model, "
            f"on text that it wrote; the likeliest token is the same for {cost[AGREEMENT]:.1%}"
        )
    return f"{start} was done before this export, so its cost is not known"

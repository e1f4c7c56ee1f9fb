"""How far a streamed result may be from the whole-sequence one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mamba3_model.streaming.analysis import NotStreamable
from mamba3_model.streaming.diagnosis import distance
from mamba3_model.streaming.signature import Tensors
from mamba3_plugins.tensors import TensorSpec

_LEAST, _MOST = 1e-4, 1e-2  # the bound on a difference, which rises for a model that amplifies rounding


def perturb(x: Tensor, generator: torch.Generator) -> Tensor:
    """Add the relative error that float32 sums in another order give a product or an angle."""
    return x * (1 + 5e-7 * torch.randn(x.shape, generator=generator)) if x.is_floating_point() else x


def check_finite(results: Tensors) -> None:
    for name, x in results.items():
        if not x.isfinite().all():
            raise NotStreamable(
                f"the module gives NaN or infinity in {name!r}, on inputs like example_inputs: check its "
                "weights, give real examples, and mask with a finite number"
            )


def check_independent(fault: str) -> None:
    if fault:
        raise NotStreamable(
            f"a stream's result depends on the others in its batch ({fault}): forward must take no "
            "statistics over the batch, as a BatchNorm without running statistics does"
        )


def difference(got: Tensors, want: Tensors, bound: float) -> str:
    found = ((name, distance(got[name], x)) for name, x in want.items())
    return next((f"{name!r} is off by {error:.1e}" for name, error in found if error > bound), "")


class Tolerance:
    """From `exact` results, and those with rounding added in the `layers`, and in the `inputs` as well."""

    def __init__(
        self, exact: Tensors, layers: Tensors, inputs: Tensors, outputs: Sequence[TensorSpec]
    ) -> None:
        noises = [distance(layers[name], x) for name, x in exact.items() if x.is_floating_point()]
        self.bound = min(max(_LEAST, 8 * max(noises, default=0)), _MOST)
        names = [x.name for x in outputs if x.per == "token" and x.dtype == "float32"]
        self._rounding = {name: (inputs[name] - exact[name]).abs().amax((0, 1)) for name in names}

    def fault(self, got: Tensors, want: Tensors) -> str:
        """What differs, or ""."""
        if found := difference(got, want, self.bound):
            return found
        # A large feature can hide a fault in a small one, so each is also held to its own scale. It must be
        # off in several frames, since a feature that is nearly always zero has no reliable scale.
        for name, rounding in self._rounding.items():
            x = want[name]
            allowed = _MOST * x.std((0, 1)) + _LEAST * x.abs().amax((0, 1)) + 100 * rounding
            if wrong := (((got[name] - x).abs() > allowed).sum((0, 1)) >= 3).nonzero().tolist():
                return f"feature {wrong[0]} of {name!r} is off by more than {_MOST:.0%} of its spread"
        return ""

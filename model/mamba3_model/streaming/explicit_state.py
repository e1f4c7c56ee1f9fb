"""Calling a module as its exported graphs are called, with its layers' state among the inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model import Mamba3
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.streaming.carried_state import Use, carrying_state
from mamba3_model.streaming.signature import Tensors
from mamba3_plugins.state import StateSpec

# Runs one layer call: (use, layer, proj, state or None, lengths or None) -> (output, next state).
Scan = Callable[[Use, Mamba3, Tensor, Any, Any], tuple[Tensor, Any]]


def reference(use: Use, layer: Mamba3, proj: Tensor, state: Any, lengths: Any) -> tuple[Tensor, Any]:
    return scan_chunked(proj, layer.scan_parameters(), layer.shape, state, lengths)


class ExplicitState:
    """Wraps `forward`, which calls the layers of `module` as `uses` lists. `timed` is a per-frame input.

    `carried` is further state, which `forward` itself takes and gives. It follows the layers'.
    """

    def __init__(
        self,
        module: nn.Module,
        uses: Sequence[Use],
        timed: str,
        forward: Callable[[Tensors], Tensors],
        carried: Sequence[StateSpec] = (),
    ) -> None:
        self.module, self.uses, self._timed, self._forward = module, uses, timed, forward
        layers: dict[str, Any] = dict(module.named_modules())
        # Each state tensor's graph input name, with the layer call that owns it and its declaration.
        self.state = {
            f"state.{use.index}.{spec.name}": (use, spec)
            for use in uses
            if use.index is not None
            for spec in layers[use.name].state_spec
        }
        rest = Use("", sum(use.index is not None for use in uses))
        self.state |= {f"state.{rest.index}.{spec.name}": (rest, spec) for spec in carried}

    def __call__(self, inputs: Tensors, scan: Scan = reference) -> Tensors:
        """Map the module's inputs, `lengths` and the state to its outputs and "next_" + each state name."""
        after = {}

        def advance(use: Use, layer: Mamba3, proj: Tensor, lengths: Tensor | None) -> Tensor:
            names = [name for name, (owner, _) in self.state.items() if owner is use]
            out, state = scan(use, layer, proj, [inputs[name] for name in names] or None, lengths)
            after.update({f"next_{name}": state[index] for index, name in enumerate(names)})
            return out

        with carrying_state(self.module, self.uses, inputs["lengths"], inputs[self._timed].shape[1], advance):
            results = self._forward(inputs)
        state = {
            f"next_{name}": (after if f"next_{name}" in after else results).pop(f"next_{name}")
            for name in self.state
        }
        return results | state  # in the order of the graphs' outputs

    def zeros(self, batch: int) -> Tensors:
        """The state of `batch` new streams."""
        return {name: torch.zeros(batch * use.rows, *spec.shape) for name, (use, spec) in self.state.items()}

    def comparable(self, results: Tensors) -> Tensors:
        """`results` with periodic state as points on a circle, so that wrapping makes no difference."""
        angles = {f"next_{name}" for name, (_, spec) in self.state.items() if spec.periodic}
        return {name: torch.stack([x.cos(), x.sin()]) if name in angles else x for name, x in results.items()}

"""The base class through which a user's own module declares state."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function


class Stateful(nn.Module):
    """A module with state of its own, which `export` and `Runtime.from_module` carry from call to call.

    Give the constructor the shape of each state tensor by name, without the batch axis, and write `advance`.
    Calling the module runs a whole sequence from zero state.
    """

    def __init__(self, **shapes: Sequence[int]) -> None:
        super().__init__()
        for name, shape in shapes.items():
            if not isinstance(shape, Sequence) or not all(isinstance(n, int) and n > 0 for n in shape):
                raise ValueError(
                    f"state {name!r} needs a shape of positive sizes, such as (8,), not {shape!r}"
                )
        self.state_shapes = {name: tuple(shape) for name, shape in shapes.items()}

    def advance(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Return the output for `x`, both (batch, time, ...), followed by the state after its last frame."""
        raise NotImplementedError(f"{type(self).__name__} must define advance(x, *state)")

    def forward(self, x: Tensor) -> Tensor:
        return declared_state(x, self)


def declared_state(x: Tensor, module: Stateful) -> Tensor:
    """A torch function, so that a recording sees one call."""
    if has_torch_function((x,)):
        return handle_torch_function(declared_state, (x,), x, module)
    return module.advance(x, *(x.new_zeros(x.shape[0], *shape) for shape in module.state_shapes.values()))[0]

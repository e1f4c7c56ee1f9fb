"""Models and scan inputs for the tests of the model package."""

import torch

from mamba3_model import LayerState, Mamba3LM
from mamba3_plugins.scan.shape import LayerShape
from tests.support import GOLDEN, error, expected

SHAPES = {
    "siso": LayerShape(heads=6, head_dim=8, state_size=12, angles=3, groups=2),
    "mimo": LayerShape(4, 8, 12, 3, 2, rank=3, is_mimo=True, out_norm=True, a_activation="softplus"),
}


def golden(case, dtype=torch.float32):
    """The case's model and its expected tensors."""
    tensors, a_activation = expected(case)
    model = Mamba3LM.from_pretrained(GOLDEN / case, dtype, a_activation)
    return model, {name: torch.from_numpy(value) for name, value in tensors.items()}


def scan_inputs(shape, batch, time, dtype=torch.float32):
    """A random projection, parameters and incoming state."""
    torch.manual_seed(0)
    params = {name: torch.randn(size, dtype=dtype) for name, size in shape.parameters.items()}
    params["dt_bias"] -= 2
    state = LayerState(*(torch.randn(batch, *size, dtype=dtype) for size in shape.state.values()))
    return torch.randn(batch, time, shape.width, dtype=dtype), params, state


def row(state, index):
    return LayerState(*(part[index : index + 1] for part in state))


def assert_states_close(got, want, bound):
    for name, a, b in zip(LayerState._fields, got, want, strict=True):
        assert error(a, b, circle=name == "angle") < bound, name

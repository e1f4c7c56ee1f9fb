"""A module with every kind of matrix that quantising meets, and its bundle, exported once a test run."""

import functools

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import nn

from mamba3_export import export
from tests.bundles import _root
from tests.modules.causal import Net
from tests.modules.zoo import layer


def _forward(self, x):
    h = self.front(F.pad(x, (3, 0))).mT  # a stride and a history, so the module is framed
    h = h + self.mixer(h)
    h = h + self.twice(self.twice(h).tanh())
    h = h + F.linear(h, self.bare) + self.mixed(h) @ self.mixed.weight
    return self.narrow(h).mT


def make():
    """Its width of 72 fills no block."""
    torch.manual_seed(0)
    linears = {"twice": nn.Linear(72, 72), "mixed": nn.Linear(72, 40), "narrow": nn.Linear(72, 3)}
    bare = torch.randn(72, 72) / 9
    return Net(_forward, front=nn.Conv1d(8, 72, 5, 2), mixer=layer(72), bare=bare, **linears).eval()


@functools.cache
def bundle(dtype="f32", quantize="int4"):
    path = _root() / f"quantized-{dtype}-{quantize}"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            export(module := make(), path, module.example(1, 64), time_axis=2, dtype=dtype, quantize=quantize)
    return path

"""A stand-in for mamba_ssm's layer: its attributes, and a forward that calls kernels by keyword."""

import sys
import types
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import mamba3_model


def rate(a):
    return torch.where(a < 0, 1 / (1 + a.abs()), 1 + a)


class RMSNorm(nn.Module):
    def __init__(self, width, group_size=None):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)
        self.eps, self.group_size, self.norm_before_gate = 1e-5, group_size, True

    def forward(self, x, z=None):
        raise RuntimeError("needs a GPU")


def mamba3_siso_combined(**arguments):
    raise RuntimeError("needs a GPU")


mamba3_mimo_combined = mamba3_siso_combined


class Mamba3(nn.Module):
    def __init__(self, **options):
        super().__init__()
        like = mamba3_model.Mamba3(16, d_state=8, headdim=8, mimo_rank=2, ngroups=2, **options)
        for name, value in vars(like).items():
            if name[0] != "_" and name != "shape":
                setattr(self, name, value)
        for name, value in like.named_parameters(recurse=False):
            setattr(self, name, nn.Parameter(value + 0.3 * torch.randn_like(value)))
        self.A_floor, self.widths = like.A_floor, like.shape.splits
        self.in_proj, self.out_proj = like.in_proj, like.out_proj
        self.B_norm, self.C_norm = RMSNorm(8), RMSNorm(8)
        if self.is_outproj_norm:
            self.norm = RMSNorm(32, group_size=8)

    def forward(self, u):
        z, x, b, c, dt, a, trap, turn = self.in_proj(u).split(self.widths, -1)
        dt = F.softplus(dt + self.dt_bias).mT
        late = self.is_outproj_norm
        arguments = {
            "Q": self.C_norm(c.unflatten(-1, (-1, 8))),
            "K": self.B_norm(b.unflatten(-1, (-1, 8))),
            "V": x,
            "Z": None if late else z,
            "DT": dt,
            "ADT": -rate(a).clamp(min=self.A_floor).mT * dt,
            "Trap": trap.mT,
            "Angles": torch.stack([turn] * self.nheads, 2),
        }
        arguments |= {"Q_bias": self.C_bias, "K_bias": self.B_bias, "D": self.D}
        if not self.is_mimo:
            y = mamba3_siso_combined(**arguments).flatten(2)
            return self.out_proj(self.norm(y, z) if late else y)
        arguments |= {"MIMO_V": self.mimo_x, "MIMO_Z": self.mimo_z, "MIMO_Out": None if late else self.mimo_o}
        y = mamba3_mimo_combined(**arguments, rotary_dim_divisor=self.rotary_dim_divisor)
        if late:
            y = sum(
                self.norm(y[:, :, r].flatten(2), z * self.mimo_z[:, r].flatten())
                * self.mimo_o[:, r].flatten()
                for r in range(self.mimo_rank)
            )
        return self.out_proj(y.flatten(2))


def version(old="", new="", name="mamba_ssm.modules.mamba3"):
    """A new copy of the class, with one edit to its source. Nothing is added to sys.modules."""
    source = Path(sys.modules[__name__].__file__).read_text()
    assert old in source
    norms, layers = types.ModuleType("mamba_ssm.ops.triton.layernorm_gated"), types.ModuleType(name)
    exec(source, vars(norms))
    exec(source.replace(old, new), vars(layers))
    layers.RMSNorm = norms.RMSNorm
    return layers.Mamba3

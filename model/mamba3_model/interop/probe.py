"""Finds what a foreign layer computes, by running its own `forward` on the CPU around a dummy kernel.

mamba-ssm's `forward` prepares a GPU kernel's arguments and finishes its result, and its versions differ
only there. So those two halves are compared with what they should be, on random values.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_model.ops.reference import decay_rate
from mamba3_plugins.scan.shape import A_ACTIVATIONS, LayerShape

_KERNELS = ("mamba3_siso_combined", "mamba3_mimo_combined")
_ROWS = (2, 5)  # batch and time


class UnknownCode(Exception):
    """The layer's `forward` does not reach the kernels in the way that we know."""


def form_of_a(layer: nn.Module, shape: LayerShape) -> str:
    """The layer's `a_activation`. Raises ValueError if it computes anything but Mamba-3."""
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)

        def random(*size: int) -> Tensor:
            return 3 * torch.randn(size, generator=generator, dtype=torch.float32)

        w = {name: random(*size) for name, size in shape.parameters.items()}
        proj, y = random(*_ROWS, shape.width), random(*_ROWS, shape.rank, shape.heads, shape.head_dim)
        try:
            with torch.random.fork_rng([]):  # the layer's code may draw numbers
                given, out = _run(layer, shape, w, random(*_ROWS, layer.d_model), proj, y)  # type: ignore[arg-type]
        except Exception as error:  # foreign code can raise anything
            raise UnknownCode(f"{type(error).__name__}: {error}") from None
        z, x, b, c, dt, a, trap, phi = proj.split(list(shape.splits), -1)
        dt = F.softplus(dt + w["dt_bias"])
        gated = given.get("Z") is not None  # by the kernel; with an out-norm, that may be left to forward
        want = {
            "Q": _norm(w["C_norm.weight"], shape)(c.unflatten(-1, (-1, shape.state_size))),
            "K": _norm(w["B_norm.weight"], shape)(b.unflatten(-1, (-1, shape.state_size))),
            "V": x,
            "DT": dt.mT,
            "Trap": trap.mT,
            "Angles": phi[:, :, None].expand(-1, -1, shape.heads, -1),
            "Q_bias": w["C_bias"],
            "K_bias": w["B_bias"],
            "D": w["D"],
            "Z": z if gated or not shape.out_norm else None,
            "outproj_norm_weight": w.get("norm.weight") if gated else None,
            "MIMO_V": w.get("mimo_x"),
            "MIMO_Z": w.get("mimo_z"),
            "MIMO_Out": w.get("mimo_o") if gated else None,
        }
        for name, value in want.items():
            if not _same(given.get(name), value):
                raise ValueError(f"its forward gives the kernel another {name} than Mamba-3 does")
        if shape.is_mimo and shape.state_size // given.get("rotary_dim_divisor", 1) != shape.angles:
            raise ValueError("its forward gives the kernel another rotary_dim_divisor than Mamba-3 does")
        if not _same(out, y[:, :, 0] if gated else _finish(y, z, w, shape)):
            raise ValueError("its forward does other things to the kernel's result than Mamba-3 does")
        for form in A_ACTIVATIONS:
            if _same(given.get("ADT"), (-decay_rate(a, form, shape.a_floor) * dt).mT):
                return form
        raise ValueError("its form of A is neither heavy_tail nor softplus")


def _run(
    layer: nn.Module, shape: LayerShape, w: dict[str, Tensor], u: Tensor, proj: Tensor, y: Tensor
) -> tuple[dict[str, Any], Tensor]:
    """The kernel's arguments and the layer's output. Neither the layer nor its module is touched."""
    calls = []

    def kernel(**arguments: Any) -> Tensor:
        calls.append(arguments)
        return (y if shape.is_mimo and arguments["MIMO_Out"] is None else y[:, :, 0]).clone()

    duplicate = copy.copy(layer)
    parts: dict[str, Any] = {name: value.clone() for name, value in w.items()}
    parts |= {name.removesuffix(".weight"): _norm(w[name], shape) for name in w if name.endswith(".weight")}
    # A change to in_proj's input shows in every argument, and one around out_proj in the output.
    parts["in_proj"] = lambda x: proj + (x - u).abs().sum()
    parts["out_proj"] = lambda x: -x
    vars(duplicate).update(parts)
    own: Any = type(layer).forward
    names = own.__globals__ | dict.fromkeys(_KERNELS, kernel)
    forward = types.FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    out = -forward(duplicate, u.clone())
    if len(calls) != 1:
        raise RuntimeError(f"it calls {' or '.join(_KERNELS)} {len(calls)} times")
    return calls[0], out


def _norm(weight: Tensor, shape: LayerShape) -> Callable[..., Tensor]:
    """Stands for upstream's norm. Only the out-norm is gated, and it works head by head."""

    def norm(x: Tensor, z: Tensor | None = None) -> Tensor:
        width = x.shape[-1] if z is None else shape.head_dim
        y = F.rms_norm(x.unflatten(-1, (-1, width)), [width], eps=shape.norm_eps).flatten(-2) * weight
        return y if z is None else y * F.silu(z)

    vars(norm).update(weight=weight, eps=shape.norm_eps)
    return norm


def _finish(y: Tensor, z: Tensor, w: dict[str, Tensor], shape: LayerShape) -> Tensor:
    gate, mix = (w[name].transpose(0, 1).flatten(1) if shape.is_mimo else 1 for name in ("mimo_z", "mimo_o"))
    return (_norm(w["norm.weight"], shape)(y.flatten(-2), z[:, :, None] * gate) * mix).sum(2)


def _same(got: Any, want: Tensor | None) -> bool:
    if want is None or not isinstance(got, Tensor):
        return got is want
    return got.numel() == want.numel() and torch.allclose(got.float().flatten(), want.flatten(), 1e-4, 1e-4)

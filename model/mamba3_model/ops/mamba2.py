"""Mamba-2's scan, as the case of Mamba-3's with lambda = 1 and no rotation, bias, norm or gate."""

from __future__ import annotations

import torch
from torch import Tensor

from mamba3_model.ops import gpu
from mamba3_model.ops.checks import has_values
from mamba3_model.ops.reference import LayerState, Tokens, chunked_recurrence, sequential_recurrence
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan.shape import Mamba2Shape

FORMS = ("auto", "sequential", "chunked")


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    state: Tensor | None = None,
    *,
    form: str = "auto",
) -> tuple[Tensor, Tensor]:
    """h <- exp(dt A) h + dt B x and y = C h + D x, for each head. Returns y, shaped as x, and the last h.

    x is (batch, time, heads, width); dt (batch, time, heads), not negative; A (heads,), not positive; B and C
    (batch, time, groups, size); D (heads,) or (heads, width); state (batch, heads, width, size).
    "auto" runs the kernels on a GPU and the chunked form elsewhere; the other two are plain PyTorch anywhere.
    Raises ValueError for a wrong shape, dtype, device or sign.
    """
    shape = _check(x, dt, A, B, C, D, state, form)
    dtype = torch.promote_types(x.dtype, torch.float32)
    if state is None:
        state = x.new_zeros(len(x), *shape.state["ssm"], dtype=dtype)
    if x.numel() == 0:
        return x.clone(), state.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        on_gpu = x.is_cuda if torch.compiler.is_compiling() else gpu.device_of(x)
        if form == "auto" and x.dtype in gpu.DTYPES and on_gpu:
            y, state = _on_kernels(shape, x, dt, A, B, C, state)
        else:
            dt, state = dt.to(dtype), state.to(dtype)
            q, k = (part.to(dtype).repeat_interleave(shape.heads // shape.groups, 2) for part in (C, B))
            q, k, v = (part.unsqueeze(3) for part in (q, k, x.to(dtype)))
            tokens = Tokens(q, k, v, dt * A.to(dtype), dt, torch.zeros_like(dt))
            recurrence = sequential_recurrence if form == "sequential" else chunked_recurrence
            y, state = recurrence(tokens, state, torch.zeros_like(state))
            y = y.squeeze(3)
        if D is not None:
            y = y + D.reshape(shape.heads, -1) * x
    return y.to(x.dtype), state


def _on_kernels(
    shape: Mamba2Shape, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    coarse = dt.to(x.dtype)
    fine = (dt - coarse).detach()  # what rounding took away
    parts = torch.zeros_like(x), x, B, C, coarse, fine, torch.zeros_like(coarse)
    proj = torch.cat([part.flatten(2).to(x.dtype) for part in parts], -1)
    params = {
        name: torch.full(size, float(name.endswith("norm.weight")), device=x.device)
        for name, size in shape.parameters.items()
    }
    start = LayerState.zeros(shape, len(x), x.device)._replace(ssm=state)
    y, end = scan(proj, params | {"dt_bias": A}, shape, start)
    return y.view(x.shape), end.ssm


def _check(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, state: Tensor | None, form: str
) -> Mamba2Shape:
    if form not in FORMS:
        raise ValueError(f"form must be one of {', '.join(FORMS)}, not {form!r}")
    if x.ndim != 4 or B.ndim != 4:
        raise ValueError(
            "x must be (batch, time, heads, width) and B (batch, time, groups, size), "
            f"not {tuple(x.shape)} and {tuple(B.shape)}"
        )
    (batch, time, heads, width), (groups, size) = x.shape, B.shape[2:]
    for name, tensor, *allowed in (
        ("x", x, x.shape),
        ("dt", dt, (batch, time, heads)),
        ("A", A, (heads,)),
        ("B", B, (batch, time, groups, size)),
        ("C", C, (batch, time, groups, size)),
        ("D", D, (heads,), (heads, width)),
        ("state", state, (batch, heads, width, size)),
    ):
        if tensor is None:
            continue
        if tensor.shape not in allowed:
            raise ValueError(
                f"{name} must have shape {' or '.join(map(str, allowed))}, not {tuple(tensor.shape)}"
            )
        if not tensor.is_floating_point() or tensor.device != x.device:
            raise ValueError(f"{name} must hold floats on {x.device}, not {tensor.dtype} on {tensor.device}")
    if has_values(x) and ((dt < 0).any() | (A > 0).any()):
        raise ValueError("dt must not be negative, nor A positive: pass softplus(dt) and -exp(A_log)")
    return Mamba2Shape(heads, width, size, groups=groups)

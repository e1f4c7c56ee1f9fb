"""Mamba-3 in plain PyTorch: everything between `in_proj` and `out_proj`, in two forms that agree.

Axes: b batch, t and s time, c chunk, h head, r and u rank, p head width, n state size.
Arithmetic is float32 (float64 if the input is), also under autocast. Padding is given dt = 0, which
neither decays, rotates nor writes the state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba3_plugins.scan.shape import LayerShape


class LayerState(NamedTuple):
    """What one layer carries from call to call. Every part is float32, and zero for a new stream."""

    angle: Tensor  # (batch, H, K), in [-pi, pi]
    ssm: Tensor  # (batch, H, P, N)
    k: Tensor  # (batch, R, H, N), the last key, after bias and rotation
    v: Tensor  # (batch, H, P), the last x, before mimo_x

    @classmethod
    def zeros(cls, shape: LayerShape, batch: int, device: torch.device | str | None = None) -> LayerState:
        sizes = shape.state.values()
        return cls(*(torch.zeros(batch, *size, dtype=torch.float32, device=device) for size in sizes))


class Tokens(NamedTuple):
    """The terms of S_t = alpha_t (S_{t-1} + carry_t U_{t-1}) + gamma_t U_t, where U = v^T k, and y = S q."""

    q: Tensor  # (b, t, h, r, n)
    k: Tensor  # (b, t, h, r, n)
    v: Tensor  # (b, t, h, r, p)
    log_alpha: Tensor  # (b, t, h), A dt
    gamma: Tensor  # (b, t, h), lambda dt
    carry: Tensor  # (b, t, h), (1 - lambda) dt: the paper's beta over alpha


def scan_sequential(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: Sequence[Tensor] | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, LayerState]:
    """The definition, one token at a time: (batch, time, width) to (batch, time, inner) and the next state.

    Output past a row's length is zero, and a row of length 0 keeps its state bit for bit.
    """
    return _layer(sequential_recurrence, proj, params, shape, state, lengths)


def scan_chunked(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: Sequence[Tensor] | None = None,
    lengths: Tensor | None = None,
    chunk: int = 64,
) -> tuple[Tensor, LayerState]:
    """`scan_sequential` as matrix products over chunks of tokens, in time and memory linear in length."""
    if chunk < 1:
        raise ValueError(f"chunk must be at least 1, not {chunk}")
    return _layer(partial(chunked_recurrence, chunk=chunk), proj, params, shape, state, lengths)


def scan_packed(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: Sequence[Tensor] | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, LayerState]:
    """`scan_chunked` of sequences that are packed into a batch of 1.

    Those of similar length run as one padded batch. Padding all to the longest could take quadratic memory.
    """
    edges = cu_seqlens.to(proj.device, torch.int64)
    lengths = edges.diff()
    sizes = torch.tensor([length.bit_length() for length in lengths.tolist()], device=proj.device)
    outputs, states, tokens, rows = [], [], [], []
    for size in sizes.unique():
        rows.append(row := (sizes == size).nonzero()[:, 0])
        steps = torch.arange(int(lengths[row].max()), device=proj.device)
        live, token = steps < lengths[row, None], edges[row, None] + steps
        start = None if state is None else [part[row] for part in state]
        out, end = scan_chunked(proj[0, token.where(live, 0)], params, shape, start, lengths[row])
        outputs.append(out[live])
        tokens.append(token[live])
        states.append(end)
    order = torch.cat(rows).argsort()
    after = LayerState(*(torch.cat(parts)[order] for parts in zip(*states, strict=True)))
    return torch.cat(outputs)[None, torch.cat(tokens).argsort()], after


def sequential_recurrence(tokens: Tokens, ssm: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for q, k, v, *scalars in zip(*(part.unbind(1) for part in tokens), strict=True):
        log_alpha, gamma, carry = (scalar[..., None, None] for scalar in scalars)
        update = v.mT @ k
        ssm = log_alpha.exp() * (ssm + carry * previous) + gamma * update
        previous = update
        outputs.append(q @ ssm.mT)
    return torch.stack(outputs, 1), ssm


def chunked_recurrence(
    tokens: Tokens, ssm: Tensor, previous: Tensor, chunk: int = 64
) -> tuple[Tensor, Tensor]:
    time = tokens.q.shape[1]
    chunk = min(chunk, time)

    def cut(x: Tensor) -> Tensor:  # (b, time, h, ...) to (b, c, h, t, ...)
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, -time % chunk))
        return x.unflatten(1, (-1, chunk)).transpose(2, 3).contiguous()

    # A token counts with weight gamma for itself, and for later tokens also with its successor's carry.
    later = cut(tokens.gamma + F.pad(tokens.carry[:, 1:], (0, 0, 0, 1)))
    ssm = ssm + tokens.carry[:, 0, :, None, None] * previous
    q, k, v, log_alpha, gamma = map(cut, tokens[:5])

    # Each span (s, t] is summed by itself: a difference of running sums would cancel after a strong decay.
    spans = log_alpha[..., None].expand(*log_alpha.shape, chunk).tril(-1).cumsum(-2)
    reach = spans.exp() * later[..., None, :]
    weight = reach.tril(-1) + gamma.diag_embed()
    scores = torch.einsum("bchtrn,bchsun->bchtrsu", q, k) * weight[..., None, :, None]
    y = torch.einsum("bchtrsu,bchsup->bchtrp", scores, v)

    decay = log_alpha.cumsum(-1).exp()[..., None, None]
    updates = torch.einsum("bchsup,bchsun->bchpn", v * reach[..., -1, :, None, None], k)
    starts = []
    for whole_decay, update in zip(decay[:, :, :, -1].unbind(1), updates.unbind(1), strict=True):
        starts.append(ssm)
        ssm = whole_decay * ssm + update
    y = y + decay * torch.einsum("bchtrn,bchpn->bchtrp", q, torch.stack(starts, 1))
    return y.transpose(2, 3).flatten(1, 2)[:, :time], ssm


def _layer(
    recurrence: Callable[[Tokens, Tensor, Tensor], tuple[Tensor, Tensor]],
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: Sequence[Tensor] | None,
    lengths: Tensor | None,
) -> tuple[Tensor, LayerState]:
    batch, time, _ = proj.shape
    dtype = torch.promote_types(proj.dtype, torch.float32)
    state = LayerState(*(part.to(dtype) for part in state or LayerState.zeros(shape, batch, proj.device)))
    if batch == 0 or time == 0:
        return proj[..., : shape.inner], state
    lengths = torch.full((batch,), time, device=proj.device) if lengths is None else lengths.to(proj.device)
    live = (torch.arange(time, device=proj.device) < lengths[:, None])[..., None]
    w = {name: value.to(dtype) for name, value in params.items()}

    def ranks(x: Tensor, name: str) -> Tensor:  # (..., h, p) to (..., h, r, p)
        return x[..., None, :] * w[name] if shape.is_mimo else x[..., None, :]

    with torch.autocast(proj.device.type, enabled=False):
        z, x, b, c, dt, a, trap, phi = proj.where(live, 1).to(dtype).split(list(shape.splits), -1)
        z, x = (part.unflatten(-1, (shape.heads, shape.head_dim)) for part in (z, x))
        dt = F.softplus(dt + w["dt_bias"]).where(live, 0)
        # The running angle grows without bound, so it is summed and wrapped in float64.
        theta = (math.pi * phi.double().tanh()[:, :, None] * dt[..., None]).cumsum(1) + state.angle[:, None]
        angle = (theta - math.tau * (theta.detach() / math.tau).round()).to(dtype)
        q = _rotate(_heads(c, w["C_norm.weight"], shape) + w["C_bias"], angle, shape)
        k = _rotate(_heads(b, w["B_norm.weight"], shape) + w["B_bias"], angle, shape)
        v = ranks(x, "mimo_x")
        log_alpha = -decay_rate(a, shape.a_activation, shape.a_floor) * dt
        tokens = Tokens(q, k, v, log_alpha, trap.sigmoid() * dt, (-trap).sigmoid() * dt)

        y, ssm = recurrence(tokens, state.ssm, ranks(state.v, "mimo_x").mT @ state.k.transpose(1, 2))

        y = y + w["D"][:, None, None] * v
        if shape.out_norm:
            gain = w["norm.weight"].view(shape.heads, 1, -1)
            y = gain * F.rms_norm(y, [shape.head_dim], eps=shape.norm_eps)
        y = y * F.silu(ranks(z, "mimo_z"))
        out = (y * w["mimo_o"]).sum(-2) if shape.is_mimo else y

    last = torch.arange(batch, device=proj.device), lengths.long() - 1
    after = angle[last], ssm, k[last].transpose(1, 2), x[last]
    parts = (
        new.where(live[:, 0].view(-1, *[1] * (new.ndim - 1)), old).contiguous()
        for new, old in zip(after, state, strict=True)
    )
    return out.flatten(2).where(live, 0).to(proj.dtype), LayerState(*parts)


def decay_rate(a: Tensor, a_activation: str, floor: float) -> Tensor:
    """-A, from its part of `in_proj`'s output."""
    rate = F.softplus(a) if a_activation == "softplus" else a.relu() + 1 / (1 - a.clamp(max=0))
    return rate.clamp(min=floor)


def _heads(x: Tensor, weight: Tensor, shape: LayerShape) -> Tensor:
    """B or C, normalised and shared out from groups to heads: (b, t, r g n) to (b, t, h, r, n)."""
    x = x.unflatten(-1, (shape.rank, shape.groups, 1, shape.state_size))
    x = F.rms_norm(x, [shape.state_size], weight, shape.norm_eps)
    return x.expand(-1, -1, -1, -1, shape.heads // shape.groups, -1).flatten(3, 4).transpose(2, 3)


def _rotate(x: Tensor, angle: Tensor, shape: LayerShape) -> Tensor:
    """Rotate the first K pairs of (b, t, h, r, n): (j, j + N/2) for MIMO and (2j, 2j + 1) for SISO."""
    cos, sin = angle[..., None, :].cos(), angle[..., None, :].sin()
    count, half = shape.angles, shape.state_size // 2
    if shape.is_mimo:
        u, gap, w, rest = x.split([count, half - count, count, shape.state_size - half - count], -1)
        return torch.cat([u * cos - w * sin, gap, u * sin + w * cos, rest], -1)
    pairs, rest = x.split([2 * count, shape.state_size - 2 * count], -1)
    u, w = pairs.unflatten(-1, (count, 2)).unbind(-1)
    return torch.cat([torch.stack([u * cos - w * sin, u * sin + w * cos], -1).flatten(-2), rest], -1)

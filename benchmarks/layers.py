"""The speed table's rows for one layer's operator."""

from __future__ import annotations

import gc
import math
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks import peer, timing
from benchmarks.rows import BOUND, Row, Work, checked
from mamba3_model import LayerState
from mamba3_model.inference.state_pool import StatePool
from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.ops.scan import scan
from mamba3_plugins.pools import RingLayout
from mamba3_plugins.scan import sizes
from mamba3_plugins.scan.shape import ITEM_BYTES, LayerShape

SISO = LayerShape(heads=64, head_dim=64, state_size=128, angles=32)
MIMO = replace(SISO, rank=4, is_mimo=True)
F32_BOUNDS = {"highest": 1e-4, "high": 1e-3, "medium": BOUND}  # against float64, by torch's matmul precision


def least(shape: LayerShape, batch: int, time: int) -> tuple[float, float]:
    """Bytes of the input and output, and the operations of the chunked form's four products."""
    p, n = shape.head_dim, shape.state_size
    flop = 2 * shape.rank * shape.heads * (64 * (n + p) + 2 * n * p)
    return 2 * batch * time * (shape.width + shape.inner), batch * time * flop


def state_bytes(shape: LayerShape, batch: int, state_dtype: str = "f32") -> float:
    """A step reads S, and writes it once a ring."""
    return (
        batch * math.prod(shape.state["ssm"]) * ITEM_BYTES[state_dtype] * (1 + 1 / sizes.ring_tokens(shape))
    )


def layer_inputs(
    shape: LayerShape, batch: int, time: int, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, dict[str, Tensor]]:
    torch.manual_seed(0)
    params = {name: 0.5 + 0.5 * torch.randn(size, device="cuda") for name, size in shape.parameters.items()}
    params["dt_bias"] -= 4
    return torch.randn(batch, time, shape.width, device="cuda", dtype=dtype), params


def peer_time(
    name: str, proj: Tensor, params: dict[str, Tensor], shape: LayerShape, state: LayerState, calls: int
) -> float:
    """Of upstream's SISO scan from zero or, for one token, of its step from `state`."""
    single = proj.shape[1] == 1
    inputs = peer.operands(proj[:, 0] if single else proj, params, shape)
    inputs = {key: value.contiguous() for key, value in inputs.items()}
    theirs = (lambda: peer.step(inputs, state)[:, None]) if single else (lambda: peer.scan(inputs))
    want = scan_chunked(proj[-1:].float(), params, shape, LayerState(*(part[-1:] for part in state)))[0]
    checked(f"the peer's {name}", theirs()[-1:], want)
    return timing.in_graph(lambda: [theirs() for _ in range(calls)]) / calls


def layer(
    name: str, shape: LayerShape, batch: int, time: int, with_peer: bool, state_dtype: str = "f32"
) -> tuple[Row, Work]:
    """The operator over a pool, as the runtime launches it. The last row of the batch is checked.

    Steps are timed a whole ring at a time, so that each bears its share of the writes.
    """
    calls = sizes.ring_tokens(shape) if time == 1 else 1
    proj, params = layer_inputs(shape, batch, time * calls)
    pieces, flat = (
        [piece.contiguous() for piece in proj.split(time, 1)],
        gpu.flatten_parameters(params, shape),
    )
    (pool,) = StatePool([RingLayout(shape, state_dtype)], batch, proj).layers
    slots = torch.arange(batch, dtype=torch.int32, device="cuda")
    lengths = torch.full_like(slots, time)

    def ours() -> list[Tensor]:
        return [pool.scan(shape, piece, flat, slots, lengths) for piece in pieces]

    got = torch.cat([*ours(), *ours()], 1)[-1:]
    error = checked(name, got, scan_chunked(proj[-1:].repeat(1, 2, 1).float(), params, shape)[0])
    size, flop = least(shape, batch, time)
    if time == 1:
        size, flop = size + state_bytes(shape, batch, state_dtype), 0
    row = Row(name, error, timing.in_graph(ours) / calls, size, flop)
    if with_peer and not shape.is_mimo:
        state = LayerState.zeros(shape, batch, "cuda")
        state = LayerState(*map(torch.randn_like, state)) if time == 1 else state
        row.peer_ms = peer_time(name, pieces[0], params, shape, state, calls)
    return row, ours


def _standard(proj: Tensor) -> tuple[torch.dtype, float]:
    """The dtype of the reference for this input, and the bound on the error."""
    if proj.dtype == torch.float32:
        return torch.float64, F32_BOUNDS[torch.get_float32_matmul_precision()]
    return torch.float32, BOUND


def operator(
    name: str, shape: LayerShape, batch: int, time: int, with_peer: bool, dtype: torch.dtype = torch.bfloat16
) -> tuple[Row, Work]:
    """The operator from zeros, as a module's `forward` calls it. The last row of the batch is checked."""
    proj, params = layer_inputs(shape, batch, time, dtype)

    def ours() -> Tensor:
        return scan(proj, params, shape, keep_state=False)[0]

    (wide, bound), (size, flop) = _standard(proj), least(shape, batch, time)
    error = checked(name, ours()[-1:], scan_chunked(proj[-1:].to(wide), params, shape)[0], bound)
    row = Row(name, error, timing.in_graph(ours), size * proj.itemsize / 2, flop)
    if with_peer and not shape.is_mimo:
        row.peer_ms = peer_time(name, proj, params, shape, LayerState.zeros(shape, 1, "cuda"), 1)
    return row, ours


def _gradient_error(
    name: str,
    got: tuple[Tensor, ...],
    proj: Tensor,
    params: dict[str, Tensor],
    shape: LayerShape,
    d_out: Tensor,
) -> float:
    """The worst over the parts of the input and the parameters. The reference takes a few rows at a time."""
    by_row, rows, (wide, bound) = [], max(1, 2048 // proj.shape[1]), _standard(proj)
    for row, d_row in zip(proj.detach().split(rows), d_out.split(rows), strict=True):
        row = row.to(wide).requires_grad_()
        by_row.append(
            torch.autograd.grad(scan_chunked(row, params, shape)[0], [row, *params.values()], d_row.to(wide))
        )
    d_proj, *d_params = zip(*by_row, strict=True)
    want = [*torch.cat(d_proj).split(shape.splits, -1), *(torch.stack(x).sum(0) for x in d_params)]
    return max(
        checked(name, *pair, bound)
        for pair in zip([*got[0].split(shape.splits, -1), *got[1:]], want, strict=True)
    )


@torch.enable_grad()
def training(
    name: str, shape: LayerShape, batch: int, time: int, with_peer: bool, dtype: torch.dtype = torch.bfloat16
) -> tuple[Row, Work]:
    """Forward and backward through autograd. Peak memory counts inputs and gradients too."""
    gc.collect()  # or an earlier row's memory could be freed after it has been counted
    before = torch.cuda.memory_allocated()
    proj, params = layer_inputs(shape, batch, time, dtype)
    d_out = torch.randn_like(proj[..., : shape.inner])
    leaves = [leaf.requires_grad_() for leaf in (proj, *params.values())]

    def ours() -> tuple[Tensor, ...]:
        with torch.enable_grad():
            return torch.autograd.grad(scan(proj, params, shape, keep_state=False)[0], leaves, d_out)

    def peak_mib(work: Work) -> float:
        torch.cuda.reset_peak_memory_stats()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    error = _gradient_error(name, ours(), proj, params, shape, d_out)
    row = Row(
        name,
        error,
        timing.on_device(ours),
        *(3 * x for x in least(shape, batch, time)),
        peak_mib=peak_mib(ours),
    )
    if with_peer and not shape.is_mimo:
        before += proj.nbytes  # the peer has its own copies
        inputs = {
            k: v.detach().contiguous().requires_grad_() for k, v in peer.operands(proj, params, shape).items()
        }

        def theirs() -> tuple[Tensor, ...]:
            return torch.autograd.grad(peer.scan(inputs), list(inputs.values()), d_out)

        with peer.unless_too_large():
            row.peer_ms, row.peer_peak_mib = timing.on_device(theirs), peak_mib(theirs)
    return row, ours

"""The one place through which modules run the operator between `in_proj` and `out_proj`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mamba3_model.layers.checks import check_rows, check_state
from mamba3_model.ops import gpu
from mamba3_model.ops.kernel_scan import kernel_scan
from mamba3_model.ops.reference import LayerState, scan_chunked
from mamba3_plugins.scan.loader import load_scan
from mamba3_plugins.scan.shape import LayerShape


def scan(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: LayerState | None = None,
    lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, LayerState]:
    """Map (batch, time, width) to (batch, time, inner) and the next state. `state` is left as it was.

    Rows are whole, padded (`lengths`), or packed into a batch of 1 (`cu_seqlens`) with a state row each.
    """
    rows = check_rows(proj.shape[0], proj.shape[1], lengths, cu_seqlens)
    if state is not None:
        check_state(state, shape, rows, proj.device)
    if proj.dtype in gpu.DTYPES and (device := gpu.device_of(proj)):
        return kernel_scan(
            load_scan(device, shape, gpu.DTYPES[proj.dtype]), proj, params, state, lengths, cu_seqlens
        )
    if cu_seqlens is None:
        return scan_chunked(proj, params, shape, state, lengths)
    return _scan_packed(proj, params, shape, state, cu_seqlens)


def _scan_packed(
    proj: Tensor,
    params: Mapping[str, Tensor],
    shape: LayerShape,
    state: LayerState | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, LayerState]:
    # Sequences of like length run as one padded batch. Padding all to the longest could take memory quadratic
    # in the total.
    edges = cu_seqlens.to(proj.device, torch.int64)
    lengths = edges.diff()
    sizes = torch.tensor([length.bit_length() for length in lengths.tolist()], device=proj.device)
    outputs, states, tokens, rows = [], [], [], []
    for size in sizes.unique():
        rows.append(row := (sizes == size).nonzero()[:, 0])
        steps = torch.arange(int(lengths[row].max()), device=proj.device)
        live, token = steps < lengths[row, None], edges[row, None] + steps
        start = None if state is None else LayerState(*(part[row] for part in state))
        out, end = scan_chunked(proj[0, token.where(live, 0)], params, shape, start, lengths[row])
        outputs.append(out[live])
        tokens.append(token[live])
        states.append(end)
    order = torch.cat(rows).argsort()
    after = LayerState(*(torch.cat(parts)[order] for parts in zip(*states, strict=True)))
    return torch.cat(outputs)[None, torch.cat(tokens).argsort()], after

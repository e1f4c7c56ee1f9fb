"""The Mamba-3 layer, with upstream's constructor arguments, parameter names and initial values."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_model.checkpoint.config import known_options, layer_shape
from mamba3_model.layers.inference_cache import advance
from mamba3_model.layers.interception import substitute
from mamba3_model.layers.norms import EPS, RMSNorm
from mamba3_model.ops.checks import check_integers
from mamba3_model.ops.reference import LayerState
from mamba3_model.ops.scan import scan
from mamba3_plugins.state import StateSpec

_log = logging.getLogger(__name__)


class Mamba3(nn.Module):
    """One Mamba-3 mixer: (batch, time, d_model) in and out.

    `a_activation` is "heavy_tail", the default, or "softplus" for weights trained with mamba-ssm 2.3.2.post1
    or earlier. `fuse_pregate_headwise_norm`, `chunk_size`, `dropout` and `n_layer` change no result, as
    upstream. Our own arguments avoid names like `bias`, which callers pass to upstream to no effect.
    Raises ValueError for sizes that do not fit together, and for an argument that looks misspelt.
    """

    starts_fresh = False  # set it on a layer whose state export and the runtime must not carry
    _dt_range = 0.001, 0.1, 1e-4  # for layers that were converted or unpickled, and so not constructed

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        a_activation: str | None = None,
        projection_bias: bool = False,
        scan_norm_eps: float = EPS,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if kwargs:
            known_options(kwargs, inspect.signature(Mamba3).parameters)
        self.shape = shape = layer_shape(
            d_model,
            "heavy_tail" if a_activation is None else a_activation,
            scan_norm_eps,
            d_state=d_state,
            expand=expand,
            headdim=headdim,
            ngroups=ngroups,
            rope_fraction=rope_fraction,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            A_floor=A_floor,
            is_outproj_norm=is_outproj_norm,
            is_mimo=is_mimo,
            mimo_rank=mimo_rank if is_mimo else 1,
        )
        self._form_assumed = a_activation is None
        # Upstream's attributes, for code that reads them. What is computed follows from `shape` alone.
        self.d_model, self.expand, self.chunk_size, self.layer_idx = d_model, expand, chunk_size, layer_idx
        self.d_inner, self.nheads, self.headdim = shape.inner, shape.heads, shape.head_dim
        self.d_state, self.num_bc_heads, self.num_rope_angles = shape.state_size, shape.groups, shape.angles
        self.is_mimo, self.mimo_rank, self.is_outproj_norm = shape.is_mimo, shape.rank, shape.out_norm
        self.rotary_dim_divisor, self.split_tensor_size = int(2 / rope_fraction), 2 * shape.angles
        self.fuse_pregate_headwise_norm = bool(fuse_pregate_headwise_norm and is_mimo and is_outproj_norm)

        def empty(name: str) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape.parameters[name], dtype=torch.float32, device=device))

        self.in_proj = nn.Linear(d_model, shape.width, projection_bias, device, dtype)
        self.dt_bias, self.B_bias, self.C_bias = map(empty, ("dt_bias", "B_bias", "C_bias"))
        self.B_norm = RMSNorm(shape.state_size, shape.norm_eps, device, dtype)
        self.C_norm = RMSNorm(shape.state_size, shape.norm_eps, device, dtype)
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = map(empty, ("mimo_x", "mimo_z", "mimo_o"))
        self.D = empty("D")
        if is_outproj_norm:  # only holds the weight: the scan applies it, head by head
            self.norm = RMSNorm(shape.inner, shape.norm_eps, device, dtype)
        self._dt_range = dt_min, dt_max, dt_init_floor
        self._reset_scan_parameters()  # between the projections, so that a seed gives upstream's values
        self.out_proj = nn.Linear(shape.inner, d_model, projection_bias, device, dtype)

    def reset_parameters(self) -> None:
        """Give every parameter the initial value that the constructor would, as after `to_empty`."""
        self.in_proj.reset_parameters()
        self._reset_scan_parameters()
        self.out_proj.reset_parameters()

    @torch.no_grad()
    def _reset_scan_parameters(self) -> None:
        for parameter in (self.dt_bias, self.D):
            vars(parameter)["_no_weight_decay"] = True  # read by training code written for upstream
        if self.dt_bias.is_meta:  # arithmetic on the meta device costs seconds of imports
            return
        for name, value in self.scan_parameters().items():
            value.fill_(1 / self.shape.rank if name in ("mimo_x", "mimo_o") else 1)
        low, high, floor = self._dt_range
        log_dt = torch.rand_like(self.dt_bias.float()) * (math.log(high) - math.log(low)) + math.log(low)
        dt = log_dt.exp().clamp(min=floor)
        self.dt_bias.copy_(dt + torch.log(-torch.expm1(-dt)))  # the inverse of softplus

    @property
    def A_floor(self) -> float:
        return self.shape.a_floor

    @A_floor.setter
    def A_floor(self, value: float) -> None:  # upstream reads it at every call, so a change must count
        self.shape = dataclasses.replace(self.shape, a_floor=float(value))

    @property
    def state_spec(self) -> tuple[StateSpec, ...]:
        """The name, shape and dtype of each tensor of one stream's state, in the order that calls use."""
        return self.shape.state_spec

    def scan_parameters(self) -> dict[str, Tensor]:
        """The small parameters, named and ordered as in `shape.parameters`."""
        return {name: attrgetter(name)(self) for name in self.shape.parameters}

    def run_scan(
        self, proj: Tensor, state: Any, lengths: Any, cu_seqlens: Any, keep_state: bool = True
    ) -> tuple[Tensor, Any]:
        """The part of `stream` between `in_proj` and `out_proj`."""
        if substitute.scan is not None:
            return substitute.scan(self, proj, state, lengths, cu_seqlens)
        return scan(proj, self.scan_parameters(), self.shape, state, lengths, cu_seqlens, keep_state)

    def stream(
        self,
        u: Tensor,
        state: Sequence[Tensor] | None = None,
        lengths: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, LayerState]:
        """The output for `u`, (batch, time, d_model), and the next state. Gradients flow through both.

        `state` comes from an earlier call, or is None for zeros, and is left as it was. Rows may be padded on
        the right (`lengths`), or packed into a batch of 1 (`cu_seqlens`) with one state row each.
        Raises ValueError for a wrong shape, device or length.
        """
        return self._project_and_scan(u, state, lengths, cu_seqlens, keep_state=True)

    def _project_and_scan(
        self, u: Tensor, state: Any, lengths: Any, cu_seqlens: Any, keep_state: bool
    ) -> tuple[Tensor, Any]:
        if u.ndim != 3 or u.shape[-1] != self.d_model:
            raise ValueError(f"the input must have shape (batch, time, {self.d_model}), not {tuple(u.shape)}")
        if lengths is not None and torch.is_grad_enabled():  # NaN padding would reach in_proj's gradient
            u = zero_padding(u, lengths)
        y, after = self.run_scan(self.in_proj(u), state, lengths, cu_seqlens, keep_state)
        return self.out_proj(y), after

    def forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
        *,
        state: Sequence[Tensor] | None = None,
        lengths: Tensor | None = None,
        return_state: bool = False,
    ) -> Any:
        """The output for `u` or, with `return_state`, the output and the next state, as from `stream`.

        A new sequence starts at each of `cu_seqlens`, or where `seq_idx` changes. `inference_params` is
        upstream's cache, which is updated in place; giving it with the last three arguments is a ValueError.
        """
        size = None
        if seq_idx is not None and cu_seqlens is None:
            check_integers("seq_idx", seq_idx, tuple(u.shape[:2]))
            starts = F.pad(seq_idx.diff() != 0, (1, 0), value=True).flatten().nonzero()[:, 0]
            u, size, cu_seqlens = u.flatten(0, 1)[None], u.shape, F.pad(starts, (0, 1), value=seq_idx.numel())
        if inference_params is None and type(self).stream is Mamba3.stream:
            y, state = self._project_and_scan(u, state, lengths, cu_seqlens, keep_state=return_state)
        elif inference_params is None:
            y, state = self.stream(u, state, lengths, cu_seqlens)
        elif state is not None or lengths is not None or return_state:
            raise ValueError("inference_params holds the state, so leave out state, lengths and return_state")
        else:
            y = self._advance_cache(u, cu_seqlens, inference_params)
        y = y if size is None else y.view(size)
        return (y, state) if return_state else y

    def _advance_cache(self, u: Tensor, cu_seqlens: Tensor | None, inference_params: Any) -> Tensor:
        if self.layer_idx is None:
            raise ValueError("inference_params keeps state by layer_idx; give one to the constructor")
        cache = inference_params.key_value_memory_dict
        rows = len(u) if cu_seqlens is None else len(cu_seqlens) - 1
        fresh = inference_params.seqlen_offset == 0
        if self.layer_idx not in cache or (fresh and len(cache[self.layer_idx][0]) != rows):
            cache[self.layer_idx] = self.allocate_inference_cache(rows)
        stream = functools.partial(self.stream, cu_seqlens=cu_seqlens)
        return advance(self, stream, u, cache[self.layer_idx], fresh)

    def step(
        self, u: Tensor, angle_state: Tensor, ssm_state: Tensor, k_state: Tensor, v_state: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Upstream's call for one token, (batch, d_model): the output, and the state, updated in place."""
        state = angle_state, ssm_state, k_state, v_state
        y = advance(self, self.stream, u[:, None] if u.ndim == 2 else u, state, fresh=False)
        return y[:, 0] if u.ndim == 2 else y, *state

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        inplace_state: Any = None,
        **_: Any,
    ) -> LayerState:
        """Zero state for `step`. As upstream, k and v take `dtype`, which defaults to the layer's."""
        weight = self.in_proj.weight
        angle, ssm, k, v = LayerState.zeros(
            self.shape, batch_size, weight.device if device is None else device
        )
        return LayerState(angle, ssm, k.to(dtype or weight.dtype), v.to(dtype or weight.dtype))

    # The form of A travels in a state dict's metadata, which adds no key and which upstream ignores.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["a_activation"] = self.shape.a_activation

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any) -> None:
        recorded, form = local_metadata.get("a_activation"), self.shape.a_activation
        if recorded is None and self._form_assumed:
            _warn_once(
                "These weights do not record their form of A, so heavy_tail is assumed. If they were trained "
                "with mamba-ssm 2.3.2.post1 or earlier, use Mamba3Softplus. Passing a_activation ends this."
            )
        elif recorded not in (None, form):
            _warn_once(f"Using a_activation {form}, although the state dict records {recorded}.")
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


class Mamba3Softplus(Mamba3):
    """`Mamba3` with the form of A of mamba-ssm 2.3.2.post1 and earlier, to import in that one's place."""

    def __init__(self, *args: Any, a_activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, a_activation=a_activation or "softplus", **kwargs)


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def zero_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """(batch, time, ...) with zeros past each row's length."""
    check_integers("lengths", lengths, (x.shape[0],))
    live = torch.arange(x.shape[1], device=x.device) < lengths.to(x.device)[:, None]
    return x.where(live.view(*live.shape, *[1] * (x.ndim - 2)), 0)

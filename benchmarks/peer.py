"""Upstream's SISO operators (the `mamba-ssm` package, if it is installed), set up for our rows."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba3_model import LayerState, Mamba3LM
from mamba3_plugins.scan.shape import LayerShape

# Warps, stages, register cap and chunk that upstream's own autotuning picks on an H200.
WINNERS = {
    "angle_dt.angle_dt_fwd_kernel": (2, 1, None, None),
    "angle_dt.angle_dt_bwd_kernel": (2, 3, None, None),
    "mamba3_siso_fwd.mamba3_siso_fwd_kernel": (4, 2, 256, None),
    "mamba3_siso_step.mamba3_siso_step_kernel": (2, 3, None, None),
    "mamba3_siso_bwd.mamba3_siso_bwd_kernel_dqkv": (4, 2, 256, None),
    "mamba3_siso_bwd.mamba3_siso_bwd_kernel_rotary_bias_angles": (4, 2, 256, None),
    "mamba3_siso_bwd.mamba3_siso_bwd_kernel_dzdo": (8, 3, 256, 32),
    "mamba3_siso_bwd.mamba3_siso_bwd_kernel_ddt_dtrap_dinput_states": (8, 3, 128, 256),
}

# Milliseconds on an H200 of state-spaces/mamba at e9594ce, autotuned, with the faster of its step kernels and
# its own fused model. They stand in for what the released package can't run, or runs more slowly.
RECORDED_ON = "NVIDIA H200"
RECORDED = {
    "SISO scan, 8 x 2048": 0.908,
    "SISO scan, 1 x 16384": 2.98,
    "SISO step, 128 x 1": 0.157,
    "SISO forward and backward, 8 x 2048": 3.67,
    "MIMO scan, 8 x 2048": 2.04,
    "MIMO forward and backward, 8 x 2048": 16.6,
    "siso-187m decode, 1 x 1": 0.785,
    "siso-1.5b decode, 1 x 1": 1.97,
    "siso-1.5b decode, 128 x 1": 6.24,
    "siso-1.5b prefill, 8 x 2048": 111,
    "mimo-1.5b decode, 128 x 1": 7.41,
    "siso-1.5b training, 4 x 2048": 233,
    "siso-1.5b training in a graph, 4 x 2048": 233,
}


def load(autotune: bool) -> bool:
    """Whether the peer is there. Without `autotune`, it is held to its winners, which saves many minutes."""
    if (spec := importlib.util.find_spec("mamba_ssm")) is None:
        return False
    # Its own __init__ is not run, since it imports extensions that Mamba-3 does not use.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    for name, winner in {} if autotune else WINNERS.items():
        kernel = _find(name)
        kernel.configs = [
            c
            for c in kernel.configs
            if (c.num_warps, c.num_stages, c.maxnreg, c.kwargs.get("CHUNK_SIZE")) == winner
        ]
        assert len(kernel.configs) == 1, name
    return True


def unless_too_large() -> contextlib.AbstractContextManager[object]:
    """Skips a block whose kernels need more shared memory than the GPU has."""
    return contextlib.suppress(importlib.import_module("triton").OutOfResources)


def _find(name: str) -> Any:
    module, attribute = name.split(".")
    return getattr(importlib.import_module(f"mamba_ssm.ops.triton.mamba3.{module}"), attribute)


def operands(proj: Tensor, params: Mapping[str, Tensor], shape: LayerShape) -> dict[str, Tensor]:
    """What upstream's kernels take: B and C normed, dt and A activated. Its timings leave this work out."""
    z, x, b, c, dt, a, trap, angles = proj.split(list(shape.splits), -1)
    dt, a = F.softplus(dt + params["dt_bias"]), a.float()
    normed = {
        name: F.rms_norm(value, [shape.state_size], params[key].to(proj.dtype), shape.norm_eps)[..., None, :]
        for name, value, key in (("Q", c, "C_norm.weight"), ("K", b, "B_norm.weight"))
    }
    return normed | {
        "V": x.unflatten(-1, (shape.heads, -1)),
        "Z": z.unflatten(-1, (shape.heads, -1)),
        "DT": dt.movedim(-1, 1),
        "ADT": (-(a.relu() + 1 / (1 - a.clamp(max=0))).clamp(min=shape.a_floor) * dt).movedim(-1, 1),
        "Trap": trap.movedim(-1, 1),
        "Angles": angles[..., None, :].expand(*angles.shape[:-1], shape.heads, -1),
        "Q_bias": params["C_bias"][:, 0],
        "K_bias": params["B_bias"][:, 0],
        "D": params["D"],
    }


def scan(inputs: Mapping[str, Tensor]) -> Tensor:
    return _find("mamba3_siso_combined.mamba3_siso_combined")(**inputs).flatten(-2)


def step(inputs: Mapping[str, Tensor], state: LayerState) -> Tensor:
    parts = state.angle, state.ssm, state.k[:, 0], state.v
    return _find("mamba3_siso_step.mamba3_siso_step")(**inputs, Input_States=parts)[0].flatten(-2)


def decoder(model: Mamba3LM, ids: Tensor) -> Callable[[], Tensor]:
    """One greedy step of `model` on upstream's fused add-norm and step kernels. The new state is dropped."""
    norm = importlib.import_module("mamba_ssm.ops.triton.layer_norm").rms_norm_fn
    add_norm = functools.partial(norm, eps=1e-5, prenorm=True, residual_in_fp32=True)
    shape, backbone = model.config.layer_shape, model.backbone
    states = [LayerState.zeros(shape, len(ids), ids.device) for _ in backbone.layers]

    def decode() -> Tensor:
        x, residual = backbone.embedding(ids), None
        for block, state in zip(backbone.layers, states, strict=True):
            x, residual = add_norm(x, block.norm.weight, None, residual)
            inputs = operands(block.mixer.in_proj(x), block.mixer.scan_parameters(), shape)
            x = block.mixer.out_proj(step(inputs, state))
            x, residual = add_norm(x, block.norm2.weight, None, residual)
            x = block.mlp(x)
        x, _ = add_norm(x, backbone.norm_f.weight, None, residual)
        return model.lm_head(x).argmax(-1)

    return torch.no_grad()(decode)

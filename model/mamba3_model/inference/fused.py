"""A language model on the kernels and cuBLAS, over a pool of state slots: `PooledLM` for a GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_model.inference.state_pool import StatePool
from mamba3_model.layers.blocks import Residual, Steps
from mamba3_model.layers.checks import forward_is_altered
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.ops import gpu
from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Plan
from mamba3_plugins.scan.loader import load_scan


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    width: int  # of its output, which for a gated layer is half its rows
    matvec: Plan | None  # its kernel for a single token, if that takes its sizes


class FusedLM:
    """Compiles everything in its constructor. A call never synchronises, so it can be captured in a graph.

    Its arguments are not checked: they are on the device, and `Runtime` has checked them on the host.
    """

    def __init__(self, model: Mamba3LM, pool: StatePool) -> None:
        _check_plain(model)
        self.model, self.pool, config, head = model, pool, model.config, model.lm_head.weight
        device = gpu.device_of(head)
        if device is None:
            raise ValueError(f"FusedLM needs a model on a GPU, and this one is on {head.device}")
        self.device, self.dtype = device, gpu.DTYPES[head.dtype]
        self.norm_settings = not config.rms_norm, config.norm_eps
        self.read_weights()
        matvecs = [linear.matvec for linear in self.linears.values()]
        self._matvec_tokens = 1 if all(matvecs) else 0  # the most tokens that `_MatvecSteps` take
        plans = [dense.add_norm(self.dtype, 1, config.d_model, *self.norm_settings)]
        plans += filter(None, matvecs) if self._matvec_tokens else []
        plans += [dense.swiglu(self.dtype, 1, config.mlp_width)] if config.mlp_width else []
        device.load(*(kernel for plan in plans for kernel in plan.kernels))
        load_scan(device, config.layer_shape, self.dtype)

    def read_weights(self) -> None:
        """Small parameters are copied, so call this after they change. It can be captured too."""
        model = self.model
        self.linears: dict[nn.Module, _Linear] = {}
        self.norms: dict[nn.Module, dict[str, Tensor]] = {}
        self.scans: dict[nn.Module, Tensor] = {}
        self._prepare("logits", model.lm_head, model.backbone.norm_f)
        block: Any
        for block in model.backbone.layers:
            mixer = block.mixer
            self.scans[mixer] = gpu.flatten_parameters(mixer.scan_parameters(), mixer.shape).detach()
            self._prepare("project", mixer.in_proj, block.norm)
            self._prepare("add", mixer.out_proj)
            if block.mlp is not None:
                self._prepare("gate", block.mlp.fc1, block.norm2)
                self._prepare("add", block.mlp.fc2)

    def _prepare(self, kind: str, linear: nn.Linear, norm: nn.Module | None = None) -> None:
        """Put a linear layer, and the norm before it, into the form that the kernels read."""
        weight, bias = gpu.readable(linear.weight.detach()), linear.bias
        width = len(weight) // (2 if kind == "gate" else 1)
        matvec = dense.matvec(kind, self.dtype, width, weight.shape[1], *self.norm_settings)
        self.linears[linear] = _Linear(weight, None if bias is None else bias.detach(), width, matvec)
        if norm is not None:
            named = norm.named_parameters()
            self.norms[norm] = {f"norm_{name}": gpu.readable(value.detach().float()) for name, value in named}

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, slots: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
        """Feed row i's first `lengths[i]` ids to `slots[i]`, and return float32 logits at `positions[i]`."""
        backbone, head = self.model.backbone, self.model.lm_head
        kind = _MatvecSteps if 0 < input_ids.numel() <= self._matvec_tokens else _GemmSteps
        steps = kind(self, slots, lengths, positions, input_ids.shape[1])
        residual, _ = steps.run(
            backbone.layers, backbone.embedding(input_ids).flatten(0, 1), self.pool.layers
        )
        return steps.logits(residual, backbone.norm_f, head)


class _PoolSteps(Steps):
    """Steps on (tokens, width) tensors. The residual, and each layer's pool, are updated in place."""

    def __init__(self, fused: FusedLM, slots: Tensor, lengths: Tensor, positions: Tensor, time: int) -> None:
        super().__init__(lengths)
        self.fused, self.slots, self.positions, self.time = fused, slots, positions, time

    def inlines(self, module: nn.Module, cls: type[nn.Module]) -> bool:
        return True  # `_check_plain` has refused everything else

    def scan(self, mixer: Mamba3, proj: Tensor, state: Any) -> tuple[Tensor, Any]:
        proj = proj.view(self.slots.shape[0], self.time, -1)
        out = state.scan(mixer.shape, proj, self.fused.scans[mixer], self.slots, self.lengths)
        return out.flatten(0, 1), None


class _GemmSteps(_PoolSteps):
    """cuBLAS for the products, and a kernel for the work between each two."""

    kept: Tensor | None = None  # after the last scan, no state needs the tokens whose logits are not wanted

    def scan(self, mixer: Mamba3, proj: Tensor, state: Any) -> tuple[Tensor, Any]:
        if state is self.fused.pool.layers[-1] and (self.time > 1 or self.positions.shape[1] != 1):
            rows = torch.arange(len(self.positions), device=proj.device)
            self.kept = (self.positions + self.time * rows[:, None]).flatten()
        return super().scan(mixer, proj, state)

    def norm_linear(self, residual: Residual, norm: Any, linear: Any, dtype: Any) -> tuple[Tensor, Tensor]:
        weight, bias, *_ = self.fused.linears[linear]
        return residual.base, F.linear(self._add_norm(residual, norm, dtype), weight, bias)

    def linear_add(self, base: Tensor, x: Tensor, linear: nn.Module) -> Residual:
        if self.kept is not None:
            base, x, self.kept = base.index_select(0, self.kept), x.index_select(0, self.kept), None
        weight, bias, *_ = self.fused.linears[linear]
        return Residual(base, F.linear(x, weight, bias))

    def gated_linear_add(self, base: Tensor, hidden: Tensor, linear: nn.Module) -> Residual:
        out = gpu.empty((hidden.shape[0], hidden.shape[1] // 2), hidden.dtype, hidden)
        if out.numel():
            gpu.run(self.fused.device, dense.swiglu(self.fused.dtype, *out.shape), input=hidden, out=out)
        return self.linear_add(base, out, linear)

    def logits(self, residual: Residual, norm: nn.Module, head: nn.Module) -> Tensor:
        weight = self.fused.linears[head].weight
        x = self._add_norm(residual, norm, weight.dtype)
        narrow = x.is_cuda and x.dtype != torch.float32 and x.numel()  # then take cuBLAS's float32 sums
        logits = torch.mm(x, weight.T, torch.float32) if narrow else (x @ weight.T).float()
        return logits.view(*self.positions.shape, weight.shape[0])

    def _add_norm(self, residual: Residual, norm: nn.Module, dtype: torch.dtype) -> Tensor:
        (base, branch), fused = residual, self.fused
        out = gpu.empty(base.shape, dtype, base)
        if out.numel():
            plan = dense.add_norm(fused.dtype, base.shape[0], base.shape[1], *fused.norm_settings)
            gpu.run(fused.device, plan, residual=base, input=branch, out=out, **fused.norms[norm])
        return out


class _MatvecSteps(_PoolSteps):
    """One kernel for each linear layer, with the norm before it and the gate or addition after it."""

    def norm_linear(self, residual: Residual, norm: Any, linear: Any, dtype: Any) -> tuple[Tensor, Tensor]:
        base = residual.base
        out = gpu.empty((base.shape[0], self.fused.linears[linear].width), dtype, base)
        return base, self._matvec(linear, out, residual=base, out=out, **self.fused.norms[norm])

    def linear_add(self, base: Tensor, x: Tensor, linear: nn.Module) -> Residual:
        return Residual(self._matvec(linear, base, residual=base, input=x))

    def gated_linear_add(self, base: Tensor, hidden: Tensor, linear: nn.Module) -> Residual:
        return self.linear_add(base, hidden, linear)  # the kernel that made `hidden` applied the gate

    def logits(self, residual: Residual, norm: nn.Module, head: nn.Module) -> Tensor:
        base = residual.base
        out = gpu.empty((base.shape[0], 1, self.fused.linears[head].width), torch.float32, base)
        self._matvec(head, out, residual=base, logits=out, **self.fused.norms[norm])
        return out.expand(-1, self.positions.shape[1], -1)

    def _matvec(self, linear: nn.Module, result: Tensor, **operands: Tensor) -> Tensor:
        weight, bias, _, plan = self.fused.linears[linear]
        assert plan is not None
        gpu.run(self.fused.device, plan, weight=weight, **operands)
        return result if bias is None else result.add_(bias)


def _check_plain(model: Mamba3LM) -> None:
    """Only weights are read here, so each module must be what the config would build, with no code added."""
    blanks = dict(Mamba3LM(model.config, device="meta").named_modules())
    for name, module in model.named_modules():
        blank = blanks.get(name, module)
        if name and type(module) is not type(blank):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            problem = f"is a {kind}, whose code would not run; if it is an adapter, merge it first"
        elif forward_is_altered(module):
            problem = "has a hook or a patched forward, which would not run; remove it"
        elif isinstance(module, nn.Linear) and module.bias is not None and not name.endswith("_proj"):
            problem = "has a bias, which only in_proj and out_proj may have"
        else:
            continue
        raise ValueError(f"the fused model reads plain layers' weights, and {name or 'the model'} {problem}")
    model.check_as_configured()

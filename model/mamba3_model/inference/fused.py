"""A language model on the kernels and cuBLAS, over a pool of state slots: `PooledLM` for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_model.inference.ring_pool import RingPool, zero_parts
from mamba3_model.layers.checks import forward_is_altered
from mamba3_model.layers.language_model import Backbone, Block, GatedMLP, Mamba3LM
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.layers.norms import LayerNorm, RMSNorm
from mamba3_model.ops import gpu
from mamba3_model.ops.reference import LayerState
from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Plan
from mamba3_plugins.pools import RingLayout
from mamba3_plugins.scan.loader import load_scan

_Scan = Callable[[int, Tensor], Tensor]  # a layer's, from `in_proj`'s output to `out_proj`'s input
_PLAIN = (Backbone, nn.Embedding, nn.ModuleList, Block, Mamba3, GatedMLP, RMSNorm, LayerNorm, nn.Linear)


@dataclass(frozen=True)
class _Linear:
    """A weight, the norm before it if there is one, and its kernel for a single token if that admits it."""

    weight: Tensor
    bias: Tensor | None
    norm: dict[str, Tensor]
    matvec: Plan | None


class FusedLM:
    """Compiles everything in its constructor. A call never synchronises, so it can be captured in a graph.

    Its arguments are not checked: they are on the device, and `Runtime` has checked them on the host.
    """

    def __init__(self, model: Mamba3LM, slots: int, state_dtype: str = "f32") -> None:
        _check_plain(model)
        model._check_as_configured()
        self.model, self.slots, self._config = model, slots, model.config
        head = model.lm_head.weight
        device = gpu.device_of(head)
        if device is None:
            raise ValueError(f"FusedLM needs a model on a GPU, and this one is on {head.device}")
        self._device, self._dtype = device, gpu.DTYPES[head.dtype]
        shape = self._config.layer_shape
        layout = RingLayout(shape, state_dtype)
        stacked = zero_parts(layout, head, self._config.n_layer, slots)
        self.pools = [RingPool(layout, LayerState(*parts)) for parts in zip(*stacked, strict=True)]
        self.by_slot = [part.transpose(0, 1) for part in stacked]  # so that a few calls clear or copy one
        self.state = [pool.parts for pool in self.pools]
        self._layers = [self._layer(block) for block in model.backbone.layers.children()]  # type: ignore[arg-type]
        self._head = self._linear("logits", model.lm_head, model.backbone.norm_f)
        linears = [self._head, *self._layers[0][1]]
        self._single = all(linear.matvec for linear in linears)
        plans = [self._norm_plan(1), *(linear.matvec for linear in linears if self._single)]
        if self._config.mlp_width:
            plans.append(dense.swiglu(self._dtype, 1, self._config.mlp_width))
        device.load(*(kernel for plan in plans if plan for kernel in plan.kernels))
        load_scan(device, shape, self._dtype)

    def _layer(self, block: Block) -> tuple[Tensor, list[_Linear]]:
        mixer = block.mixer
        linears = [self._linear("project", mixer.in_proj, block.norm), self._linear("add", mixer.out_proj)]
        if block.mlp is not None:
            linears += [self._linear("gate", block.mlp.fc1, block.norm2), self._linear("add", block.mlp.fc2)]
        return gpu.flatten_parameters(mixer.scan_parameters(), mixer.shape).detach(), linears

    def _linear(self, kind: str, linear: nn.Linear, norm: nn.Module | None = None) -> _Linear:
        rows, columns = linear.weight.shape
        rows //= 2 if kind == "gate" else 1
        named = norm.named_parameters() if norm is not None else ()
        return _Linear(
            gpu.readable(linear.weight.detach()),
            None if linear.bias is None else linear.bias.detach(),
            {f"norm_{name}": gpu.readable(value.detach().float()) for name, value in named},
            dense.matvec(kind, self._dtype, rows, columns, not self._config.rms_norm, self._config.norm_eps),
        )

    def _norm_plan(self, rows: int) -> Plan:
        config = self._config
        return dense.add_norm(self._dtype, rows, config.d_model, not config.rms_norm, config.norm_eps)

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, slots: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
        """Feed row i's first `lengths[i]` ids to `slots[i]`, and return float32 logits at `positions[i]`."""
        batch, time = input_ids.shape
        residual = self.model.backbone.embedding(input_ids).float().flatten(0, 1)

        def scan(layer: int, proj: Tensor) -> Tensor:
            params, _ = self._layers[layer]
            return self.pools[layer].advance(proj.view(batch, time, -1), params, slots, lengths).flatten(0, 1)

        if self._single and batch * time == 1:
            return self._one_token(residual, scan).expand(1, positions.shape[1], -1)
        wanted = None
        if time > 1 or positions.shape[1] != 1:
            wanted = (positions + time * torch.arange(batch, device=positions.device)[:, None]).flatten()
        return self._many_tokens(residual, scan, wanted).view(*positions.shape, len(self._head.weight))

    def _one_token(self, residual: Tensor, scan: _Scan) -> Tensor:
        for layer, (_, (in_proj, out_proj, *mlp)) in enumerate(self._layers):
            proj = self._matvec(in_proj, residual, out=self._empty(1, len(in_proj.weight)))
            if in_proj.bias is not None:
                proj += in_proj.bias
            self._matvec(out_proj, residual, input=scan(layer, proj))
            if out_proj.bias is not None:
                residual += out_proj.bias
            if mlp:
                hidden = self._matvec(mlp[0], residual, out=self._empty(1, self._config.mlp_width))
                self._matvec(mlp[1], residual, input=hidden)
        logits = gpu.empty((1, 1, len(self._head.weight)), torch.float32, residual)
        return self._matvec(self._head, residual, logits=logits)

    def _many_tokens(self, residual: Tensor, scan: _Scan, wanted: Tensor | None) -> Tensor:
        branch = None  # the last branch's output, which the next norm adds to the residual
        for layer, (_, (in_proj, out_proj, *mlp)) in enumerate(self._layers):
            y = scan(layer, F.linear(self._add_norm(in_proj, residual, branch), in_proj.weight, in_proj.bias))
            if layer == len(self._layers) - 1 and wanted is not None:  # no state needs the other tokens now
                y, residual = y.index_select(0, wanted), residual.index_select(0, wanted)
                if not len(wanted):
                    return residual
            branch = F.linear(y, out_proj.weight, out_proj.bias)
            if mlp:
                both = F.linear(self._add_norm(mlp[0], residual, branch), mlp[0].weight)
                hidden = self._empty(len(both), self._config.mlp_width)
                gpu.run(self._device, dense.swiglu(self._dtype, *hidden.shape), input=both, out=hidden)
                branch = F.linear(hidden, mlp[1].weight)
        return _float_product(self._add_norm(self._head, residual, branch), self._head.weight.T)

    def _empty(self, *size: int) -> Tensor:
        return gpu.empty(size, self._head.weight.dtype, self._head.weight)

    def _add_norm(self, linear: _Linear, residual: Tensor, branch: Tensor | None) -> Tensor:
        out = self._empty(*residual.shape)
        gpu.run(
            self._device, self._norm_plan(len(out)), residual=residual, input=branch, out=out, **linear.norm
        )
        return out

    def _matvec(self, linear: _Linear, residual: Tensor, **operand: Tensor) -> Tensor:
        assert linear.matvec is not None
        gpu.run(
            self._device, linear.matvec, weight=linear.weight, residual=residual, **linear.norm, **operand
        )
        (tensor,) = operand.values()
        return tensor


def _check_plain(model: Mamba3LM) -> None:
    """Only the modules' weights are read here, so none of them may have code of its own."""
    for name, module in model.named_modules():
        if name and type(module) not in _PLAIN:
            kind = f"{type(module).__module__}.{type(module).__name__}"
            problem = f"is a {kind}, whose code would not run; if it is an adapter, merge it first"
        elif forward_is_altered(module):
            problem = "has a hook or a patched forward, which would not run; remove it"
        elif isinstance(module, nn.Linear) and module.bias is not None and not name.endswith("_proj"):
            problem = "has a bias, which only in_proj and out_proj may have"
        else:
            continue
        raise ValueError(f"the fused model reads plain layers' weights, and {name or 'the model'} {problem}")


def _float_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in float32, straight from cuBLAS's accumulators where it can give them."""
    return torch.mm(a, b, torch.float32) if a.is_cuda and a.dtype != torch.float32 else (a @ b).float()

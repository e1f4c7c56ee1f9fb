"""A language model on the kernels and cuBLAS, over a pool of state slots: `PooledLM` for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_model.inference.adapters import AdapterBank
from mamba3_model.inference.linears import FusedLinear, FusedQuantizedLinear
from mamba3_model.inference.state_pool import StatePool
from mamba3_model.layers.blocks import Residual, Steps
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.quantized import LINEARS, QUANTIZED_LAYERS, QuantizedEmbedding, QuantizedLinear
from mamba3_model.ops import gpu, quantized
from mamba3_model.torch_internals import forward_is_altered
from mamba3_plugins import dense
from mamba3_plugins.cuda.launch import Plan
from mamba3_plugins.dense import qualify
from mamba3_plugins.scan.forward import early_step
from mamba3_plugins.scan.loader import load_scan


class FusedLM:
    """Compiles everything in its constructor. A call never synchronises, so it can be captured in a graph.

    Its arguments are not checked: they are on the device, and `Runtime` has checked them on the host.
    """

    def __init__(self, model: Mamba3LM, pool: StatePool) -> None:
        _check_plain(model)
        self.model, self.pool, config, head = model, pool, model.config, model.lm_head.weight
        device = gpu.device_of(model.backbone.norm_f.weight)
        if device is None:
            raise ValueError(f"FusedLM needs a model on a GPU, and this one is on {head.device}")
        self.device, self.dtype = device, gpu.DTYPES[head.dtype]
        self.norm_settings = not config.rms_norm, config.norm_eps
        self._names = {module: name for name, module in model.named_modules()}
        self.read_weights()
        self._matvec_tokens = min(map(len, self._matvecs))  # the most tokens that `_MatvecSteps` take
        plans = [dense.add_norm(self.dtype, 1, config.d_model, *self.norm_settings)]
        plans += [plan for matvecs in self._matvecs for plan in matvecs[: self._matvec_tokens]]
        plans += [dense.swiglu(self.dtype, 1, config.mlp_width)] if config.mlp_width else []
        plans += filter(None, [early_step(config.layer_shape, self.dtype, device.target, 1)])
        device.load(*(kernel for plan in plans for kernel in plan.kernels))
        load_scan(device, config.layer_shape, self.dtype)
        if isinstance(table := model.backbone.embedding, QuantizedEmbedding):
            qualify.dequantize(device, self.dtype, table.weight.packing, 1, wide=True)

    def read_weights(self) -> None:
        """Small parameters are copied, so call this after they change. It can be captured too."""
        self._matvecs: list[Sequence[Plan]] = []
        self._blocks = [self._block(block) for block in self.model.backbone.layers]
        self._head = _norm(self.model.backbone.norm_f), self._linear("logits", self.model.lm_head)
        table: Any = self.model.backbone.embedding
        self._embed = (
            partial(quantized.lookup, table.weight) if isinstance(table, QuantizedEmbedding) else table
        )

    def _block(self, block: Any) -> SimpleNamespace:
        """A block's weights in the form that the kernels read, under the names of its modules."""
        mixer, mlp = block.mixer, block.mlp
        weights = SimpleNamespace(norm=_norm(block.norm), mlp=None)
        weights.mixer = SimpleNamespace(
            shape=mixer.shape,
            params=gpu.flatten_parameters(mixer.scan_parameters(), mixer.shape).detach(),
            in_proj=self._linear("project", mixer.in_proj),
            out_proj=self._linear("add", mixer.out_proj),
        )
        if mlp is not None:
            weights.norm2 = _norm(block.norm2)
            weights.mlp = SimpleNamespace(fc1=self._linear("gate", mlp.fc1), fc2=self._linear("add", mlp.fc2))
        return weights

    def _linear(self, kind: str, layer: Any) -> FusedLinear:
        cls = FusedQuantizedLinear if isinstance(layer, QuantizedLinear) else FusedLinear
        linear = cls(self._names[layer], kind, layer.weight, layer.bias, self.device, self.norm_settings)
        self._matvecs.append(linear.matvecs)
        return linear

    @torch.no_grad()
    def __call__(
        self,
        input_ids: Tensor,
        slots: Tensor,
        lengths: Tensor,
        positions: Tensor,
        bank: AdapterBank | None = None,
    ) -> Tensor:
        """Feed row i's first `lengths[i]` ids to `slots[i]`, and return float32 logits at `positions[i]`."""
        few = input_ids.shape[1] == 1 and 0 < len(input_ids) <= self._matvec_tokens
        kind: Any = partial(_AdaptedSteps, bank) if bank else _MatvecSteps if few else _GemmSteps
        steps = kind(self, slots, lengths, positions, input_ids.shape[1])
        embedded = self._embed(input_ids).flatten(0, 1)
        return steps.logits(steps.run(self._blocks, embedded, self.pool.layers)[0], *self._head)


def _norm(norm: nn.Module) -> dict[str, Tensor]:
    return {f"norm_{name}": gpu.readable(x.detach().float()) for name, x in norm.named_parameters()}


class _PoolSteps(Steps):
    """Steps on (tokens, width) tensors. The residual, and each layer's pool, are updated in place."""

    def __init__(self, fused: FusedLM, slots: Tensor, lengths: Tensor, positions: Tensor, time: int) -> None:
        super().__init__(lengths)
        self.fused, self.slots, self.positions, self.time = fused, slots, positions, time

    def inlines(self, module: nn.Module, cls: type[nn.Module]) -> bool:
        return True  # `_check_plain` has refused everything else

    def scan(self, mixer: Any, proj: Tensor, state: Any) -> tuple[Tensor, Any]:
        proj = proj.view(self.slots.shape[0], self.time, -1)
        out = state.scan(mixer.shape, proj, mixer.params, self.slots, self.lengths, self.step_plan(mixer))
        return out.flatten(0, 1), None

    def step_plan(self, mixer: Any) -> Plan | None:
        """The embedding's launch overlaps with no other, so every step after it may fetch its state early."""
        size = self.fused.dtype, self.fused.device.target, len(self.slots)
        return early_step(mixer.shape, *size) if self.time == 1 and len(self.slots) else None


class _GemmSteps(_PoolSteps):
    """Each product on its own, and a kernel for the work between each two."""

    kept: Tensor | None = None  # after the last scan, no state needs the tokens whose logits are not wanted

    def scan(self, mixer: Any, proj: Tensor, state: Any) -> tuple[Tensor, Any]:
        if state is self.fused.pool.layers[-1] and (self.time > 1 or self.positions.shape[1] != 1):
            rows = torch.arange(len(self.positions), device=proj.device)
            self.kept = (self.positions + self.time * rows[:, None]).flatten()
        return super().scan(mixer, proj, state)

    def norm_linear(self, residual: Residual, norm: Any, linear: Any, dtype: Any) -> tuple[Tensor, Tensor]:
        return residual.base, self.product(linear, self._add_norm(residual, norm, dtype))

    def linear_add(self, base: Tensor, x: Tensor, linear: Any) -> Residual:
        if self.kept is not None:
            base, x, self.kept = base.index_select(0, self.kept), x.index_select(0, self.kept), None
        return Residual(base, self.product(linear, x))

    def gated_linear_add(self, base: Tensor, hidden: Tensor, linear: Any) -> Residual:
        out = gpu.empty((hidden.shape[0], hidden.shape[1] // 2), hidden.dtype, hidden)
        if out.numel():
            gpu.run(self.fused.device, dense.swiglu(self.fused.dtype, *out.shape), input=hidden, out=out)
        return self.linear_add(base, out, linear)

    def logits(self, residual: Residual, norm: dict[str, Tensor], head: FusedLinear) -> Tensor:
        x = self._add_norm(residual, norm, head.dtype)
        return self.wide_product(head, x).view(*self.positions.shape, head.width)

    def product(self, linear: FusedLinear, x: Tensor) -> Tensor:
        return linear(x)

    def wide_product(self, head: FusedLinear, x: Tensor) -> Tensor:
        return head.wide(x)

    def _add_norm(self, residual: Residual, norm: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        (base, branch), fused = residual, self.fused
        out = gpu.empty(base.shape, dtype, base)
        if out.numel():
            plan = dense.add_norm(fused.dtype, *base.shape, *fused.norm_settings)
            gpu.run(fused.device, plan, residual=base, input=branch, out=out, **norm)
        return out


class _AdaptedSteps(_GemmSteps):
    """Each row's adapter comes first, where its launches overlap the one before, and the product is added."""

    def __init__(self, bank: AdapterBank, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Before the embedding, whose launch overlaps with no other: the kernels read this before they wait.
        self.bank, self.adapters = bank, bank.of_slot.index_select(0, self.slots)

    def product(self, linear: FusedLinear, x: Tensor) -> Tensor:
        if linear.name not in self.bank.ranks or not x.numel():
            return linear(x)
        return linear.onto(self.bank.delta(linear.name, x, linear.rows, self.adapters), x)

    def wide_product(self, head: FusedLinear, x: Tensor) -> Tensor:
        out = super().wide_product(head, x)
        if head.name in self.bank.ranks and x.numel():
            out += self.bank.delta(head.name, x, head.width, self.adapters)
        return out


class _MatvecSteps(_PoolSteps):
    """For a few single tokens: a kernel for each linear layer, with its norm and its gate or addition."""

    def norm_linear(self, residual: Residual, norm: Any, linear: Any, dtype: Any) -> tuple[Tensor, Tensor]:
        base = residual.base
        out = gpu.empty((base.shape[0], linear.width), dtype, base)
        return base, self._matvec(linear, out, residual=base, out=out, **norm)

    def linear_add(self, base: Tensor, x: Tensor, linear: Any) -> Residual:
        return Residual(self._matvec(linear, base, residual=base, input=x))

    def gated_linear_add(self, base: Tensor, hidden: Tensor, linear: Any) -> Residual:
        return self.linear_add(base, hidden, linear)  # the kernel that made `hidden` applied the gate

    def logits(self, residual: Residual, norm: dict[str, Tensor], head: FusedLinear) -> Tensor:
        base = residual.base
        out = gpu.empty((base.shape[0], 1, head.width), torch.float32, base)
        self._matvec(head, out, residual=base, logits=out, **norm)
        return out.expand(-1, self.positions.shape[1], -1)

    def _matvec(self, linear: FusedLinear, result: Tensor, **operands: Tensor) -> Tensor:
        gpu.run(self.fused.device, linear.matvecs[len(result) - 1], **linear.operands, **operands)
        return linear.biased(result)


def _check_plain(model: Mamba3LM) -> None:
    """Only weights are read here, so each module must be what the config would build, with no code added."""
    blanks = dict(Mamba3LM(model.config, device="meta").named_modules())
    for name, module in model.named_modules():
        blank = blanks.get(name, module)
        if name and type(module) not in (type(blank), *QUANTIZED_LAYERS):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            problem = f"is a {kind}, whose code would not run; if it is an adapter, merge it first"
        elif forward_is_altered(module):
            problem = "has a hook or a patched forward, which would not run; remove it"
        elif isinstance(module, LINEARS) and module.bias is not None and not name.endswith("_proj"):
            problem = "has a bias, which only in_proj and out_proj may have"
        else:
            continue
        raise ValueError(f"the fused model reads plain layers' weights, and {name or 'the model'} {problem}")
    model.check_as_configured()

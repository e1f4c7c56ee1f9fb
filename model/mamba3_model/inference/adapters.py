"""Unmerged LoRA adapters beside one language model, and which of them each state slot uses."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba3_files.adapters import MAX_LOADED, Factors
from mamba3_model.layers.language_model import Mamba3LM
from mamba3_model.layers.quantized import LINEARS
from mamba3_model.ops import gpu
from mamba3_plugins.cuda.launch import ceil_div
from mamba3_plugins.dense.low_rank import PADDING, RANK_STEP, low_rank


class AdapterBank:
    """Adapters are numbered from 1, and 0 is the base model.

    The kernels find them through a table on the device, so a CUDA graph stays valid as adapters come and go,
    for as long as `signature` is the same.
    """

    def __init__(self, model: Mamba3LM, slots: int) -> None:
        head = model.lm_head.weight
        self._model, self._like = model, torch.empty(0, dtype=head.dtype, device=head.device)
        self._device = gpu.device_of(self._like)
        names = [name for name, part in model.named_modules() if isinstance(part, LINEARS)]
        self._table = self._like.new_zeros((len(names), MAX_LOADED + 1, 3), dtype=torch.int64)
        self._tables = dict(zip(names, self._table, strict=True))  # of `struct Factors`
        self._adapters: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
        self.of_slot = self._like.new_zeros(slots, dtype=torch.int32)
        self._measure()
        if self._device:
            plans = (low_rank(gpu.DTYPES[self._like.dtype], 1, time, 1, 1, RANK_STEP) for time in (1, 2))
            self._device.load(*(kernel for plan in plans for kernel in plan.kernels))

    def add(self, index: int, layers: Mapping[str, Factors]) -> None:
        own = {name: (self._place(down), self._place(up)) for name, (down, up) in layers.items()}
        entries = {name: [down.data_ptr(), up.data_ptr(), len(down)] for name, (down, up) in own.items()}
        self._table[:, index] = self._table.new_tensor([entries.get(x, [0, 0, 0]) for x in self._tables])
        self._adapters[index] = own
        self._measure()

    def remove(self, index: int) -> None:
        self._table[:, index] = 0
        del self._adapters[index]
        self._measure()

    def _place(self, factor: np.ndarray) -> Tensor:
        x = torch.from_numpy(factor).to(self._like.device).to(self._like.dtype)
        extra = -x.shape[1] % PADDING if self._device else 0
        return gpu.readable(F.pad(x, (0, extra)) if extra else x)

    def _measure(self) -> None:
        self.ranks: dict[str, int] = {}  # of each layer that is adapted: the largest, rounded up
        for layers in self._adapters.values():
            for name, (down, _) in layers.items():
                self.ranks[name] = max(self.ranks.get(name, 0), ceil_div(len(down), RANK_STEP) * RANK_STEP)
        self.signature = frozenset(self.ranks.items())

    def delta(self, name: str, x: Tensor, outputs: int, adapters: Tensor) -> Tensor:
        """On the kernels, what each row's adapter adds to a layer's output. `x` is (rows * time, inputs)."""
        assert self._device is not None
        out, rows = gpu.empty((len(x), outputs), x.dtype, x), len(adapters)
        plan = low_rank(gpu.DTYPES[x.dtype], rows, len(x) // rows, x.shape[1], outputs, self.ranks[name])
        gpu.run(self._device, plan, table=self._tables[name], adapters=adapters, input=x, out=out)
        return out

    @contextmanager
    def applied(self, slots: Tensor) -> Iterator[None]:
        """The reference: in this block and thread, the model's own forward applies these slots' adapters."""
        adapters, thread = self.of_slot[slots], threading.get_ident()
        rows = {index: (adapters == index).nonzero()[:, 0] for index in set(adapters.tolist()) - {0}}

        def add(name: str, layer: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
            for index, own in rows.items():
                if name in self._adapters[index] and threading.get_ident() == thread:
                    down, up = self._adapters[index][name]
                    out[own] += F.linear(inputs[0][own], down) @ up

        with ExitStack() as hooks:
            for name in self.ranks:
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(partial(add, name)))
            yield

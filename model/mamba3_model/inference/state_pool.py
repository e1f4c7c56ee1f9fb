"""A state pool in torch tensors, on any device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mamba3_model.ops import gpu
from mamba3_plugins.cuda.launch import Plan
from mamba3_plugins.pools import Layout, Pool, RingLayout
from mamba3_plugins.scan.loader import load_scan
from mamba3_plugins.scan.shape import LayerShape


class LayerPool:
    """One layer's share of a pool. Each of `parts` is (slots * rows, ...), with a stream's rows together."""

    def __init__(self, layout: Layout, parts: dict[str, Tensor]) -> None:
        self.layout, self.parts, first = layout, parts, next(iter(parts.values()))
        self._fields: dict[str, Tensor | int] = {"tag": layout.tag, "capacity": len(first), **parts}
        self._offsets = torch.arange(layout.rows, dtype=torch.int32, device=first.device)
        self._device, self._has_rings = gpu.device_of(first), isinstance(layout, RingLayout)

    def rows_of(self, slots: Tensor) -> Tensor:
        """The indices of these int32 slots' rows."""
        rows = self.layout.rows
        return slots if rows == 1 else self._offsets.add(slots[:, None], alpha=rows).flatten()

    def gather(self, rows: Tensor) -> list[Tensor]:
        """A copy of these rows of a plain layout."""
        return [part[rows] for part in self.parts.values()]

    def scatter(self, rows: Tensor, state: Sequence[Tensor]) -> None:
        for part, value in zip(self.parts.values(), state, strict=True):
            part[rows] = value.float()

    def scan(
        self,
        shape: LayerShape,
        proj: Tensor,
        params: Tensor,
        rows: Tensor,
        lengths: Tensor,
        plan: Plan | None = None,
    ) -> Tensor:
        """Advance int32 `rows` in place on the Mamba-3 kernels, and return the output. Never synchronises.

        `plan` replaces the usual launches.
        """
        assert self._device is not None
        batch, time, _ = proj.shape
        out = gpu.empty((batch, time, shape.inner), proj.dtype, proj)
        plan = plan or load_scan(self._device, shape, gpu.DTYPES[proj.dtype]).forward(
            batch, time, rings=self._has_rings
        )
        gpu.run(
            self._device, plan, proj=proj, params=params, out=out, slots=rows, lengths=lengths, **self._fields
        )
        return out

    def flush(self, rows: Tensor) -> None:
        """Add these int32 rows' rings, if they have any, to their state matrices."""
        if self._device and isinstance(self.layout, RingLayout):
            self._device.load(*(plan := self.layout.flush(len(rows))).kernels)
            gpu.run(self._device, plan, slots=rows, **self._fields)


class StatePool(Pool):
    """Lives on the device of `like`. Layers of one layout share tensors, so a few calls clear a slot."""

    def __init__(self, layouts: Sequence[Layout], slots: int, like: Tensor) -> None:
        super().__init__(layouts, slots)
        stacks = {
            layout: {
                name: gpu.empty(
                    (layouts.count(layout), slots, layout.rows, *size), torch.float32, like
                ).zero_()
                for name, size in layout.parts.items()
            }
            for layout in dict.fromkeys(layouts)
        }
        self.layers, self._device = [], like.device
        self._stacks = [stack.transpose(0, 1) for own in stacks.values() for stack in own.values()]
        self._tensors: list[Tensor] = []  # each (slots, rows, ...)
        for index, layout in enumerate(layouts):
            parts = {name: stack[layouts[:index].count(layout)] for name, stack in stacks[layout].items()}
            self._tensors += parts.values()
            self.layers.append(LayerPool(layout, {name: part.flatten(0, 1) for name, part in parts.items()}))
        self._kernels = gpu.device_of(like)
        if self._kernels:
            table = self.form.table([tensor.data_ptr() for tensor in self._tensors])
            self._table = torch.tensor(table, dtype=torch.int64, device=like.device)
            self._kernels.load(*self.form.plan.kernels)

    def clear(self, slot: int) -> None:
        for stack in self._stacks:
            stack[slot].zero_()

    def copy(self, source: int, target: int) -> None:
        for stack in self._stacks:
            stack[target].copy_(stack[source])

    def pack(self, slot: int, address: int, back: bool) -> None:
        """On the kernels, queue a copy of the slot to its packed form at `address` or, if `back`, from it."""
        assert self._kernels is not None
        if not back:
            slots = torch.full((1,), slot, dtype=torch.int32, device=self._device)
            for layer in self.layers:
                layer.flush(layer.rows_of(slots))
        gpu.run(self._kernels, self.form.plan, parts=self._table, packed=address, slot=slot, back=int(back))

    def _download(self, slot: int) -> list[np.ndarray]:
        if self._kernels is None:
            return [tensor[slot].to("cpu", copy=True).numpy() for tensor in self._tensors]
        packed = gpu.empty((self.form.size,), torch.float32, self._table)
        self.pack(slot, packed.data_ptr(), back=False)
        return self.form.split(packed.cpu().numpy())

    def _upload(self, slot: int, stored: list[np.ndarray]) -> None:
        packed = self.form.join(stored)
        if self._kernels is None:
            for tensor, array in zip(self._tensors, self.form.split(packed), strict=True):
                tensor[slot].copy_(torch.from_numpy(array))
        else:
            on_device = torch.from_numpy(packed).to(self._device)
            self.pack(slot, on_device.data_ptr(), back=True)

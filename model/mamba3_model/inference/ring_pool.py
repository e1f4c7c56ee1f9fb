"""One layer's state for many streams, in the kernels' own layout."""

from __future__ import annotations

import torch
from torch import Tensor

from mamba3_model.ops import gpu
from mamba3_model.ops.reference import LayerState
from mamba3_plugins.pools import RingLayout
from mamba3_plugins.scan import forward
from mamba3_plugins.scan.loader import load_scan


def zero_parts(layout: RingLayout, like: Tensor, *slots: int) -> LayerState:
    """Memory for new streams, with `slots` as its first axes."""
    sizes = layout.parts.values()
    return LayerState(*(gpu.empty((*slots, *size), torch.float32, like).zero_() for size in sizes))


class RingPool:
    """`parts` may be zeroed and copied slot by slot. To read or write its `ssm`, go through `layout`."""

    def __init__(self, layout: RingLayout, parts: LayerState) -> None:
        device = gpu.device_of(parts.ssm)
        assert device is not None
        self.layout, self.parts, self._device, slots = layout, parts, device, len(parts.ssm)
        self._fields: dict[str, Tensor | int] = {"tag": layout.tag, "capacity": slots, **self.parts._asdict()}
        device.load(forward.settle_kernel(layout.shape))

    def advance(self, proj: Tensor, params: Tensor, slots: Tensor, lengths: Tensor) -> Tensor:
        """The scan of (batch, time, width), with int32 slots and lengths. It never synchronises."""
        (batch, time, _), shape = proj.shape, self.layout.shape
        out = gpu.empty((batch, time, shape.inner), proj.dtype, proj)
        plan = load_scan(self._device, shape, gpu.DTYPES[proj.dtype]).forward(batch, time, rings=True)
        gpu.run(
            self._device,
            plan,
            proj=proj,
            params=params,
            out=out,
            slots=slots,
            lengths=lengths,
            **self._fields,
        )
        return out

    def settle(self, slots: Tensor) -> None:
        """Bring these int32 slots' S up to date."""
        gpu.run(self._device, forward.settle(self.layout.shape, len(slots)), slots=slots, **self._fields)

"""The routes through the scan, and what each admits."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from mamba3_plugins.cuda.launch import Target, dtype_constant
from mamba3_plugins.scan import sizes, tensor
from mamba3_plugins.scan.shape import LayerShape

# Best first. The two tensor-core routes are one source with two forms of matrix product.
ROUTES = ("wgmma", "mma", "general")
MIN_ARCH = 75
# The bf16 parts of a float32 operand, by the names that PyTorch gives the precisions of a matrix product.
PRECISIONS = {"highest": 3, "high": 2, "medium": 1}
_SHARED_KB = {80: 163, 90: 227, 100: 227}  # that a block may have; 99 on the other chips


@dataclass(frozen=True)
class Route:
    """One way to run one layer."""

    name: str
    shape: LayerShape
    dtype: str
    precision: str = "highest"  # the least that float32 products must keep

    def __post_init__(self) -> None:
        dtype_constant(self.dtype)

    @functools.cached_property
    def tiling(self) -> tensor.Tiling | None:
        """None on the general route."""
        parts = PRECISIONS[self.precision] if self.dtype == "f32" else 1
        return None if self.name == "general" else tensor.Tiling(self.shape, self.dtype, parts)

    def refusal(self, target: Target, training: bool = False) -> str | None:
        """Why the route can't run this layer's forward or backward pass on this device, or None if it can."""
        shape, arch = self.shape, target.arch
        if self.name not in ROUTES:
            return f"there is no such route; choose from {', '.join(ROUTES)}"
        if self.tiling is None:
            if arch < MIN_ARCH:
                return f"it needs sm_{MIN_ARCH} or later, and this GPU is sm_{arch}"
            if max(sizes.tile_bytes(shape, 1), sizes.step_bytes(shape, 1)) > sizes.GENERAL_SHARED_BYTES:
                layer = f"rank {shape.rank}, head width {shape.head_dim} and state size {shape.state_size}"
                limit = sizes.GENERAL_SHARED_BYTES >> 10
                return f"one token at {layer} does not fit {limit} KB of shared memory"
            return None
        if arch < 80 or (self.name == "wgmma" and arch != 90):
            return f"it needs {'sm_90' if self.name == 'wgmma' else 'sm_80 or later'}, and this is sm_{arch}"
        widths = (shape.head_dim, shape.state_size)
        if any(width % 2 or width > tensor.MAX_SIZE for width in widths) or shape.rank not in tensor.RANKS:
            return (
                f"it needs an even head width and state size of at most {tensor.MAX_SIZE}, and rank 1, 2 or 4"
            )
        needed = max(map(self.tiling.shared_bytes, tensor.BACKWARD if training else tensor.FORWARD)) >> 10
        if needed > (limit := _SHARED_KB.get(arch, 99)):
            return f"it needs {needed} KB of shared memory, and sm_{arch} has {limit}"
        return None


def admitted(
    shape: LayerShape, dtype: str, target: Target, precision: str = "highest", training: bool = False
) -> list[Route]:
    """The routes that can run a layer, best first."""
    candidates = (Route(name, shape, dtype, precision) for name in ROUTES)
    return [route for route in candidates if route.refusal(target, training) is None]

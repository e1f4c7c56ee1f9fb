"""The layers that the kernel tests vary from. Each new shape costs a compilation, so tests share these."""

from dataclasses import replace

import pytest

from mamba3_plugins.scan.shape import LayerShape

SISO = LayerShape(heads=2, head_dim=64, state_size=128, angles=32)
MIMO = replace(SISO, rank=4, is_mimo=True)
SMALL = LayerShape(heads=2, head_dim=8, state_size=16, angles=4, rank=2, is_mimo=True, out_norm=True)


def cases(*rows):
    return pytest.mark.parametrize(
        "route, shape, dtype", [pytest.param(*row[1:], id=f"{row[1]}-{row[0]}-{row[3]}") for row in rows]
    )


TENSOR_ROUTES = [
    ("small", "wgmma", SMALL, "f32"),
    ("siso", "wgmma", SISO, "bf16"),
    ("mimo", "wgmma", MIMO, "bf16"),
    ("siso", "mma", SISO, "f16"),
]
each_tensor_route = cases(*TENSOR_ROUTES)
each_route = cases(("small", "general", SMALL, "f32"), *TENSOR_ROUTES)

each_shape = cases(
    *(
        (f"P{p}N{n}", "general", LayerShape(h, p, n, n // 4, rank=r, is_mimo=r > 1, out_norm=p > 20), dtype)
        for h, p, n, r, dtype in [
            (6, 8, 24, 1, "bf16"),
            (10, 16, 16, 1, "f16"),
            (2, 48, 24, 3, "f32"),
            (2, 80, 16, 1, "f32"),
            (3, 5, 7, 2, "f32"),
        ]
    ),
    ("no-angles", "general", LayerShape(2, 16, 16, 0), "f32"),
    ("wide", "general", LayerShape(1, 128, 256, 128), "f32"),
    (
        "6-heads",
        "wgmma",
        LayerShape(6, 64, 64, 16, groups=2, out_norm=True, a_activation="softplus", a_floor=0.5),
        "f16",
    ),
    ("10-heads", "mma", LayerShape(10, 64, 64, 32, groups=5, is_mimo=True), "bf16"),
    ("odd-width", "wgmma", LayerShape(3, 64, 128, 64, rank=2, is_mimo=True, out_norm=True), "bf16"),
    ("P16N16", "mma", LayerShape(3, 16, 16, 4, rank=4, is_mimo=True), "bf16"),
    ("P24N32", "wgmma", LayerShape(3, 24, 32, 8), "f16"),
    ("P96N8", "wgmma", LayerShape(2, 96, 8, 4, rank=2, is_mimo=True, out_norm=True), "bf16"),
    ("P128N96", "mma", LayerShape(3, 128, 96, 24), "f16"),
    ("siso", "wgmma", SISO, "f32"),
)

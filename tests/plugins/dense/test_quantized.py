"""The kernels for quantised weights, and their first-use check. tests/model/inference has whole models."""

import re
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from mamba3_plugins.cuda import compiler
from mamba3_plugins.cuda.launch import Kernel, Target
from mamba3_plugins.dense import MATVEC_KINDS, matmul, qualify, quantized
from mamba3_plugins.quantized import Packing
from tests.twin import Twin


def packing(rows, columns, bits, block, tail=0):
    return Packing(bits, block, rows, columns, int(tail))


# Kind, dtype, (columns, bits, block, tail), LayerNorm and tokens.
PRODUCTS = [
    ("project", "bf16", (2048, 4, 64, 1), False, 1),
    ("gate", "bf16", (200, 8, 128, 0), True, 3),
    ("logits", "f16", (264, 8, 32, 0), False, 2),
    ("add", "f32", (36, 4, 32, 0), False, 7),
    ("add", "bf16", (4104, 8, 64, 0), False, 1),  # too long for the registers
    ("linear", "f16", (72, 4, 32, 1), False, 19),
]
MORE_PRODUCTS = [
    pytest.param(
        kind,
        dtype,
        (columns, bits, block, kind in ("project", "linear")),
        ln,
        tokens,
        marks=pytest.mark.large,
    )
    for kind in MATVEC_KINDS
    for dtype, columns, bits, block, ln, tokens in [
        ("bf16", 2048, 8, 128, False, 8),
        ("bf16", 4096, 4, 32, False, 2),
        ("f16", 768, 4, 128, True, 4),
        ("f32", 1028, 8, 64, True, 1),
    ]
]


@pytest.mark.parametrize("kind, dtype, sizes, layer_norm, tokens", PRODUCTS + MORE_PRODUCTS)
def test_each_kind_of_product(bench, kind, dtype, sizes, layer_norm, tokens):
    call = kind, dtype, packing(20, *sizes), layer_norm, 1e-5, tokens
    bench.device.load(*quantized.matvec(*call, bench.device.target.arch).kernels)
    assert qualify.matvec_fault(bench.device, *call) == ""


# Dtype, and rows, columns, bits, block and tail. Columns end within a stage or a block, or go round the ring.
MATMULS = [
    ("bf16", (20, 456, 4, 64, 4)),
    ("f16", (21, 72, 8, 32, 0)),
    ("bf16", (20, 2048, 8, 128, 3)),
    ("f16", (20, 1560, 4, 32, 0)),
    ("bf16", (20, 3824, 4, 128, 0)),
    ("bf16", (22, 1088, 4, 64, 0)),  # an odd number of scales in a row
]


def tilings(arch):
    return matmul.tilings("bf16", packing(2, 64, 4, 64), arch)


# The instructions of either, mma or wgmma, run on an sm_90.
@pytest.mark.parametrize(
    "arch, tiling",
    [pytest.param(arch, x, id=f"{arch}-{x.rows}x{x.tokens}") for arch in (80, 90) for x in tilings(arch)],
)
@pytest.mark.parametrize("dtype, sizes", MATMULS)
def test_each_tiling_of_many_tokens(bench, dtype, sizes, tiling, arch):
    if bench.device.target.arch < 80 or (arch == 90 and bench.device.target.arch != 90):
        pytest.skip("this GPU lacks the instructions")
    if bench.torch_device == "cpu" and tiling.rows * tiling.tokens * sizes[1] > 1 << 24:
        pytest.skip("too slow on the twin")
    bench.device.load(*matmul.matmul(dtype, packing(*sizes), 1, arch, matmul.Layout(tiling, 2, 1)).kernels)
    assert qualify.matmul_fault(bench.device, dtype, packing(*sizes), arch, tiling) == ""


@pytest.mark.parametrize("tail", [0, 3, 4])
@pytest.mark.parametrize("tiling", tilings(90)[2:4])
def test_the_check_fills_a_band_of_each_kind_whole_and_split(monkeypatch, tiling, tail):
    """Or a fault in any warp but the first would pass it."""
    calls = []
    monkeypatch.setattr(
        qualify, "_output_fault", lambda _, plan, *rest: calls.append(plan.launches[0].values)
    )
    qualify.matmul_fault(Twin(), "bf16", packing(20, 64, 4, 64, tail), 90, tiling)
    whole, split = calls
    assert whole["whole_rows"] == whole["rows"] and (whole["tail_rows"] > tiling.rows or not tail)
    assert tiling.rows <= split["whole_rows"] < split["rows"] - split["tail_rows"] - tiling.rows


@pytest.mark.parametrize("rows, tail", [(202, 0), (128, 0), (203, 75), (264, 136), (256, 128)])
def test_any_last_bands_may_be_split(bench, rows, tail):
    if (arch := bench.device.target.arch) < 80:
        pytest.skip("this GPU lacks the instructions")
    layout, random = packing(rows, 264, 8, 128, tail), np.random.default_rng(0)
    weight, inputs = qualify._random_weight(random, "f16", layout)
    x = random.normal(size=(5, 264)).astype(np.float16)
    for split_bands in range(1, len(range(0, rows - tail, 64)) + len(range(0, tail, 64)) + 1):
        plan = matmul.matmul("f16", layout, 5, arch, matmul.Layout(tilings(arch)[0], 2, split_bands))
        bench.device.load(*plan.kernels)
        given = inputs | {"input": x.tobytes()}
        assert qualify._output_fault(bench.device, plan, given, x @ weight.T, "f16", [("out", True)]) == ""


@pytest.mark.parametrize("rows, tail, takes", [(21, 0, False), (24, 3, False), (21, 3, True), (22, 0, True)])
def test_no_pair_of_scales_reaches_past_the_last(rows, tail, takes):
    assert bool(matmul.choose("bf16", packing(rows, 192, 4, 64, tail), 20, Target(90, 132))) == takes


def test_a_chosen_layout_gives_each_block_work_and_needs_little_scratch():
    random, chosen = Random(0), set()
    for _ in range(600):
        rows, columns = round(2 ** random.uniform(4, 18)), 8 * round(2 ** random.uniform(1, 11))
        layout = packing(rows, columns, 4, 64, random.choice([0, random.randrange(min(rows, 400))]))
        tokens, target = (
            round(2 ** random.uniform(3, 10)),
            Target(random.choice([87, 90]), random.randint(8, 140)),
        )
        if choice := matmul.choose("bf16", layout, tokens, target):
            chosen.add(choice.tiling)
            assert choice.splits <= columns / choice.tiling.depth or choice[1:] == (1, 0)
            assert matmul.matmul("bf16", layout, tokens, target.arch, choice).workspace_bytes <= 36 << 20
    assert chosen == {*tilings(87), *tilings(90)}


@pytest.mark.parametrize(
    "dtype, sizes",
    [
        ("bf16", (37, 4, 32)),
        ("f32", (200, 8, 64)),
        *(
            pytest.param(*x, marks=pytest.mark.large)
            for x in [
                ("f16", (200, 8, 64)),
                ("f16", (64, 4, 64)),
                ("bf16", (77, 8, 128)),
                ("f32", (37, 4, 64)),
            ]
        ),
    ],
)
@pytest.mark.parametrize("wide", [False, True])
def test_dequantising(bench, dtype, sizes, wide):
    bench.device.load(*quantized.dequantize(dtype, packing(1, *sizes), 1, wide).kernels)
    assert qualify.dequantize_fault(bench.device, dtype, packing(1, *sizes), wide) == ""


class Altered(Twin):
    """Runs kernels that were built with other constants."""

    def __init__(self, arch=90, **constants):
        super().__init__(arch)
        self.constants, self.identity, self.launches = constants, f"twin with {constants}", 0

    def launch(self, launch, args, stream):
        old, self.launches = launch.kernel, self.launches + 1
        self.load(
            new := Kernel.of(old.path, old.threads, old.shared_bytes, **dict(old.constants) | self.constants)
        )
        super().launch(replace(launch, kernel=new), args, stream)


def test_16_bit_products_without_tensor_cores():
    call, device = ("linear", "f16", packing(20, 72, 4, 32, 1), False, 0.0, 9), Altered(75, HAS_MMA=0)
    assert qualify.matvec_fault(device, *call) == qualify.dequantize_fault(device, *call[1:3]) == ""


def test_a_verdict_covers_the_kernel_that_adds_the_splits(empty_cache, monkeypatch):
    def passes(fault):
        monkeypatch.setattr(qualify, "matmul_fault", lambda *sizes: fault)
        return qualify.matmul(Twin(), "bf16", packing(20, 64, 4, 64, 0), 20, False) is not None

    assert passes("") and passes("it is not asked again")
    monkeypatch.setattr(matmul, "_MAX_SPLITS", 4)  # which changes only that kernel
    with pytest.warns(RuntimeWarning, match="it is wrong"):
        assert not passes("it is wrong")


def test_a_wrong_kernel_is_passed_over_and_its_verdict_is_kept(empty_cache):
    call = "gate", "bf16", packing(20, 200, 8, 128), True, 1e-5
    for launches in (1, 0):
        with pytest.warns(RuntimeWarning, match="matvec kernel failed its check on twin .* off by"):
            assert qualify.matvecs(device := Altered(LAYER_NORM=0), *call) == ()
        assert device.launches == launches


@pytest.mark.parametrize("arch", [75, 86, 90, 120])
def test_they_compile_without_spills(arch):
    pytest.importorskip("cuda.bindings")
    dtype, bits = {75: ("f16", 4), 86: ("bf16", 8), 90: ("bf16", 4), 120: ("f16", 8)}[arch]
    layout = packing(8672, 2048, bits, 64, 224)
    for plan in (
        quantized.matvec("project", dtype, layout, False, 1e-5, 1, arch),
        quantized.dequantize(dtype, layout, 1),
        *(matmul.matmul(dtype, layout, 1, arch, matmul.Layout(tiling)) for tiling in tilings(arch)),
    ):
        report = compiler.compile_kernel(plan.kernels[0], arch)[1]
        if dict(plan.kernels[0].constants).get("TOKENS", 0) > 128:  # its warps trade exactly that many
            assert "Used 168 registers" in report
        assert re.search(r"\b0 bytes spill stores", report) and not re.search("warning|serializ", report), (
            report
        )

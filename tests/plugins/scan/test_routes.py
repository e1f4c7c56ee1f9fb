"""Admission, the first-use check, launch lists, compilation and the cache."""

import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mamba3_plugins import dense, describe
from mamba3_plugins.cuda import cache, compiler
from mamba3_plugins.cuda.launch import Target
from mamba3_plugins.dense.low_rank import low_rank
from mamba3_plugins.scan import backward, forward, qualify, routes
from mamba3_plugins.scan.loader import Scan
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.scan.shape import LayerShape
from tests.plugins.shapes import MIMO, SISO, SMALL
from tests.twin import Twin

H200 = Target(90, 132)
SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 87: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}


def admitted(*args, **options):
    return [route.name for route in routes.admitted(*args, **options)]


def test_admission():
    for shape, dtype in [(SISO, "bf16"), (SISO, "f32"), (SMALL, "bf16")]:
        assert admitted(shape, dtype, H200, training=True) == ["wgmma", "mma", "general"]
    for arch in (80, 86, 87, 89, 120):
        for p, n, training in itertools.product(range(2, 129, 6), range(2, 129, 6), (False, True)):
            shape = LayerShape(2, p, n, n // 2, rank=4, is_mimo=True, out_norm=True)
            assert admitted(shape, "f16", Target(arch, 16), training=training) == ["mma", "general"]
    odd, wide, rank_3 = replace(SISO, head_dim=63), replace(SISO, state_size=130), replace(MIMO, rank=3)
    for shape, dtype, arch in [
        (SISO, "f32", 89),
        (SISO, "f16", 75),
        *((x, "f16", 90) for x in (odd, wide, rank_3)),
    ]:
        assert admitted(shape, dtype, Target(arch, 16)) == ["general"]


@pytest.mark.parametrize(
    "arch, shape, dtype, route, message",
    [
        (70, SISO, "f16", None, "sm_75 or later"),
        (80, SISO, "f16", "wgmma", "needs sm_90"),
        (90, SISO, "f16", "fast", "no such route"),
        (90, SISO, "f64", None, "f32, f16 or bf16"),
        (90, replace(MIMO, rank=64), "f16", None, "rank 64.*shared memory"),
    ],
)
def test_refusals_name_their_cause(arch, shape, dtype, route, message):
    with pytest.raises(ValueError, match=message):
        Scan(Twin(arch), shape, dtype, route)


@pytest.mark.parametrize("route, dtype", [("wgmma", "bf16"), ("mma", "f16")])
@pytest.mark.parametrize("training", [False, True])
def test_sound_routes_pass_the_first_use_check_once(bench, empty_cache, monkeypatch, route, dtype, training):
    bench.use(route, SISO, dtype)
    monkeypatch.setattr(qualify, "QUALIFIED", set())
    assert qualify.fault(bench.device, Route(route, SISO, dtype), training) == ""
    monkeypatch.setattr(qualify, "_compare", lambda *_: pytest.fail("checked twice"))
    assert qualify.fault(bench.device, Route(route, SISO, dtype), training) == ""


def test_a_tiny_layer_is_checked_on_enough_rows_to_pass(empty_cache):
    assert qualify.fault(Twin(80), Route("mma", LayerShape(1, 4, 4, 1, out_norm=True), "bf16"), True) == ""


def test_a_route_that_computes_wrongly_is_passed_over(empty_cache):
    class Faulty(Twin):
        def launch(self, launch, args, stream):
            if launch.kernel.name != "summarise":
                super().launch(launch, args, stream)

    with pytest.warns(RuntimeWarning, match="mma route failed its check.*is off by"):
        assert Scan(Faulty(80), SISO, "f16").route.name == "general"


@given(
    st.sampled_from([SISO, MIMO, SMALL, replace(SISO, heads=64), replace(SISO, head_dim=128)]),
    st.integers(0, 300),
    st.integers(0, 20000),
    st.booleans(),
)
def test_plans_cover_their_rows_within_the_workspace_bound(shape, batch, time, packed):
    route = Route("wgmma", shape, "bf16")
    plan = forward.plan(route, H200, batch, time, packed)
    assert plan.workspace_bytes <= forward.workspace_bound(route, H200, batch * time)
    for launch in plan.launches:
        assert launch.blocks > 0 and launch.kernel in forward.kernels(route)
        if time > 1:
            segments, tokens = launch.values["segments"], launch.values["segment_tokens"]
            assert (segments - 1) * tokens < time <= segments * tokens


@pytest.mark.parametrize(
    "state_size, target, reserved",  # by the engines of version 0.1.0, for one token and for 2^20
    [
        (64, H200, (4364032, 407016704)),
        (64, Target(89, 128), (2116096, 404768768)),
        (128, H200, (8723456, 679811328)),
        (128, Target(89, 128), (4229888, 675317760)),
        (128, Target(87, 16), (1058048, 672145920)),
    ],
)
def test_released_engines_reserve_enough_workspace(state_size, target, reserved):
    route = Route("mma", LayerShape(24, 64, state_size, state_size // 4), "bf16")
    for tokens, size in zip((1, 1 << 20), reserved, strict=True):
        assert forward.workspace_bound(route, target, tokens) <= size


def test_a_misspelt_parameter_is_refused_before_anything_runs():
    plan = forward.plan(Route("wgmma", SISO, "bf16"), H200, 2, 100)
    with pytest.raises(TypeError, match="scan_tensor: no parameter is named d_out or lenghts"):
        plan.run(None, 0, proj=16, lenghts=32, d_out=48)
    with pytest.raises(TypeError, match="no parameter is named omeag"):
        replace(plan, scratch={"omeag": 8}).run(None, 0)


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="split its batch"):
        forward.plan(Route("general", SISO, "bf16"), H200, 2**30, 1)


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(arch):
    pytest.importorskip("cuda.bindings")
    shape, dtype = {75: (SISO, "bf16"), 80: (MIMO, "f16"), 89: (SISO, "f16")}.get(arch, (MIMO, "bf16"))
    plans = [dense.add_norm(dtype, 1, 768, True, 1e-5), dense.swiglu(dtype, 1, 1536)]
    plans += [dense.matvec(kind, dtype, 8, 768, False, 1e-5) for kind in ("gate", "add")]
    plans += [low_rank(dtype, 1, 1 + arch % 2, 8, 8, 16)]
    kernels = {launch.kernel for plan in plans for launch in plan.launches}
    for route in routes.admitted(shape, dtype, Target(arch, 1)):
        kernels |= {*forward.kernels(route), *backward.kernels(route).values()}
    for kernel in kernels:
        code, report = compiler.compile_kernel(kernel, arch)
        assert code.startswith(b"\x7fELF") and kernel.shared_bytes <= SHARED_BYTES[arch]
        assert not re.search("warning|serializ", report), report


def test_a_damaged_or_unwritable_cache_only_costs_time(empty_cache, tmp_path, monkeypatch):
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"second") == b"first"
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"third") == b"third"
    monkeypatch.setenv("MAMBA3_CACHE", str(entry / "below-a-file"))
    assert cache.cached("key", lambda: b"fourth") == b"fourth"


def test_describe_works_with_or_without_a_gpu(empty_cache):
    assert str(cache.folder()) in describe()[-1]


def test_impossible_shapes_are_refused():
    with pytest.raises(ValueError, match="3 heads do not divide into 2 groups"):
        LayerShape(3, 8, 8, 2, groups=2)

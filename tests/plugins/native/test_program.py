"""The native library's launches against Python's, and what it does with fields and tensors that are wrong."""

import dataclasses
import functools
import random
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_plugins.cuda.launch import isqrt
from mamba3_plugins.scan import forward
from mamba3_plugins.scan.routes import Route
from mamba3_plugins.tensorrt import node, program
from mamba3_plugins.tensorrt.fields import Layer
from mamba3_plugins.tensorrt.symbolic import Trace
from tests.plugins.native.host import EACH_VERSION, Host, Refused, tensors_of
from tests.plugins.shapes import MIMO, SISO, SMALL
from tests.support import ROOT
from tests.twin import Twin

LAYER = Layer(SMALL, "f32", 1)
ADDRESSES = [0x7F0000000000 + (index << 36) for index in range(12)]
WORKSPACE = 0x7E0000000000


@pytest.fixture(scope="module", params=["core", *EACH_VERSION])
def host(request, tmp_path_factory):
    with Host(request.param, tmp_path_factory.mktemp("host"), TWIN_PRINT="1") as host:
        yield host


@functools.cache
def code(layer=LAYER, route="mma", arch=90):
    return program.encode(layer, Route(route, layer.shape, layer.dtype), Twin(arch))


def launch(host, tensors):
    size = host.bind(0, tensors, ADDRESSES[: len(tensors)])
    host.set_workspace(0, WORKSPACE)
    host.capture(0)
    return size, host.printed


@pytest.mark.parametrize(
    ("layer", "name", "multiprocessors"),
    [
        (Layer(SISO, "bf16", 3), "wgmma", 132),
        (Layer(dataclasses.replace(MIMO, heads=24, head_dim=128), "f16", None), "mma", 84),
        (Layer(SMALL, "f32", None), "mma", 8),
        (Layer(dataclasses.replace(SMALL, angles=0), "f32", 0), "general", 16),
    ],
)
def test_every_launch_and_argument_is_pythons(host, layer, name, multiprocessors):
    route, device = Route(name, layer.shape, layer.dtype), Twin(90, multiprocessors)
    host.load(layer, program.encode(layer, route, device))
    seen = set()

    def spread(bits):
        return st.integers(0, bits).flatmap(lambda size: st.integers(1 << size >> 1 or 1, 1 << size))

    @settings(max_examples=150)
    @given(spread(12), spread(20))
    def compare(batch, time):
        def record(launch, args, stream):
            kernel, overlap = launch.kernel, int(launch.overlap)
            sizes = f"{kernel.threads} {kernel.shared_bytes}"
            wanted.append(f"{kernel.entry} {launch.blocks} {sizes} {overlap} {args.hex()}")
            seen.add(kernel)

        tensors, wanted = tensors_of(layer, batch, time), []
        plan = node.plan(layer, route, device.target, batch, time)
        plan.run(
            SimpleNamespace(launch=record),
            0,
            WORKSPACE,
            **node.arguments(layer, batch, ADDRESSES[: len(tensors)]),
        )
        workspace, got = launch(host, tensors)
        assert got == wanted
        assert (
            plan.workspace_bytes <= workspace == forward.workspace_bound(route, device.target, batch * time)
        )

    compare()
    assert seen >= {*forward.scan_kernels(route).values(), forward.step_kernel(layer.shape, layer.dtype)}


def test_a_trace_has_pythons_arithmetic(host, monkeypatch):
    def values(batch, time):
        x, y = batch - 4, time - 4
        return {
            "capacity": x // y if y else -x,
            "tag": min(x % 3, 7 // (1 + y * y)),
            "ahead": isqrt(batch * time) + (x >= y),
        }

    def plan(layer, route, target, batch, time):
        (step,) = forward.plan(route, target, 1, 1).launches
        return forward.Plan((dataclasses.replace(step, values=values(batch, time)),))

    monkeypatch.setattr(node, "plan", plan)
    host.load(LAYER, code.__wrapped__())
    names, layout = forward.step_kernel(SMALL, "f32").fields
    for batch in range(1, 9):
        for time in range(1, 9):
            (line,) = launch(host, tensors_of(LAYER, batch, time))[1]
            got = dict(zip(names, layout.unpack(bytes.fromhex(line.split()[-1])), strict=True))
            assert got.items() >= values(batch, time).items()


@pytest.mark.parametrize(
    "function",
    [lambda x: x / 2, lambda x: x * 0.5, range, hash, lambda x: any(x < n for n in range(1000))],
)
def test_what_cannot_be_traced_is_an_error(function):
    trace = Trace()
    with pytest.raises(TypeError):
        list(trace.cases(lambda: function(trace.variable(0))))


@pytest.mark.parametrize(
    ("port", "change", "message"),
    [
        (0, ("f32", [3, 5, 1]), r"proj must be f32 \(3, 5, \d+\), not f32 \(3, 5, 1\)"),
        (0, ("f32", [3]), r"first is \(batch, time, width\)"),
        (1, ("f32", [7]), "params must be"),
        (2, ("int32", [2]), r"slots must be int32 \(3\)"),
        (3, ("int64", [3]), r"lengths must be int32 \(3\), not int64"),
        (4, ("int64", [1, 6]), r"pools must be int64 \(2, 6\)"),
        (5, ("f32", [3, 4, SMALL.inner]), "out must be"),
    ],
)
def test_tensors_that_the_kernels_would_overrun_are_refused(host, port, change, message):
    host.load(LAYER, code())
    tensors = tensors_of(LAYER, 3, 5)
    tensors[4] = ("int64", [9, 6])
    assert launch(host, tensors)[1]
    tensors[port] = change
    with pytest.raises(Refused, match=message):
        launch(host, tensors)
    with pytest.raises(Refused, match=message):  # even by a host that goes on to enqueue
        host.capture(0)
    with pytest.raises(Refused, match=r"needs \d inputs and"):
        launch(host, tensors[1:])


@pytest.mark.parametrize(("batch", "time"), [(1, 2**30 + 1), (2**31, 1), (2**62, 2**29), (-1, 1), (1, 0)])
def test_sizes_that_python_refuses_are_refused(host, batch, time):
    with pytest.raises(ValueError):
        node.plan(LAYER, Route("mma", SMALL, "f32"), Twin().target, batch, time)
    host.load(LAYER, code())
    with pytest.raises(Refused, match="can't take a batch of"):
        launch(host, tensors_of(LAYER, batch, time))


def test_engines_that_it_cannot_run_are_refused_with_the_remedy(host):
    released = (ROOT / "tests/data/format-v1/plugin-field.bin").read_bytes()
    for layer, data, message in [
        (released, b"", "no compiled kernels.*mamba3 build"),
        (LAYER, code(arch=86), "for sm_86, and this GPU is sm_90"),
        (LAYER, code()[:8] + struct.pack("<q", 2) + code()[16:], "format version 2.*build the library"),
        (dataclasses.replace(LAYER, pool=0), code(), "damaged.*checksum"),
    ]:
        with pytest.raises(Refused, match=message):
            host.load(layer, data)


def test_any_damage_to_the_code_is_an_error(host):
    chance, whole = random.Random(0), code()
    for at in [*range(25), *chance.sample(range(len(whole)), 40)]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        for data in (flipped, whole[: at + 1][:-1] or b"?", whole + b"\0"):
            with pytest.raises(Refused, match=r"damaged|format version"):
                host.load(LAYER, data)


def test_nonsense_under_a_good_checksum_never_crashes(host):
    chance, body, outcomes = random.Random(0), code()[24:], set()
    # The driver, not the library, judges machine code.
    kernels = [Twin.machine_code(x) for x in forward.kernels(Route("mma", SMALL, "f32"))]
    spans = [range(body.index(x) - 7, body.index(x) + len(x)) for x in kernels]
    places = [at for at in range(len(body) - 8) if not any(at in span for span in spans)]
    small = [at for at in places if struct.unpack_from("<Q", body, at)[0] < 256 and body[at]]
    for _ in range(200):
        at = chance.choice(chance.choice([small, small[:60], places]))
        word = struct.pack(
            "<q", chance.choice([0, -1, -(2**63), 2**63 - 1, 2**31, *chance.sample(range(12), 4)])
        )
        try:
            host.load(LAYER, program.seal(LAYER, body[:at] + word + body[at + 8 :] * (chance.random() > 0.1)))
            for batch, time in ((3, 1), (1, 900)):
                launch(host, tensors_of(LAYER, batch, time))
                outcomes.add("launched")
        except Refused:
            outcomes.add("refused")
    assert outcomes == {"launched", "refused"}

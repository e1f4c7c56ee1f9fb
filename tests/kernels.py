"""Fixtures that run one test on the kernels' host twin and, under `-m gpu`, on a GPU."""

import math

import pytest
import torch

from mamba3_model import LayerState
from mamba3_model.inference.state_pool import StatePool
from mamba3_model.ops import gpu
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.ops.scan import scan
from mamba3_plugins.dense import qualify as dense_qualify
from mamba3_plugins.pools import PlainLayout, RingLayout
from mamba3_plugins.scan import qualify, routes
from mamba3_plugins.scan.shape import STATE_PARTS
from tests.support import error
from tests.twin import GUARD, Twin

TORCH_DTYPES = {name: dtype for dtype, name in gpu.DTYPES.items()}
# Against float64 on the same inputs. bf16 rounds to 4e-3, f16 to 5e-4, and a scan rounds a few times over.
SCAN_BOUND = {"f32": 2e-5, "f16": 3e-3, "bf16": 2e-2}


class Bench:
    """Where a test's kernels run. All that they fill starts as NaN, between guard bytes."""

    def __init__(self, place, monkeypatch):
        self.torch_device = "cuda" if place == "gpu" else "cpu"
        self._monkeypatch, self._blocks = monkeypatch, []
        monkeypatch.setattr(gpu, "empty", self.empty)
        if place == "twin":
            twin = Twin()
            monkeypatch.setattr(gpu, "device_of", lambda tensor: twin)
            monkeypatch.setattr(qualify, "QUALIFIED", {twin.identity})
            monkeypatch.setattr(dense_qualify, "QUALIFIED", {twin.identity})
        self.device = gpu.device_of(torch.zeros(1, device=self.torch_device))

    def empty(self, size, dtype, like=None):
        block = torch.full(
            (math.prod(size) * dtype.itemsize + 2 * GUARD,), 255, dtype=torch.uint8, device=self.torch_device
        )
        self._blocks.append(block)
        return block[GUARD:-GUARD].view(dtype).view(size)

    def check_guards(self):
        for block in self._blocks:
            assert (block[:GUARD] == 255).all() and (block[-GUARD:] == 255).all(), "guard bytes changed"

    def use(self, route, shape, dtype):
        if reason := routes.Route(route, shape, dtype).refusal(self.device.target):
            pytest.skip(reason)
        self._monkeypatch.setenv("MAMBA3_ROUTE", route)

    def inputs(self, shape, dtype, batch, time, seed=0):
        """Random proj, parameters and state. Heads forget at rates from a few tokens to hundreds."""
        generator = torch.Generator().manual_seed(seed)

        def random(*size):
            return torch.randn(size, generator=generator).to(self.torch_device)

        params = {name: 0.5 + 0.5 * random(*size) for name, size in shape.parameters.items()}
        params["dt_bias"] += torch.linspace(-6, -1, shape.heads, device=self.torch_device)
        state = LayerState(*(random(batch, *size) for size in shape.state.values()))
        return random(batch, time, shape.width).to(TORCH_DTYPES[dtype]), params, state

    def compare(self, shape, dtype, proj, params, state=None, lengths=None):
        """Run the kernels, hold them to the reference in float64, and return what they gave."""
        got = scan(proj, params, shape, state, lengths)
        assert_close(got, scan_chunked(proj.double(), params, shape, state, lengths), SCAN_BOUND[dtype])
        return got


def pool_for(model, slots, ring_dtype=None):
    shape, like = model.config.layer_shape, model.backbone.norm_f.weight
    layout = RingLayout(shape, ring_dtype) if ring_dtype else PlainLayout(shape.state_spec)
    return StatePool([layout] * model.config.n_layer, slots, like)


def settled(pool, *slots):
    """The state in these slots of one layer's pool with rings."""
    pool.flush(torch.tensor(slots, dtype=torch.int32, device=pool.parts["ssm"].device))
    state = LayerState(*pool.gather(list(slots)))
    return state._replace(
        ssm=matrices_in(pool.layout, state.ssm).float().unflatten(-1, pool.layout.shape.state["ssm"][1:])
    )


def matrices_in(layout, stored):
    """A view of each head's flat state matrix, in a ring layout's `ssm` tensor."""
    values = stored.view(TORCH_DTYPES[layout.state_dtype])
    return values[..., : layout.shape.head_dim * layout.shape.state_size]


def assert_close(got, want, bound):
    errors = {"out": error(got[0], want[0])}
    for part, a, b in zip(STATE_PARTS, got[1], want[1], strict=True):
        errors[part] = error(a, b, circle=part == "angle")
    assert all(value <= bound for value in errors.values()), errors


@pytest.fixture(params=["twin", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, monkeypatch):
    bench = Bench(request.param, monkeypatch)
    yield bench
    bench.check_guards()


@pytest.fixture
def gpu_bench(monkeypatch):
    bench = Bench("gpu", monkeypatch)
    yield bench
    bench.check_guards()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MAMBA3_CACHE", str(tmp_path / "cache"))

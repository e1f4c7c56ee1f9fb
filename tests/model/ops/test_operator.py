"""The scan as a torch.library operator, and what torch.compile makes of the modules."""

import dataclasses

import pytest
import torch

from mamba3_model import Mamba3, Mamba3Config, Mamba3LM, mamba2_scan
from mamba3_model.ops.reference import scan_chunked
from mamba3_model.ops.scan import scan, scan_operator
from tests.kernels import Bench
from tests.model.helpers import SHAPES, scan_inputs
from tests.support import error

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
ROWS = {
    "whole": (2, 2, None, None),
    "padded": (2, 2, [5, 0], None),
    "packed": (1, 3, None, [0, 2, 2, 5]),
}


@pytest.fixture
def device(place, monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    if place == "twin":
        with monkeypatch.context() as patch:
            twin = Bench(place, patch).device
        monkeypatch.setattr("mamba3_model.ops.gpu.device_of", lambda tensor: twin)
    return "cuda" if place == "gpu" else "cpu"


def arguments(device, rows, with_state, dtype=torch.float32, time=5):
    batch, sequences, *edges = ROWS[rows]
    proj, params, state = scan_inputs(SHAPES["mimo"], sequences, time, dtype)
    proj, *state = (x.to(device).requires_grad_() for x in (proj[:batch], *state[: 4 * with_state]))
    params = {name: x.to(device).requires_grad_() for name, x in params.items()}
    return proj, params, state, *(x and torch.tensor(x, device=device) for x in edges)


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize(("rows", "with_state"), [("padded", False), ("packed", True)])
def test_opcheck(device, rows, with_state):
    proj, params, state, *edges = arguments(device, rows, with_state)
    rest = *edges, False, *dataclasses.astuple(SHAPES["mimo"])
    inputs = proj, list(params.values()), state
    torch.library.opcheck(torch.ops.mamba3.scan.default, (*inputs, *rest))
    grads = [torch.randn_like(x) for x in torch.ops.mamba3.scan(*inputs, *rest)]
    grads[1:] = grads[1:] if with_state else [None] * 4
    inputs = proj.detach(), *([x.detach() for x in group] for group in inputs[1:])
    torch.library.opcheck(torch.ops.mamba3.scan_backward.default, (grads, *inputs, *rest))


@pytest.mark.parametrize("place", ["cpu", "twin", GPU])
@pytest.mark.parametrize(
    ("rows", "with_state", "dtype", "time"),
    [
        ("whole", False, torch.float32, 5),
        ("whole", True, torch.float32, 0),
        ("padded", True, torch.float64, 5),
        ("packed", True, torch.float32, 5),
    ],
)
def test_the_operator_gives_the_eager_results_and_gradients(device, rows, with_state, dtype, time):
    proj, params, state, *edges = arguments(device, rows, with_state, dtype, time)

    def run(function):
        out, after = function(proj, params, SHAPES["mimo"], state or None, *edges)
        loss = sum(x.sin().sum() for x in (out, *after))
        leaves = [proj, *params.values(), *state]
        return out, *after, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    for got, want in zip(run(scan_operator), run(scan), strict=True):
        assert got.dtype == want.dtype == dtype and error(got, want) < 1e-6


def test_second_derivatives_of_the_reference_match_finite_differences():
    proj, params, *_ = arguments("cpu", "packed", False, torch.float64, 3)
    assert torch.autograd.gradgradcheck(lambda x: scan(x, params, SHAPES["mimo"])[0], [proj], fast_mode=True)


@pytest.mark.parametrize("place", ["twin", GPU])
@pytest.mark.parametrize("function", [scan, scan_operator])
def test_a_gradient_penalty_through_two_calls(device, function):
    proj, params, *_ = arguments(device, "whole", False)

    def penalty_gradients(function):
        state = function(proj, params, SHAPES["mimo"])[1]
        loss = function(proj, params, SHAPES["mimo"], state)[0].sin().sum() + proj.sin().sum()
        leaves = [proj, *params.values()]
        penalty = sum(x.square().sum() for x in torch.autograd.grad(loss, leaves, create_graph=True))
        return torch.autograd.grad(penalty, leaves, materialize_grads=True)

    for got, want in zip(penalty_gradients(function), penalty_gradients(scan_chunked), strict=True):
        assert error(got, want) < 1e-3


def compare_compiled(module, call, calls, backend):
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    for index, inputs in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got, want = call(compiled, *inputs), call(module, *inputs)
        assert error(got, want) < 1e-5
        grads = [torch.autograd.grad(y.square().sum(), list(module.parameters())) for y in (got, want)]
        assert all(error(a, b) < 1e-4 for a, b in zip(*grads, strict=True))
    return compiled


# Inductor takes a minute to build C++ for a CPU.
PLACES = [("cpu", "aot_eager"), pytest.param("gpu", "inductor", marks=pytest.mark.gpu)]
PLACES += [pytest.param("cpu", "inductor", marks=pytest.mark.large)]


@pytest.mark.parametrize(("place", "backend"), PLACES)
def test_a_layer_compiles_to_one_graph_for_all_lengths(device, backend, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.force_shape_pad", True)  # which otherwise goes by timings
    layer = Mamba3(16, d_state=8, headdim=8, device=device)
    calls = [(torch.randn(batch, time, 16, device=device),) for batch, time in ((2, 5), (3, 64), (2, 130))]
    compare_compiled(layer, lambda module, u: module(u), calls, backend)


@pytest.mark.parametrize(("place", "backend"), PLACES)
def test_the_language_model_compiles_to_one_graph_and_still_checks_lengths(device, backend):
    model = Mamba3LM(Mamba3Config(16, 1, 32, 16, {"d_state": 8, "headdim": 8}), device)
    with torch.no_grad():
        state = model(torch.ones(3, 2, dtype=torch.int64, device=device)).state

    def call(module, ids, lengths):
        return module(ids, state, lengths=torch.tensor(lengths, device=device)).logits

    calls = [(torch.randint(32, (3, time), device=device), [time, 2, 0]) for time in (5, 64, 130)]
    compiled = compare_compiled(model, call, calls, backend)
    with pytest.raises(ValueError, match="lengths holds 6"):
        call(compiled, calls[0][0], [6, 2, 0])


@pytest.mark.gpu
def test_mamba2_scan_compiles():
    x, dt, B = (torch.rand(2, 9, *size, device="cuda") for size in ((4, 8), (4,), (1, 8)))
    inputs = x, dt, -torch.ones(4, device="cuda"), B, B + 1
    assert error(torch.compile(mamba2_scan, fullgraph=True)(*inputs)[0], mamba2_scan(*inputs)[0]) < 1e-5

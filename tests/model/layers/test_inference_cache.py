"""Gradients through upstream's in-place cache: right, or said to be otherwise."""

import copy
import functools
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mamba3_model import Mamba3
from tests.support import error

pytestmark = pytest.mark.filterwarnings("ignore:Gradients stop")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def layer(request):
    torch.manual_seed(0)
    return Mamba3(16, d_state=8, headdim=8, layer_idx=0, dt_min=0.05, device=request.param)


def chunks(layer, *lengths):
    return [torch.randn(2, length, 16, device=layer.D.device) for length in lengths]


def run(layer, inputs, reentrant=None, prefix=0, by_step=False):
    """The gradients and the cache after one backward pass. The first `prefix` calls are under no_grad."""
    params = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={0: layer.allocate_inference_cache(2)})
    cache, loss, gain = (
        params.key_value_memory_dict[0],
        0,
        torch.ones_like(inputs[0][0, 0], requires_grad=True),
    )

    def call(u):
        return (gain * (layer.step(u, *cache)[0] if by_step else layer(u, inference_params=params))).sin()

    layer.zero_grad()
    for index, u in enumerate(inputs):
        u = u.clone().requires_grad_(bool(reentrant))
        with torch.set_grad_enabled(index >= prefix):
            loss = (
                loss + (call(u) if reentrant is None else checkpoint(call, u, use_reentrant=reentrant)).sum()
            )
        params.seqlen_offset += u.shape[1] * (len(inputs) > 1)
    loss.backward()
    return [p.grad for p in (gain, *layer.parameters()) if p.requires_grad] + list(cache)


def assert_same(got, want):
    assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 1e-5


@pytest.mark.parametrize("options", [{"prefix": 1}, {}, {"by_step": True}], ids=str)
def test_checkpointing_moves_neither_the_gradients_nor_the_cache(layer, options):
    inputs = chunks(layer, 5, 4, 4)
    assert_same(run(layer, inputs, False, **options), run(layer, inputs, **options))


def test_a_frozen_layer_in_a_checkpointed_region(layer):
    inputs = chunks(layer.requires_grad_(False), 5, 4)
    assert_same(run(layer, inputs, False, prefix=1), run(layer, inputs, prefix=1))


def test_reentrant_checkpointing_works_from_the_start_only(layer):
    inputs = chunks(layer, 5, 4)
    assert_same(run(layer, inputs[:1], True), run(layer, inputs[:1]))
    with pytest.raises(RuntimeError, match=r"use_reentrant=True.*layer\.stream"):
        run(layer, inputs, True, prefix=1)


def test_calls_that_cannot_be_told_apart_are_refused(layer):
    with pytest.raises(RuntimeError, match=r"same input.*layer\.stream"):
        run(layer, chunks(layer, 4) * 2, False)


@pytest.mark.parametrize("by_step", [False, True])
def test_a_gradient_that_stops_at_the_cache_is_warned_of(layer, by_step):
    inputs = chunks(layer, 5, 4)
    with pytest.warns(RuntimeWarning, match=r"Gradients stop.*layer\.stream"):
        run(layer, inputs, by_step=by_step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = run(layer, inputs, prefix=1, by_step=by_step)
    assert not [x for x in caught if "Gradients stop" in str(x.message)]
    other = copy.deepcopy(layer)
    with torch.no_grad():
        state = other.stream(inputs[0])[1]
    want = torch.autograd.grad(other.stream(inputs[1], state)[0].sin().sum(), list(other.parameters()))
    assert_same(got[1 : 1 + len(want)], want)


def two_documents(layer, inputs, reentrant=None):
    """One backward pass, after the cache of the first document has been replaced."""
    params = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})

    def call(u):
        u, plain = u.clone().requires_grad_(), functools.partial(layer, inference_params=params)
        return (plain(u) if reentrant is None else checkpoint(plain, u, use_reentrant=reentrant)).sin().sum()

    layer.zero_grad()
    with torch.no_grad():
        layer(inputs[0], inference_params=params)
    params.seqlen_offset = inputs[0].shape[1]
    loss = call(inputs[1])
    params.seqlen_offset, params.key_value_memory_dict = 0, {}
    sum(map(call, inputs[2:]), loss).backward()
    return [p.grad for p in layer.parameters()]


@pytest.mark.parametrize("count", [2, 3])
def test_a_cache_that_is_replaced_before_the_backward_pass(layer, count):
    inputs = chunks(layer, 5, 4, 3)[:count]
    assert_same(two_documents(layer, inputs, False), two_documents(layer, inputs))
    with pytest.raises(RuntimeError, match=r"use_reentrant=True"):
        two_documents(layer, inputs, True)

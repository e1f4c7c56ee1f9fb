import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mamba3_runtime import Sampler
from mamba3_runtime.text.sampling import GREEDY, NON_FINITE, Draw, pick
from tests.kernels import Bench
from tests.plugins.sampling.test_pick import picked

# The last id is padding, and the likeliest by far.
LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3, 1e6], np.float32))
ALMOST_ONE = math.nextafter(1, 0)


@pytest.fixture(scope="module", params=["host", "twin", pytest.param("gpu", marks=pytest.mark.gpu)])
def choose(request):
    def choose(logits, draws, vocab_size):
        logits = np.broadcast_to(logits, (len(draws), logits.shape[-1])).copy()
        if request.param == "host":
            return [pick(row, draw, vocab_size) for row, draw in zip(logits, draws, strict=True)]
        with pytest.MonkeyPatch.context() as patch:
            return picked(Bench(request.param, patch), logits, draws, vocab_size)

    return choose


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 0, 1, [1, 4, 2, 3]),
        (0.5, 0, 1, [1, 16, 4, 9]),
        (1e30, 0, 1, [1, 1, 1, 1]),
        (0, 0, 1, [0, 1, 0, 0]),
        (1, 2, 1, [0, 4, 0, 3]),
        (1, 99, 1, [1, 4, 2, 3]),
        (1, 0, 0.71, [0, 4, 2, 3]),
        (1, 0, 1e-12, [0, 1, 0, 0]),
        (1, 3, 0.75, [0, 4, 0, 3]),  # top-p sees what top-k left: 7/9 is enough, where 7/10 is not
    ],
)
def test_tokens_come_in_proportion(choose, temperature, top_k, top_p, weights):
    draws = [Draw(temperature, top_k, top_p, (index + 0.5) / 500) for index in range(500)]
    shares = np.bincount(choose(LOGITS, draws, 4), minlength=4) / 500
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=1 / 500)


def test_the_ends_of_the_range_take_only_kept_tokens(choose):
    draws = [Draw(1, top_k, top_p, u) for top_k, top_p in ((0, 1), (0, 0.1)) for u in (0, ALMOST_ONE)]
    assert choose(LOGITS, draws, 4) == [0, 3, 1, 1]


@pytest.mark.parametrize("draw", [GREEDY, Draw(1, 0, 1, 0.3), Draw(1, 2, 0.9, 0.3)])
def test_non_finite_rows_are_marked(choose, draw):
    logits = np.tile(LOGITS, (4, 1))
    logits[:3, 2] = np.nan, np.inf, -np.inf
    assert choose(logits, [draw] * 4, 4) == [NON_FINITE] * 3 + [1]


draws = st.just(GREEDY) | st.builds(
    Draw,
    st.floats(1e-6, 100),
    st.integers(0, 400),
    st.just(1.0) | st.floats(1e-9, 1),
    st.floats(0, ALMOST_ONE),
)


@given(st.lists(draws, min_size=1, max_size=5), st.integers(0, 99))
def test_a_row_gets_the_same_token_in_any_company(choose, draws, seed):
    logits = np.random.default_rng(seed).normal(0, 3, (len(draws), 304)).astype(np.float32)
    together = choose(logits, draws, 300)
    assert together == [choose(row, [draw], 300)[0] for row, draw in zip(logits, draws, strict=True)]
    assert all(0 <= token < 300 for token in together)


def test_a_seed_fixes_the_draws():
    def numbers(seed):
        sampler = Sampler(seed=seed)
        return [sampler.draw().uniform for _ in range(3)]

    assert numbers(0) == numbers(0) == [0.8444218515250481, 0.7579544029403025, 0.420571580830845]
    assert numbers(1) != numbers(-1)
    assert numbers(None) != numbers(None)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, math.nan, math.inf, "1"]),
        ("top_k", [-1, 1.5]),
        ("top_p", [0, 1.1, math.nan]),
        ("seed", [0.5, "a"]),
    ],
)
def test_bad_settings_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            Sampler(**{name: value})

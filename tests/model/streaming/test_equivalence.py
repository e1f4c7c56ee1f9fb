"""What can't be streamed is refused by name."""

import os

import pytest
import torch
from torch import nn

from mamba3_export import ExportError, export
from mamba3_runtime import Runtime
from tests.modules import zoo
from tests.modules.zoo import Chain, layer, over_time

X = torch.zeros(1, 6, 8)  # an example with nothing in it must not blind the comparison


def around(part):
    return Chain(lambda m, x: m.mixer(over_time(m.part, x)[:, : x.shape[1]]), part=part)


def test_a_refused_module_leaves_no_bundle(tmp_path):
    message = r"a norm over time: group_norm in part \(GroupNorm\).*whole_sequence=True"
    with pytest.raises(ExportError, match=message):
        export(around(nn.GroupNorm(2, 8)), tmp_path / "bundle", example_inputs=(X,))
    assert os.listdir(tmp_path) == []


CAUSES = {
    r"norm over time: group_norm in part": lambda: around(nn.GroupNorm(2, 8)),
    r"flip over time.*starts_fresh = True on back": lambda: zoo.bidirectional(fresh=False),
    r"flip over time in the forward": lambda: Chain(lambda m, x: m.mixer(x).flip(1)),
    r"pooling over time that feeds earlier": lambda: Chain(lambda m, x: m.mixer(x - x.mean(1)[:, None])),
    r"indexing in the forward": lambda: Chain(lambda m, x: m.mixer(x)[:, 0]),
    r"recurrent layer.*gru in rnn": lambda: Chain(
        lambda m, x: m.mixer(m.rnn(x)[0]), rnn=nn.GRU(8, 4, batch_first=True, bidirectional=True)
    ),
    r"positions that start again": lambda: Chain(
        lambda m, x: m.mixer(x + torch.linspace(0, 1, x.shape[1])[:, None])
    ),
    # Neither an intended backward pass nor a large offset may hide another fault.
    r"running total over time: cummax": lambda: Chain(
        lambda m, x: m.mixer(x.cummax(1)[0]) + m.back(x.flip(1)).flip(1), back=layer(fresh=True)
    ),
    r"a roll over time": lambda: Chain(lambda m, x: 1e4 + m.mixer(x) + (x - x.roll(1, 1)).abs()),
    r"depends on the others in its batch": lambda: Chain(lambda m, x: m.mixer(x - x.mean(0))),
    r"same call twice gives two results": lambda: Chain(lambda m, x: m.mixer(x + torch.randn_like(x))),
    r"'mixer' does not run along time.*starts_fresh": lambda: Chain(
        lambda m, x: m.mixer(x.transpose(0, 1)).transpose(0, 1)
    ),
    r"'output' must be \(batch, time, ...\)": lambda: Chain(lambda m, x: m.mixer(x).transpose(0, 1)),
    r"its own state, lengths": lambda: Chain(
        lambda m, x: m.mixer.stream(x, m.mixer.stream(x)[1], torch.tensor([1]))[0]
    ),
    r"any batch and length.*RuntimeError": lambda: Chain(lambda m, x: m.mixer(x.view(1, 6, 8))),
    r"NaN or infinity in 'output'": lambda: Chain(lambda m, x: m.mixer(x) / 0),
    r"calls none of": lambda: Chain(lambda m, x: x),
    r"'x' names both": lambda: Chain(lambda m, x: {"x": m.mixer(x)}),
    r"can't be named 'lengths'": lambda: Chain(lambda m, x: {"lengths": m.mixer(x)}),
    r"is wrapped by torch.compile": lambda: torch.compile(Chain(lambda m, x: m.mixer(x)), backend="eager"),
    r"holds no mamba3_model.Mamba3": lambda: nn.Linear(8, 8),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named(cause):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=cause):
        Runtime.from_module(CAUSES[cause](), (X,))


def delayed(x, frames):
    """Spelt so that no state is carried for it."""
    at = torch.arange(x.shape[1])
    return (at[:, None] - frames == at).to(x.dtype) @ x


@pytest.mark.parametrize(
    ("embed", "example"),
    [
        (lambda m, x: m.table(x), torch.ones(1, 6, dtype=torch.int64)),
        (lambda m, x: m.table(x), torch.tensor([[8]])),
        (lambda m, x: nn.functional.one_hot(x, 8).float(), torch.zeros(1, 6, dtype=torch.int64)),
        (lambda m, x: x / 255, torch.zeros(1, 6, 8, dtype=torch.uint8)),
        (lambda m, x: x.float(), torch.ones(1, 6, 8, dtype=torch.bool)),
    ],
)
def test_an_example_of_constant_integers_hides_nothing(embed, example):
    torch.manual_seed(0)
    table = nn.Embedding(9, 8)
    Runtime.from_module(Chain(lambda m, x: m.mixer(embed(m, x)), table=table), example).close()
    with pytest.raises(ValueError, match="flip over time"):
        Runtime.from_module(Chain(lambda m, x: m.mixer(embed(m, x).flip(1)), table=table), example)


@pytest.mark.parametrize("large", [lambda h: 1e5 * h, lambda h: 101325 + h])
def test_a_large_feature_hides_no_fault_in_a_small_one(large):
    def forecaster(frames):
        return Chain(lambda m, x: torch.cat([large(m.mixer(x)), delayed(x[..., :1], frames)], -1))

    torch.manual_seed(0)
    Runtime.from_module(forecaster(0), X).close()
    with pytest.raises(ValueError, match=r"feature \[8\] of 'output' is off"):
        Runtime.from_module(forecaster(1), X)


def test_a_window_is_caught_up_to_the_examples_length():
    torch.manual_seed(0)
    example = torch.randn(1, 400, 8)
    Runtime.from_module(Chain(lambda m, x: m.mixer(x)), example).close()
    with pytest.raises(ValueError, match="would not give its whole-sequence result"):
        Runtime.from_module(Chain(lambda m, x: m.mixer(x + delayed(x, 300))), example)


def test_an_error_in_forward_says_which_axes_were_taken_for_time():
    policy = zoo.make("policy")
    with pytest.raises(ValueError, match="second axis of observation, previous, goal is taken to be time"):
        Runtime.from_module(policy, policy.example(1, 2))  # as many frames as a goal has values


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "needs example_inputs"),
        ((), "at least one tensor"),
        ((3,), "'x' must be a .* tensor, not int"),
        ((X, torch.zeros(2, 6)), "same batch axis"),
        ((X.cfloat(),), "complex64"),
    ],
)
def test_bad_examples(example, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(zoo.interleaved(), tmp_path, example_inputs=example)


def test_what_only_looks_like_a_fault_is_accepted():
    def function(m, x):
        h = m.mixer(over_time(m.pointwise, x).flip(2))
        return m.norm(h.flip(1)).flip(1).softmax(-1)

    Runtime.from_module(Chain(function, pointwise=nn.Conv1d(8, 8, 1), norm=nn.LayerNorm(8)), X).close()


def test_features_that_are_mostly_zero_or_only_rounding_are_accepted():
    def function(m, x):
        h, past = m.wide(m.mixer(x)), m.wide(x)
        rounding = torch.stack([(y - y.mean(-1, keepdim=True)).mean(-1) for y in (h, past)], -1)
        return torch.cat([h, (h - 3 * h.std(-1, keepdim=True)).relu(), rounding], -1)

    torch.manual_seed(0)
    Runtime.from_module(Chain(function, wide=nn.Linear(8, 1024)), torch.randn(1, 6, 8)).close()


def test_a_branch_that_the_example_takes_and_the_trace_does_not_is_caught(tmp_path):
    torch.manual_seed(0)
    module = Chain(lambda m, x: m.mixer(x) * (2 if x.shape[1] > 280 else 1))
    with pytest.raises(ExportError, match="time > 280"):
        export(module, tmp_path / "bundle", torch.randn(1, 300, 8), whole_sequence=True)
    assert os.listdir(tmp_path) == []

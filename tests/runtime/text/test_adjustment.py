"""Bias, penalties and min-p: their meaning, and that every way to generate gives the same tokens."""

import asyncio
import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from mamba3_runtime import NonFiniteError, Sampler, Scheduler, generate
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.sampling import Draw, pick
from mamba3_runtime.text.tokenizer import ByteTokenizer
from tests.runtime.serving import Tap, alone, load, log_softmax, solo, solo_tokens
from tests.runtime.targets import TEXT_BUNDLE

PROMPT = list(b"a penalty sees the whole of this prompt, however it is cut")
OPTIONS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"frequency_penalty": -0.4},
    {"presence_penalty": 2},
    {"logit_bias": {3: 4.5, 32: 3, 101: -100}},
    {"min_p": 0.5},
    {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.3,
        "presence_penalty": -1.5,
        "logit_bias": {3: 2, 32: -1.5},
        "min_p": 0.1,
        "top_k": 30,
        "top_p": 0.8,
    },
]


def processed(logits, prompt, made, temperature, options):
    """transformers' processors in vLLM's order, with OpenAI's formula for the penalties that it lacks."""
    ids, scores = torch.tensor([[*prompt, *made]]), torch.tensor(logits[None])
    if biases := options.get("logit_bias"):
        scores = hf.SequenceBiasLogitsProcessor({(k,): float(v) for k, v in biases.items()})(ids, scores)
    scores = hf.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))(ids, scores)
    for token, count in Counter(made).items():
        scores[0, token] -= count * options.get("frequency_penalty", 0) + options.get("presence_penalty", 0)
    warpers = [
        hf.TemperatureLogitsWarper(temperature),
        hf.MinPLogitsWarper(options.get("min_p", 0.0)),
        hf.TopKLogitsWarper(options.get("top_k", len(logits))),
        hf.TopPLogitsWarper(options.get("top_p", 1.0)),
    ]
    return hf.LogitsProcessorList(warpers)(ids, scores)[0]


def expected(prompt, count, seed, options):
    made, numbers = [], Sampler(seed=seed)
    with alone().open() as stream:
        for _ in range(count):
            logits = stream.feed(made[-1:] or prompt, last_only=True)[0]
            mass = processed(logits, prompt, made, 0.8, options).double().softmax(0).cumsum(0)
            made.append(int(torch.searchsorted(mass, numbers.draw().uniform, right=True)))
    return made


@pytest.fixture(scope="module")
def runtime():
    with load(3) as loaded:
        yield loaded


@pytest.mark.parametrize("options", OPTIONS)
def test_each_token_has_the_probability_that_transformers_gives(options):
    random, prompt, made = np.random.default_rng(0), list(range(20, 40)), []
    sampler = Sampler(0.8, seed=0, **options).start(prompt)
    for _ in range(12):
        logits = random.normal(0, 2, 128).astype(np.float32)
        logits[[25, 70]] += 4  # so that tokens repeat
        want = processed(logits, prompt, made, 0.8, options).softmax(0).numpy()
        draws = [
            Draw(0.8, options.get("top_k", 0), options.get("top_p", 1), (i + 0.5) / 100) for i in range(100)
        ]
        got = [pick(logits, draw, 128, sampler.adjustment) for draw in draws]
        np.testing.assert_allclose(np.bincount(got, minlength=128) / 100, want, atol=0.01)
        assert want[got].all()
        made.append(sampler.choose(logits, 128))
    assert len(set(made)) < len(made)


@pytest.mark.parametrize("options", OPTIONS)
def test_sample_and_generate_follow_transformers(runtime, options):
    want = expected(PROMPT, 60, 1, options)
    assert want != expected(PROMPT, 60, 1, {})
    assert solo_tokens(PROMPT, 60, Sampler(0.8, seed=1, **options)) == want
    pieces = generate(runtime, PROMPT, max_tokens=60, temperature=0.8, seed=1, **options)
    assert "".join(pieces) == bytes(want).decode(errors="replace")


@pytest.mark.parametrize("logprobs", [None, 1])
def test_scheduled_generations_are_unchanged_by_cuts_parking_forks_and_company(runtime, logprobs):
    cases = [(options, seed) for seed, options in enumerate([{}, *OPTIONS])]
    with Scheduler(runtime, block_tokens=7) as scheduler:
        for count in (20, 270):  # the prompt is cached the second time, and unread generations are parked
            running = [
                scheduler.generate(
                    PROMPT, max_tokens=count, sampler=Sampler(0.8, seed=seed, **options), logprobs=logprobs
                )
                for options, seed in cases
            ]
            for (options, seed), generation in reversed(list(zip(cases, running, strict=True))):
                tokens = list(generation)
                ids = [token.id for token in tokens]
                assert ids == solo_tokens(PROMPT, count, Sampler(0.8, seed=seed, **options))
                assert count == 20 or generation.cached_tokens > len(PROMPT) // 2
                if logprobs:  # they are the model's own
                    own = log_softmax(solo(PROMPT + ids[:-1])[-count:])[range(count), ids]
                    np.testing.assert_allclose([token.logprob for token in tokens], own, atol=1e-3)
        assert scheduler.stats().swaps


def test_generations_that_share_a_sampler_keep_their_own_histories(runtime):
    sampler = Sampler(0, frequency_penalty=2, repetition_penalty=3)
    want = [solo_tokens(prompt, 20, sampler.start([])) for prompt in (PROMPT, [7])]
    with Scheduler(runtime) as scheduler:
        running = [scheduler.generate(prompt, max_tokens=20, sampler=sampler) for prompt in (PROMPT, [7])]
        assert [[token.id for token in tokens] for tokens in running] == want


def test_a_fork_is_told_its_prompt_and_a_restored_stream_goes_on(runtime):
    options = {"repetition_penalty": 0.3, "frequency_penalty": 0.5}
    with runtime.open() as parent:
        parent.feed(PROMPT[:-1])
        stream, sampler, ids = parent.fork(), Sampler(0.8, seed=2, **options).start(PROMPT), PROMPT[-1:]
    for _ in range(20):
        ids.append(runtime.sample({stream: ids[-1:]}, {stream: sampler})[stream])
        stream = runtime.resume(stream.park())
    stream.close()
    assert ids[1:] == expected(PROMPT, 20, 2, options)


def test_a_refused_call_changes_no_sampler(runtime):
    with runtime.open() as a, runtime.open() as b:
        sampler = Sampler(0.8, seed=1, repetition_penalty=0.2)
        with pytest.raises(ValueError, match="give each its own"):
            runtime.sample({a: [1, 2], b: [3]}, {a: sampler, b: sampler})
        with pytest.raises(ValueError, match="logit_bias has token id 256"):
            runtime.sample({a: [1, 2], b: [3]}, {a: sampler, b: Sampler(logit_bias={256: 1})})
        assert a.length == 0
        runtime.sample({a: [1], b: [3]}, dict.fromkeys((a, b), Sampler(min_p=0.1, logit_bias={1: 1})))
    assert solo_tokens(PROMPT, 20, sampler) == expected(PROMPT, 20, 1, {"repetition_penalty": 0.2})


def test_a_history_goes_on_when_another_row_is_not_finite():
    with load(2) as runtime, runtime.open() as good, runtime.open() as bad:
        Tap(runtime).spoil = lambda batch, outputs: outputs["logits"][1:].fill(np.nan)
        samplers = {x: Sampler(0, presence_penalty=2) for x in (good, bad)}
        with pytest.raises(NonFiniteError) as caught:
            runtime.sample({good: [1], bad: [1]}, samplers)
        assert samplers[good].adjustment.table.entries["token"].tolist() == [caught.value.results[good]]
        assert not len(samplers[bad].adjustment.table.entries)


def test_neutral_options_take_the_plain_path():
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "repetition_penalty": 1, "logit_bias": {5: 0}}
    assert Sampler(min_p=0, **neutral).adjustment is Sampler(0, min_p=0.5).adjustment is None


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_extreme_repetition_penalty_still_gives_tokens(penalty):
    assert len(solo_tokens(list(range(256)), 3, Sampler(1e30, repetition_penalty=penalty, min_p=1e-300))) == 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("frequency_penalty", [-2.1, 2.1, math.nan, "1", None]),
        ("presence_penalty", [-2.1, math.inf]),
        ("repetition_penalty", [0, -1, math.inf, math.nan, "1"]),
        ("min_p", [-0.1, 1.1, math.nan]),
        ("logit_bias", [[1], {"1": 1}, {-1: 1}, {256: 1}, {2**70: 1}, {True: 1}, {1: 101}, {1: math.nan}]),
        ("stop_token_ids", [5, "5", [-1], [256], [1.0], None]),
        ("ignore_eos", ["no", None]),
    ],
)
def test_bad_options_are_refused_by_name(runtime, name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            generate(runtime, "a", **{name: value})


def test_the_scheduler_refuses_a_bias_outside_the_vocabulary_at_once(runtime):
    with Scheduler(runtime) as scheduler, pytest.raises(ValueError, match="logit_bias"):
        scheduler.generate([1], sampler=Sampler(logit_bias={256: 1}))


class WithEos(ByteTokenizer):
    eos_ids, special_tokens = (ord("e"),), {ord("e"): "e"}


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "abcd", "stop"),
        ({"ignore_eos": True}, "abcdfg", "length"),
        ({"stop_token_ids": [ord("c")]}, "ab", "stop"),
        ({"stop_token_ids": [ord("g")]}, "abcd", "stop"),
        ({"stop_token_ids": [ord("g")], "ignore_eos": True}, "abcdf", "stop"),
    ],
)
def test_where_stop_tokens_and_eos_end_the_text(options, text, reason):
    completion = Completion(WithEos(), [1], 7, **options)
    pieces = [completion.push(token) for token in b"abcdefg" if not completion.finish_reason]
    assert ("".join(pieces), completion.finish_reason) == (text, reason)


def test_generate_and_complete_take_the_stop_options(runtime, monkeypatch):
    monkeypatch.setitem(vars(runtime), "tokenizer", WithEos())
    settings = {"temperature": 0, "logit_bias": {ord("e"): 100, ord("a"): 70, ord("b"): 40}}
    settings["frequency_penalty"] = 2  # which wears each down to the next

    async def completed(**options):
        with Scheduler(runtime) as scheduler:
            return "".join([x async for x in scheduler.complete("a", sampler=Sampler(**settings), **options)])

    texts = []
    for options in ({}, {"ignore_eos": True, "stop_token_ids": [ord("b")]}):
        texts.append("".join(generate(runtime, "a", **settings, **options)))
        assert asyncio.run(completed(**options)) == texts[-1]
    assert texts[0] == "" and set(texts[1]) == {"a"}


def test_the_command_passes_every_option_on(mamba3):
    options = OPTIONS[-1] | {"temperature": 0.8, "seed": 1}
    ids = expected(PROMPT, 30, 1, options)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if key != "logit_bias"]
    flags += ["--logit-bias", "3=2", "--logit-bias", "32=-1.5", "--ignore-eos", f"--stop-token-id={ids[-1]}"]
    command = ["generate", str(TEXT_BUNDLE), "--device=cpu", "--prompt", bytes(PROMPT).decode()]
    assert mamba3(*command, *flags)[1] == bytes(ids[: ids.index(ids[-1])]).decode(errors="replace") + "\n"
    assert "ID=BIAS" in mamba3(*command, "--logit-bias", "3:2")[2]

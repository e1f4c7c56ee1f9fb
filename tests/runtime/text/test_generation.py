import pytest

from mamba3_runtime import Runtime, Sampler, generate
from tests.runtime.targets import ORT, TEXT_BUNDLE


@pytest.fixture(scope="module")
def runtime():
    with Runtime.load(TEXT_BUNDLE, max_streams=3, device="cpu") as loaded:
        yield loaded


def text(runtime, **options):
    return "".join(generate(runtime, "Mamba é", **{"max_tokens": 60} | options))


def test_greedy_text_follows_the_largest_logit(runtime):
    ids, chosen = list("Mamba é".encode()), []
    with runtime.open() as stream:
        for _ in range(60):
            ids = [int(stream.feed(ids)[-1].argmax())]
            chosen += ids
    assert text(runtime, temperature=0) == text(runtime, top_k=1) == bytes(chosen).decode(errors="replace")


def test_a_seed_gives_the_same_text_in_any_company(runtime):
    with runtime.open() as a, runtime.open() as b:
        inputs, chosen = {b: [1, 2, 3], a: list("Mamba é".encode())}, []
        samplers = {a: Sampler(0.9, seed=5), b: Sampler(top_p=0.5)}
        for _ in range(60):
            inputs = {stream: [token] for stream, token in runtime.sample(inputs, samplers).items()}
            chosen += inputs[a]
    alone = text(runtime, temperature=0.9, seed=5)
    assert alone == bytes(chosen).decode(errors="replace") != text(runtime, temperature=0.9, seed=6)


def test_stop_text_and_max_tokens_end_it(runtime):
    whole = text(runtime, seed=1)
    assert text(runtime, seed=1, stop=["never", whole[20:23]]) == whole[: whole.index(whole[20:23])]
    assert text(runtime, max_tokens=0) == ""


def test_pieces_come_before_the_end_and_an_abandoned_generation_frees_its_stream(runtime):
    for _ in range(runtime.max_streams + 1):
        assert next(generate(runtime, [1], max_tokens=10**9))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"prompt": ""}, "prompt is empty"), ({"max_tokens": -1}, "max_tokens"), ({"stop": ""}, "stop text")],
)
def test_bad_arguments_are_refused_before_the_first_piece(runtime, options, message):
    with pytest.raises(ValueError, match=message):
        generate(runtime, **{"prompt": "a"} | options)


def test_text_needs_a_tokenizer_that_fits():
    with ORT.load() as runtime:
        with pytest.raises(ValueError, match="no tokenizer"):
            generate(runtime, "a")
        with pytest.raises(ValueError, match="256 ids"):
            generate(runtime, "a", tokenizer="bytes")

import asyncio
import json
import shutil

import pytest
import tokenizers

from mamba3_runtime import Runtime, Sampler, Scheduler, generate, load_tokenizer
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


@pytest.mark.parametrize("how", ["stop", "eos_token_id"])
def test_a_special_token_ends_the_text_in_generate_and_the_scheduler(runtime, tmp_path, monkeypatch, how):
    with runtime.open() as stream:
        ids, sampler = [1], Sampler(seed=4)
        for _ in range(3):
            ids.append(runtime.sample({stream: ids[-1:]}, {stream: sampler})[stream])
    assert len(set(ids)) == 4
    words = {"<|eot_id|>" if id == ids[3] else f"w{id}": id for id in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    inner.add_special_tokens(["<|eot_id|>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    if how == "eos_token_id":
        (tmp_path / "generation_config.json").write_text(json.dumps({how: [1, ids[3]]}))
    monkeypatch.setitem(vars(runtime), "tokenizer", load_tokenizer(tmp_path))
    options = {"max_tokens": 9, "stop": ["<|eot_id|>"] if how == "stop" else []}

    async def scheduled():
        with Scheduler(runtime) as scheduler:
            return [piece async for piece in scheduler.complete([1], sampler=Sampler(seed=4), **options)]

    want = [f" w{ids[1]}", f" w{ids[2]}"]
    assert list(generate(runtime, [1], seed=4, **options)) == asyncio.run(scheduled()) == want


def test_a_released_bundle_keeps_its_tokenizer_also_when_saved_again(tmp_path):
    released = shutil.copytree(TEXT_BUNDLE, tmp_path / "bundle")
    shutil.copytree(TEXT_BUNDLE.with_name("bundle-tokenizer"), released, dirs_exist_ok=True)
    with Runtime.load(released, device="cpu") as runtime:
        runtime.tokenizer.save(tmp_path / "tokenizer.json")
        for tokenizer in (runtime.tokenizer, load_tokenizer(tmp_path)):
            assert (tokenizer.encode("ba"), tokenizer.eos_ids) == ([0, 3, 2], (1,))

import json

import numpy as np
import pytest
import tokenizers

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from mamba3_runtime import Sampler, Scheduler, generate, load_tokenizer  # noqa: E402
from mamba3_runtime.server import create_app  # noqa: E402
from tests.bundles import golden_bundle  # noqa: E402
from tests.runtime.serving import NAME, alone, in_thread, load, log_softmax, solo, solo_tokens, until  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of every completion
PROMPT = "Mamba é"


def connect(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(model=NAME, prompt=prompt, **options)


def text_of(prompt=PROMPT, **options):
    return "".join(generate(alone(), prompt, **options))


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    with pytest.raises(openai.NotFoundError, match=f"this server has '{NAME}'"):
        client.completions.create(model="other", prompt="a")


def test_a_seed_gives_the_text_of_a_solo_run(client):
    options = {"max_tokens": 30, "temperature": 0.8, "top_p": 0.9, "seed": 5}
    reply = complete(
        client, extra_body={"top_k": 40}, presence_penalty=0, logit_bias={}, stop=None, **options
    )
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (
        text_of(top_k=40, **options),
        "length",
        None,
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (8, 30, 38)
    assert complete(client, temperature=0).choices[0].text == text_of(temperature=0, max_tokens=16)


@pytest.mark.parametrize("prompts", [["ab", "c", "def"], [[97, 98], [99], [100, 101, 102]]])
def test_several_prompts_and_choices_whole_and_streamed(client, prompts):
    want = [text_of(prompt, max_tokens=12, seed=seed) for prompt in prompts for seed in (7, 8)]
    options = {"n": 2, "seed": 7, "max_tokens": 12}
    assert [(c.index, c.text) for c in complete(client, prompts, **options).choices] == list(enumerate(want))
    *chunks, last = complete(client, prompts, stream=True, stream_options={"include_usage": True}, **options)
    for index, text in enumerate(want):
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(piece.text for piece in pieces) == text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 6, 72)


def test_stop_text_never_shows(client, server):
    whole = text_of(max_tokens=60, seed=1)
    stop = next(whole[at : at + 2] for at in range(10, 50) if whole[at : at + 2].isascii())
    options = {"max_tokens": 10**6, "seed": 1, "stop": ["never", stop]}
    (choice,) = complete(client, **options).choices
    assert (choice.text, choice.finish_reason) == (whole.partition(stop)[0], "stop")
    assert "".join(chunk.choices[0].text for chunk in complete(client, stream=True, **options)) == choice.text
    until(lambda: server.metrics()["mamba3_calls"] == 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("echo", "max_tokens"), [(True, 0), (True, 4), (False, 4)])
def test_echo_and_logprobs(client, echo, max_tokens, stream):
    prompt = list((PROMPT * 80).encode())
    reply = complete(client, prompt, echo=echo, logprobs=5, max_tokens=max_tokens, seed=2, stream=stream)
    pieces = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    names, logprobs, tops, offsets = (
        [value for piece in pieces for value in getattr(piece.logprobs, column)]
        for column in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    ids = prompt + solo_tokens(prompt, max_tokens, Sampler(seed=2))
    assert "".join(piece.text for piece in pieces) == PROMPT * 80 * echo + text_of(
        prompt, max_tokens=max_tokens, seed=2
    )
    if echo:
        assert (logprobs[0], tops[0]) == (None, None)
        assert names[5:9] == [" ", "token_id:195", "token_id:169", "M"]
        assert offsets[5:9] == [5, 6, 6, 7]
    first = 1 if echo else len(prompt)
    rows = log_softmax(solo(ids))[first - 1 : -1]
    for id, row, name, logprob, top in zip(
        ids[first:], rows, names[echo:], logprobs[echo:], tops[echo:], strict=True
    ):
        assert top[name] == logprob == pytest.approx(row[id], abs=1e-4)
        assert sorted(top.values())[-5:] == pytest.approx(np.sort(row)[-5:], abs=1e-4)


def test_the_prompts_of_one_request_feed_their_context_once_and_the_metrics_say_so(embedded):
    server = embedded(max_streams=2).server  # so that most of the prompts start after the first has ended
    prompts = [[*b"The context of a question. " * 9, first, *b"ending"] for first in range(24)]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    status, reply = server.send("/v1/completions", body)
    assert status == 200 and reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 23 * 243
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        want = log_softmax(solo(prompt))[np.arange(249), prompt[1:]]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(want, abs=1e-4)
    metrics = server.metrics()
    assert metrics["mamba3_tokens_total"] == 243 + 24 * 7
    cache = {name.removeprefix("mamba3_cache_"): value for name, value in metrics.items()}
    assert (cache["hits_total"], cache["states"], cache["evictions_total"]) == (23, 25, 0)
    assert cache["hit_rate"] == 23 * 243 / (24 * 250) and 0 < cache["bytes"] < cache["limit_bytes"]


def test_too_many_logprobs_for_one_response(client):
    with pytest.raises(openai.APIStatusError, match="set stream"):
        complete(client, logprobs=20, max_tokens=100_000)


def test_echo_alone(client):
    assert complete(client, echo=True, seed=1).choices[0].text == PROMPT + text_of(max_tokens=16, seed=1)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_echo_of_ids_that_end_inside_a_character(client, logprobs):
    ids = list("aé".encode())[:-1]
    seed = next(n for n in range(200) if 0x80 <= solo_tokens(ids, 1, Sampler(seed=n))[0] < 0xC0)
    for max_tokens in (0, 1, 4):
        want = bytes(ids + solo_tokens(ids, max_tokens, Sampler(seed=seed))).decode(errors="replace")
        reply = complete(client, ids, echo=True, seed=seed, max_tokens=max_tokens, logprobs=logprobs)
        assert reply.choices[0].text == want


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": [1, 256]}, "outside the vocabulary"),
        ({"prompt": [1, "a"]}, "list of token ids"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": ["a"] * 1025}, "1025 choices"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"stop": [1]}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"best_of": 2}, "best_of: this server does not support it"),
        ({"suffix": "a"}, "suffix: this server does not support it"),
    ],
)
def test_bad_and_unsupported_options_are_refused(server, options, message):
    status, record = server.send("/v1/completions", {"model": NAME, "prompt": "a", "stream": True} | options)
    assert status == 400 and message in record["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generations(server, stream):
    connection = server.connect()
    body = {"prompt": "a", "max_tokens": 100_000, "n": 6, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body))
    until(lambda: server.metrics()["mamba3_calls"] == 6)
    connection.close()
    until(lambda: server.metrics()["mamba3_calls"] == 0, 5)


def test_a_failure_in_mid_stream_reaches_the_client(embedded):
    it = embedded()
    it.tap.spoil = lambda _, outputs: len(it.tap.batches) > 3 and outputs["logits"].fill(np.nan)
    with pytest.raises(openai.APIError, match="NaN"):
        list(complete(connect(it.server), stream=True))


def test_the_api_key_guards_all_but_health(embedded):
    server = embedded(api_key="sesame").server
    assert complete(connect(server, "sesame")).choices
    with pytest.raises(openai.AuthenticationError):
        complete(connect(server, "sesam"))
    assert server.infer([1])[0] == server.send("/metrics", headers={"Authorization": "Bearer é"})[0] == 401
    assert (
        server.infer([1], {"Authorization": "bearer sesame"})[0] == server.send("/v2/health/ready")[0] == 200
    )


@pytest.fixture
def words(tmp_path):
    """A tokenizer of words in `tmp_path`, in which the third token after "w1", with seed 4, is the EOS."""
    _, _, eos = made = solo_tokens([0, 1], 3, Sampler(seed=4))
    assert len({0, 1, *made}) == 5
    words = {0: "<s>", eos: "</s>"}
    codec = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({words.get(id, f"w{id}"): id for id in range(256)}, "w2")
    )
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    codec.add_special_tokens(["<s>", "</s>"])
    codec.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<s>"}')
    return codec, made


def test_a_tokenizer_with_special_tokens(embedded, tmp_path, words):
    first, second, eos = words[1]
    server = embedded(tokenizer=tmp_path).server
    (choice,) = complete(connect(server), "w1", seed=4, echo=True, logprobs=0).choices
    assert (choice.text, choice.finish_reason) == (f"w1 w{first} w{second}", "stop")
    assert choice.logprobs.tokens == ["<s>", "w1", f"w{first}", f"w{second}", "</s>"]
    assert server.send("/tokenizer_info")[1] == {"bos_token": "<s>", "eos_token": "</s>"}
    assert server.send("/tokenize", {"prompt": "w1"})[1]["tokens"] == [0, 1]
    assert server.send("/tokenize", {"prompt": "</s>", "add_special_tokens": False})[1]["tokens"] == [eos]
    assert server.send("/detokenize", {"tokens": [1, first]})[1] == {"prompt": f"w1 w{first}"}


def test_echo_and_detokenize_keep_special_tokens(embedded, tmp_path, words):
    server, ids = embedded(tokenizer=tmp_path).server, [0, 1, words[1][2], 1]
    assert server.send("/detokenize", {"tokens": ids})[1] == {"prompt": "<s> w1 </s> w1"}
    for prompt, text, offsets in [
        ("w1</s>   w1", "w1</s>   w1", [0, 0, 2, 9]),
        (ids, "<s> w1 </s> w1", [0, 3, 6, 11]),
    ]:
        (choice,) = complete(connect(server), prompt, echo=True, logprobs=0, max_tokens=1).choices
        assert choice.text.startswith(text)
        assert choice.logprobs.text_offset == [*offsets, len(text)]


@pytest.mark.parametrize("how", ["stop", "eos_token_id"])
def test_a_special_token_ends_a_completion(embedded, tmp_path, words, how):
    codec, (first, second, eos) = words
    codec.add_special_tokens([f"w{second}"])
    codec.save(str(tmp_path / "tokenizer.json"))
    if how == "eos_token_id":
        (tmp_path / "generation_config.json").write_text(json.dumps({how: [eos, second]}))
    client = connect(embedded(tokenizer=tmp_path).server)
    reply = complete(client, [0, 1], seed=4, stop=[f"w{second}"] if how == "stop" else None)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (f" w{first}", "stop")
    assert reply.usage.completion_tokens == 2


def test_echo_decodes_a_run_of_broken_characters_in_linear_time(embedded, tmp_path, monkeypatch):
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "\ufffd": 1}, "a"))
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer, decoded = load_tokenizer(tmp_path), []
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **how: decoded.append(len(ids)) or decode(ids, **how)
    )
    complete(connect(embedded(tokenizer=tokenizer).server), [1] * 500, echo=True, logprobs=0, max_tokens=0)
    assert sum(decoded) < 20 * 500


def test_token_ids_need_no_tokenizer_and_padding_gets_no_probability():
    bundle = golden_bundle("siso")
    with (
        load(bundle=bundle) as runtime,
        Scheduler(runtime) as scheduler,
        in_thread(create_app(scheduler, NAME)) as server,
    ):
        (choice,) = complete(
            connect(server), [5, 6], max_tokens=1, temperature=0, echo=True, logprobs=1
        ).choices
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            complete(connect(server))
    want = log_softmax(solo([5, 6], bundle)[:, :250])
    assert choice.text == f" 5 6 {want[1].argmax()}"
    assert choice.logprobs.token_logprobs[1:] == pytest.approx([want[0, 6], want[1].max()], abs=1e-4)

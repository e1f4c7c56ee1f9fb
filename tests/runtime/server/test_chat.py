"""The chat route, and the options that it shares with completions."""

import contextlib
import json
import re
import shutil
import threading
import time
from typing import Literal

import numpy as np
import pytest

pytest.importorskip("fastapi")
pytest.importorskip("openai")

import openai
import pydantic

from mamba3_runtime import Sampler, Scheduler, generate, load_tokenizer
from mamba3_runtime.server import completions, create_app
from mamba3_runtime.text import chat as sandbox
from mamba3_runtime.text import schema
from tests.bundles import golden_bundle
from tests.runtime import tuned
from tests.runtime.chats import HEADERS, PLAIN, conversation, save_bundle, save_tokenizer
from tests.runtime.serving import (
    NAME,
    TEXT_BUNDLE,
    alone,
    in_process,
    in_thread,
    load,
    log_softmax,
    read,
    solo,
    solo_tokens,
    until,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
CHAT, HI = "/v1/chat/completions", conversation("Hi")
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
ROUTES = {CHAT: {"messages": HI}, "/v1/completions": {"prompt": PROMPT}}
LETTERS = {str(id): 100 for id in b"abcdefgh"}  # a bias for text that is the same tokens when it comes back


def connect(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0).chat.completions


@pytest.fixture(scope="module")
def chat(server):
    return connect(server)


def text_of(prompt=PROMPT, **options):
    return "".join(generate(alone(), prompt, **options))


def content(reply):
    status, record = reply
    assert status == 200, record
    (choice,) = record["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def test_choices_whole_and_streamed(chat):
    want = [text_of(max_tokens=12, seed=seed) for seed in (7, 8)]
    options = {"model": NAME, "messages": HI, "n": 2, "seed": 7, "max_completion_tokens": 12}
    reply = chat.create(**options)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert [(x.index, x.message.content, x.finish_reason) for x in reply.choices] == [
        (index, text, "length") for index, text in enumerate(want)
    ]
    *chunks, last = chat.create(**options, stream=True, stream_options={"include_usage": True})
    for index, text in enumerate(want):
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(piece.delta.content for piece in pieces) == text
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    openai.types.chat.ChatCompletionChunk.model_validate(chunks[0].to_dict())
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], len(PROMPT), 24)
    first, *_ = chat.create(**options | {"n": 1}, stream=True)  # a benchmark takes it for the first token
    assert first.choices[0].delta.role == "assistant" and first.choices[0].delta.content


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs(chat, stream):
    options = {"model": NAME, "messages": HI, "seed": 2, "max_tokens": 9, "logprobs": True, "top_logprobs": 3}
    if stream:
        with chat.stream(**options) as events:
            events.until_done()
            entries = events.current_completion_snapshot.choices[0].logprobs.content
    else:
        entries = chat.create(**options).choices[0].logprobs.content
    made = solo_tokens(PROMPT.encode(), 9, Sampler(seed=2))
    rows = log_softmax(solo([*PROMPT.encode(), *made]))[len(PROMPT) - 1 : -1]
    assert max(made) > 127
    for entry, id, row in zip(entries, made, rows, strict=True):
        assert (entry.bytes, entry.token) == ([id], chr(id) if id < 128 else f"\\x{id:x}")
        assert entry.logprob == pytest.approx(row[id], abs=1e-4)
        assert [top.bytes for top in entry.top_logprobs] == np.argsort(-row)[:3, None].tolist()


def test_too_many_logprobs_for_one_response(chat):
    with pytest.raises(openai.APIStatusError, match="exceed the 524288 of a response: set stream"):
        chat.create(model=NAME, messages=HI, logprobs=True, top_logprobs=20, n=7)


def test_messages_as_real_clients_send_them(embedded):
    server = embedded(chat_template=HEADERS + "{{ mood }}").server
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i", "cache_control": None}]
    nulls = dict.fromkeys(("refusal", "audio", "function_call", "name"))
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "ann", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [], "annotations": [], **nulls},
        {"role": "assistant", "content": "So"},
    ]
    asked = {"messages": messages, "seed": 1, "max_tokens": 8, "chat_template_kwargs": {"mood": "!"}}
    asked |= {"tools": [], "tool_choice": "none", "store": False, "user": "u", "stop": None, "n": None}
    history = "<s>system\nBe brief.<end><s>user ann\nHi<end><s>assistant\n<end><s>assistant\nSo"
    for options, ending in [
        ({}, "<end><s>assistant\n!"),
        ({"add_generation_prompt": False}, "<end>!"),
        ({"continue_final_message": True}, ""),
    ]:
        reply = server.send(CHAT, asked | options)
        assert content(reply) == text_of(history + ending, max_tokens=8, seed=1)
        assert reply[1]["usage"]["prompt_tokens"] == len(history + ending)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "function"}]}, "tools: this server does not support it"),
        ({"tool_choice": "required"}, "tool_choice: this server"),
        ({"reasoning_effort": "low"}, "reasoning_effort: this server"),
        ({"store": True}, "store: this server"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": ["Hi"]}, "messages.0: must be a JSON object"),
        ({"messages": [{"role": "user"}]}, "messages.0: content is missing"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages.0.tool_calls: this server"),
        ({"messages": conversation([{"type": "image_url", "image_url": {}}])}, "no part of type 'image_url'"),
        ({"messages": conversation([{"type": "text", "text": 1}])}, "messages.0.content: must be a string"),
        ({"messages": conversation("\ud800")}, "not valid Unicode"),
        ({"top_logprobs": 2}, "top_logprobs: it needs logprobs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "can't be combined"),
        ({"chat_template_kwargs": {"messages": []}}, "can't set messages"),
        ({"chat_template": "{{ 1 }}"}, "chat_template: this server"),
    ],
)
def test_what_a_chat_cannot_honour_is_refused_by_name(server, options, message):
    status, record = server.send(CHAT, {"messages": HI, "stream": True} | options)
    assert status == 400 and message in record["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_p": 2}, "min_p"),
        ({"logit_bias": {"a": 1}}, "logit_bias: each key must be a token id"),
        ({"logit_bias": {"256": 1}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias: .*at most 1024"),
        ({"stop_token_ids": [256]}, "stop_token_ids"),
        ({"cache_salt": 1}, "cache_salt"),
        ({"response_format": {"type": "grammar"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format: json_schema must be given"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format: ",
        ),
    ],
)
def test_bad_options_are_refused_before_a_stream_begins(server, route, options, message):
    status, record = server.send(route, ROUTES[route] | {"stream": True} | options)
    assert status == 400 and re.search(message, record["error"]["message"])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": -1.5},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.2},
        {"min_p": 0.6},
        {"logit_bias": {97: 6, 98: -100}},
        {"stop_token_ids": list(range(0, 256, 3))},
    ],
)
def test_each_option_reaches_the_sampler(server, route, options):
    reply = server.send(route, ROUTES[route] | options | {"seed": 3, "max_completion_tokens": 40})
    assert content(reply) == text_of(seed=3, max_tokens=40, **options) != text_of(seed=3, max_tokens=40)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "repetition_penalty": 1.0, "max_tokens": 5, "logprobs": None}),
        (CHAT, {"messages": conversation([{"type": "text", "text": "Hi"}]), "max_completion_tokens": 5}),
    ],
)
def test_the_requests_of_vllms_benchmark_client(server, route, body):
    (card,) = server.send("/v1/models")[1]["data"]
    assert card["root"] == card["id"]
    body |= {
        "model": card["id"],
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
    }
    status, text = server.send(route, body, {"x-request-id": "bench-0"})
    *events, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    last = json.loads(events[-1])
    assert (status, done, last["choices"], last["usage"]["completion_tokens"]) == (200, "[DONE]", [], 5)


def test_usage_in_every_event(server):
    body = {
        "messages": HI,
        "max_tokens": 5,
        "stream": True,
        "stream_options": {"continuous_usage_stats": True},
    }
    events = [json.loads(line[6:]) for line in server.send(CHAT, body)[1].split("\n\n")[:-2]]
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 5


def test_an_answer_ends_at_the_templates_token_unless_told_to_go_on(embedded, tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, HEADERS))
    chat, bias = connect(embedded(tokenizer=tokenizer).server), {tokenizer.encode("<end>")[1]: 100}
    reply = chat.create(model=NAME, messages=HI, logit_bias=bias, logprobs=True)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs.content) == ("", "stop", [])
    assert reply.usage.completion_tokens == 1
    reply = chat.create(
        model=NAME, messages=HI, logit_bias=bias, max_tokens=3, extra_body={"ignore_eos": True}
    )
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


def test_an_answer_that_ends_at_the_templates_text_is_not_fed_again(embedded):
    it = embedded(chat_template=HEADERS.replace("<end>", "ab"))
    asked = {"messages": HI, "logit_bias": LETTERS, "seed": 1}
    reply = it.server.send(CHAT, asked)
    whole = text_of(
        "<s>user\nHiab<s>assistant\n", seed=1, max_tokens=900, logit_bias=dict.fromkeys(b"abcdefgh", 100)
    )
    assert "ab" in whole[5:] and content(reply) == whole.partition("ab")[0]
    later = it.server.send(CHAT, {"messages": conversation("Hi", content(reply), "And?"), "max_tokens": 1})
    assert (
        later[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == reply[1]["usage"]["total_tokens"] - 1
    )


def test_the_default_token_limit_fits_the_requests(embedded):
    server = embedded(chat_template="chatml", limits={"tokens": 2 * (len(PROMPT) + 7)}).server
    assert server.send(CHAT, {"messages": HI, "n": 2, "seed": 1})[1]["usage"]["completion_tokens"] == 14
    both = {"messages": HI, "max_tokens": 3, "max_completion_tokens": 5}
    assert server.send(CHAT, both)[1]["usage"]["completion_tokens"] == 3
    for options in ({"n": 3}, {"n": 2, "max_tokens": 8}, {"max_tokens": 10**9}):
        assert server.send(CHAT, {"messages": HI} | options)[0] == 413


def test_a_long_conversation_is_not_too_many_keys(server):
    assert server.send(CHAT, {"messages": conversation(*[""] * 22_000)})[0] == 413
    assert "role" in server.send(CHAT, {"messages": [*conversation(*[""] * 9000), {}]})[1]["error"]["message"]


def test_a_model_without_a_template_says_how_to_give_one(embedded):
    status, record = embedded().server.send(CHAT, {"messages": HI})
    assert status == 400 and "--chat-template" in record["error"]["message"]
    with load(bundle=golden_bundle("siso")) as runtime, Scheduler(runtime) as scheduler:
        with in_thread(create_app(scheduler, NAME, chat_template="chatml")) as server:
            assert "--tokenizer" in server.send(CHAT, {"messages": HI})[1]["error"]["message"]
        with pytest.raises(ValueError, match="not valid Jinja"):
            create_app(scheduler, NAME, chat_template="{% if %}")


def test_a_template_is_bounded_and_holds_up_no_one(embedded, monkeypatch):
    monkeypatch.setattr(completions, "RENDER_SECONDS", 0.3)
    loops = "{% for a in range(n) %}{% for b in range(n) %}{{ text }}{% endfor %}{% endfor %}"
    server = embedded(chat_template=PLAIN + loops, limits={"request_bytes": 1000}).server
    reply = server.send(CHAT, {"messages": HI, "chat_template_kwargs": {"n": 50, "text": "a"}})
    assert "limited to 2,000 characters" in reply[1]["error"]["message"]
    rendering, go_on = threading.Event(), threading.Event()
    check = sandbox._check_time
    monkeypatch.setattr(sandbox, "_check_time", lambda: (rendering.set(), go_on.wait(20), check()))
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", CHAT, json.dumps({"messages": HI, "chat_template_kwargs": {"n": 99_999}}))
        assert rendering.wait(20) and server.send("/v1/completions", {"prompt": "a"})[0] == 200
        monkeypatch.setattr(sandbox, "_check_time", check)
        go_on.set()
        assert "limited to 0.3 seconds" in read(connection)[1]["error"]["message"]


def test_an_adapter_has_its_own_template_unless_one_was_given(rig, stack, tmp_path):
    scheduler, tokenizer = rig()[0], load_tokenizer(save_tokenizer(tmp_path, "{{ messages[0].content }}"))
    folder = shutil.copytree(tuned.adapter(TEXT_BUNDLE, "a"), tmp_path / "adapter")
    scheduler.load_adapter("bare", folder).result()
    own, given = (
        stack.enter_context(in_thread(create_app(scheduler, NAME, tokenizer=tokenizer, chat_template=source)))
        for source in (None, "1234{{ messages[0].content }}")
    )

    def ask(server, model):
        record = server.send(
            CHAT, {"model": model, "messages": HI, "max_tokens": 1, "logprobs": True, "temperature": 0}
        )[1]
        assert record["model"] == model
        return record["usage"]["prompt_tokens"], record["choices"][0]["logprobs"]["content"][0]["logprob"]

    for text in ("1", "12"):
        (folder / "chat_template.jinja").write_text(text + "{{ eos_token + messages[0].content }}")
        scheduler.load_adapter("x", folder).result()
        assert [ask(own, model)[0] for model in (NAME, "bare", "x")] == [2, 2, len(text) + 3]
    want = log_softmax(tuned.logits(TEXT_BUNDLE, ("a", tokenizer.encode("1234Hi", bos=False)))[-1]).max()
    assert ask(given, "x") == (6, pytest.approx(want, abs=1e-4))


def test_a_reload_brings_the_new_bundles_template(stack, tmp_path):
    for text in ("a", "bb"):
        save_bundle(tmp_path / text, text + "{{ messages[0].content }}")
    scheduler = stack.enter_context(Scheduler(stack.enter_context(load(bundle=tmp_path / "a"))))
    chat = connect(stack.enter_context(in_thread(create_app(scheduler, NAME))))
    assert chat.create(model=NAME, messages=HI, max_tokens=1).usage.prompt_tokens == 3
    scheduler.reload(tmp_path / "bb", keep_state=False).result()
    assert chat.create(model=NAME, messages=HI, max_tokens=1).usage.prompt_tokens == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_answers(server, stream):
    connection = server.connect()
    connection.request(
        "POST", CHAT, json.dumps({"messages": HI, "max_tokens": 100_000, "n": 6, "stream": stream})
    )
    until(lambda: server.metrics()["mamba3_calls"] == 6)
    connection.close()
    until(lambda: server.metrics()["mamba3_calls"] == 0, 5)


@pytest.mark.parametrize("route", ROUTES)
def test_a_salt_keeps_prompts_apart(server, route):
    def cached(salt):
        body = ROUTES[route] | {"cache_salt": route + salt, "max_tokens": 1, "n": 3}
        return server.send(route, body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in "aab"] == [0, len(PROMPT) - 1, 0]


def test_conversations_share_their_system_prompt(chat):
    system = "You answer in few words. " * 8
    for question in ("Hi", "Why?"):
        reply = chat.create(model=NAME, messages=conversation(question, system=system), max_tokens=1)
    assert reply.usage.prompt_tokens_details.cached_tokens > len(system)


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool
    stars: int = pydantic.Field(ge=1, le=5)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client, of its own message
def test_replies_parse_as_a_pydantic_model(chat, server):
    pytest.importorskip("llguidance")
    reply = chat.parse(model=NAME, messages=HI, response_format=Verdict, n=4, seed=1)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 4
    history = [*HI, reply.choices[0].message, *HI]
    assert chat.parse(model=NAME, messages=history, response_format=Verdict).choices[0].message.parsed
    form = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": Verdict.model_json_schema() | {"additionalProperties": False}},
    }
    Verdict.model_validate_json(
        content(server.send("/v1/completions", {"prompt": "a", "max_tokens": 999, "response_format": form}))
    )
    asked = {"messages": HI, "response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}
    assert json.loads(content(server.send(CHAT, asked))) == {}


@pytest.fixture
def wide_server(tmp_path):
    """Serves a model of 8 million weights, whose time outweighs that of HTTP, as a real model's does."""
    import torch

    from mamba3_export import export
    from mamba3_model import Mamba3Config, Mamba3LM

    torch.manual_seed(0)
    sizes = {"d_model": 1024, "n_layer": 1, "vocab_size": 256, "ssm_cfg": {"layer": "Mamba3"}}
    model = Mamba3LM(Mamba3Config(**sizes, a_activation="heavy_tail"))
    bundle = export(model, tmp_path / "bundle", tokenizer="bytes")
    with in_process(tmp_path, "--chat-template", PLAIN.replace(": ", ":"), bundle=bundle) as server:
        yield server


def test_a_later_turn_feeds_only_its_own_tokens_and_starts_ten_times_sooner(wide_server):
    chat, history = connect(wide_server), conversation("It was a fine day. " * 110)

    def turn(messages, salt):
        start, options = (
            time.perf_counter(),
            {"stream_options": {"include_usage": True}, "logit_bias": LETTERS},
        )
        stream = chat.create(
            model=NAME,
            messages=messages,
            max_tokens=8,
            stream=True,
            extra_body={"cache_salt": salt},
            **options,
        )
        first, seconds = next(stream), time.perf_counter() - start
        *chunks, last = first, *stream
        fed = last.usage.prompt_tokens - last.usage.prompt_tokens_details.cached_tokens
        return "".join(chunk.choices[0].delta.content for chunk in chunks), fed, seconds

    # A busy machine only adds time, so the best of several turns stands for each kind.
    cold, warm = [], []
    for attempt in range(10):
        answer, fed, seconds = turn(history, salt := str(attempt))
        assert fed > 2000
        cold.append(seconds)
        messages = history
        for _ in range(5):
            messages = [
                *messages,
                {"role": "assistant", "content": answer},
                {"role": "user", "content": "And?"},
            ]
            before = wide_server.metrics()["mamba3_tokens_total"]
            answer, fed, seconds = turn(messages, salt)
            assert fed == len("h\nuser:And?\nassistant:")
            assert wide_server.metrics()["mamba3_tokens_total"] - before == fed + 7
            warm.append(seconds)
        if attempt and min(cold) >= 10 * min(warm):
            break
    assert min(cold) >= 10 * min(warm)


def test_the_clients_stream_helper_puts_several_choices_together(chat):
    """It needs the choices to begin in order, and counts the logprobs of a choice's first event twice."""
    options = {"model": NAME, "messages": HI, "n": 4, "seed": 1, "max_tokens": 6, "logit_bias": LETTERS}
    whole = chat.create(**options, logprobs=True).choices
    for more in ({"logprobs": True}, {"stop": whole[0].message.content + "!"}):  # which holds the first back
        with chat.stream(**options, **more) as events:
            got = events.until_done().current_completion_snapshot.choices
        assert [(x.index, x.message.role, x.message.content) for x in got] == [
            (x.index, "assistant", x.message.content) for x in whole
        ]
        assert [x.logprobs and len(x.logprobs.content) for x in got] == [
            6 if "logprobs" in more else None
        ] * 4


@pytest.mark.parametrize("route", ROUTES)
def test_fields_that_ask_for_nothing_are_taken(server, route):
    asked = ROUTES[route] | {"max_tokens": 4, "seed": 1}
    idle = {
        "min_tokens": 0,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
        "bad_words": [],
    }
    idle["stream_options"] = {"include_obfuscation": True, "other": 1}
    assert content(server.send(route, asked | idle)) == text_of(max_tokens=4, seed=1)
    status, record = server.send(route, asked | {"min_tokens": 2})
    assert status == 400 and record["error"]["message"].startswith("min_tokens: this server")


def test_an_app_indexes_the_vocabulary_at_its_start_and_starts_no_process_for_that(monkeypatch):
    pytest.importorskip("llguidance")
    monkeypatch.setattr(schema, "try_in_child", None)
    schema._vocabulary.cache_clear()
    with load(1) as runtime, Scheduler(runtime) as scheduler:
        create_app(scheduler, NAME)
        schema._vocabulary(runtime.tokenizer)
    assert schema._vocabulary.cache_info()[:2] == (1, 1)

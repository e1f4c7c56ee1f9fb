import asyncio
import http.server
import io
import json
import sys
import threading

import jsonschema
import llguidance
import numpy as np
import pytest
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from mamba3_runtime import Sampler, Scheduler, Schema, generate
from mamba3_runtime.text import schema as schemas
from mamba3_runtime.text import schema_rules, schema_trial
from mamba3_runtime.text.generation import Completion
from mamba3_runtime.text.tokenizer import FileTokenizer
from tests.runtime.serving import load, solo_tokens
from tests.runtime.targets import TEXT_BUNDLE


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


PERSON = closed(
    name={"type": "string", "maxLength": 5}, age={"type": "integer", "minimum": 0, "maximum": 120}
)
NUMBER = {"type": "integer", "minimum": 1}
TEXTS = ['{"name": "é😀", "age": 12, "a b": [true, false, null]}\n', "the quick brown fox"] * 3


def file_tokenizer(inner):
    inner.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    inner.add_tokens(["<think>"])
    return FileTokenizer({"tokenizer.json": inner.to_str().encode()}, "test")


def byte_level():
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator(TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return file_tokenizer(inner)


def sentencepiece():
    """As Llama 2's: it puts a space before any text, and spells other characters in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *'▁{}":,aé', '{"', '":', "▁a", '▁"']
    merges = [("{", '"'), ('"', ":"), ("▁", "a"), ("▁", '"')]
    inner = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence([*steps])
    return file_tokenizer(inner)


@pytest.fixture(scope="module")
def runtime():
    with load(3) as loaded:
        yield loaded


@pytest.fixture(scope="module", params=["bytes", "byte level", "sentencepiece"])
def tokenizer(request, runtime):
    return {"bytes": lambda: runtime.tokenizer, "byte level": byte_level, "sentencepiece": sentencepiece}[
        request.param
    ]()


def reply(schema, seed, max_tokens=3000, bias=None, stop_token_ids=()):
    """From a model with random logits, which has more ids than its tokenizer, and likes those best."""
    tokenizer, random = schema.tokenizer, np.random.default_rng(seed)
    completion = Completion(tokenizer, [65], max_tokens, schema=schema, stop_token_ids=stop_token_ids)
    sampler, text = Sampler(seed=seed, schema=schema, logit_bias=bias).start([65], completion.stop_ids), ""
    while not completion.finish_reason:
        logits = random.normal(0, 2, tokenizer.size + 50).astype(np.float32)
        logits[tokenizer.size :] += 20
        logits[list(tokenizer.special_tokens)] += 20
        text += completion.push(sampler.choose(logits, tokenizer.size + 40), sampler.finished)
    return text, completion.finish_reason


names = st.sampled_from(["name", "a b", "é😀", 'q"\\', "<|im_end|>", "<think>", "", "pattern"])
leaves = st.sampled_from(
    [
        {"type": "null"},
        {"type": ["boolean", "integer"]},
        {"type": "number"},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "integer", "multipleOf": 3, "minimum": -20, "exclusiveMaximum": 30},
        {"type": "string", "minLength": 2, "maxLength": 4},
        {"type": "string", "pattern": "^[A-C]{2}-[0-9]+$"},
        {"type": "string", "format": "uuid"},
        {"enum": ["the quick", "é\n", 1, 12, 0.5, None, {"a": [1]}]},
        {"oneOf": [closed(kind={"const": "a"}), closed(kind={"const": "b"})]},
        {"$ref": "#/$defs/list"},
    ]
)
varied = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(
            lambda properties, count: closed(**properties) | {"required": [*properties][:count]},
            st.dictionaries(names, inner, min_size=1, max_size=4),
            st.integers(0, 4),
        ),
        st.builds(
            lambda x, n: {"type": "array", "items": x, "minItems": n, "maxItems": 3}, inner, st.integers(0, 2)
        ),
        st.builds(
            lambda x: {"type": "array", "prefixItems": x, "items": False},
            st.lists(inner, min_size=1, max_size=3),
        ),
        st.builds(lambda x: {"anyOf": x}, st.lists(inner, min_size=2, max_size=3)),
    ),
    max_leaves=8,
)
LIST = {"anyOf": [{"type": "null"}, closed(next={"$ref": "#/$defs/list"})]}


@settings(max_examples=10)
@given(st.lists(varied, min_size=3, max_size=3))
def test_every_reply_parses_and_validates(tokenizer, parts):
    schema = {"anyOf": [closed(a=parts[0], b=parts[1]), parts[2]], "$defs": {"list": LIST}}
    compiled, validator = Schema(schema, tokenizer), jsonschema.Draft202012Validator(schema)
    for seed in range(5):
        text, reason = reply(compiled, seed)
        assert reason == "stop"
        validator.validate(json.loads(text))


def test_a_model_that_wants_whitespace_still_ends(tokenizer):
    blank = {id: 100 for id, data in enumerate(tokenizer.token_bytes()) if data.isspace()}
    text, reason = reply(Schema(PERSON, tokenizer), 0, 300, blank)
    assert reason == "stop"
    jsonschema.validate(json.loads(text), PERSON)


def test_a_bare_number_ends_at_a_stop_token_or_else_a_newline(tokenizer):
    schema = Schema(NUMBER, tokenizer)
    for stops in ({}, tokenizer.special_tokens):
        text, reason = reply(schema, 0, stop_token_ids=stops)
        assert reason == "stop" and json.loads(text) >= 1
        assert text.endswith("\n") == (not tokenizer.eos_ids)


def test_a_prompt_that_ends_in_half_a_character_leaves_the_reply_clean(runtime):
    assert "".join(generate(runtime, [0xC3], schema={"const": 7})) == "7"


def test_a_reply_says_length_only_if_it_is_cut(runtime):
    schema = Schema(PERSON, runtime.tokenizer)
    text, _ = reply(schema, 1)
    assert reply(schema, 1, len(text.encode())) == (text, "stop")
    assert reply(schema, 1, len(text.encode()) - 1) == (text[:-1], "length")


bounds = st.builds(lambda digits, power: float(f"{digits}e{power}"), st.integers(-30, 30), st.integers(-9, 2))


@given(bounds, bounds)
def test_an_exclusive_bound_is_never_reached(low, width):
    assume(low < (high := float(f"{low + width:.12g}")))
    schema_rules.prepare(schema := {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high})
    index = llguidance.LLTokenizer("byte")
    matcher = schema_trial.new_matcher(llguidance, json.dumps(schema), index)
    for bound in (low, high):
        text = np.format_float_positional(bound, trim="-")
        for spelling in (text, "-0", text + ("" if "." in text else ".") + "0" * 25 + "1", "0." + "9" * 25):
            ids = [*spelling.encode(), index.eos_token]
            assert matcher.validate_tokens(ids) < len(ids) or low < json.loads(spelling) < high


@pytest.mark.parametrize("logprobs", [None, 0])
def test_generate_and_the_scheduler_give_the_same_replies_beside_free_text(runtime, logprobs):
    options = {"min_p": 0.01, "repetition_penalty": 1.2}
    texts = ["".join(generate(runtime, "a", seed=seed, schema=PERSON, **options)) for seed in range(5)]
    schema = Schema(PERSON, runtime.tokenizer)
    with Scheduler(runtime) as scheduler:
        free = scheduler.generate([97], max_tokens=30, sampler=Sampler(seed=0))
        samplers = [Sampler(seed=seed, schema=schema, **options) for seed in range(5)]
        running = [scheduler.generate([97], sampler=x, logprobs=logprobs) for x in samplers]
        for text, tokens in zip(texts, map(list, running), strict=True):
            jsonschema.validate(json.loads(text), PERSON)
            assert bytes(id for id, _, _ in tokens).decode() == text
            assert [token.final for token in tokens] == [False] * (len(tokens) - 1) + [True]
        assert [token.id for token in free] == solo_tokens([97], 30, Sampler(seed=0))

        async def completed():
            sampler = Sampler(seed=0, schema=schema, **options)
            return "".join([piece async for piece in scheduler.complete("a", sampler=sampler)])

        assert asyncio.run(completed()) == texts[0]


def test_sample_refuses_to_go_on_after_the_end(runtime):
    sampler = Sampler(schema=Schema({"const": 7}, runtime.tokenizer))
    with runtime.open() as stream:
        assert runtime.sample({stream: [1]}, {stream: sampler}) == {stream: ord("7")} and sampler.finished
        with pytest.raises(ValueError, match="finished"):
            runtime.sample({stream: [1]}, {stream: sampler})


@pytest.mark.parametrize("cause", ["too many", "too long"])
def test_a_reply_that_proves_too_complex_fails_alone(runtime, monkeypatch, cause):
    hard = closed(a={"type": "boolean"}, b={"type": "string", "pattern": f"^{'(a?){9}' * 500}$"})
    if cause == "too long":
        monkeypatch.setattr(schemas, "_SPARE_SECONDS", -1)
    with Scheduler(runtime) as scheduler:
        failing = scheduler.generate([1], sampler=Sampler(seed=0, schema=Schema(hard, runtime.tokenizer)))
        other = scheduler.generate([1], max_tokens=60, sampler=Sampler(seed=0))
        with pytest.raises(ValueError, match=f"could not be kept to the schema: .*{cause}"):
            list(failing)
        assert [token.id for token in other] == solo_tokens([1], 60, Sampler(seed=0)) and scheduler.healthy


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"a{length}": {}}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf.*use anyOf"),
        ({"type": "integer", "minimum": 5, "maximum": 3}, "Unsatisfiable.*minimum"),
        (closed(a={"type": "array", "items": {"$ref": "#"}, "minItems": 1}), r"\$ref # requires itself"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        (closed(a={"type": "object", "minProperties": 2}), "minProperties"),
        ({"enum": [[2**53 + 1]]}, "enum has 9007199254740993"),
        ({"$ref": "#/default", "default": {"pattern": "a?" * 3000}}, "patterns have 6000"),
        (chain(1000), "too complex"),  # it would overflow the stack
        ({"pattern": "^((a{1000}){1000}){1000}$", "type": "string"}, "too complex"),
        ({"description": "a" * 200_000}, "limit"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ("{}", "JSON object"),
    ],
)
def test_a_bad_schema_is_refused_by_name(runtime, schema, message):
    with pytest.raises(ValueError, match=message):
        generate(runtime, "a", schema=schema)


def test_a_reference_is_never_fetched(runtime):
    asked = []
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), {"handle": lambda self: asked.append(1)})
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(ValueError, match=r"a\.json"):
                Schema({"$ref": f"http://127.0.0.1:{server.server_port}/a.json"}, runtime.tokenizer)
        finally:
            server.shutdown()
    assert not asked


@pytest.mark.parametrize("option", [{"stop": "}"}, {"stop_token_ids": [125]}, {"ignore_eos": True}])
def test_options_that_would_end_a_reply_elsewhere_are_refused(runtime, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        generate(runtime, "a", schema=PERSON, **option)


def test_a_schema_is_compiled_once_and_the_cache_is_bounded(runtime, monkeypatch):
    tried = []
    monkeypatch.setattr(schemas, "try_in_child", lambda library, text: tried.append(text) or text)
    for value in (100, 100, *range(101, 101 + schemas.CACHED_SCHEMAS), 100):
        Schema({"const": value}, runtime.tokenizer)
    assert tried.count('{"const":100}') == 2 and len(tried) == schemas.CACHED_SCHEMAS + 2


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"mamba3-runtime\[schema\]"):
        Schema({}, sentencepiece())


def test_the_command(mamba3, tmp_path, monkeypatch):
    (path := tmp_path / "person.json").write_text(json.dumps(PERSON), "utf-16")
    command = "generate", TEXT_BUNDLE, "--device=cpu", "--prompt=a", "--seed=0"
    code, out, _ = mamba3(*command, "--schema", path)
    assert code == 0
    jsonschema.validate(json.loads(out), PERSON)
    code, out, err = mamba3(*command, "--json-object", "--max-tokens=1")
    assert (code, out) == (1, "{\n") and "raise --max-tokens" in err
    path.write_text('{"const": "é"}', "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", in_ascii := io.TextIOWrapper(io.BytesIO(), "ascii"))
        mamba3(*command, "--schema", path)
    assert json.loads(in_ascii.buffer.getvalue()) == "é"

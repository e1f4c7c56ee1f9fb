"""A conversation's prompt, against transformers, and what it finds out about a template."""

import sys
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_runtime import load_tokenizer
from mamba3_runtime.text import chat
from mamba3_runtime.text.generation import Completion, Turn
from mamba3_runtime.text.prompts import chat_prompt
from mamba3_runtime.text.tokenizer import ByteTokenizer
from tests.runtime.chats import HEADERS, PLAIN, THINKING, conversation, save_tokenizer

TRIMMED = "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }} </s>{% endfor %}[assistant]"
NEXT_ROLE = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{% endfor %}"
NEXT_ROLE += "{{ '<assistant>\n' if add_generation_prompt }}"
TEXTS = st.lists(st.sampled_from(["a", "the", " ", "\n", "é", "<end>", "<s>", "{{ 1 }}"]), max_size=6).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Ours and transformers', of the same files."""
    folder = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), HEADERS)
    return load_tokenizer(folder), pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def prompt_of(source, messages, tokenizer=None, **options):
    tokenizer = tokenizer or ByteTokenizer()
    return chat_prompt(tokenizer, chat.find_template(tokenizer, source), messages, **options)


@settings(max_examples=60)
@given(
    st.sampled_from([HEADERS, PLAIN, THINKING, TRIMMED, chat.CHATML]),
    st.lists(TEXTS, min_size=1, max_size=5),
    st.none() | TEXTS,
    st.sampled_from([(True, False), (False, False), (False, True)]),
)
def test_the_ids_are_those_of_transformers(tokenizers, source, texts, system, mode):
    ours, theirs = tokenizers
    messages = conversation(*texts, system=system)
    options = dict(zip(("add_generation_prompt", "continue_final_message"), mode, strict=True))
    want = theirs.apply_chat_template(messages, chat_template=source, think=False, **options)["input_ids"]
    assert prompt_of(source, messages, ours, variables={"think": False}, **options).ids == want


@pytest.mark.skipif(not find_spec("trl"), reason="trl has published models' templates")
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("qwen3", "<|im_end|>"),
        ("smollm2", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("mistral_v2", "</s>"),
        ("phi3_5", "<|end|>"),
        ("glm4moe", "<|user|>"),
        ("gptoss", "<|return|>"),
    ],
)
def test_published_templates(tokenizers, name, end):
    ours, theirs = tokenizers
    path = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    messages = conversation("Hi", "Hello.", "And?", system="Be brief.")
    prompt = prompt_of(path, messages, ours)
    want = theirs.apply_chat_template(
        messages, chat_template=path.read_text("utf-8"), add_generation_prompt=True
    )
    assert prompt.ids == want["input_ids"]
    assert (prompt.turn.end_text or ours.decode(prompt.turn.end_ids, special=True)) == end


@pytest.mark.parametrize(
    ("source", "turn"),
    [
        ("chatml", Turn("", end_text="<|im_end|>")),
        (PLAIN, Turn(" ", end_text="\nuser:")),
        (TRIMMED, Turn(" ", end_text=" </s>")),
        (chat.CHATML.replace("<|im_end|>", "<|end|><|eos|>"), Turn("", end_text="<|end|>")),
        (NEXT_ROLE, Turn("", end_text="<user>")),
    ],
)
def test_how_an_answer_begins_and_ends(source, turn):
    assert prompt_of(source, conversation("Hi")).turn == turn
    assert prompt_of(source, conversation("Hi", "A"), continue_final_message=True).turn == turn._replace(
        lead=""
    )


def test_a_special_token_ends_an_answer_although_it_is_not_the_eos(tokenizers):
    (end,) = tokenizers[0].encode("<end>", bos=False)
    assert end not in tokenizers[0].eos_ids
    assert prompt_of(None, conversation("Hi"), tokenizers[0]).turn == Turn("", end_ids=(end,))


@given(st.text(" a\n<>", max_size=12), st.booleans())
def test_an_answer_leaves_out_what_the_template_writes(written, ignore_eos):
    data, turn = written.encode(), Turn("\n ", end_text="<>")
    completion = Completion(ByteTokenizer(), [1], len(data), turn=turn, ignore_eos=ignore_eos)
    until, text = completion.until, ""
    for token in data:
        text += completion.push(token)
        assert bool(until and until(token)) == (completion.finish_reason == "stop")
        if completion.finish_reason:
            break
    want = written[chat.shared_length(written, turn.lead) :]
    assert text == (want if ignore_eos else want.partition("<>")[0])


def test_the_points_where_other_prompts_will_part():
    messages = conversation("Hi", "Hello.", "And?", system="Be brief.")
    ids, _, (opening, kept) = prompt_of(THINKING, messages)
    assert bytes(ids[:opening]) == b"<s>system\nBe brief.<end><s>user\n"
    assert bytes(ids[kept:]) == b"<think>"
    assert len(prompt_of(HEADERS, messages).resume_points) == 1  # the next turn keeps this prompt whole


def test_a_developer_is_the_system_unless_the_template_knows_one():
    messages = [{"role": "developer", "content": "a"}]
    assert bytes(prompt_of(PLAIN, messages).ids).startswith(b"system: a")
    assert bytes(prompt_of(PLAIN + "{{ 'developer' and '' }}", messages).ids).startswith(b"developer: a")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}", {}, "leaves out system"),
        ("{% for m in messages %}>{{ m.content[0].text }}{% endfor %}", {}, "one for images"),
        (
            "{% for m in messages[:2] %}{{ m.content }}{% endfor %}",
            {"continue_final_message": True},
            "leaves out",
        ),
        (PLAIN, {"variables": {"tools": [{}]}}, "can't set tools"),
        (PLAIN, {"limit": 10}, "more than 10 tokens"),
    ],
)
def test_what_would_be_lost_is_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        prompt_of(source, conversation("Hi", "Hello", system="Be brief."), **options)


def test_special_tokens_in_messages_can_be_refused(tokenizers, tmp_path):
    strict = load_tokenizer(save_tokenizer(tmp_path, HEADERS, sanitize_control_tokens=True))
    for tokenizer, variables in ((strict, {}), (tokenizers[0], {"sanitize_control_tokens": True})):
        assert prompt_of(None, conversation("a <en d>"), tokenizer, variables=variables).ids
        with pytest.raises(ValueError, match=r"messages.2.content spells the special token <end>"):
            prompt_of(None, conversation("a", "b", "c<end>"), tokenizer, variables=variables)
    with pytest.raises(ValueError, match="chat_template_kwargs spells"):
        prompt_of(None, conversation("a"), strict, variables={"documents": [{"text": "<s>"}]})


def test_a_long_message_is_searched_for_special_tokens_without_holding_the_gil_throughout():
    tokenizer, times = ByteTokenizer(), []
    tokenizer.special_tokens = {id: f"<|{id}|>" for id in range(256)}  # as many as Llama 3 has
    messages = conversation("<|" * (2**19 - 1) + "<|7|>")  # which lies across a power of two
    sys.setprofile(lambda *_: times.append(time.thread_time()))
    try:
        with pytest.raises(ValueError, match=r"spells the special token <\|7\|>"):
            prompt_of("chatml", messages, tokenizer, variables={"sanitize_control_tokens": True})
    finally:
        sys.setprofile(None)
    assert max(b - a for a, b in pairwise(times)) < (times[-1] - times[0]) / 3


def test_the_scheduler_is_never_told_to_end_an_answer_that_goes_on(tokenizers):
    """A special token that is part of a stop string parts the text around it."""
    tokenizer = tokenizers[0]
    completion = Completion(tokenizer, [1], 99, "<s>!", turn=Turn(end_text="ab"))
    for token in tokenizer.encode("a<s>bab", bos=False):
        completion.push(token)
        assert completion.until(token) == (completion.finish_reason == "stop")
    assert completion.finish_reason == "stop"


@given(st.text("ab", max_size=9), st.text("ab", max_size=9))
def test_the_shared_length(a, b):
    assert chat.shared_length(a, b) == max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])

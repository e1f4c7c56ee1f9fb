"""Chat rows. Tokens and labels are compared with transformers', on the templates that TRL installs."""

import json
from importlib.metadata import distribution

import pytest
import tokenizers

from mamba3_finetune import evaluate, finetune
from mamba3_finetune.data import rows
from mamba3_finetune.data.encoder import Encoder
from mamba3_runtime import load_tokenizer
from tests.finetune.helpers import BYTES, TEXT, read, small_model, write_rows

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"]
TURNS = [
    ("user", "Is it the Work?"),
    ("assistant", "It is: é ☃"),
    ("user", "Say so."),
    ("assistant", "Say so."),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SYSTEM = {"role": "system", "content": "Be brief."}
pytestmark = pytest.mark.filterwarnings("ignore:.*no EOS")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": level.alphabet(), "show_progress": False}
    inner.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=400, **options))
    inner.save(str((folder := tmp_path_factory.mktemp("chat")) / "tokenizer.json"))
    settings = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    return pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)


def template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


def tokens(folder, row, given):
    return Encoder(load_tokenizer(folder), 400, template=given).row(row)[0].tolist()


def reference(theirs, messages, name, **options):
    source = template(f"{name}_training").read_text()
    out = theirs.apply_chat_template(
        messages, chat_template=source, return_assistant_tokens_mask=True, **options
    )
    return [x if mask else ~x for x, mask in zip(out["input_ids"], out["assistant_masks"], strict=True)]


def shown(row, given="chatml"):
    """The row's text, with what is predicted in capitals."""
    found = Encoder(BYTES.tokenizer, 256, template=given).row(row)[0]
    return "".join(chr(~x).lower() if x < 0 else chr(x).upper() for x in found)


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "qwen3", "gemma3", "phi3", "smollm2"])
def test_a_template_that_marks_its_answers_gives_transformers_tokens_and_labels(
    folder, theirs, name, monkeypatch
):
    want = reference(theirs, [SYSTEM, *MESSAGES], name)
    assert tokens(folder, {"messages": [SYSTEM, *MESSAGES]}, template(f"{name}_training")) == want
    monkeypatch.setattr(rows, "BLOCK", 90)
    long = [x | {"content": TEXT[400:900]} for x in MESSAGES]
    assert tokens(folder, {"messages": long}, template(f"{name}_training")) == reference(theirs, long, name)


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "gemma3", "smollm2"])
def test_answers_are_found_in_a_template_that_does_not_mark_them(folder, theirs, name):
    assert tokens(folder, {"messages": MESSAGES}, template(name)) == reference(theirs, MESSAGES, name)


def test_tools_reach_the_template(folder, theirs):
    tools = [{"type": "function", "function": {"name": "add", "description": "<é>", "parameters": {}}}]
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}],
    }
    messages = [MESSAGES[0], call, {"role": "tool", "content": "1"}, MESSAGES[1]]
    row = {"messages": messages, "tools": json.dumps(tools)}
    assert tokens(folder, row, template("qwen2_5")) == reference(theirs, messages, "qwen2_5", tools=tools)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_of_a_conversational_prompt_only_the_completion_is_predicted(folder, theirs, name):
    options = {"chat_template": template(name).read_text(), "return_dict": False}
    start = len(theirs.apply_chat_template(MESSAGES[:3], add_generation_prompt=True, **options))
    want = [x if at >= start else ~x for at, x in enumerate(theirs.apply_chat_template(MESSAGES, **options))]
    assert tokens(folder, {"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, template(name)) == want
    weighted = [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]
    assert tokens(folder, {"messages": weighted}, template(name)) == want


def test_an_answer_whose_reasoning_the_template_drops_is_still_found():
    messages = [x | {"content": x["content"][:3], "reasoning": "hm"} for x in MESSAGES]
    text = shown({"messages": messages}, template("qwen3"))
    assert "assistant\nIT <|IM_END|>\n<|im_start|>user\nsay<|im_end|>" in text
    assert text.endswith("assistant\n<THINK>\nHM\n</THINK>\n\nSAY<|IM_END|>\n")


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}],
            "system": "s",
        },
        {"Instruction": "a", "Input": "b", "Output": "c", "system": "s"},
        {"system": "s", "prompt": [{"role": "User", "content": [{"text": "a\n\nb"}]}], "completion": "c"},
    ],
)
def test_every_layout_gives_the_same_conversation(row):
    turns = "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\na\n\nb<|im_end|>\n<|im_start|>assistant\n"
    assert shown(row) == turns + "C<|IM_END|>\n"


def test_a_template_that_a_row_does_not_get_is_warned_of():
    _, notes = Encoder(BYTES.tokenizer, 256, template="chatml").row({"prompt": "a", "completion": "b"})
    assert "no chat template" in notes[0]


def test_alpaca_needs_no_template():
    row = {"instruction": "a", "input": "b", "output": "c"}
    assert shown(row, None) == "### instruction:\na\n\n### input:\nb\n\n### response:\nC"
    assert shown(row | {"input": ""}, None) == "### instruction:\na\n\n### response:\nC"


@pytest.mark.parametrize(
    ("messages", "given", "message"),
    [
        (MESSAGES, None, "give --chat-template"),
        ([{"role": "narrator", "content": "a"}], "chatml", "message 1 .* not 'narrator'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "chatml", "needs text"),
        ([{"role": "user", "content": "\ud800"}], "chatml", "not valid Unicode"),
        (MESSAGES, "{% for x in messages %}{{ x.content.text }}<end>{% endfor %}", "leaves out"),
        ("hello", "chatml", "must be a list of messages"),
        (
            MESSAGES,
            "{{ messages | length }}{{ messages | map(attribute='content') | join }}",
            "rewrites earlier",
        ),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(tmp_path, messages, given, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read(
            write_rows(tmp_path / "a", [{"messages": messages}]),
            999,
            Encoder(BYTES.tokenizer, 256, template=given),
        )


def test_a_given_template_is_saved_with_the_result(folder, tmp_path):
    small_model(vocab_size=400).save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "a.jsonl", [{"chat": MESSAGES}] * 2)
    options = {"messages_column": "chat", "device": "cpu", "batch_size": 1}
    given = {"tokenizer": folder, "chat_template": "chatml", "steps": 1, "lora_rank": 1, "held_out": 0.5}
    with pytest.warns(UserWarning, match="no EOS"):
        result = finetune(tmp_path / "base", data, tmp_path / "run", **given, **options)
    found = evaluate(tmp_path / "base", data, adapter=tmp_path / "run", **options)
    assert found.loss == pytest.approx(result.held_out[1], rel=1e-5)
    assert found.tokens == 2 * sum(x >= 0 for x in tokens(folder, {"messages": MESSAGES}, "chatml"))


def test_tool_calls_that_the_template_leaves_out_are_warned_of(folder):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    row = {"messages": [{"role": "user", "content": "weather?"}, {"role": "assistant", "tool_calls": [call]}]}
    for given, dropped in (("chatml", True), (template("qwen3"), False)):
        notes = Encoder(load_tokenizer(folder), 400, template=given).row(row)[1]
        assert any("tool calls" in note for note in notes) == dropped

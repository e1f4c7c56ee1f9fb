import json

import pytest

from mamba3_runtime.text import chat
from mamba3_runtime.text.tokenizer import ByteTokenizer

MESSAGES = [{"role": "user", "content": "{{ 1 + 1 }}"}]
SOURCE = "é\n{{ messages[0].content }}"


def with_files(**files):
    (tokenizer := ByteTokenizer()).files = files
    return tokenizer


def test_a_template_is_found_where_transformers_keeps_it():
    named = [{"name": "default", "template": "a{{ bos_token }}"}, {"name": "tool_use", "template": "b"}]
    files = {
        "tokenizer_config.json": json.dumps({"chat_template": named, "bos_token": {"content": "^"}}).encode()
    }
    template = chat.find_template(with_files(**files))
    assert (template.render(MESSAGES), template.render(MESSAGES, tools=[{}])) == ("a^", "b")
    files["chat_template.jinja"] = "{{ messages[0].content }}\r\n".encode("utf-8-sig")
    assert chat.find_template(with_files(**files)).render(MESSAGES) == "{{ 1 + 1 }}"
    assert chat.find_template(ByteTokenizer()) is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f(n) %}{{ n and [f(n - 1), f(n - 1)] and '' }}{% endmacro %}{{ f(40) }}", "seconds"),
        ("{{ 'ab' * 10 ** 10 }}", "output is limited"),
        ("{{ 9 ** (9 ** 9) }}", "out of range"),
        ("\n{% if %}", "not valid Jinja, at line 2"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_limits(monkeypatch, source, message):
    monkeypatch.setattr(chat, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match=message):
        chat.find_template(ByteTokenizer(), source).render(MESSAGES)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jinja", SOURCE.encode()),
        ("t.txt", (SOURCE + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.j2", "{{ 'é\\n' }}{{ messages[0].content }}".encode()),
        ("t", SOURCE.encode("utf-16")),
        ("chat_template.json", json.dumps({"chat_template": SOURCE}).encode("utf-8-sig")),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": SOURCE}]}).encode(),
        ),
    ],
)
def test_a_template_file_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    for given in [tmp_path / name] + [tmp_path] * name.endswith(".json"):
        assert chat.find_template(ByteTokenizer(), str(given)).render(MESSAGES) == "é\n{{ 1 + 1 }}"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.jinja", b"", "t.jinja has no chat template"),
        ("t.json", b"{}", "t.json has no chat template"),
        ("t.json", b"{", "t.json: .*JSON"),
        ("t.jinja", SOURCE.encode("cp1252"), "t.jinja: 'utf-8' codec"),
        ("t.txt", json.dumps({"chat_template": SOURCE}).encode(), "t.txt: .*written as JSON"),
        ("t.jinja", json.dumps(SOURCE).encode(), "t.jinja: .*written as JSON"),
        ("t.jinja", json.dumps(SOURCE)[1:-1].encode() + b"\r\n", "t.jinja: .*written as JSON"),
        ("t.jinja", json.dumps("{{ messages[0].content + '\n' }}").encode(), "t.jinja: .*written as JSON"),
    ],
)
def test_a_bad_template_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        chat.read_template(tmp_path / name)

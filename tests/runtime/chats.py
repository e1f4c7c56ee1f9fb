"""Chat templates, and a tokenizer with special tokens that fits the byte-level bundle."""

import json
import shutil
from itertools import cycle

import tokenizers

from mamba3_runtime import load_tokenizer
from mamba3_runtime.bundle.manifest import read_manifest, write_manifest
from tests.runtime.targets import TEXT_BUNDLE

HEADERS = (
    "{% for m in messages %}<s>{{ m.role }}{{ ' ' + m.name if m.name }}\n{{ m.content }}<end>{% endfor %}"
    "{{ '<s>assistant\n' if add_generation_prompt }}"
)
THINKING = HEADERS + "{{ '<think>' if add_generation_prompt and think is not false }}"
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
PLAIN += "{{ 'assistant:' if add_generation_prompt }}"


def conversation(*texts, system=None):
    messages = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def save_tokenizer(folder, template, **settings):
    """Byte-level BPE with a few merges. It adds a BOS, and its EOS is not the templates' <end>."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("Ċ", "Ċ"), ("Ġ", "the")]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    alphabet = [x for x in alphabet if x not in "ðñòóôõö÷øùúûüýþÿ"]  # to make room
    pieces = [*alphabet, *map("".join, merges)]
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({x: id for id, x in enumerate(pieces)}, merges))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens(["<s>", "</s>", "<end>", *(f"<unused{n}>" for n in range(253 - len(pieces)))])
    codec.save(str(folder / "tokenizer.json"))
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_bundle(folder, template):
    """The byte-level bundle, with that tokenizer in place of its own."""
    tokenizer = load_tokenizer(save_tokenizer(shutil.copytree(TEXT_BUNDLE, folder), template))
    write_manifest(folder, read_manifest(folder), tokenizer)

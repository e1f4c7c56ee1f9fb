"""A model keeps the tokenizer that its weights were trained with, whichever way it goes."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import tokenizers

from mamba3_export import export, export_checkpoint, exporter
from mamba3_finetune import add_lora, finetune, save_adapter
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.adapters import merge_adapter
from mamba3_runtime import Runtime, load_tokenizer
from tests.finetune.helpers import small_model


def letters(folder, alphabet):
    """A tokenizer whose BOS is the first letter."""
    folder.mkdir(exist_ok=True)
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    settings = {"add_bos_token": True, "bos_token": alphabet[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def stored(monkeypatch):
    """Exports stop early, and give what their tokenizer makes of "ab"."""
    monkeypatch.setattr(exporter, "_write_bundle", lambda load, *_: load()[1].encode("ab"))


@pytest.fixture
def base(tmp_path):
    """Its config names another tokenizer, which the file overrides."""
    small_model(tokenizer=str(letters(tmp_path / "named", "^-ba"))).save_pretrained(tmp_path / "base")
    return letters(tmp_path / "base", "^ab")


def test_a_loaded_model_keeps_its_folders_tokenizer(base, tmp_path, stored):
    model = copy.deepcopy(Mamba3LM.from_pretrained(base))
    shutil.rmtree(base)
    assert export(model, tmp_path / "bundle") == [0, 1, 2]
    assert export(model, tmp_path / "bundle", tokenizer="bytes") == [97, 98]
    model.save_pretrained(tmp_path / "copy")
    assert export_checkpoint(tmp_path / "copy", tmp_path / "bundle") == [0, 1, 2]


def test_naming_another_tokenizer_in_the_config_drops_the_folders(base, tmp_path, stored):
    model = Mamba3LM.from_pretrained(base)
    model.config = replace(model.config, tokenizer=str(letters(tmp_path / "new", "^ba")))
    model.save_pretrained(tmp_path / "copy")
    assert export(model, tmp_path / "bundle") == [0, 2, 1]
    assert export_checkpoint(tmp_path / "copy", tmp_path / "bundle") == [0, 2, 1]


def test_saving_beside_another_tokenizer_keeps_it_and_says_so(base, tmp_path, caplog):
    model, other = Mamba3LM.from_pretrained(base), letters(tmp_path / "other", "^ba")
    model.save_pretrained(base)
    assert not caplog.text
    for saved, folder in ((model, other), (small_model(tokenizer=None), base)):
        before = load_tokenizer(folder).encode("ab")
        saved.save_pretrained(folder)
        assert f"{folder / 'tokenizer.json'} did not come with this model" in caplog.text
        assert load_tokenizer(folder).encode("ab") == before


@pytest.mark.parametrize(("kind", "ids"), [("file", [0, 2, 1]), ("bytes", [97, 98])])
def test_an_adapters_tokenizer_replaces_the_checkpoints(base, tmp_path, stored, kind, ids):
    used = letters(tmp_path / "own", "^ba") if kind == "file" else "bytes"
    (text := tmp_path / "text.txt").write_text("abba" * 40)
    adapter, bundle = tmp_path / "adapter", tmp_path / "bundle"
    finetune(base, text, adapter, steps=1, length=8, lora_rank=2, tokenizer=used, device="cpu")
    assert export_checkpoint(base, bundle, adapter=adapter) == ids
    assert export_checkpoint(base, bundle, adapter=adapter, tokenizer=base) == [0, 1, 2]

    merge_adapter(model := Mamba3LM.from_pretrained(base), adapter)
    model.save_pretrained(tmp_path / "merged")
    assert export(model, bundle) == export_checkpoint(tmp_path / "merged", bundle) == ids


def test_a_damaged_tokenizer_stops_only_what_needs_it(base, tmp_path):
    (base / "tokenizer.json").write_text("{")
    model = Mamba3LM.from_pretrained(base)
    with pytest.raises(ValueError, match=r"^the model's tokenizer\.json is not a readable"):
        export(model, tmp_path / "bundle")


def chat_tokenizer(folder):
    """What transformers saves for a chat model: two templates, and an EOS list of 3 and 2."""
    from transformers import GenerationConfig, PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", "<|eot_id|>", *"ab"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, []))
    inner.add_special_tokens(tokens[:4])
    inner.decoder = tokenizers.decoders.Fuse()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|eot_id|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, model_max_length=77, **special)
    tokenizer.chat_template = {"default": "{{ messages[0].content }}<|eot_id|>", "tool_use": "b"}
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=[2, 3]).save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return folder


def as_transformers_reads(folder):
    from transformers import AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}])["input_ids"]
    eos = GenerationConfig.from_pretrained(folder).eos_token_id
    return chat, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.model_max_length, eos


@pytest.fixture
def chat(tmp_path):
    small_model(tokenizer=None).save_pretrained(tmp_path / "chat")
    (tmp_path / "text.txt").write_text("abba" * 40)
    return chat_tokenizer(tmp_path / "chat")


def test_every_step_carries_the_files_whole(chat, tmp_path):
    options = {"steps": 1, "length": 8, "device": "cpu"}
    finetune(chat, tmp_path / "text.txt", tmp_path / "full", **options)
    finetune(tmp_path / "full", tmp_path / "text.txt", tmp_path / "adapter", lora_rank=2, **options)
    merge_adapter(model := Mamba3LM.from_pretrained(tmp_path / "full"), tmp_path / "adapter")
    model.save_pretrained(tmp_path / "merged")
    export_checkpoint(tmp_path / "merged", tmp_path / "bundle")
    add_lora(model, 2)
    save_adapter(model, tmp_path / "by hand")
    for name in ("full", "adapter", "merged", "bundle", "by hand"):
        assert as_transformers_reads(tmp_path / name) == as_transformers_reads(chat), name
        for file in ("tokenizer.json", "generation_config.json", "special_tokens_map.json"):
            assert (tmp_path / name / file).read_bytes() == (chat / file).read_bytes()
    with Runtime.load(tmp_path / "bundle", device="cpu") as runtime:
        assert runtime.tokenizer.eos_ids == (3, 2)


def test_another_tokenizer_takes_nothing_from_the_checkpoints(chat, tmp_path):
    other = letters(tmp_path / "other", "^ba")
    finetune(chat, tmp_path / "text.txt", tmp_path / "run", steps=1, length=8, tokenizer=other, device="cpu")
    assert load_tokenizer(tmp_path / "run").files == load_tokenizer(other).files


@pytest.mark.parametrize("writer", ["release 0.1.0", "Trainer"])
def test_merging_keeps_what_an_adapter_left_out(chat, tmp_path, writer):
    add_lora(trained := Mamba3LM.from_pretrained(chat), 2)
    save_adapter(trained, adapter := tmp_path / "adapter")
    (adapter / "generation_config.json").unlink(missing_ok=True)
    if writer != "Trainer":
        (adapter / "special_tokens_map.json").unlink(missing_ok=True)
        (adapter / "tokenizer_config.json").write_text('{"eos_token": "<|eot_id|>", "add_bos_token": false}')
        tokenizers.Tokenizer.from_file(str(chat / "tokenizer.json")).save(
            str(adapter / "tokenizer.json"), False
        )
    merge_adapter(model := Mamba3LM.from_pretrained(chat), adapter)
    model.save_pretrained(tmp_path / "merged")
    assert as_transformers_reads(tmp_path / "merged") == as_transformers_reads(chat)


def test_a_checkpoints_eos_list_applies_to_a_tokenizer_from_elsewhere(tmp_path, monkeypatch):
    small_model(tokenizer=str(letters(tmp_path / "named", "^ab"))).save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "generation_config.json").write_text('{"eos_token_id": [2, 1]}')
    Mamba3LM.from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "copy")
    monkeypatch.setattr(exporter, "_write_bundle", lambda load, *_: load()[1].eos_ids)
    assert export_checkpoint(tmp_path / "copy", tmp_path / "bundle") == (2, 1)

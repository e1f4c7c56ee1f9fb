"""A model keeps the tokenizer that its weights were trained with, whichever way it goes."""

import copy
import json
import shutil
from dataclasses import replace

import pytest
import tokenizers

from mamba3_export import export, export_checkpoint, exporter
from mamba3_finetune import finetune
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.adapters import merge_adapter
from mamba3_runtime import load_tokenizer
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
    monkeypatch.setattr(exporter, "_write_bundle", lambda load, _: load()[1].encode("ab"))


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

import argparse
import json
import math
import os
import shutil
import zipfile
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from mamba3_model import Mamba3LM
from tests.model.helpers import golden
from tests.support import CASES, GOLDEN

BIN, SAFE = "pytorch_model.bin", "model.safetensors"
D = "backbone.layers.1.mixer.D"


@pytest.fixture
def folder(tmp_path):
    """The siso case's config, with no weights yet."""
    shutil.copy(GOLDEN / "siso" / "config.json", tmp_path)
    return tmp_path


@pytest.fixture
def weights():
    stored = torch.load(GOLDEN / "siso" / BIN, weights_only=True)
    return {name: tensor.clone() for name, tensor in stored.items()}


def assert_holds(model, weights):
    got = model.state_dict()
    assert got.keys() == weights.keys()
    assert all(torch.equal(got[name].float(), weights[name].float()) for name in got)


def write_shards(folder, weights, name):
    stem, suffix = name.split(".")
    places = {key: f"{stem}-0000{i % 2 + 1}-of-00002.{suffix}" for i, key in enumerate(weights)}
    for place in set(places.values()):
        shard = {key: weights[key] for key in weights if places[key] == place}
        (save_file if name == SAFE else torch.save)(shard, folder / place)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
    return places


@pytest.mark.parametrize("case", CASES)
def test_round_trip(case, tmp_path, caplog):
    model, _ = golden(case, None)
    model.config = replace(model.config, tokenizer="bytes")
    model.save_pretrained(tmp_path / "a" / "b")
    loaded = Mamba3LM.from_pretrained(tmp_path / "a" / "b", None)
    assert loaded.config == model.config and not caplog.records
    assert_holds(loaded, model.state_dict())
    assert [p.dtype for p in loaded.parameters()] == [p.dtype for p in model.parameters()]
    assert (loaded.lm_head.weight is loaded.backbone.embedding.weight) == model.config.tie_embeddings
    with safe_open(tmp_path / "a" / "b" / SAFE, "pt") as file:
        assert file.metadata()["a_activation"] == model.config.a_activation


def test_an_assumed_or_overridden_form_of_a_is_said_once(tmp_path, caplog):
    Mamba3LM.from_pretrained(GOLDEN / "siso").save_pretrained(tmp_path)
    assert Mamba3LM.from_pretrained(tmp_path).config.a_activation == "heavy_tail"
    assert Mamba3LM.from_pretrained(tmp_path, a_activation="softplus").config.a_activation == "softplus"
    assumed, overridden = caplog.messages
    assert "heavy_tail is assumed" in assumed and "records heavy_tail" in overridden


@pytest.mark.parametrize("name", [BIN, SAFE])
def test_shards_load_and_are_replaced_by_a_save(folder, weights, name):
    write_shards(folder, weights, name)
    (folder / "notes.txt").write_text("mine")
    model = Mamba3LM.from_pretrained(folder)
    assert_holds(model, weights)
    model.save_pretrained(folder)
    assert sorted(os.listdir(folder)) == ["config.json", SAFE, "notes.txt"]


def test_legacy_and_recompressed_bin_files(folder, weights):
    torch.save(weights, folder / BIN, _use_new_zipfile_serialization=False)
    assert_holds(Mamba3LM.from_pretrained(folder), weights)
    with (
        zipfile.ZipFile(GOLDEN / "siso" / BIN) as old,
        zipfile.ZipFile(folder / BIN, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_holds(Mamba3LM.from_pretrained(folder), weights)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_small_float32_parameters_are_never_rounded(folder, weights, dtype):
    weights[D] = torch.full((2,), 1.0001)
    torch.save(weights, folder / BIN)
    model = Mamba3LM.from_pretrained(folder, dtype)
    assert model.lm_head.weight.dtype == (dtype or torch.bfloat16)
    assert torch.equal(model.get_parameter(D), weights[D]) and model.get_parameter(D)._no_weight_decay


def test_from_weights_copies_nothing_and_draws_no_random_numbers(weights):
    config, before = golden("siso")[0].config, torch.get_rng_state()
    model = Mamba3LM.from_weights(config, weights)
    assert all(p.data_ptr() == weights[name].data_ptr() for name, p in model.named_parameters())
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loaded_model_outlives_its_file(folder, weights):
    torch.save(weights, folder / BIN)
    model = Mamba3LM.from_pretrained(folder, None)
    (folder / BIN).write_bytes(bytes((folder / BIN).stat().st_size))
    assert_holds(model, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({D: None}, f"missing tensor '{D}'"),
        ({"extra": torch.ones(1)}, "unexpected tensor 'extra'"),
        ({D: torch.ones(3)}, rf"'{D}' has shape \(3,\), but the config implies \(2,\)"),
        ({D: torch.ones(2, dtype=torch.int8)}, f"'{D}' is torch.int8"),
        ({D: torch.tensor([1, math.nan])}, f"'{D}' holds NaN"),
        ({D: torch.tensor([-math.inf, 1])}, f"'{D}' holds NaN or infinity"),
        ({"backbone.layers.0.mlp.fc2.weight": torch.full((64, 128), 1e6)}, "fc2.weight' .* too large"),
        ({"lm_head.weight": torch.ones(256, 64)}, "'lm_head.weight' differs"),
        ({"step": 3}, "'step' is not a named tensor"),
        ({"args": argparse.Namespace()}, "Python objects, which are never loaded"),
    ],
)
def test_mismatched_weights(folder, weights, change, message):
    torch.save({name: value for name, value in (weights | change).items() if value is not None}, folder / BIN)
    with pytest.raises(ValueError, match=f"{BIN}.*{message}"):
        Mamba3LM.from_pretrained(folder, torch.float16)


@pytest.mark.parametrize(("case", "name"), [("siso", BIN), ("mimo-norm", SAFE), ("siso", "config.json")])
def test_a_file_cut_anywhere_is_named(tmp_path, case, name):
    shutil.copytree(GOLDEN / case, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    whole = (tmp_path / name).read_bytes().rstrip(b"\n")

    @settings(max_examples=20)
    @given(st.integers(0, len(whole) - 1))
    def check(size):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=name) as caught:
            Mamba3LM.from_pretrained(tmp_path)
        assert "\n" not in str(caught.value)

    check()


def test_a_flipped_bit_in_a_bin_file(folder, weights):
    data = bytearray((GOLDEN / "siso" / BIN).read_bytes())
    data[data.index(weights["backbone.layers.0.mlp.fc1.weight"].view(torch.uint8).numpy().tobytes())] ^= 1
    (folder / BIN).write_bytes(data)
    with pytest.raises(ValueError, match=f"{BIN} is damaged"):
        Mamba3LM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("../other.safetensors", "in this folder"),
        ("/other.safetensors", "in this folder"),
        ("..\\other.bin", "in this folder"),
        (7, "in this folder"),
        ("absent.safetensors", "'absent.safetensors', which is missing"),
    ],
)
def test_bad_index(folder, weights, place, message):
    places = write_shards(folder, weights, SAFE)
    (folder / f"{SAFE}.index.json").write_text(json.dumps({"weight_map": places | {D: place}}))
    with pytest.raises((ValueError, FileNotFoundError), match=rf"index\.json.*{message}"):
        Mamba3LM.from_pretrained(folder)


def test_a_shard_that_disagrees_with_its_index(folder, weights):
    places = write_shards(folder, weights, SAFE)
    save_file(
        {key: weights[key] for key in weights if places[key] == places[D] and key != D}, folder / places[D]
    )
    with pytest.raises(ValueError, match=f"{places[D]}.*{D}"):
        Mamba3LM.from_pretrained(folder)


def test_things_that_are_not_checkpoints(folder):
    (folder / "empty").mkdir()
    for source, message in [
        (folder, "has no weights"),
        (folder / "empty", "has no config.json"),
        (folder / "config.json", "is a file"),
        (str(folder / "absent"), "no such folder"),
    ]:
        with pytest.raises(OSError, match=message):
            Mamba3LM.from_pretrained(source)
    (folder / BIN).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        Mamba3LM.from_pretrained(folder)


@pytest.mark.parametrize("name", ["config.json", SAFE])
def test_saving_never_overwrites_anothers_files(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match=name):
        golden("siso")[0].save_pretrained(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


def test_a_failed_save_keeps_the_earlier_checkpoint(tmp_path, weights, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    model, _ = golden("siso")
    model.save_pretrained(tmp_path / "out")
    model.get_parameter(D).data[0] = math.nan
    with pytest.raises(ValueError, match=f"nothing was saved.*{D}"):
        model.save_pretrained(tmp_path / "out")
    model.get_parameter(D).data[0] = 5
    monkeypatch.setattr("mamba3_model.checkpoint.files.save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]
    assert_holds(Mamba3LM.from_pretrained(tmp_path / "out"), weights)

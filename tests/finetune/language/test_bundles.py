"""A bundle as the checkpoint of finetune, eval, export and merge. The bundles are release 0.1.0's."""

import dataclasses
import json
import shutil

import onnx
import pytest
import torch
from safetensors.torch import load_file

from mamba3_export import ExportError, export, export_checkpoint, verify
from mamba3_finetune import evaluate, finetune, merge
from mamba3_model import Mamba3LM
from mamba3_runtime import BundleError, Runtime, load_tokenizer
from mamba3_runtime.backends.pytorch.stored import stored_weights
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import TokenizerSpec, write_manifest
from tests.finetune.helpers import saved_files, small_model, write_rows
from tests.support import ROOT, error

RELEASED = ROOT / "tests" / "data" / "format-v1"
BUNDLE = RELEASED / "built-bundle"
QUICK = {"steps": 4, "length": 16, "lr": 3e-2, "held_out": 0.5, "device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "a.jsonl", [{"input_ids": [1, 2, 3, 4, 5]}] * 4)


@pytest.fixture(scope="module")
def adapter(rows, tmp_path_factory):
    finetune(BUNDLE, rows, folder := tmp_path_factory.mktemp("adapter"), lora_rank=2, **QUICK)
    return folder


@pytest.fixture
def no_tracing(monkeypatch):
    monkeypatch.setattr("mamba3_export.exporter.trace", lambda source: pytest.fail("the model was traced"))


def loss(source, rows, **options):
    return evaluate(source, rows, device="cpu", **options).loss


def test_an_adapter_goes_from_a_bundle_to_a_bundle_without_tracing(
    mamba3, rows, adapter, tmp_path, no_tracing
):
    bundle, merged = shutil.copytree(BUNDLE, tmp_path / "bundle"), tmp_path / "merged"
    assert mamba3("merge", bundle, "--adapter", adapter, "-o", merged)[:2] == (0, f"{merged}\n")
    assert mamba3("export", bundle, "--adapter", adapter, "-o", bundle)[0] == 0
    want = loss(BUNDLE, rows, adapter=adapter)
    assert want < loss(BUNDLE, rows) and want == loss(merged, rows)
    assert json.loads(mamba3("eval", bundle, "--data", rows, "--device=cpu")[1])["loss"] == want
    assert (bundle / "model.onnx").read_bytes() == (BUNDLE / "model.onnx").read_bytes()
    assert not (bundle / "model.engine").exists()  # it held the old weights
    with Runtime.load(bundle, "onnxruntime", device="cpu") as runtime, runtime.open() as stream:
        logits = Mamba3LM.from_pretrained(merged)(torch.tensor([[1, 2, 3]])).logits[0]
        assert error(stream.feed([1, 2, 3]), logits[:, : runtime.manifest.vocab_size]) < 1e-4


def test_a_finetuned_checkpoint_takes_its_bundles_graphs(mamba3, rows, tmp_path, no_tracing):
    result = finetune(BUNDLE, rows, tmp_path / "run", **QUICK)
    assert mamba3("export", tmp_path / "run", "--graphs-from", BUNDLE, "-o", tmp_path / "new")[0] == 0
    assert loss(tmp_path / "new", rows) == pytest.approx(result.held_out[4]) != result.held_out[0]
    assert "failed" not in {verdict.status for verdict in verify(tmp_path / "new")}


def test_a_16_bit_bundles_graphs_take_small_parameters_of_either_width(rows, tmp_path):
    """Finetuning leaves dt_bias and its like in float32, where a 16-bit checkpoint has them in 16 bits."""
    bundle = export(small_model(n_layer=1).bfloat16(), tmp_path / "bundle")
    name = "backbone.layers.0.mixer.dt_bias"
    finetune(bundle, rows, tmp_path / "run", **QUICK | {"lr": 1e-4})
    wide = export_checkpoint(tmp_path / "run", tmp_path / "wide", graphs_from=bundle)
    back = export_checkpoint(bundle, tmp_path / "back", graphs_from=wide)
    old, trained = stored_weights(Bundle(bundle))[name], load_file(tmp_path / "run/model.safetensors")[name]
    assert old.dtype == torch.bfloat16 and not torch.equal(trained, trained.bfloat16().float())
    for folder, want in ((wide, trained), (back, old.float())):
        assert torch.equal(stored_weights(Bundle(folder))[name], want)
        assert "failed" not in {verdict.status for verdict in verify(folder)}
        for graph in folder.glob("*.onnx"):
            (found,) = (x for x in onnx.load(graph).graph.initializer if x.name == name)
            assert (onnx.numpy_helper.to_array(found) == want.numpy()).all()


def test_graphs_that_do_not_fit_are_refused_or_traced_again(base, tmp_path, monkeypatch):
    def trace(source):
        raise LookupError

    monkeypatch.setattr("mamba3_export.exporter.trace", trace)
    for options in ({"dtype": "bf16"}, {"a_activation": "softplus"}, {"retrace": True}):
        with pytest.raises(LookupError):
            export_checkpoint(BUNDLE, tmp_path / "new", **options)
    with pytest.raises(ExportError, match="do not fit, since the model differs in its"):
        export_checkpoint(base, tmp_path / "new", graphs_from=BUNDLE)
    config = Mamba3LM.from_pretrained(merge(BUNDLE, tmp_path / "wide")).config
    Mamba3LM(dataclasses.replace(config, d_intermediate=256)).save_pretrained(tmp_path / "wide")
    with pytest.raises(ExportError, match="differ in their names, shapes or dtypes"):
        export_checkpoint(tmp_path / "wide", tmp_path / "new", graphs_from=BUNDLE)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "step.onnx"])
def test_a_damaged_bundle_is_not_passed_on(tmp_path, name):
    data = bytearray((path := shutil.copytree(BUNDLE, tmp_path / "bundle") / name).read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)
    with pytest.raises(BundleError, match="has changed"):
        export_checkpoint(tmp_path / "bundle", tmp_path / "new")


@pytest.mark.parametrize(("bos", "eos"), [(0, (1,)), (None, (2, 1))])
def test_a_bundles_tokenizer_keeps_the_manifests_bos_and_eos(tmp_path, bos, eos):
    bundle = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle")
    shutil.copytree(RELEASED / "bundle-tokenizer", bundle, dirs_exist_ok=True)
    spec = TokenizerSpec("tokenizer.json", bos, eos)
    write_manifest(bundle, dataclasses.replace(Bundle(bundle).manifest, tokenizer=spec))
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "abba"}] * 2)
    finetune(bundle, rows, tmp_path / "run", lora_rank=1, **QUICK)
    for folder in (tmp_path / "run", merge(bundle, tmp_path / "merged")):
        assert (load_tokenizer(folder).bos_id, load_tokenizer(folder).eos_ids) == (bos, eos)


def test_an_adapter_is_trained_further_from_where_it_stood(rows, adapter, tmp_path):
    before, run = saved_files(adapter), tmp_path / "run"
    result = finetune(BUNDLE, rows, run, adapter=adapter, **QUICK)
    assert result.held_out[0] == pytest.approx(loss(BUNDLE, rows, adapter=adapter), rel=1e-5)
    assert result.held_out[4] == pytest.approx(loss(BUNDLE, rows, adapter=run), rel=1e-5)
    assert result.held_out[4] < result.held_out[0] and saved_files(adapter) == before
    for start in (adapter, run):
        assert finetune(BUNDLE, rows, run, adapter=start, resume=True, **QUICK) == result
    with pytest.raises(ValueError, match="had starting adapter"):
        finetune(BUNDLE, rows, run, lora_rank=2, resume=True, **QUICK)
    with pytest.raises(ValueError, match="leave out lora_rank"):
        finetune(BUNDLE, rows, tmp_path / "other", adapter=adapter, lora_rank=4, **QUICK)


def test_merge_keeps_the_dtype_and_overwrites_nothing(tmp_path):
    small_model().bfloat16().save_pretrained(base := tmp_path / "base")
    for dtype, want in ((None, torch.bfloat16), ("f32", torch.float32)):
        merged = Mamba3LM.from_pretrained(merge(base, tmp_path / str(dtype), dtype=dtype), None)
        assert merged.lm_head.weight.dtype == want
    with pytest.raises(FileExistsError, match="not empty"):
        merge(BUNDLE, base)
    with pytest.raises(FileNotFoundError, match="is a bundle, not a checkpoint: `mamba3 merge"):
        Mamba3LM.from_pretrained(BUNDLE)

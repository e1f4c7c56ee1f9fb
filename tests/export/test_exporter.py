"""What export keeps, what it refuses, and what it leaves alone."""

import copy
import dataclasses
import os
import shutil

import pytest
import torch

from mamba3_export import ExportError, export, export_checkpoint, exporter
from mamba3_export.onnx import graphs
from mamba3_runtime.bundle.folder import Bundle
from tests.bundles import golden_bundle
from tests.support import GOLDEN


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zeroed(part):
    return lambda g, o: o._replace(state=o.state._replace(**{part: g.Mul(getattr(o.state, part), 0.0)}))


FAULTS = {f"{part} ignored": zeroed(part) for part in ("angle", "ssm", "k", "v")} | {
    "lengths ignored": lambda g, o: o._replace(lengths=g.Cast(g.Add(g.Cast(o.lengths, to=7), 99), to=6)),
    "other A": lambda g, o: o._replace(shape=dataclasses.replace(o.shape, a_activation="softplus")),
    "a thousandth off": lambda g, o: o._replace(proj=g.Mul(o.proj, 1.001)),
    "NaN": lambda g, o: o._replace(proj=g.Log(o.proj)),
    "batch of 1": lambda g, o: o._replace(lengths=g.Reshape(o.lengths, [1])),
}


@pytest.mark.parametrize("graph", ["model.onnx", "step.onnx"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_graph_is_refused_and_leaves_nothing(quick_export, tmp_path, monkeypatch, graph, fault):
    recipe = graphs.RECIPES[graph]
    broken = dataclasses.replace(recipe, lower=lambda g, o: recipe.lower(g, FAULTS[fault](g, o)))
    monkeypatch.setattr(exporter, "RECIPES", {graph: broken})
    with pytest.raises(ExportError, match=graph):
        quick_export(tmp_path / "bundle")
    assert os.listdir(tmp_path) == []


def test_an_interrupted_export_keeps_the_earlier_bundle(quick_export, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    shutil.copytree(golden_bundle("siso"), tmp_path / "bundle")
    before = contents(tmp_path)
    monkeypatch.setattr(exporter, "check_graph", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quick_export(tmp_path / "bundle")
    assert contents(tmp_path) == before


def test_a_bundle_is_replaced_and_other_files_stay(quick_export, tmp_path):
    quick_export(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert Bundle(quick_export(tmp_path, dtype="bf16")).manifest.dtype == "bf16"
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json"])
def test_what_is_not_a_bundle_is_never_replaced(model, tmp_path, name):
    (tmp_path / name).write_text('{"files": ["mine"]}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="holds no bundle"):
        export(model, tmp_path)
    with pytest.raises(NotADirectoryError, match=name):
        export(model, tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_callers_model_and_modes_do_not_matter(model, tmp_path, device):
    model.to(device).train()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        export(model, tmp_path)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    assert contents(tmp_path) == contents(golden_bundle("siso-groups-norm"))


@pytest.mark.parametrize(
    ("value", "message"),
    [(1e6, r"in_proj\.weight.*too large"), (float("nan"), r"in_proj\.weight.*NaN"), (6e4, "overflow f16")],
)
def test_what_does_not_fit_f16_is_refused(model, quick_export, tmp_path, value, message):
    model.backbone.layers[1].mixer.in_proj.weight.data[0] = value
    with pytest.raises((ValueError, ExportError), match=message):
        quick_export(tmp_path / "bundle", dtype="f16")
    assert os.listdir(tmp_path) == []


def test_bad_arguments(model, tmp_path):
    with pytest.raises(ValueError, match="dtype must be one of"):
        export_checkpoint(GOLDEN / "siso", tmp_path, dtype="int8")
    with pytest.raises(ValueError, match="takes a Mamba3LM"):
        export("checkpoint", tmp_path)
    with pytest.raises(ValueError, match="256 ids"):
        export(model, tmp_path, tokenizer="bytes")
    assert os.listdir(tmp_path) == []

"""Language models exported in 8 and 4 bits, and what the rest of the product makes of such a bundle."""

import dataclasses
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from mamba3_export import ExportError, export, export_checkpoint, export_triton, load_weights, verify
from mamba3_export.onnx import quantized
from mamba3_export.trace.exportable import LanguageModel
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import float_weights, quantize_language_model
from mamba3_plugins.quantized import PARTS
from mamba3_runtime import Runtime, SnapshotError
from mamba3_runtime.backends.pytorch.stored import stored_weights
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, MANIFEST, PLUGIN_GRAPH, STEP_GRAPH, WEIGHTS, read_manifest
from tests.bundles import golden_bundle
from tests.model.helpers import golden
from tests.runtime import tuned
from tests.runtime.targets import TEXT_BUNDLE, reference, tokens
from tests.support import CASES, GOLDEN, ROOT, error


@pytest.fixture
def bundle():
    return golden_bundle("siso", "f32", "int4")


def test_each_matrix_is_stored_once_and_all_else_as_it_was(bundle):
    manifest, stored, plain = (
        read_manifest(bundle),
        *map(stored_weights, map(Bundle, (bundle, golden_bundle("siso")))),
    )
    assert manifest.packings.keys() == {name for name, x in plain.items() if x.ndim == 2}
    for name, packing in manifest.packings.items():
        parts, matrix = {part: stored.pop(f"{name}.{part}") for part in packing.shapes}, plain.pop(name)
        assert packing.bits == (8 if "embedding" in name else 4)
        if "in_proj" in name:  # dt, A and trap for two heads, and 32 angles
            assert torch.equal(parts["tail"], matrix[-38:])
    assert stored.keys() == plain.keys() and all(torch.equal(x, plain[name]) for name, x in stored.items())
    for graph, product in (
        (GRAPH, "MatMulNBits"),
        (STEP_GRAPH, "MatMulNBits"),
        (PLUGIN_GRAPH, "DequantizeLinear"),
    ):
        model = onnx.load(bundle / graph, load_external_data=False)
        assert sum(node.op_type == product for node in model.graph.node) == len(manifest.packings)
        assert all(x.external_data for x in model.graph.initializer if x.name.endswith(PARTS))


def test_only_a_quantised_bundle_has_the_version_that_earlier_releases_refuse(bundle):
    plain, packed = (json.loads((path / MANIFEST).read_text()) for path in (golden_bundle("siso"), bundle))
    assert (plain["format_version"], packed["format_version"]) == (1, 3) and "quantization" not in plain


def test_verify_holds_to_the_usual_bound_and_reports_the_cost_apart(bundle, mamba3):
    code, out, _ = mamba3("verify", bundle)
    cost = read_manifest(bundle).quantization.cost
    assert code == 0 and out.count("bound 1.0e-04") >= 2
    assert f"KL divergence of {cost['kl_divergence']:.1e}" in out.splitlines()[-1]
    before, after = (
        torch.tensor(reference(tokens(300), mode))[:, :250].log_softmax(-1) for mode in (None, "int4")
    )
    assert 0.5 < cost["kl_divergence"] / F.kl_div(after, before, reduction="batchmean", log_target=True) < 2


def test_a_graph_that_misreads_the_codes_is_refused(quick_export, tmp_path, monkeypatch):
    multiply = quantized._multiply
    monkeypatch.setattr(quantized, "_multiply", lambda g, *rest: g.Mul(multiply(g, *rest), 1.002))
    with pytest.raises(ExportError, match="differs from the PyTorch model"):
        quick_export(tmp_path / "bundle", quantize="int8")
    assert not any(tmp_path.iterdir())


def test_graphs_are_reused_with_their_quantisation_and_the_model_is_left(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("mamba3_export.exporter.trace", lambda source: pytest.fail("the model was traced"))
    model, _ = golden("siso")
    for path in (
        export(model, tmp_path / "a", graphs_from=bundle),
        export_checkpoint(bundle, tmp_path / "b"),
    ):
        assert read_manifest(path).fingerprint == read_manifest(bundle).fingerprint
        assert read_manifest(path).quantization == read_manifest(bundle).quantization
    assert all(map(torch.equal, model.parameters(), golden("siso")[0].parameters()))
    with pytest.raises(ExportError, match="differs in how it is quantised"):
        export(model, tmp_path / "c", graphs_from=golden_bundle("siso"), quantize="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantize", "int2"], "quantize must be one of 'int8', 'int4'"),
        (["--quantize", "int8"], "quantised to int4 already"),
        (["--adapter", "any"], "load the adapter into the running bundle"),
    ],
)
def test_refusals(bundle, options, message, mamba3, tmp_path):
    code, _, err = mamba3("export", bundle, "-o", tmp_path / "new", *options)
    assert code == 1 and message in err and not any(tmp_path.iterdir())


def test_a_bundle_is_not_quantised_over_its_own_weights(mamba3, tmp_path):
    path = shutil.copytree(golden_bundle("siso"), tmp_path / "bundle")
    (tmp_path / "link").symlink_to(path)
    for options in (["--quantize", "int4"], ["--graphs-from", golden_bundle("siso", "f32", "int4")]):
        code, _, err = mamba3("export", path, "-o", tmp_path / "link", *options)
        assert code == 1 and "give another folder" in err
        assert (path / WEIGHTS).read_bytes() == (golden_bundle("siso") / WEIGHTS).read_bytes()


def test_scales_stay_positive_when_a_quantised_model_is_stored_as_f16():
    model, _ = golden("siso")
    model.backbone.embedding.weight.data[-1] = 0
    stored = LanguageModel(quantize_language_model(model, "int8"), "f16").weights
    assert stored["backbone.embedding.weight.scales"].min() > 0


def test_its_weights_load_into_the_class_widened(bundle):
    model, _ = golden("siso")
    want = float_weights(quantize_language_model(model, "int4"))
    load_weights(model, bundle)
    assert all(torch.equal(x, want[name]) for name, x in model.named_parameters())


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_reload_crosses_between_quantised_and_not_and_a_snapshot_does_not(bundle, backend):
    with Runtime.load(golden_bundle("siso"), backend, device="cpu") as runtime, runtime.open() as stream:
        for path, mode in ((bundle, "int4"), (golden_bundle("siso"), None)):
            snapshot = stream.snapshot()
            runtime.reload(path, keep_state=False)
            assert error(stream.feed(tokens(5)), reference(tokens(5), mode)) < 1e-4
            with pytest.raises(SnapshotError):
                runtime.restore(snapshot)


def test_triton_gets_a_graph_that_onnx_runtime_runs_as_it_is(bundle, tmp_path):
    import onnxruntime

    session = onnxruntime.InferenceSession(export_triton(bundle, tmp_path) / "1" / GRAPH / GRAPH)
    feeds = {name: np.zeros(shape, np.float32) for name, shape in read_manifest(bundle).state.items()}
    feeds |= {"input_ids": np.int64([tokens(3)]), "lengths": np.int32([3]), "positions": np.int64([[2]])}
    assert error(session.run(["logits"], feeds)[0][0], reference(tokens(3), "int4")[2:]) < 1e-4


def assert_verified(path):
    assert [x.status for x in verify(path) if x.device == "cpu"] == ["passed"] * 2


@pytest.mark.large
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize(("case", "dtype"), [*zip(CASES, ("f16", "bf16", "f32", "f16", "bf16"), strict=True)])
def test_every_kind_of_layer_and_dtype(case, dtype, mode):
    assert_verified(golden_bundle(case, dtype, mode))


@pytest.mark.large
def test_an_untied_model_with_biases_and_a_width_that_fills_no_block(tmp_path):
    changes = {"tie_embeddings": False, "projection_bias": True, "d_model": 96, "rms_norm": False}
    model = Mamba3LM(dataclasses.replace(golden("siso")[0].config, **changes))
    assert_verified(path := export(model, tmp_path, quantize="int4"))
    assert [x.bits for x in read_manifest(path).packings.values()].count(8) == 2


@pytest.mark.large
def test_a_released_bundle_is_quantised_and_one_so_narrow_that_it_grows_says_so(tmp_path):
    with pytest.warns(UserWarning, match="take more room"):
        assert_verified(export_checkpoint(TEXT_BUNDLE, tmp_path, quantize="int4"))


@pytest.mark.large
def test_an_adapter_is_merged_before_quantising(tmp_path):
    plain = golden_bundle("siso")
    options = {"adapter": tuned.adapter(plain, "a"), "dtype": "f32", "quantize": "int8"}
    want = quantize_language_model(tuned.merged_model(plain, "a"), "int8")(torch.tensor([tokens(9)])).logits[
        0
    ]
    for source in (GOLDEN / "siso", plain):
        with Runtime.load(export_checkpoint(source, tmp_path, **options), device="cpu") as runtime:
            assert error(runtime.open().feed(tokens(9)), want) < 1e-4


@pytest.mark.large
def test_a_quantised_bundle_is_traced_again_in_another_dtype(bundle, tmp_path):
    assert_verified(export_checkpoint(shutil.copytree(bundle, tmp_path / "a"), tmp_path / "a", dtype="bf16"))
    old, new = (stored_weights(Bundle(path)) for path in (bundle, tmp_path / "a"))
    assert all(
        torch.equal(x, new[name].to(x.dtype)) for name, x in old.items() if name.endswith(("codes", "scales"))
    )


@pytest.mark.large
@pytest.mark.parametrize(("mode", "size", "loss"), [("int8", 0.6, 1.005), ("int4", 0.42, 1.03)])
def test_the_samples_size_and_loss(mode, size, loss, mamba3, tmp_path):
    from samples.finetune.main import reference_text

    sample = ROOT / "samples/tiny-lm/checkpoint"
    (text := tmp_path / "text.txt").write_text(reference_text()[:30_000], encoding="utf-8")
    assert mamba3("export", sample, "-o", tmp_path / "bundle", "--quantize", mode)[0] == 0
    assert (tmp_path / "bundle" / WEIGHTS).stat().st_size < size * (
        sample / "model.safetensors"
    ).stat().st_size
    before, after = (
        json.loads(mamba3("eval", x, "--data", text)[1])["loss"] for x in (sample, tmp_path / "bundle")
    )
    assert before != after and after < loss * before

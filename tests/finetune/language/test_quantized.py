"""LoRA on a quantised base, and what its adapter does on other bases."""

import warnings

import numpy as np
import pytest
import torch
from safetensors import safe_open

from mamba3_export.onnx.weights import write_tensors
from mamba3_export.trace.exportable import LanguageModel
from mamba3_finetune import (
    Batch,
    NextTokenLoss,
    add_lora,
    evaluate,
    finetune,
    load_lora,
    merge,
    merge_adapter,
    merge_lora,
    save_adapter,
)
from mamba3_finetune.device import DTYPES, autocast
from mamba3_finetune.run.saving import STATE
from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import dequantize_language_model, quantize_language_model
from mamba3_model.layers import mixer
from mamba3_model.ops import quantized
from mamba3_model.ops.reference import scan_chunked
from mamba3_runtime import Runtime
from mamba3_runtime.bundle.manifest import WEIGHTS, write_manifest
from tests.finetune.helpers import gradients, lm_trainer, saved_files, small_model, text_batch, weights
from tests.support import error

RUN = {
    "lora_rank": 2,
    "steps": 4,
    "lr": 0.03,
    "length": 24,
    "batch_size": 2,
    "progress": False,
    "device": "cpu",
}


def write_bundle(model, folder):
    """Without graphs, which neither training nor the torch back end reads."""
    folder.mkdir()
    write_tensors(folder / WEIGHTS, (source := LanguageModel(model, None)).weights)
    write_manifest(folder, source.manifest)
    return folder


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle(quantize_language_model(small_model(), "int4"), tmp_path_factory.mktemp("q") / "int4")


@pytest.fixture(scope="module")
def adapter(bundle, text, tmp_path_factory):
    finetune(bundle, text, folder := tmp_path_factory.mktemp("adapter"), **RUN)
    return folder


@pytest.mark.parametrize(
    "precision, bound, targets",
    [
        ("f32", 1e-4, None),
        ("bf16", 5e-2, ["out_proj"]),
        pytest.param("f16", 1e-2, ["fc1"], marks=pytest.mark.large),
    ],
)
def test_gradients_are_those_of_the_widened_model_which_is_never_saved(
    anywhere, monkeypatch, precision, bound, targets
):
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(mixer, "scan", lambda *args: scan_chunked(*args[:4]))
    model = quantize_language_model(small_model().to(DTYPES[precision]), "int4")
    exact = dequantize_language_model(model)
    for one in (model, exact):
        torch.manual_seed(1)
        add_lora(one, 3, targets=targets)
        for parameter in (p for p in one.parameters() if p.requires_grad):
            parameter.data.normal_(std=0.1)
    ids, labels = text_batch(0, 3, 17)[:2]
    logits = exact(ids).logits.flatten(0, 1)
    (256 * (want := torch.nn.functional.cross_entropy(logits, labels.flatten()))).backward()

    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x)
    with hooks, autocast(torch.device(anywhere), precision):
        loss = NextTokenLoss()(model.to(anywhere), Batch(ids.to(anywhere), labels.to(anywhere)))
    (256 * loss).backward()
    assert error(loss, want) < bound and error(gradients(model), gradients(exact)) < bound
    # Matrices that were saved are the adapter's factors and the 51 tokens' activations.
    assert saved and all({3, 51} & set(shape) for shape in saved if len(shape) == 2)


def test_a_checkpoint_and_its_bundle_give_one_adapter_also_when_resumed(
    base, bundle, adapter, text, tmp_path
):
    def stop(report):
        if report.updates == 2:
            raise EOFError

    with pytest.raises(EOFError):
        finetune(base, text, tmp_path, quantize="int4", on_step=stop, **RUN)
    with pytest.raises(ValueError, match="had quantize 'int4', not 'int8'"):
        finetune(base, text, tmp_path, quantize="int8", resume=True, **RUN)
    finetune(base, text, tmp_path, quantize="int4", resume=True, **RUN)
    assert (
        saved_files(tmp_path)["adapter_model.safetensors"]
        == saved_files(adapter)["adapter_model.safetensors"]
    )
    with safe_open(tmp_path / STATE, "pt") as file:
        assert not [name for name in file.keys() if "buffer" in name]  # noqa: SIM118


def test_resuming_on_other_codes_is_refused(adapter, text, tmp_path):
    model = quantize_language_model(small_model(), "int4")
    model.lm_head.weight.codes[0, 0, 0] ^= 1
    with pytest.raises(ValueError, match="base weights"):
        finetune(write_bundle(model, tmp_path / "other"), text, adapter, resume=True, **RUN)


@pytest.mark.filterwarnings("error")
def test_the_adapter_gives_one_result_when_served_scored_and_merged(
    base, bundle, adapter, text, tmp_path, device
):
    with pytest.warns(UserWarning, match="has its rounded weights"):
        merged = merge(bundle, tmp_path / "merged", adapter=adapter)
    loss = evaluate(merged, text, length=64, device="cpu").loss
    assert loss < evaluate(bundle, text, length=64, device="cpu").loss - 0.01
    for source, mode in ((bundle, None), (base, "int4")):
        got = evaluate(
            source, text, adapter=adapter, quantize=mode, length=64, device=device, precision="f32"
        )
        assert got.loss == pytest.approx(loss, rel=1e-5)

    ids = list(b"Mamba-3")
    want = Mamba3LM.from_pretrained(merged)(torch.tensor([ids])).logits[0]
    with Runtime.load(bundle, "torch", 2, device=device) as runtime:
        runtime.load_adapter("a", adapter)
        first = (stream := runtime.open(adapter="a")).feed(ids[:5])
        runtime.reload(bundle, keep_state=True)
        stream = runtime.restore(stream.snapshot())
        assert error(np.concatenate([first, stream.feed(ids[5:6]), stream.feed(ids[6:])]), want) < 1e-4


def test_a_live_quantised_model_shares_snapshots_with_its_bundle(bundle):
    with Runtime.from_module(quantize_language_model(small_model(), "int4")) as live:
        (stream := live.open()).feed([1, 2])
        with Runtime.load(bundle, "torch", 2, device="cpu") as runtime:
            assert error(runtime.restore(stream.snapshot()).feed([3]), stream.feed([3])) < 1e-6


def test_an_adapter_on_another_form_of_its_base(adapter, tmp_path):
    with pytest.warns(UserWarning, match="quantised to int4, and here they are not quantised"):
        merge_adapter(small_model(), adapter)
    with pytest.warns(UserWarning, match="here they are quantised otherwise, to int8"):
        load_lora(quantize_language_model(small_model(), "int8"), adapter)
    other = small_model()
    other.backbone.layers[1].mlp.fc1.weight.data.normal_(std=0.2)
    with pytest.warns(UserWarning, match="other base weights: backbone.layers.1.mlp.fc1.weight"):
        load_lora(quantize_language_model(other, "int4"), adapter)

    add_lora(original := small_model(), 2)
    save_adapter(original, tmp_path)
    for mode in ("int8", "int4"):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            load_lora(model := quantize_language_model(small_model(), mode), tmp_path)
    for fold in (merge_lora, lambda model: merge_adapter(model, tmp_path)):
        with pytest.raises(ValueError, match=r"can't be merged into quantised weights.*mamba3 merge"):
            fold(model)


def test_what_cannot_be_trained_is_refused_with_the_way_round(mamba3, base, bundle, text, tmp_path):
    for source, options, message in [
        (bundle, [], "add --lora-rank, or train the checkpoint"),
        (base, ["--quantize", "int8"], "add --lora-rank, or leave out --quantize"),
        (base, ["--quantize", "nf4", "--lora-rank", 2], "quantize must be one of"),
        (bundle, ["--quantize", "int8", "--lora-rank", 2], "quantised to int4 already"),
    ]:
        code, _, errors = mamba3("finetune", source, "--data", text, "-o", tmp_path / "out", *options)
        assert code and message in " ".join(errors.split()) and not (tmp_path / "out").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("mode, precision", [("int4", "bf16"), ("int8", "f16"), ("int4", "f32")])
def test_graphs_and_checkpointing_change_no_bit(mode, precision):
    def run(**options):
        model = quantize_language_model(small_model().to(DTYPES[precision]), mode)
        add_lora(model, 2, targets=["in_proj", "fc2"])
        trainer, before = lm_trainer(model.cuda(), precision=precision, **options), weights(model)
        for step in range(8):
            trainer.step(text_batch(step, 2, (6, 36, 72)[step % 3]))  # for each way to multiply
        assert not torch.equal(before, weights(model))
        return weights(model)

    assert torch.equal(run(), run(cuda_graph=True, checkpointing=True))

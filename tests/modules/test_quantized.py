"""The linear layers of a user's module in 8 and 4 bits."""

import copy
import shutil
import warnings

import pytest
import torch
from torch import nn

from mamba3_export import ExportError, build, export, load_weights, save_weights, verify
from mamba3_finetune import add_lora, save_adapter
from mamba3_runtime import Runtime
from mamba3_runtime.bundle.manifest import read_manifest
from tests import standin
from tests.modules import causal, networks, quantized, zoo
from tests.support import error


def test_what_is_only_multiplied_is_packed_and_streams_as_the_widened_module_runs():
    manifest, module = read_manifest(quantized.bundle()), quantized.make()
    assert manifest.framing
    assert manifest.packings.keys() == {
        "mixer.in_proj.weight",
        "mixer.out_proj.weight",
        "twice.weight",
        "bare",
    }
    assert manifest.packings["mixer.in_proj.weight"].tail == 3 * 18 + 2
    x = module.example(4, 200)
    before = module(x)
    load_weights(module, quantized.bundle())
    assert error(module(x), before) == pytest.approx(manifest.quantization.cost["relative_error"], rel=0.2)
    assert torch.equal(module.mixed.weight, quantized.make().mixed.weight)
    with Runtime.load(quantized.bundle(), device="cpu") as runtime:
        causal.assert_streams(module, runtime)


def test_saving_weights_quantises_them_without_tracing_and_leaves_the_module(tmp_path, monkeypatch):
    bundle, module = quantized.bundle(), quantized.make()
    monkeypatch.setattr("mamba3_export.exporter.trace", lambda source: pytest.fail("the module was traced"))
    same = read_manifest(save_weights(module, bundle, tmp_path / "same"))
    assert same.fingerprint == read_manifest(bundle).fingerprint
    assert all(map(torch.equal, module.state_dict().values(), quantized.make().state_dict().values()))
    with pytest.raises(ExportError, match="differs in how it is quantised"):
        export(
            module,
            tmp_path / "other",
            module.example(1, 64),
            time_axis=2,
            graphs_from=bundle,
            quantize="int8",
        )


def adapted(module, folder):
    add_lora(module := copy.deepcopy(module), 2, targets=["mixer.in_proj"])
    nn.init.normal_(module.mixer.in_proj.lora_B.weight)
    save_adapter(module, folder)
    return module


def test_an_adapter_of_the_original_warns_only_if_a_matrix_is_really_another(tmp_path):
    module = quantized.make()
    module.bare = nn.Parameter(module.bare)  # of no nn.Linear, like attention's in_proj_weight
    adapted(module, tmp_path / "own")
    module.bare.data.neg_()
    adapted(module, tmp_path / "other")
    with Runtime.load(quantized.bundle(), device="cpu") as runtime:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            runtime.load_adapter("own", tmp_path / "own")
        with pytest.warns(UserWarning, match="other base weights: bare differs"):
            runtime.load_adapter("other", tmp_path / "other")


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "mode"), [("f32", "int4"), ("bf16", "int8"), ("f16", "int4")])
@pytest.mark.parametrize("library", ["tensorrt", "tensorrt_rtx"])
def test_an_engine(dtype, mode, library, tmp_path, monkeypatch):
    path = shutil.copytree(quantized.bundle(dtype, mode), tmp_path / "bundle")
    standin.install(monkeypatch, "twin", library)
    verdict = build(path, **standin.LIMITS, rtx="rtx" in library, timing_cache=tmp_path / "timings")
    assert verdict.status == "passed"


class Tagger(nn.Module):
    """A tied table, one that is only read, attention, and an operator that later opsets spell otherwise."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 48), nn.Embedding(20, 48)
        self.attention, self.norm = nn.MultiheadAttention(48, 2, batch_first=True), nn.GroupNorm(4, 48)
        self.mixer, self.head = zoo.layer(48), nn.Linear(48, 50)
        self.head.weight = self.words.weight

    def forward(self, ids):
        h = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        h = self.norm((h + self.attention(h, h, h, need_weights=False)[0]).mT).mT
        return self.head(h + self.mixer(h + torch.fft.fft(h, dim=1).real / 4))


@pytest.mark.large
def test_fixed_shapes_with_a_tied_table_and_attention(tmp_path):
    torch.manual_seed(0)
    module, ids = Tagger().eval(), torch.randint(50, (1, 16))
    path = export(module, tmp_path / "bundle", ids, fixed_shapes=True, quantize="int4")
    bits = {name: packing.bits for name, packing in read_manifest(path).packings.items()}
    assert bits.pop("words.weight") == 8 and "places.weight" not in bits
    assert bits["attention.in_proj_weight"] == bits["attention.out_proj.weight"] == 4
    assert "passed" in (found := {x.status for x in verify(path)}) and "failed" not in found
    load_weights(module, path)
    with Runtime.load(path, device="cpu") as runtime, runtime.open() as stream:
        assert error(stream.feed(ids[0].numpy()), module(ids)[0]) < 1e-4
        want = adapted(module, tmp_path / "adapter")(ids)[0]
        runtime.load_adapter("a", tmp_path / "adapter")  # though the manifest lists no layer to compare with
        assert (
            error(runtime.open(adapter="a").feed(ids[0].numpy()), want) < 1e-4 < error(module(ids)[0], want)
        )


@pytest.mark.large
def test_a_module_with_nothing_to_gain_says_so(tmp_path):
    with pytest.warns(UserWarning, match="none is quantised"):
        export(networks.make("control"), tmp_path, networks.example("control"), quantize="int8")
    assert read_manifest(tmp_path).quantization is None

"""Unmerged adapters in a runtime, against the same adapters merged."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mamba3_export import export
from mamba3_files.adapters import CONFIG, PREFIX, WEIGHTS, Factors
from mamba3_finetune import merge_adapter
from mamba3_model import Mamba3, Mamba3Config, Mamba3LM
from mamba3_model.inference.adapters import AdapterBank
from mamba3_runtime import NonFiniteError, Runtime, SnapshotError
from mamba3_runtime.updating import adapters
from tests.bundles import golden_bundle
from tests.kernels import TORCH_DTYPES, bench
from tests.runtime import tuned
from tests.runtime.serving import load
from tests.runtime.targets import ORT, ORT_STANDARD, PLUGIN_TARGETS, TEXT_BUNDLE, TORCH_TARGETS, tokens
from tests.support import LOGITS_BOUND, error

__all__ = ["bench"]
ON_ORT = [x._replace(dtype=dtype) for x in (ORT, ORT_STANDARD) for dtype in ("f32", "bf16")]
A, B = (lambda: tuned.adapter(TEXT_BUNDLE, "a")), (lambda: tuned.adapter(TEXT_BUNDLE, "b"))


def assert_is(got, *stages, bundle=TEXT_BUNDLE, bound=1e-4):
    assert error(got, tuned.logits(bundle, *stages)[-len(got) :]) < bound


@pytest.mark.parametrize(
    "target",
    [*ON_ORT, pytest.param(ORT_STANDARD._replace(dtype="f16"), marks=pytest.mark.large), *TORCH_TARGETS],
)
def test_streams_of_different_adapters_share_a_batch(target, runtime):
    bundle, bound = target.bundle(), LOGITS_BOUND[target.dtype]
    history, judged = {runtime.open(): []}, []
    for step, kinds in enumerate(["a", "b", "ca", "", ""]):  # adapters arrive between the calls
        for kind in kinds:
            if kind not in runtime.adapters:
                runtime.load_adapter(kind, tuned.adapter(bundle, kind))
            history[runtime.open(adapter=kind)] = []
        for lengths in ([1], [1], [9, 2, 17]) if step < 4 else ([1], [70, 1]):
            inputs = {
                x: tokens(lengths[i % len(lengths)], i + len(history[x])) for i, x in enumerate(history)
            }
            results = runtime.feed(inputs, last_only=bool(step % 2))
            for stream, ids in history.items():
                ids += inputs[stream]
                got = results[stream]
                want = tuned.logits(bundle, (stream.adapter, ids))[-len(got) :]
                judged.append((got, want))
                if target.dtype == "f32" or (target.dtype, target.device) == ("bf16", "cpu"):  # in float32
                    assert error(got, want) < LOGITS_BOUND["f32"]
    # The bound for 16 bits is a mean over rows: single rows reach 5e-2 even without an adapter.
    assert error(*map(np.concatenate, zip(*judged, strict=True))) < bound
    forks = {stream.fork(): [5] for stream in list(history)[1:4]}
    want = [int(x[-1, :250].argmax()) for x in runtime.feed({x: [5] for x in list(history)[1:4]}).values()]
    assert list(runtime.sample(forks).values()) == want
    for kind in "abc":  # or a missing adapter would pass
        assert error(*(tuned.logits(bundle, (x, tokens(9))) for x in (kind, None))) > 0.06


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_released_bundle_equals_its_merged_export_and_the_base_is_untouched(backend):
    with Runtime.load(TEXT_BUNDLE, backend, device="cpu") as runtime:
        before = runtime.open().feed(b"Mamba")
        for kind in "aba":
            runtime.load_adapter("x", tuned.adapter(TEXT_BUNDLE, kind))
            want = load(1, tuned.merged_bundle(TEXT_BUNDLE, kind)).open().feed(b"Mamba")
            assert error(runtime.open(adapter="x").feed(b"Mamba"), want) < 1e-4 < error(before, want) / 100
            assert np.array_equal(runtime.open().feed(b"Mamba"), before)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(("inputs", "outputs", "time"), [(64, 40, 1), (13, 21, 11), (4200, 1100, 1)])
def test_the_kernels(bench, dtype, inputs, outputs, time):
    model, rng = torch.nn.Module(), np.random.default_rng(0)
    model.lm_head = torch.nn.Linear(inputs, outputs, False, bench.torch_device, TORCH_DTYPES[dtype])
    bank, rows = AdapterBank(model, 1), [2, 0, 1, 3]
    ranks = {1: 3, 2: 18}
    factors = {
        i: Factors(*(rng.normal(size=(r, n)).astype("f") for n in (inputs, outputs)))
        for i, r in ranks.items()
    }
    for index in (1, 2, 3):
        bank.add(index, {"lm_head": factors[index]} if index in factors else {})
    x = torch.tensor(rng.normal(size=(4, time, inputs))).to(model.lm_head.weight)
    indices = torch.tensor(rows, dtype=torch.int32, device=x.device)
    got = bank.delta("lm_head", x.flatten(0, 1), outputs, indices).view(4, time, outputs)
    for row, index in enumerate(rows):
        if index in factors:
            want = x[row].double().cpu().numpy() @ factors[index].down.T @ factors[index].up
            assert error(got[row], want) < {"f32": 1e-5, "f16": 2e-3, "bf16": 1e-2}[dtype]
        else:
            assert not got[row].any()


def test_the_fused_model_with_biases_and_an_adapted_head(bench, tmp_path, monkeypatch):
    def make():
        torch.manual_seed(0)
        config = {"tie_embeddings": False, "projection_bias": True}
        return Mamba3LM(Mamba3Config(16, 2, 32, 24, {"d_state": 8, "headdim": 8}, **config))

    monkeypatch.setenv("MAMBA3_ROUTE", "general")
    path = tuned.write_adapter(make(), tmp_path / "a", "a") / WEIGHTS[0]
    head = {
        f"{PREFIX}lm_head.lora_{x}.weight": torch.randn(size) / 4
        for x, size in (("A", (4, 16)), ("B", (32, 4)))
    }
    save_file(load_file(path) | head, path)
    merge_adapter(merged := make(), path.parent)
    with Runtime.from_module(make().to(bench.torch_device)) as runtime:
        runtime.load_adapter("a", path.parent)
        streams = [runtime.open(adapter="a"), runtime.open()]
        got = [runtime.feed(dict.fromkeys(streams, ids), last_only=True) for ids in ([1, 2, 3], [4], [5])]
    monkeypatch.undo()
    for stream, model in zip(streams, (merged, make()), strict=True):
        want = model(torch.tensor([[1, 2, 3, 4, 5]])).logits[0, 2:]
        assert error(np.concatenate([x[stream] for x in got]), want) < 1e-4


def test_forks_resets_and_snapshots_remember_the_adapter():
    with load() as runtime, Runtime.load(TEXT_BUNDLE, "torch", device="cpu") as other:
        runtime.load_adapter("é", A())
        (stream := runtime.open(adapter="é")).feed(b"Ma")
        saved = stream.snapshot()
        assert (saved[8], runtime.open().snapshot()[8]) == (2, 1)
        with pytest.raises(SnapshotError, match="adapter 'é': load"):
            other.restore(saved, keep_state=True)
        other.load_adapter("é", B())
        with pytest.raises(SnapshotError, match=r"other weights of adapter 'é'.*keep_state"):
            other.restore(saved)
        assert_is(other.restore(saved, keep_state=True).feed(b"m"), ("a", b"Ma"), ("b", b"m"))
        other.load_adapter("é", A())
        for copy in (stream.fork(), other.restore(saved), runtime.resume(stream.fork().park())):
            assert copy.adapter == "é"
            assert_is(copy.feed(b"m"), ("a", b"Mam"))
        with pytest.raises(ValueError, match="no adapter"):
            other.resume(stream.fork().park())
        stream.reset()
        assert_is(stream.feed(b"m"), ("a", b"m"))
        stream.close()
        assert_is(runtime.open().feed(b"m"), (None, b"m"))  # in the same slot
        for at in range(len(saved) - 40, len(saved)):
            with pytest.raises(SnapshotError, match="damaged"):
                runtime.restore(saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :])


@pytest.mark.parametrize("target", [ORT, *TORCH_TARGETS[:2]])
def test_open_streams_keep_their_weights_unless_asked(target, runtime, monkeypatch):
    bundle = target.bundle()
    a, b = (tuned.adapter(bundle, kind) for kind in "ab")
    monkeypatch.setattr(adapters, "MAX_LOADED", 2)
    runtime.load_adapter("x", a)
    (old := runtime.open(adapter="x")).feed([1])
    runtime.load_adapter("x", b)
    assert_is(runtime.open(adapter="x").feed([1]), ("b", [1]), bundle=bundle)
    with pytest.raises(ValueError, match="2 adapters are loaded or still in use"):
        runtime.load_adapter("y", a)
    runtime.unload_adapter("x")
    with pytest.raises(ValueError, match="no adapter is named 'x'"):
        runtime.open(adapter="x")
    assert_is(runtime.restore(old.snapshot()).feed([2]), ("a", [1, 2]), bundle=bundle)
    runtime.load_adapter("x", b, keep_state=True)
    assert_is(old.feed([2]), ("a", [1]), ("b", [2]), bundle=bundle)
    runtime.unload_adapter("x")
    assert len(runtime._adapters._indices) == 1
    old.close()
    assert not runtime._adapters._indices


def edited(folder, tmp_path, change=lambda tensors: tensors, **config):
    folder = shutil.copytree(folder, tmp_path / "edited", dirs_exist_ok=True)
    save_file(change({k: x.clone() for k, x in load_file(folder / WEIGHTS[0]).items()}), folder / WEIGHTS[0])
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | config))
    return folder


def test_an_adapter_that_overflows_harms_no_other_stream(tmp_path):
    with load() as runtime:
        runtime.load_adapter("a", A())
        runtime.load_adapter(
            "huge", edited(A(), tmp_path, lambda xs: {k: x.sign() * 1e38 for k, x in xs.items()})
        )
        streams = [runtime.open(adapter=name) for name in ("huge", "a", None)]
        with pytest.raises(NonFiniteError) as caught:
            runtime.feed(dict.fromkeys(streams, b"Ma"))
        for stream in streams[1:]:
            assert_is(caught.value.results[stream], (stream.adapter, b"Ma"))


def test_bad_adapters_are_refused_and_change_nothing(tmp_path):
    with load() as runtime:
        runtime.load_adapter("x", edited(A(), tmp_path, lambda xs: {k: x.bfloat16() for k, x in xs.items()}))
        for make, message in [
            (lambda: tmp_path, "not an adapter"),
            (lambda: tuned.adapter(golden_bundle("siso"), "a"), "has shape|no linear layer"),
            (lambda: edited(A(), tmp_path, use_dora=True), "use_dora"),
            (lambda: edited(A(), tmp_path, lambda xs: {k: x / 0 for k, x in xs.items()}), "finite floats"),
            (lambda: edited(A(), tmp_path, lambda xs: {k: x.int() for k, x in xs.items()}), "finite floats"),
            (
                lambda: (path := tmp_path / "edited" / WEIGHTS[0]).write_bytes(b"1" * 99) and path.parent,
                "damaged",
            ),
            (
                lambda: (path := tmp_path / "edited" / WEIGHTS[0]).rename(path.with_suffix(".bin")).parent,
                "pickle",
            ),
        ]:
            with pytest.raises((OSError, ValueError), match=message):
                runtime.load_adapter("x", make())
        for name in ("", "a/b", "..", "a\n", "a" * 129, None):
            with pytest.raises(ValueError, match="name"):
                runtime.load_adapter(name, A())
        with pytest.raises(ValueError, match="no adapter is named 'y'"):
            runtime.unload_adapter("y")
        assert runtime.adapters == ("x",)
        assert_is(runtime.open(adapter="x").feed(b"Ma"), ("a", b"Ma"), bound=5e-3)
    with load(1, tuned.merged_bundle(TEXT_BUNDLE, "b")) as other, pytest.warns(match="other base weights"):
        other.load_adapter("x", A())


@pytest.mark.parametrize("target", PLUGIN_TARGETS[:1])
def test_what_cannot_run_adapters_names_the_way_round(runtime):
    with pytest.raises(ValueError, match=r"tensorrt back end can't.*mamba3 export.*reload"):
        runtime.load_adapter("a", A())
    with pytest.raises(ValueError, match=r"only a language model.*merge_adapter"):
        Runtime.from_module(Mamba3(8, d_state=8, headdim=8), torch.zeros(2, 5, 8)).load_adapter("a", A())


class Sensor(torch.nn.Module):
    """Its `mix` layer sees time before streams, and `twice` is read in two ways."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.mix, self.twice = (
            Mamba3(8, d_state=8, headdim=8),
            torch.nn.Linear(8, 8),
            torch.nn.Linear(8, 3),
        )

    def forward(self, x):
        return self.twice(self.mix(self.layer(x).transpose(0, 1)).transpose(0, 1)) * self.twice.weight.mean()


@torch.no_grad()
def test_a_module_of_ones_own_on_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "KINDS", tuned.KINDS | {"m": (2, ["mix", "in_proj"]), "t": (2, ["twice"])})
    folders = {kind: tuned.write_adapter(Sensor(), tmp_path / kind, kind) for kind in "amt"}
    x, kinds = torch.randn(4, 6, 8), ["m", None, "a", "m"]
    bundle, want = export(Sensor(), tmp_path / "bundle", x), []
    for row, kind in enumerate(kinds):
        module = Sensor()
        if kind:
            merge_adapter(module, folders[kind])
        want.append(module(x[row : row + 1])[0])
    for kernels in "01":
        monkeypatch.setenv("MAMBA3_CPU_KERNELS", kernels)
        with Runtime.load(bundle, "onnxruntime", device="cpu") as runtime:
            for kind in "am":
                runtime.load_adapter(kind, folders[kind])
            with pytest.raises(ValueError, match=r"twice\.weight in exactly one"):
                runtime.load_adapter("t", folders["t"])
            streams = [runtime.open(adapter=kind) for kind in kinds]
            got = np.concatenate([runtime.feed_stacked(streams, piece.numpy()) for piece in x.split(5, 1)], 1)
        assert max(map(error, got, want)) < 1e-4 < error(Sensor()(x[:1])[0], want[0]) / 100


def test_onnxruntime_needs_neither_torch_nor_onnx():
    code = f"""if True:
        import sys
        sys.modules.update(torch=None, onnx=None)
        from mamba3_runtime import Runtime
        runtime = Runtime.load({str(TEXT_BUNDLE)!r}, "onnxruntime", device="cpu")
        runtime.load_adapter("a", {str(A())!r})
        runtime.open(adapter="a").feed([1])
        runtime.reload({str(TEXT_BUNDLE)!r}, keep_state=True)"""
    subprocess.run([sys.executable, "-c", code], check=True)

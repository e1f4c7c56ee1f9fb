"""New weights under open streams, on every back end."""

import dataclasses
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from mamba3_export import build, export, save_weights
from mamba3_export.tensorrt import engine
from mamba3_model import Mamba3
from mamba3_runtime import BackendUnavailableError, BundleError, Runtime, SnapshotError, StreamError
from mamba3_runtime.bundle.manifest import MANIFEST, WEIGHTS, TokenizerSpec, read_manifest, write_manifest
from mamba3_runtime.updating import changes
from tests import standin
from tests.bundles import golden_bundle
from tests.runtime import tuned
from tests.runtime.serving import load
from tests.runtime.targets import CASE, TEXT_BUNDLE, tokens
from tests.support import LOGITS_BOUND, error


def test_streams_go_on_with_the_new_weights(target, runtime, tmp_path):
    old = golden_bundle(CASE, target.dtype)
    new, bound = tuned.merged_bundle(old, "a"), LOGITS_BOUND[target.dtype]
    streams, settings = (
        [runtime.open(), runtime.open()],
        (runtime.backend, runtime.device, type(runtime._backend)),
    )
    runtime.feed({streams[0]: tokens(5), streams[1]: [9]})
    runtime.feed(dict.fromkeys(streams, (7,)))  # a token that may still be in a ring
    if target.place:
        with pytest.raises(BackendUnavailableError, match="mamba3 build"):
            runtime.reload(new, keep_state=True)
        with mock.patch.object(engine, "fault_at_limits", return_value=""):
            new = shutil.copytree(new, tmp_path / "new")
            build(new, **standin.LIMITS, rtx="rtx" in target.library, timing_cache=tmp_path / "timings")
    with mock.patch.dict("os.environ", MAMBA3_CPU_KERNELS=str(int(not target.standard))):
        runtime.reload(new, keep_state=True)
        assert (runtime.backend, runtime.device, type(runtime._backend)) == settings
        got = runtime.feed(dict.fromkeys(streams, (3,)))
        for stream, before in zip(streams, (tokens(5), [9]), strict=True):
            assert error(got[stream], tuned.logits(old, (None, [*before, 7]), ("a", [3]))) < bound
        assert streams[0].length == 7
        assert runtime.manifest == read_manifest(new)
        runtime.reload(target.bundle(), keep_state=False)
    assert streams[0].length == 0
    assert error(streams[0].feed([1, 2]), tuned.logits(old, (None, [1, 2]))) < bound


def test_a_reload_that_fails_leaves_the_old_model_serving(tmp_path, monkeypatch):
    def copy(name):
        return shutil.copytree(tuned.merged_bundle(TEXT_BUNDLE, "a"), tmp_path / name)

    damaged, retokenized = copy("damaged"), copy("retokenized")
    (damaged / WEIGHTS).write_bytes((damaged / WEIGHTS).read_bytes()[:-4] + b"0000")
    write_manifest(
        retokenized, dataclasses.replace(read_manifest(damaged), tokenizer=TokenizerSpec("bytes", 1))
    )
    with load() as runtime, load() as untouched:
        streams = [runtime.open(), runtime.open(), untouched.open()]
        for stream in streams:
            stream.feed(b"Ma")
        for path, message in [
            (tmp_path, MANIFEST),
            (damaged, "has changed"),
            (golden_bundle(CASE), "differs from the running model in d_model"),
            (retokenized, "differs from the running model in tokenizer,"),
        ]:
            with pytest.raises(BundleError, match=message):
                runtime.reload(path, keep_state=False)
        with pytest.raises(TypeError, match="keep_state"):
            runtime.reload(TEXT_BUNDLE)
        with pytest.raises(ValueError, match="True or False"):
            runtime.reload(TEXT_BUNDLE, keep_state="no")
        monkeypatch.setattr(changes, "_assign_adapters", mock.Mock(side_effect=MemoryError))  # the last step
        with pytest.raises(MemoryError):
            runtime.reload(copy("sound"), keep_state=False)
        assert [stream.length for stream in streams] == [2, 2, 2]
        assert np.array_equal(streams[0].feed(b"m"), streams[2].feed(b"m"))
    with pytest.raises(StreamError, match="closed"):
        runtime.reload(TEXT_BUNDLE, keep_state=True)


def test_state_crosses_weights_only_when_asked_by_name():
    with load() as runtime:
        (stream := runtime.open()).feed(b"Ma")
        saved, parked = stream.snapshot(), stream.park()
        runtime.reload(tuned.merged_bundle(TEXT_BUNDLE, "a"), keep_state=False)
        with pytest.raises(SnapshotError, match=r"other weights.*keep_state=True"):
            runtime.restore(saved)
        with pytest.raises(StreamError, match="parked before a reload"):
            runtime.resume(parked)
        got = runtime.restore(saved, keep_state=True).feed(b"m")
        assert error(got, tuned.logits(TEXT_BUNDLE, (None, b"Ma"), ("a", b"m"))) < 1e-4
    with load(1, golden_bundle(CASE)) as other, pytest.raises(SnapshotError, match="another size"):
        other.restore(saved, keep_state=True)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_adapters_stay_loaded(backend):
    new = tuned.merged_bundle(TEXT_BUNDLE, "b")
    with Runtime.load(TEXT_BUNDLE, backend, device="cpu") as runtime, load(1, new) as fresh:
        runtime.load_adapter("a", tuned.adapter(TEXT_BUNDLE, "a"))
        stream = runtime.open(adapter="a")
        with pytest.warns(match="adapter 'a' was trained on other base weights"):
            runtime.reload(new, keep_state=False)
        with pytest.warns(match="other base weights"):
            fresh.load_adapter("a", tuned.adapter(TEXT_BUNDLE, "a"))
        assert error(stream.feed(b"Ma"), fresh.open(adapter="a").feed(b"Ma")) < 1e-4


@torch.no_grad()
def test_a_module_of_ones_own(tmp_path):
    torch.manual_seed(0)
    layer, x = Mamba3(8, d_state=8, headdim=8), torch.randn(2, 5, 8)
    with Runtime.load(export(layer, tmp_path / "bundle", x), "onnxruntime", device="cpu") as runtime:
        (stream := runtime.open()).feed(x[0].numpy())
        state = layer.stream(x[:1])[1]
        layer.in_proj.weight.mul_(1.5)
        save_weights(layer, tmp_path / "bundle")
        runtime.reload(tmp_path / "bundle", keep_state=True)
        assert error(stream.feed(x[1].numpy()), layer.stream(x[1:], state)[0][0]) < 1e-4
    with pytest.raises(ValueError, match="live module needs no reload"):
        Runtime.from_module(layer, x).reload(tmp_path / "bundle", keep_state=True)

"""Quantised bundles on ONNX Runtime: adapters, reloads, modules, and that no weight is widened."""

import copy
import shutil
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node, make_opsetid
from torch import nn

from mamba3_export import export
from mamba3_files.adapters import sample_places
from mamba3_finetune import merge_adapter
from mamba3_model.checkpoint.quantizer import dequantize_language_model
from mamba3_model.layers.quantized import QuantizedWeight
from mamba3_runtime import BundleError, Runtime, SnapshotError
from mamba3_runtime.backends import ort
from mamba3_runtime.backends.ort import CPU_PROVIDERS, open_session
from mamba3_runtime.backends.ort_cpu import KernelBackend
from mamba3_runtime.backends.pytorch.stored import load_language_model, stored_weights
from mamba3_runtime.bundle.folder import Bundle, view_tensors
from mamba3_runtime.bundle.manifest import WEIGHTS, read_manifest, write_manifest
from tests.modules import zoo
from tests.plugins.native.cpu.graphs import model, random_blocks
from tests.runtime import tuned
from tests.runtime.targets import ORT, ORT_STANDARD, reference, tokens
from tests.support import LOGITS_BOUND, error

OTHER_TYPES = [("bf16", "int8"), ("f16", "int4")]
ON_ORT = [x._replace(quantize="int4") for x in (ORT, ORT_STANDARD)]


@pytest.fixture(params=ON_ORT, ids=["kernels", "standard"])
def target(request, monkeypatch):
    monkeypatch.setenv("MAMBA3_CPU_KERNELS", str(int(not request.param.standard)))  # for reloads
    return request.param


def float_model(bundle):
    return dequantize_language_model(load_language_model(bundle, None, None))


def n_bits_graph(rows, depth, bits, block):
    codes, scales, weight = random_blocks(np.random.default_rng(0), rows, depth, bits, block, np.float32)
    sizes = {"N": rows, "K": depth, "bits": bits, "block_size": block}
    node = make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], domain="com.microsoft", **sizes)
    graph = model([node], ["x"], {"codes": codes, "scales": scales})
    graph.opset_import.append(make_opsetid("com.microsoft", 1))
    return graph, weight


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("depth", "block"), [(1, 64), (33, 32), (100, 64), (768, 128)])
def test_the_standard_product_is_exact_for_any_size(bits, depth, block):
    graph, weight = n_bits_graph(19, depth, bits, block)
    session = open_session(graph.SerializeToString(), CPU_PROVIDERS)
    for rows in (0, 1, 5):
        x = np.random.default_rng(1).uniform(-0.5, 1, (rows, depth)).astype(np.float32)
        assert error(session.run(None, {"x": x})[0], x @ weight.T) < 3e-6


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_standard_product_widens_nothing_even_for_one_run(tmp_path):
    script = """if True:
        import pathlib, re, sys, numpy
        from mamba3_runtime.backends.ort import CPU_PROVIDERS, open_session
        peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
        folder = pathlib.Path(sys.argv[1])
        weights = (folder / "weights.safetensors").read_bytes()
        session = open_session((folder / "graph").read_bytes(), CPU_PROVIDERS, weights, prepare=False)
        before = peak()
        session.run(None, {"x": numpy.ones((1, 1024), numpy.float32)})
        print(peak() - before)
    """
    graph, weight = n_bits_graph(8192, 1024, 8, 128)
    onnx.save(graph, tmp_path / "graph", save_as_external_data=True, location=WEIGHTS)
    grown_kib = int(
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True, stdout=subprocess.PIPE).stdout
    )
    assert 1024 * grown_kib < weight.size


def test_our_kernels_read_every_stored_tensor_where_it_is_mapped():
    with ON_ORT[0].load() as runtime:
        before, tensors = runtime.open().feed([1, 2]), view_tensors(runtime._backend._weights)
        for name, packing in runtime.manifest.packings.items():
            for part in packing.shapes:
                tensors[f"{name}.{part}"] *= 2
                after = runtime.open().feed([1, 2])
                assert error(after, before) > 1e-4, (name, part)
                before = after


def test_a_large_quantised_model_gets_one_standard_session_for_any_number_of_streams(monkeypatch):
    monkeypatch.setattr(ort, "LARGE_QUANTIZED_BYTES", 0)
    with ON_ORT[1].load() as runtime:
        assert runtime._backend._step is runtime._backend._scan
        stream = runtime.open()
        assert error([stream.feed([token])[0] for token in tokens(5)], reference(tokens(5), "int4")) < 1e-4


@torch.no_grad()
def check_adapters(target, folder):
    """Streams of two adapters and of none share batches, and equal the base with each adapter merged."""
    models = {kind: float_model(target.bundle()) for kind in ("a", "b", None)}
    bound = LOGITS_BOUND["f16" if target.dtype == "f16" and target.standard else "f32"]
    with target.load() as runtime, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # of another base
        for kind in "ab":
            runtime.load_adapter(kind, tuned.write_adapter(copy.deepcopy(models[None]), folder / kind, kind))
            merge_adapter(models[kind], folder / kind)
        history = {runtime.open(adapter=kind): [] for kind in ("a", None, "b", "a")}
        for lengths in ([9, 2, 40, 1], [1] * 4):
            inputs = {stream: tokens(n, n) for stream, n in zip(history, lengths, strict=True)}
            for stream, got in runtime.feed(inputs).items():
                history[stream] += inputs[stream]
                want, base = (
                    models[x](torch.tensor([history[stream]])).logits[0] for x in (stream.adapter, None)
                )
                assert error(got, want[-len(got) :]) < bound
                assert not stream.adapter or error(base, want) > 0.05
        assert np.array_equal(runtime.restore(stream.snapshot()).feed([3]), stream.feed([3]))


def test_adapters_share_a_batch_on_a_quantised_base(target, tmp_path):
    check_adapters(target, tmp_path)


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "quantize"), OTHER_TYPES)
def test_adapters_on_a_quantised_base_of_16_bits(target, tmp_path, dtype, quantize):
    check_adapters(target._replace(dtype=dtype, quantize=quantize), tmp_path)


def test_an_adapters_base_is_known_by_its_dequantised_values():
    with ON_ORT[0].load() as runtime:
        base = runtime._backend.adapter_base()
    for name, x in float_model(ON_ORT[0].bundle()).state_dict().items():
        assert base.sample(name) == pytest.approx(x.flatten()[sample_places(x.numel())].tolist()), name


def test_an_adapter_of_the_unquantised_model_loads_without_a_warning():
    with ON_ORT[0].load() as runtime, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        runtime.load_adapter("a", tuned.adapter(ORT.bundle(), "a"))
        assert error(runtime.open(adapter="a").feed(tokens(9)), reference(tokens(9), "int4")) > 0.06


def test_a_reload_moves_between_float_and_quantised_weights(target, runtime):
    stream = runtime.open()
    for quantize in (None, "int4"):
        runtime.reload(target._replace(quantize=quantize).bundle(), keep_state=False)
        assert error(stream.feed(tokens(9)), reference(tokens(9), quantize)) < 1e-4


def test_a_reload_takes_new_codes_and_a_failed_one_changes_nothing(target, tmp_path):
    new = shutil.copytree(target.bundle(), tmp_path / "new")
    data = bytearray((new / WEIGHTS).read_bytes())
    for name, codes in view_tensors(data).items():
        if name.endswith("proj.weight.codes"):
            codes ^= 1
    (new / WEIGHTS).write_bytes(data)
    with target.load() as runtime:
        (stream := runtime.open()).feed([1, 2])
        kind, saved = type(runtime._backend), stream.snapshot()
        with pytest.raises(BundleError, match="has changed"):
            runtime.reload(new, keep_state=True)
        assert error(stream.feed([3]), reference([1, 2, 3], "int4")[-1:]) < 1e-4
        write_manifest(new, read_manifest(new))
        runtime.reload(new, keep_state=True)
        assert type(runtime._backend) is kind
        with torch.no_grad():
            _, state = float_model(target.bundle())(torch.tensor([[1, 2, 3]]))
            want = float_model(new)(torch.tensor([[4]]), state).logits[0]
        assert error(stream.feed([4]), want) < 1e-4 < error(reference([1, 2, 3, 4], "int4")[-1:], want) / 100
        with pytest.raises(SnapshotError, match="other weights"):
            runtime.restore(saved)


class Odd(nn.Module):
    """Widths that fill no block, biases, its own padding, a layer called twice, and a tiny one."""

    def __init__(self):
        super().__init__()
        self.enter, self.mixer = nn.Linear(101, 72), zoo.layer(72)
        self.twice, self.small = nn.Linear(72, 72), nn.Linear(72, 2)
        self.padded = nn.Linear(128, 72)

    def forward(self, x):
        h = self.enter(x) + self.padded(nn.functional.pad(x.flatten(0, 1), (27, 0))).unflatten(0, x.shape[:2])
        h = h + self.mixer(h)
        return self.small(self.twice(self.twice(h).tanh()))


@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [("f32", "int4"), *(pytest.param(*x, marks=pytest.mark.large) for x in OTHER_TYPES)],
)
def test_a_module_of_ones_own_streams_and_takes_an_adapter(dtype, quantize, tmp_path, monkeypatch):
    torch.manual_seed(0)
    module, frames = Odd(), torch.randn(1, 45, 101)
    bundle = Bundle(export(module, tmp_path / "bundle", frames, dtype=dtype, quantize=quantize))
    stored, packings = stored_weights(bundle), bundle.manifest.packings
    assert {"enter.weight", "twice.weight", "mixer.in_proj.weight"} <= packings.keys()
    matrices = {name: QuantizedWeight.from_stored(name, x, stored) for name, x in packings.items()}
    stored |= {name: x.dequantize(dtype=torch.float32) for name, x in matrices.items()}
    module.load_state_dict({name: stored[name] for name in module.state_dict()})
    monkeypatch.setitem(tuned.KINDS, "m", (4, ["enter", "in_proj", "out_proj"]))
    tuned.write_adapter(adapted := copy.deepcopy(module), tmp_path / "adapter", "m")
    with torch.no_grad():
        wanted = {None: module(frames)[0], "m": adapted(frames)[0]}
    assert error(*wanted.values()) > 0.06
    for kernels in (True, False):
        monkeypatch.setenv("MAMBA3_CPU_KERNELS", str(int(kernels)))
        with Runtime.load(bundle.path, "onnxruntime", device="cpu") as runtime:
            assert isinstance(runtime._backend, KernelBackend) == kernels
            runtime.load_adapter("m", tmp_path / "adapter")
            for name, want in wanted.items():
                stream = runtime.open(adapter=name)
                got = [stream.feed(x) for x in np.split(frames[0].numpy(), [40, 41])]
                bound = LOGITS_BOUND["f16" if dtype == "f16" and not kernels else "f32"]
                assert error(np.concatenate(got), want) < bound

"""`mamba3 onnx` writes one file that other runtimes load, and in which they match the PyTorch reference."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from mamba3_export import ExportError, export, export_onnx
from mamba3_export.onnx import loops, portable
from mamba3_runtime import Runtime
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED
from tests import bundles
from tests.modules import causal, networks, quantized, zoo
from tests.support import ROOT, error

RELEASED, STRIDED = (ROOT / "tests/data/format-v1" / name for name in ("bundle", "strided-bundle"))
NODE = "node", "--liftoff-only"  # optimising the WebAssembly would take longer than the runs
WEB_VERSION = "1.31.1"


def case(name, bundle, batch=None, frames=None, large=False):
    return pytest.param(
        bundle, batch, frames, id=f"{name}-{batch}-{frames}", marks=[pytest.mark.large] * large
    )


CASES = pytest.mark.parametrize(
    ("bundle", "batch", "frames"),
    [
        *(case("released", lambda: RELEASED, *size) for size in ((None, None), (2, 1), (1, 75), (None, 25))),
        case("banded", lambda: zoo.bundle("banded")),
        case("int4", lambda: bundles.golden_bundle("siso", "f32", "int4"), 1, 1),
        case("int4", lambda: bundles.golden_bundle("siso", "f32", "int4"), large=True),
        case("int8", lambda: bundles.golden_bundle("mimo", "bf16", "int8"), large=True),
        case("int4-f16", lambda: bundles.golden_bundle("siso", "f16", "int4"), 2, 25, large=True),
        case("int4-module", quantized.bundle, large=True),
        case("policy", lambda: zoo.bundle("policy"), 2, 15),
        case("vision", lambda: networks.bundle("vision"), 1),
        case("control", lambda: networks.bundle("control"), 2, 1),
        case("banded", lambda: zoo.bundle("banded"), 2, 1, large=True),
        case("policy", lambda: zoo.bundle("policy"), large=True),
        case("denoiser", lambda: causal.bundle("denoiser"), large=True),
        case("spotter", lambda: causal.bundle("spotter"), 2, large=True),
        case("clip", lambda: networks.bundle("clip"), 1, large=True),
        *(
            case(name, functools.partial(networks.bundle, name), *size, large=True)
            for name in ("vibration", "forecast", "halved", "activity")
            for size in ((None, None), (2, None if name in ("vibration", "forecast") else 75))
        ),
    ],
)


@functools.cache
def written(bundle, batch, frames):
    """In a folder of its own, so that it can't read the bundle's weights."""
    name = f"{bundle.name}-{batch}-{frames}-{os.getpid()}"
    return export_onnx(bundle, bundles._root() / name / "model.onnx", batch=batch, frames=frames)


def assert_matches(run, path, batch, frames):
    """Feed the recorded inputs in pieces. `run` maps the file and calls to each call's outputs."""
    bundle = Bundle(path)
    manifest, (expected, _), rows = bundle.manifest, bundle.tensors(EXPECTED), batch or 2
    time = expected[manifest.timed_input].shape[1]
    cuts = range(0, time, frames) if frames else [0] if manifest.whole_calls else [0, 1, 40]
    calls = []
    for start, end in zip(cuts, [*cuts[1:], time], strict=True):
        call = {x.name: expected[x.name][:rows] for x in manifest.inputs}
        call |= {x.name: call[x.name][:, start:end] for x in manifest.inputs if x.per == "token"}
        calls.append(call | {"lengths": np.full(rows, end - start, np.int32)})
        if "positions" in expected:
            calls[-1]["positions"] = np.full((rows, 1), end - start - 1)
    calls[0] |= {name: np.zeros((rows * n, *rest), np.float32) for name, (n, *rest) in manifest.state.items()}
    results = run(written(path, batch, frames), calls)
    for spec in manifest.outputs:
        got, want = results[-1][spec.name], expected[spec.name][:rows]
        if "positions" in expected:
            want = want[:, -1:]
        elif spec.per == "token":
            got = np.concatenate([result[spec.name] for result in results], 1)
        assert error(got, want) < (3e-2 if manifest.dtype == "f16" else 1e-4), spec.name


def carrying_state(infer, calls):
    state, results = {}, []
    for call in calls:
        results.append(infer(call | state))
        state = {name[5:]: x for name, x in results[-1].items() if name.startswith("next_state.")}
    return results


@CASES
def test_standard_operators_and_fixed_shapes(bundle, batch, frames):
    def run(path, calls):
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return carrying_state(lambda feeds: dict(zip(names, session.run(None, feeds), strict=True)), calls)

    assert_matches(run, bundle(), batch, frames)
    path = written(bundle(), batch, frames)
    assert os.listdir(path.parent) == [path.name]
    model = onnx.shape_inference.infer_shapes(onnx.load(path), check_type=True, strict_mode=True)
    assert [opset.domain for opset in model.opset_import] == [""] and not model.functions
    assert onnx.TensorProto.BFLOAT16 not in {tensor.data_type for tensor in model.graph.initializer}
    if batch and (frames or Bundle(bundle()).manifest.fixed_shapes):
        assert not {node.op_type for node in model.graph.node} & {"Scan", "Loop", "If", "Shape", "Range"}
        for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
            assert all(axis.HasField("dim_value") for axis in value.type.tensor_type.shape.dim), value.name


@pytest.fixture
def openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # or importing it reports its use
    return pytest.importorskip("openvino")


def in_openvino(openvino, path, calls):
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": 1,
    }
    model = openvino.Core().compile_model(path, "CPU", options)

    def infer(feeds):
        return {name: x for port, x in model(feeds).items() for name in port.names}

    return carrying_state(infer, calls)


@CASES
def test_in_openvino(bundle, batch, frames, openvino):
    assert_matches(functools.partial(in_openvino, openvino), bundle(), batch, frames)


def test_a_square_matrix_that_is_used_both_ways_round(openvino, tmp_path):
    def function(m, x):
        h = m.square(x)
        return m.mixer(m.narrow(h.tanh() @ m.square.weight + h))

    torch.manual_seed(0)
    module = causal.Net(function, (-1, 64), square=torch.nn.Linear(64, 64), narrow=torch.nn.Linear(64, 8))
    bundle = export(module, tmp_path / "square", module.example(1, 20))
    assert_matches(functools.partial(in_openvino, openvino), bundle, 1, 25)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("Node.js is not installed")
    folder = tmp_path_factory.mktemp("web")
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder]
    subprocess.run([*install, f"onnxruntime-web@{WEB_VERSION}"], check=True)
    return shutil.copy(Path(__file__).with_name("run.mjs"), folder)


@pytest.mark.large
@CASES
def test_in_onnxruntime_web(bundle, batch, frames, web, tmp_path):
    def run(path, calls):
        def tensor(x):
            return {"type": x.dtype.name, "data": x.ravel().tolist(), "dims": x.shape}

        (file := tmp_path / "calls.json").write_text(json.dumps(calls, default=tensor))
        printed = subprocess.run([*NODE, web, path, file], check=True, stdout=subprocess.PIPE).stdout
        return [{k: np.reshape(x["data"], x["dims"]) for k, x in own.items()} for own in json.loads(printed)]

    assert_matches(run, bundle(), batch, frames)


def test_the_command_needs_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from mamba3_cli import main; main()"
    arguments = ["onnx", RELEASED, "-o", tmp_path / "a.json", "--batch", "3", "--frames", "2"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{tmp_path / 'a.json'}\n", "")
    session = onnxruntime.InferenceSession(tmp_path / "a.json")
    assert session.get_inputs()[0].shape == [3, 2]
    recorded = json.loads(session.get_modelmeta().custom_metadata_map["mamba3.manifest"])
    assert recorded["fingerprint"] == Bundle(RELEASED).manifest.fingerprint


@pytest.mark.parametrize(
    ("bundle", "options", "message"),
    [
        (lambda: RELEASED, "--batch 0", "batch must be a whole number"),
        (lambda: RELEASED, "--frames -1", "frames must be a whole number"),
        (lambda: RELEASED, "--batch 9999 --frames 9999", "at most"),
        (lambda: RELEASED, "--batch 1 --frames 200000", "give fewer frames"),
        (lambda: STRIDED, "", "export the bundle again"),
        (lambda: networks.bundle("vision"), "--frames 4", "fixes the shape of 'image'"),
    ],
)
def test_a_refusal_keeps_the_earlier_file(bundle, options, message, mamba3, tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    code, _, printed = mamba3("onnx", bundle(), "-o", path, *options.split())
    assert code == 1 and message in printed
    assert os.listdir(tmp_path) == [path.name] and path.read_text() == "earlier"


def test_the_bundles_own_files_are_not_replaced(tmp_path):
    bundle = shutil.copytree(RELEASED, tmp_path / "bundle")
    with pytest.raises(FileExistsError, match="part of the bundle"):
        export_onnx(bundle, bundle / "model.onnx")


def test_weights_that_do_not_fit_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(portable, "MAX_BYTES", 100)
    with pytest.raises(ExportError, match="one ONNX file holds"):
        export_onnx(RELEASED, tmp_path / "model.onnx")


def test_a_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    def without_state(scan, count, unroll=loops.unroll):
        body = loops.body_of(scan)
        body.outputs[1] = body.inputs[1]
        unroll(scan, count)

    monkeypatch.setattr(loops, "unroll", without_state)
    with pytest.raises(ExportError, match="differs from the bundle in next_state"):
        export_onnx(RELEASED, tmp_path / "model.onnx", batch=1, frames=4)
    assert os.listdir(tmp_path) == []


@pytest.mark.large
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("name", ["denoiser", "spotter"])
def test_a_model_that_advances_by_hops(name, fixed, openvino):
    """Driven as the manual says, from the file's own metadata."""
    module, hop = causal.make(name), Bundle(causal.bundle(name)).manifest.framing.hop
    path, x = written(causal.bundle(name), *((1, hop) if fixed else (None, None))), module.example(1, 101)
    framing = json.loads(onnx.load(path).metadata_props[0].value)["framing"]
    end = framing["lead"] + 101
    hops = (end + framing["flush"]) // hop
    samples = np.pad(x.numpy().ravel(), (framing["lead"], framing["flush"]))[: hops * hop].reshape(
        1, hops, hop
    )
    past_end = np.int32([np.clip(hop * np.arange(1, hops + 1) - end, 0, None)])
    manifest, calls = Bundle(causal.bundle(name)).manifest, []
    for at in range(hops):
        own = {"x": samples[:, at], "past_end": past_end[:, at]}
        calls.append({x.name: own[x.name].reshape(x.batched(1, 1)) for x in manifest.inputs})
        calls[-1]["lengths"] = np.int32([1])
    calls[0] |= {key: np.zeros(shape, np.float32) for key, shape in manifest.state.items()}
    results = in_openvino(openvino, path, calls)
    spec, want = manifest.framing.outputs[0], next(iter(causal.offline(module, x[0].numpy()).values()))
    want = np.moveaxis(want, spec.time_axis - 1, 0)
    got = np.concatenate([result[spec.name] for result in results], 1).reshape(-1, *spec.shape)
    assert error(got[framing["skips"][spec.name] :][: len(want)], want) < 1e-4
    with pytest.raises(ValueError, match=f"input 'x' in hops of {hop} frames"):
        export_onnx(causal.bundle(name), path, frames=hop + 1)


def manuals(language):
    (example,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/onnx.md").read_text("utf-8"), re.S)
    return example


@pytest.fixture
def next_token(tmp_path, monkeypatch):
    """Of the manual's examples, whose file is written to the working folder."""
    monkeypatch.chdir(tmp_path)
    export_onnx(RELEASED, "step.onnx", batch=1, frames=1)
    with Runtime.load(RELEASED, device="cpu") as runtime:
        return f"{runtime.open().feed([5, 6, 7])[-1].argmax()}\n"


def test_the_manuals_openvino_example(openvino, next_token, capsys):
    exec(manuals("python"), {})
    assert capsys.readouterr().out == next_token


@pytest.mark.large
def test_the_manuals_web_example(web, next_token):
    (script := Path(web).with_name("example.mjs")).write_text(manuals("js"))
    assert subprocess.check_output([*NODE, script], text=True) == next_token

"""Engines for programs of the user's own and for Triton. TensorRT is the stand-in."""

import dataclasses
import os
import pickle
import shutil
import sys

import onnx
import pytest

from mamba3_export import BuildError, build, export_triton
from mamba3_plugins.tensorrt import node
from mamba3_plugins.tensorrt.fields import Layer
from mamba3_runtime.bundle.engines import has_engine
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import read_manifest, write_manifest
from tests import standin
from tests.bundles import golden_bundle
from tests.export.tensorrt.test_build import RELEASED
from tests.export.test_triton_repository import parse, schema
from tests.modules import causal, zoo
from tests.plugins.native.host import Host, tensors_of

SMALL = {"max_batch": 2, "prefill_batch": 1, "prefill_tokens": 20}


@pytest.fixture
def bundle(monkeypatch, tmp_path):
    monkeypatch.setenv("MAMBA3_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MAMBA3_ROUTE", "general")  # the quickest on the twin
    standin.install(monkeypatch, "twin")
    return shutil.copytree(RELEASED, tmp_path / "bundle", ignore=shutil.ignore_patterns("*engine*"))


def opened(engine):
    """The stand-in's engine: its graph, its profiles, and each plugin's stored fields."""
    model, profiles, fields, _ = pickle.loads(engine.read_bytes())
    return onnx.load_from_string(model).graph, profiles, list(fields.values())


def signature(graph):
    def describe(value):
        kind = value.type.tensor_type
        return kind.elem_type, [axis.dim_value or -1 for axis in kind.shape.dim]

    return [{value.name: describe(value) for value in side} for side in (graph.input, graph.output)]


@pytest.mark.parametrize("state_io", [False, True])
def test_an_engine_that_the_python_plugin_has_checked_loads_with_the_native_one(
    bundle, tmp_path, mamba3, state_io
):
    engine, limits = (
        tmp_path / "new" / "my.engine",
        ["--max-batch", 2, "--prefill-batch", 1, "--prefill-tokens", 20],
    )
    code, out, _ = mamba3("build", bundle, "-o", engine, *limits, *["--state-io"] * state_io)
    assert code == 0 and out.startswith(f"{engine} is an engine: error ")
    assert os.listdir(engine.parent) == [engine.name] and not has_engine(Bundle(bundle))
    graph, _, fields = opened(engine)
    same = onnx.load(bundle / ("model.onnx" if state_io else "model.plugin.onnx"), load_external_data=False)
    assert signature(graph) == signature(same.graph) and fields
    with Host("core", tmp_path, TWIN_PRINT="1") as host:
        for stored in fields:
            host.load(stored["layer"], stored["code"])
            tensors = tensors_of(Layer.decode(stored["layer"]), 2, 1)
            host.bind(0, tensors, [256] * len(tensors))
            host.capture(0)
            assert [line.split()[0] for line in host.printed] == ["mamba3_copy_state"] * state_io + [
                "mamba3_step"
            ]


def test_an_engine_that_drops_its_incoming_state_is_not_written(bundle, tmp_path, monkeypatch):
    arguments = node.arguments
    monkeypatch.setattr(node, "arguments", lambda *given: (x := arguments(*given)) | {"first_ssm": x["ssm"]})
    (engine := tmp_path / "my.engine").write_text("earlier")
    with pytest.raises(BuildError, match="is wrong"):
        build(bundle, output=engine, state_io=True, **SMALL)
    assert engine.read_text() == "earlier"


@pytest.mark.parametrize(
    ("output", "message"),
    [(None, "give --output"), (".", "is a folder"), ("weights.safetensors", "own files")],
)
def test_a_bad_output_is_refused_before_the_build(bundle, output, message):
    with pytest.raises((ValueError, OSError), match=message):
        build(bundle, output=output and bundle / output, state_io=True, progress=pytest.fail)


def test_a_repository_for_tritons_tensorrt_back_end(bundle, tmp_path, mamba3):
    options = ["--backend", "tensorrt", "--max-batch", 3, "--prefill-tokens", 20]
    assert mamba3("triton", bundle, "-o", tmp_path / "models", *options)[0] == 0
    config, model = parse(tmp_path / "models/bundle"), tmp_path / "models/bundle/1"
    assert (config.backend, config.max_batch_size, os.listdir(model)) == ("tensorrt", 3, ["model.plan"])
    (group,) = config.instance_group
    assert (group.kind, group.profile) == (schema.ModelInstanceGroup.KIND_GPU, ["0", "1"])
    graph, profiles, _ = opened(model / "model.plan")
    # Triton refuses a profile that stops short of max_batch_size, and a tensor that the config leaves out.
    assert {most[0] for profile in profiles for _, _, most in profile.values()} == {3}
    states = config.sequence_batching.state
    assert config.sequence_batching.oldest.max_candidate_sequences == 64
    for found, tensors, side in zip(
        signature(graph), (config.input, config.output), ("input_name", "output_name"), strict=True
    ):
        declared = {x.name: x.reshape.shape if x.HasField("reshape") else x.dims for x in tensors}
        declared |= {getattr(x, side): x.dims for x in states}
        assert {name: [-1, *dims] for name, dims in declared.items()} == {
            name: x[1] for name, x in found.items()
        }


def test_triton_gets_no_engine_of_tensorrt_rtx(tmp_path, monkeypatch):
    standin.install(monkeypatch, "twin", "tensorrt_rtx")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(ImportError, match="TensorRT is not installed"):
        export_triton(RELEASED, tmp_path, backend="tensorrt")
    assert not os.listdir(tmp_path)


@pytest.mark.large
@pytest.mark.parametrize("name", zoo.MAKERS)
def test_every_module_takes_its_state_in_and_gives_it_out(bundle, tmp_path, name):
    limits = SMALL | {"prefill_tokens": 80}
    build(zoo.bundle(name), output=tmp_path / "engine", state_io=True, **limits)
    standard = onnx.load(zoo.bundle(name) / "model.onnx", load_external_data=False)
    assert signature(opened(tmp_path / "engine")[0]) == signature(standard.graph)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), [("siso-groups-norm", "f32"), ("mimo", "bf16")])
def test_state_as_inputs_and_outputs_on_a_gpu(tmp_path, monkeypatch, case, dtype):
    standin.install(monkeypatch, "gpu")
    verdict = build(
        golden_bundle(case, dtype), output=tmp_path / "engine", state_io=True, max_batch=9, prefill_tokens=600
    )
    assert verdict.status == "passed"


def test_limits_that_the_check_would_not_fit_are_refused_before_the_build(bundle):
    write_manifest(bundle, dataclasses.replace(read_manifest(bundle), whole_calls=True))
    with pytest.raises(ValueError, match="prefill_tokens must be at least 75"):
        build(bundle, **SMALL, progress=lambda *_: pytest.fail("the build has started"))


@pytest.mark.large
def test_convolution_and_recurrent_state_go_in_and_out_beside_the_plugins(bundle, tmp_path):
    build(causal.bundle("denoiser"), output=tmp_path / "engine", state_io=True, **SMALL)
    standard = onnx.load(causal.bundle("denoiser") / "model.onnx", load_external_data=False)
    assert signature(opened(tmp_path / "engine")[0]) == signature(standard.graph)

"""`build`: what it keeps, what it refuses, and what it says. TensorRT is the stand-in."""

import dataclasses
import json
import os
import shutil
import signal
import sys

import numpy as np
import onnx
import pytest

from mamba3_cli import main
from mamba3_export import BuildError, build, verify
from mamba3_plugins import pools
from mamba3_plugins.scan import forward
from mamba3_plugins.tensorrt import fields, library
from mamba3_runtime import BackendUnavailableError, BundleError, Runtime
from mamba3_runtime.backends.trt import TrtBackend
from mamba3_runtime.bundle.engines import DECODE, PREFILL, Limits
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import write_manifest
from tests import standin
from tests.bundles import golden_bundle
from tests.export.test_exporter import contents
from tests.modules import zoo
from tests.runtime.targets import TEXT_BUNDLE

RELEASED = TEXT_BUNDLE.with_name("built-bundle")  # its engine is the stand-in's
CASE = "siso-groups-norm"
SMALL = {"max_batch": 2, "prefill_batch": 1, "prefill_tokens": 80}  # the twin runs every limit, slowly


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    monkeypatch.setenv("MAMBA3_CACHE", str(tmp_path / "cache"))
    return standin.install(monkeypatch, "twin")


@pytest.fixture
def fresh(tmp_path):
    return shutil.copytree(golden_bundle(CASE), tmp_path / "[my] bündel")


@pytest.fixture
def built(cuda, tmp_path):
    return shutil.copytree(standin.built_bundle(CASE, "f32", "twin"), tmp_path / "built")


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def test_the_command_keeps_an_engine_that_auto_and_verify_then_use(
    cuda, fresh, tmp_path, capsys, monkeypatch
):
    with Runtime.load(fresh) as runtime:
        assert runtime.backend != "tensorrt"
    with pytest.raises(BackendUnavailableError, match="has no engine: run `mamba3 build`"):
        Runtime.load(fresh, "tensorrt")
    monkeypatch.setenv("FORCE_COLOR", "1")
    code, out, err = command(capsys, "build", fresh, "--max-batch", 5, "--prefill-tokens", 32)
    assert code == 0 and out.startswith(f"{fresh} has an engine: error ")
    assert "Building [engine]" in err and "TensorRT 11.0" in err
    record = json.loads((fresh / "engine.json").read_text())
    assert record["limits"] == {"max_batch": 5, "prefill_batch": 4, "prefill_tokens": 32}
    assert record["origin"]["gpu"].startswith("Twin (sm_90")
    assert [path.read_bytes() for path in (tmp_path / "cache").glob("timings-*")] == [b"."]
    with Runtime.load(fresh) as runtime:
        assert (runtime.backend, runtime.device) == ("tensorrt", "cuda:0")
    verdict = verify(fresh)[0]
    assert (verdict.backend, verdict.status) == ("tensorrt", "passed") and verdict.streamed < 1e-4
    assert not cuda.allocated and not cuda.graphs and not cuda.stack


@pytest.mark.parametrize(("before", "after"), [(b"..", b"..."), (b"from another GPU", b".")])
def test_the_timing_cache_grows_or_starts_again(cuda, tmp_path, before, after):
    (path := tmp_path / "timings").write_bytes(before)
    build(shutil.copytree(RELEASED, tmp_path / "bundle"), **SMALL, timing_cache=path)
    assert path.read_bytes() == after


def other_a(monkeypatch):
    decode = fields.Layer.decode

    def wrong(data):
        layer = decode(data)
        return dataclasses.replace(layer, shape=dataclasses.replace(layer.shape, a_activation="softplus"))

    monkeypatch.setattr(fields.Layer, "decode", wrong)


def graphs_that_do_nothing(monkeypatch):
    monkeypatch.setattr(standin.cuda.active, "cuGraphLaunch", lambda graph, stream: None)


def no_pool(monkeypatch):
    monkeypatch.setitem(pools.RING_TAGS, "f32", 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(other_a, "is wrong.*whole"), (graphs_that_do_nothing, "is wrong"), (no_pool, "is wrong.*NaN")],
)
def test_a_wrong_engine_is_refused_and_the_earlier_one_stays(built, monkeypatch, fault, message):
    before = contents(built)
    fault(monkeypatch)
    with pytest.raises(BuildError, match=message):
        build(built)
    assert contents(built) == before


def test_the_other_form_of_a_is_refused_in_bf16_too(cuda, tmp_path, monkeypatch):
    path = shutil.copytree(golden_bundle("mimo", "bf16"), tmp_path / "bundle")
    other_a(monkeypatch)
    with pytest.raises(BuildError, match="is wrong"):
        build(path)


def spoil(monkeypatch, when, where):
    """An engine that gives zeros for some logits of some calls."""
    run = TrtBackend.run

    def spoilt(self, batch):
        outputs = run(self, batch)
        if when(*batch.inputs["input_ids"].shape):
            outputs["logits"][where] = 0
        return outputs

    monkeypatch.setattr(TrtBackend, "run", spoilt)


@pytest.mark.parametrize(
    ("when", "where", "size"),
    [
        (lambda rows, time: (rows, time) == (9, 1), np.s_[8], "9 × 1"),
        (lambda rows, time: (rows, time) == (3, 200), np.s_[2, 150], "3 × 200"),
        (lambda rows, time: (rows, time) == (1, 200), np.s_[0, 100], "1 × 200"),
        (lambda rows, time: (rows, time) == (3, 2), np.s_[1], "3 × 200"),
    ],
    ids=["most rows", "largest prefill", "one long row", "the state after a prefill"],
)
def test_an_engine_that_is_wrong_only_at_a_limit_is_refused(cuda, tmp_path, monkeypatch, when, where, size):
    before = contents(path := shutil.copytree(RELEASED, tmp_path / "bundle"))
    spoil(monkeypatch, when, where)
    with pytest.raises(BuildError, match=f"is wrong.*{size} "):
        build(path, max_batch=9, prefill_batch=3, prefill_tokens=200)
    assert contents(path) == before


@pytest.mark.parametrize("place", standin.PLACES)
def test_a_fault_in_the_scans_segments_is_found(tmp_path, monkeypatch, place):
    standin.install(monkeypatch, place)
    path, plan = shutil.copytree(golden_bundle("mimo", "bf16"), tmp_path / "bundle"), forward.plan.__wrapped__

    def without_summaries(*args, **options):
        made = plan(*args, **options)
        kept = tuple(launch for launch in made.launches if launch.kernel.name != "summarise")
        return dataclasses.replace(made, launches=kept)

    monkeypatch.setattr(forward, "plan", without_summaries)
    with pytest.raises(BuildError, match=r"is wrong.*1 × 128 "):
        build(path, max_batch=1, prefill_batch=1, prefill_tokens=128, timing_cache=tmp_path / "timings")


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), [(CASE, "f32"), ("mimo", "bf16"), ("siso", "f16")])
def test_a_sound_engine_passes_at_the_default_limits(tmp_path, monkeypatch, case, dtype):
    standin.install(monkeypatch, "gpu")
    path = shutil.copytree(golden_bundle(case, dtype), tmp_path / "bundle")
    assert build(path, timing_cache=tmp_path / "timings").status == "passed"


def test_an_interrupted_build_leaves_the_engine_and_its_record_together(cuda, tmp_path, monkeypatch):
    path = shutil.copytree(RELEASED, tmp_path / "models" / "bundle")
    names, handler = sorted(os.listdir(path)), signal.signal(signal.SIGINT, signal.default_int_handler)

    def move(source, target, real=os.replace):
        real(source, target)
        if os.path.basename(target) == "model.engine":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "rename", move)
    monkeypatch.setattr(os, "replace", move)
    with pytest.raises(KeyboardInterrupt):
        build(path, **SMALL)
    signal.signal(signal.SIGINT, handler)
    assert os.listdir(path.parent) == ["bundle"] and sorted(os.listdir(path)) == names
    Runtime.load(path, "tensorrt").close()


def test_sigterm_stops_the_builder_through_the_programs_own_handler(cuda, tmp_path):
    before, steps = contents(path := shutil.copytree(RELEASED, tmp_path / "bundle")), []
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(len(steps)))
    with pytest.raises(SystemExit, match="2"):  # so it did not run inside TensorRT's first callback
        build(path, progress=lambda *step: steps.append(step) or signal.raise_signal(signal.SIGTERM))
    signal.signal(signal.SIGTERM, handler)
    assert contents(path) == before


@pytest.mark.parametrize(
    ("stop", "error"),
    [(lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt), (dict().popitem, KeyError)],
)
def test_ctrl_c_or_a_failing_progress_bar_stops_the_builder_and_keeps_nothing(cuda, fresh, stop, error):
    before, steps, handler = contents(fresh), [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(error):
        build(fresh, progress=lambda phase, done, total: steps.append(done) or stop())
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert steps == [0, 1] and contents(fresh) == before


def test_a_failed_build_says_what_to_lower(cuda, tmp_path):
    path = shutil.copytree(golden_bundle("mimo", "bf16"), tmp_path / "bundle")
    with pytest.raises(BuildError, match=r"could not build.*--prefill-tokens"):
        build(path, workspace_mib=1)


def test_a_graph_for_other_kernels_is_refused_with_the_plugins_own_words(cuda, fresh, monkeypatch):
    monkeypatch.setattr(fields, "KERNEL_VERSION", 2)
    with pytest.raises(ValueError, match="kernel version 1, and this release has 2"):
        build(fresh)


def test_a_released_engine_record_and_plugin_field_still_load(cuda):
    assert (verdict := verify(RELEASED)[0]).backend == "tensorrt" and verdict.status == "passed"
    layer = fields.Layer.decode(RELEASED.with_name("plugin-field.bin").read_bytes())
    assert layer == fields.Layer(Bundle(RELEASED).manifest.layers[0].shape, "f32", 0, (0, 0))


def edit(path, key, value):
    record = json.loads((path / "engine.json").read_text())
    (record["origin"] if key in record["origin"] else record)[key] = value
    (path / "engine.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: edit(path, "gpu", "Orin"), "on Orin, and this is TensorRT 11.0.* on Twin"),
        (lambda path: edit(path, "version", "10.3.0"), "by TensorRT 10.3.0 .* this is TensorRT 11"),
        (lambda path: edit(path, "model", "0"), "another model"),
        (lambda path: edit(path, "library", "os"), "library must be"),
        (lambda path: edit(path, "format_version", 2), "format version 2"),
        (lambda path: edit(path, "limits", {"max_batch": 0}), "max_batch"),
        (lambda path: (path / "engine.json").write_text("["), "not valid JSON"),
        (lambda path: (path / "model.engine").write_bytes(b"cut"), "has changed"),
        (lambda path: (path / "model.engine").unlink(), "model.engine"),
    ],
)
def test_an_engine_from_elsewhere_says_to_rebuild(built, change, message):
    change(built)
    with pytest.raises(BackendUnavailableError, match=f"{message}.*rebuild it with `mamba3 build`"):
        Runtime.load(built, "tensorrt")
    with pytest.warns(UserWarning, match="passing over tensorrt"), Runtime.load(built) as runtime:
        assert runtime.backend != "tensorrt"


def test_exporting_again_removes_the_engine(built, quick_export):
    quick_export(built)
    assert not {"model.engine", "engine.json"} & {path.name for path in built.iterdir()}


def test_a_bundle_without_the_plugin_graph_says_to_export_again(cuda):
    with pytest.raises(BundleError, match=r"model\.plugin\.onnx.*export it again"):
        build(TEXT_BUNDLE)


@pytest.mark.parametrize("present", [[], ["tensorrt_lean"]])
def test_without_tensorrt_build_and_doctor_say_what_to_install(fresh, capsys, monkeypatch, present):
    monkeypatch.setattr(library, "installed", lambda: present)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    code, out, err = command(capsys, "build", fresh)
    assert (code, out, err.count("\n")) == (1, "", 1) and "pip install 'mamba3-runtime[tensorrt]'" in err
    report = command(capsys, "doctor")[1].partition("\nTensorRT\n")[2]
    assert "TensorRT is not installed: pip install" in report
    assert ("lean runtime" in report) == bool(present)


def test_an_old_tensorrt_is_refused(cuda, fresh, monkeypatch):
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "8.6.1")
    with pytest.raises(ImportError, match=r"8\.6\.1 is older than 10\.3"):
        build(fresh)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch": 0},
        {"prefill_batch": 2.0},
        {"prefill_tokens": 1},
        {"prefill_batch": 4096},
        {"workspace_mib": -1},
        {"device": "cpu"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        build(TEXT_BUNDLE, **options)


@pytest.mark.parametrize("rtx", [False, True])
def test_a_manifest_with_a_wrong_output_shape_is_refused_before_the_engine_runs(tmp_path, monkeypatch, rtx):
    """As the first release wrote for a strided module. Buffers sized by it would be misread or overrun."""
    standin.install(monkeypatch, "twin", library.RTX if rtx else library.FULL)
    manifest = Bundle(path := shutil.copytree(zoo.bundle("policy"), tmp_path / "bundle")).manifest
    first, *others = manifest.outputs
    outputs = (dataclasses.replace(first, shape=(first.shape[0] + 1,)), *others)
    write_manifest(path, dataclasses.replace(manifest, outputs=outputs))
    with pytest.raises(BundleError, match=f"{first.name}.*export the module again"):
        build(path, **SMALL, rtx=rtx, timing_cache=tmp_path / "timings")


def test_profiles_start_at_a_modules_shortest_call():
    manifest = dataclasses.replace(Bundle(TEXT_BUNDLE).manifest, min_frames=600)
    assert min(size.time for sizes in Limits().profiles(manifest).values() for size in sizes) == 600
    with pytest.raises(ValueError, match="prefill_tokens must be at least 600"):
        Limits(prefill_tokens=599).profiles(manifest)


def test_a_wide_vocabulary_bounds_the_logits_of_a_prefill():
    manifest = Bundle(TEXT_BUNDLE).manifest
    wide = dataclasses.replace(manifest, outputs=(dataclasses.replace(manifest.outputs[0], shape=(128256,)),))
    sizes = Limits().profiles(wide)
    assert (sizes[DECODE][-1], sizes[PREFILL][-1]) == ((64, 1, 1), (4, 2048, 130))


@pytest.mark.parametrize(("case", "dtype"), [(CASE, "f32"), ("mimo", "bf16"), ("siso", "f16")])
def test_the_plugin_graph_shares_the_weights_and_keeps_norms_and_the_residual_wide(case, dtype):
    path = golden_bundle(case, dtype)
    onnx.checker.check_model(path / "model.plugin.onnx", full_check=True)
    model, plain = (
        onnx.load(path / name, load_external_data=False) for name in ("model.plugin.onnx", "model.onnx")
    )
    places = [
        {t.name: list(t.external_data) for t in m.graph.initializer if t.external_data}
        for m in (model, plain)
    ]
    assert places[0] == places[1]
    assert [x.name for x in model.graph.input] == ["input_ids", "lengths", "positions", "slots", "pools"]
    graph = onnx.shape_inference.infer_shapes(model).graph
    assert [node.op_type for node in graph.node if node.domain] == ["Mamba3Scan"] * len(
        Bundle(path).manifest.layers
    )
    halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type in (10, 16)}
    narrow = {node.op_type for node in graph.node if halves & set(node.output)}
    assert narrow == (set() if dtype == "f32" else {"Cast", "Gather", "Gemm", "Reshape", "Mamba3Scan"})

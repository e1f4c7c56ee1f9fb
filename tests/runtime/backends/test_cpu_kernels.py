"""When the `onnxruntime` back end uses our CPU kernels, and what it does when it can't."""

import mmap
import warnings

import numpy as np
import pytest
import torch

from mamba3_export import export
from mamba3_model import Mamba3
from mamba3_plugins.native.cpu import library
from mamba3_runtime import Runtime
from mamba3_runtime.backends import ort_cpu
from mamba3_runtime.backends.ort_cpu import HostPool, KernelBackend
from mamba3_runtime.bundle.folder import view_tensors
from mamba3_runtime.bundle.manifest import read_manifest
from tests.runtime.targets import FORMAT_V1, ORT, reference, tokens
from tests.support import error


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """A new process with an empty cache, whose compiler hands over a library that is built already."""
    (tmp_path / "built").write_bytes(library.cached_build(library.supported_instructions()[0]))
    (tmp_path / "compiler").write_text(f'echo >>"{tmp_path}/runs"; cp "{tmp_path}/built" "${{@: -1}}"')
    (tmp_path / "runs").touch()
    monkeypatch.setenv("CXX", f'bash "{tmp_path}/compiler"')
    monkeypatch.setenv("MAMBA3_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(library.SWITCH, raising=False)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    return lambda: len((tmp_path / "runs").read_text())


def runs_on_our_kernels():
    """Either way, the results are right."""
    with Runtime.load(ORT.bundle(), "onnxruntime", device="cpu") as runtime:
        assert error(runtime.open().feed(tokens(9)), reference(tokens(9))) < 1e-4
        return isinstance(runtime._backend, KernelBackend)


def test_the_library_and_its_check_are_cached_and_then_need_no_compiler(compilations, monkeypatch):
    assert runs_on_our_kernels() and compilations() == 1
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(KernelBackend, "_check", lambda *_: pytest.fail("checked again"))
    assert runs_on_our_kernels()


def test_a_damaged_or_unwritable_cache_only_costs_time(compilations, monkeypatch, tmp_path):
    assert runs_on_our_kernels()
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert runs_on_our_kernels() and compilations() == 2
    monkeypatch.setenv("MAMBA3_CACHE", str(tmp_path / "built" / "below-a-file"))
    assert runs_on_our_kernels()


def test_without_a_compiler_the_standard_graphs_run_and_doctor_says_the_cost(
    compilations, monkeypatch, mamba3
):
    ORT.bundle()
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        patch.delenv("CXX")
        patch.setenv("PATH", "")
        assert not runs_on_our_kernels()
        out = mamba3("doctor")[1]
    assert "no: no C++ compiler was found: install g++" in out and "times as long" in out
    assert f"yes, with {library.supported_instructions()[0]} instructions" in mamba3("doctor")[1]


@pytest.mark.parametrize(
    ("script", "cause"),
    [("echo it broke >&2; exit 1", "could not compile .* it broke"), ('echo text >"${@: -1}"', library.NAME)],
)
def test_a_failed_build_is_reported_and_not_cached(compilations, tmp_path, script, cause):
    sound = (tmp_path / "compiler").read_text()
    (tmp_path / "compiler").write_text(script)
    with pytest.warns(UserWarning, match=f"runs on standard operators.*{cause}"):
        assert not runs_on_our_kernels()
    (tmp_path / "compiler").write_text(sound)
    assert runs_on_our_kernels()


def test_kernels_that_disagree_with_the_reference_are_never_used(compilations, monkeypatch):
    right = ort_cpu.for_cpu
    assert runs_on_our_kernels()  # a verdict on another graph does not count
    monkeypatch.setattr(
        ort_cpu, "for_cpu", lambda data: right(data.replace(b'"heavy_tail"', b'  "softplus"'))
    )
    for _ in range(2):
        with pytest.warns(UserWarning, match="logits differs from the reference's"):
            assert not runs_on_our_kernels()


def test_a_modules_kernels_are_held_to_the_standard_graph(compilations, monkeypatch, tmp_path):
    torch.manual_seed(0)
    layer = Mamba3(16, d_state=16, headdim=8, a_activation="heavy_tail")
    bundle, right = export(layer.eval(), tmp_path / "layer", (torch.randn(1, 8, 16),)), ort_cpu.for_cpu
    monkeypatch.setattr(
        ort_cpu, "for_cpu", lambda data: right(data.replace(b'"heavy_tail"', b'  "softplus"'))
    )
    with pytest.warns(UserWarning, match="differs from the standard graph's"):
        runtime = Runtime.load(bundle, "onnxruntime", device="cpu")
    with runtime:
        assert not isinstance(runtime._backend, KernelBackend)


def test_a_language_models_check_covers_a_step_and_opens_no_second_session(compilations, monkeypatch):
    """That session would hold another copy of the weights."""
    ORT.bundle()
    opened, lengths, open_session, advance = [], [], ort_cpu.open_session, KernelBackend._advance
    monkeypatch.setattr(ort_cpu, "open_session", lambda *a, **k: opened.append(1) or open_session(*a, **k))
    monkeypatch.setattr(
        KernelBackend, "_advance", lambda *a: lengths.append(a[1]["input_ids"].shape[1]) or advance(*a)
    )
    assert runs_on_our_kernels() and len(opened) == 1
    assert lengths[0] > lengths[1] == 1


def test_the_weights_are_read_where_they_are_mapped():
    with ORT.load() as runtime:
        weights = runtime._backend._weights
        assert isinstance(weights, mmap.mmap)  # a private mapping, so the bundle does not change
        before = runtime.open().feed([1, 2])
        for name, tensor in view_tensors(weights).items():
            if tensor.ndim == 2:
                tensor *= 2
                after = runtime.open().feed([1, 2])
                assert error(after, before) > 1e-3, name
                before = after


def test_single_steps_follow_the_state_when_the_pool_grows():
    with ORT.load() as runtime:
        streams, got = [runtime.open()], []
        for token in tokens(6):
            got.append(streams[-1].feed([token]))
            streams.append(streams[-1].fork())
    assert error(np.concatenate(got), reference(tokens(6))) < 1e-4


def test_a_pool_takes_memory_only_for_the_slots_in_use():
    layouts = [layer.layout() for layer in read_manifest(ORT.bundle()).layers]
    pool = HostPool(layouts, 1 << 16)
    pool.write(0, state := [np.full(shape, 7, np.float32) for shape in pool.shapes])
    for slot in range(1, 6):
        pool.copy(slot - 1, slot)
    assert {len(array) for array in pool.arrays} == {8} == set(pool.table[:, 1])
    assert pool.table[:, 2:].ravel().tolist() == [array.ctypes.data for array in pool.arrays]
    assert all(map(np.array_equal, pool.read(5), state))


@pytest.mark.parametrize("name", ["built-bundle", "bf16-bundle"])
def test_the_releases_bundles_run_on_our_kernels(name):
    from mamba3_export.checks.verification import judge
    from mamba3_runtime.bundle.folder import Bundle

    with Runtime.load(FORMAT_V1 / name, "onnxruntime", device="cpu") as runtime:
        assert isinstance(runtime._backend, KernelBackend)
        verdict = judge(Bundle(FORMAT_V1 / name), runtime)
    assert max(verdict.whole, verdict.streamed) < 1e-5

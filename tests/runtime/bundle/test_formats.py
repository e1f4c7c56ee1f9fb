"""Bundles and snapshots: old ones keep opening, and damaged ones are named."""

import dataclasses
import functools
import json
import operator
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mamba3_runtime import BundleError, Runtime, SnapshotError
from mamba3_runtime.bundle import snapshot
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import MANIFEST, read_manifest, write_manifest
from tests.runtime.targets import FORMAT_V1, TEXT_BUNDLE
from tests.support import GOLDEN, LOGITS_BOUND, error

SNAPSHOT = (FORMAT_V1 / "snapshot.bin").read_bytes()
RECORD = (TEXT_BUNDLE / MANIFEST).read_text()


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(TEXT_BUNDLE, tmp_path / "bundle")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_format_version_1_still_runs(backend):
    with Runtime.load(TEXT_BUNDLE, backend, device="cpu") as runtime:
        stream = runtime.restore(SNAPSHOT)
        assert stream.length == 5
        logits = stream.feed(runtime.tokenizer.encode("-3"))
    assert error(logits, np.load(FORMAT_V1 / "logits.npy")) < LOGITS_BOUND["f32"]


def test_a_manifest_survives_writing_and_saving_on_windows(bundle):
    manifest = read_manifest(bundle)
    assert write_manifest(bundle, manifest) == read_manifest(bundle) == manifest
    (bundle / MANIFEST).write_text(RECORD, encoding="utf-16", newline="\r\n")
    assert read_manifest(bundle) == manifest


@pytest.mark.parametrize("name", [MANIFEST, "weights.safetensors", "model.onnx", "step.onnx"])
@pytest.mark.parametrize("damage", ["delete", "cut", "flip"])
def test_a_damaged_file_is_named(bundle, name, damage):
    data = (bundle / name).read_bytes()
    (bundle / name).unlink()
    if damage != "delete":
        (bundle / name).write_bytes(
            data[:-9] + (bytes([data[-9] ^ 1]) + data[-8:] if damage == "flip" else b"")
        )
    with pytest.raises(BundleError, match=name):
        Runtime.load(bundle, "onnxruntime", device="cpu")


def edited(path, value):
    record = json.loads(RECORD)
    parent = functools.reduce(operator.getitem, path[:-1], record)
    if value is ...:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return json.dumps(record)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 4, "version 4.*upgrade"),
        (["format_version"], "1", "format_version"),
        (["layers"], ..., "missing required field `layers`"),
        (["layers", 0, "shape", "heads"], "2", r"layers\[0\].shape.heads: Expected `int`"),
        (["layers", 0, "shape", "a_activation"], "relu", r"layers\[0\].shape: a_activation"),
        (["config", "a_activation"], "softplus", "checksum"),
        (["vocab_size"], 999, "vocab_size 999"),
        (["files", "model.onnx", "size"], "big", r"files\['model.onnx'\].size"),
        (["files", "../outside"], {"size": 0, "sha256": ""}, "inside the bundle"),
        (["files", "/outside"], {"size": 0, "sha256": ""}, "inside the bundle"),
    ],
)
def test_a_wrong_key_is_named(bundle, path, value, message):
    (bundle / MANIFEST).write_text(edited(path, value))
    with pytest.raises(BundleError, match=f"manifest.json.*{message}"):
        Bundle(bundle)


def paths(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [[key, *rest] for key, item in items for rest in [[], *paths(item)]]


def test_no_edit_of_a_manifest_goes_unnoticed(bundle):
    values = st.sampled_from([..., None, True, -1, 7.5, "x", [], [None], {"x": 1}])

    @given(st.sampled_from(paths(json.loads(RECORD))), values)
    def check(path, value):
        (bundle / MANIFEST).write_text(text := edited(path, value))
        if text != json.dumps(json.loads(RECORD)):
            with pytest.raises(BundleError, match=MANIFEST):
                Bundle(bundle)

    check()


def test_what_is_not_a_bundle_is_told_apart(tmp_path):
    with pytest.raises(BundleError, match="checkpoint, not a bundle"):
        Bundle(GOLDEN / "siso")
    with pytest.raises(BundleError, match="absent is not a folder"):
        Bundle(tmp_path / "absent")


@given(st.integers(0, 80) | st.integers(0, len(SNAPSHOT) - 1), st.integers(1, 255))
def test_no_cut_or_changed_byte_of_a_snapshot_goes_unnoticed(at, change):
    manifest = read_manifest(TEXT_BUNDLE)
    with pytest.raises(SnapshotError, match="cut short"):
        snapshot.decode(manifest, SNAPSHOT[:at])
    with pytest.raises(SnapshotError):
        snapshot.decode(manifest, SNAPSHOT[:at] + bytes([SNAPSHOT[at] ^ change]) + SNAPSHOT[at + 1 :])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SNAPSHOT[:8] + b"\x03" + SNAPSHOT[9:], "version 3.*upgrade"),
        (SNAPSHOT + b"\n", "after its end"),
        (b"\x80\x04a pickle", "not a snapshot"),
        ("snapshot.bin", "not str"),
    ],
    ids=["newer", "longer", "pickle", "path"],
)
def test_other_bytes_are_refused_by_cause(data, message):
    with pytest.raises(SnapshotError, match=message):
        snapshot.decode(read_manifest(TEXT_BUNDLE), data)


def test_an_output_of_another_shape_than_the_manifests_is_never_broadcast(bundle):
    """As in a released bundle of a strided module, which recorded the shape that its example gave."""
    manifest = read_manifest(bundle)
    outputs = (dataclasses.replace(manifest.outputs[0], shape=(37, 256), per="call"),)
    manifest = dataclasses.replace(manifest, kind="module", outputs=outputs, whole_calls=True, min_frames=2)
    write_manifest(bundle, manifest)
    runtime = Runtime.load(bundle, "onnxruntime", device="cpu")
    real, stream = runtime._backend._execute, runtime.open()
    runtime._backend._execute = lambda session, feeds, state: real(
        session, feeds | {"positions": np.zeros((1, 1), np.int64)}, state
    )
    with pytest.raises(ValueError, match="at least 2 frames"):
        stream.feed([1])
    with pytest.raises(BundleError, match=r"shape \(1, 1, 256\).*export the module again"):
        stream.feed([1, 2])

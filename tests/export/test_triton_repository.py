"""No Triton runs here. The config goes through its schema, and then drives the graph as Triton would."""

import dataclasses
import shutil

import numpy as np
import onnxruntime
import pytest

from mamba3_cli import main
from mamba3_export import export_triton
from mamba3_runtime.bundle.manifest import TensorSpec, read_manifest, write_manifest
from tests.runtime.serving import TEXT_BUNDLE, assert_continues

pytest.importorskip("grpc")
schema = pytest.importorskip("tritonclient.grpc").model_config_pb2

ONNX_TYPES = {
    schema.TYPE_FP32: "tensor(float)",
    schema.TYPE_INT32: "tensor(int32)",
    schema.TYPE_INT64: "tensor(int64)",
}


def parse(model):
    from google.protobuf import text_format

    return text_format.Parse((model / "config.pbtxt").read_text(), schema.ModelConfig())


def test_the_config_matches_the_graph_and_carries_state_from_zero(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["triton", str(TEXT_BUNDLE), "-o", str(tmp_path), "--name", "tiny"])
    assert capsys.readouterr().out == f"{tmp_path / 'tiny'}\n"
    config = parse(tmp_path / "tiny")
    batching = config.sequence_batching
    assert (config.name, config.backend, config.max_batch_size) == ("tiny", "onnxruntime", 64)
    assert (batching.max_sequence_idle_microseconds, batching.oldest.max_candidate_sequences) == (
        3600 * 10**6,
        64,
    )

    def signature(name, tensor):
        dims = (
            tensor.reshape.shape if hasattr(tensor, "reshape") and tensor.HasField("reshape") else tensor.dims
        )
        return name, ONNX_TYPES[tensor.data_type], [-1, *dims]

    session = onnxruntime.InferenceSession(str(tmp_path / "tiny/1/model.onnx/model.onnx"))
    for values, tensors, side in [
        (session.get_inputs(), config.input, "input_name"),
        (session.get_outputs(), config.output, "output_name"),
    ]:
        declared = [signature(t.name, t) for t in tensors] + [
            signature(getattr(s, side), s) for s in batching.state
        ]
        assert declared == [(v.name, v.type, [d if type(d) is int else -1 for d in v.shape]) for v in values]

    state, history = {}, []
    for part in batching.state:
        (initial,) = part.initial_state
        assert initial.zero_data and initial.name and initial.data_type == part.data_type
        state[part.input_name] = np.zeros((1, *initial.dims), np.float32)
    for ids in (list(b"Mamba"), [45], [51, 33]):
        feeds = {"input_ids": [ids], "lengths": np.int32([len(ids)]), "positions": [list(range(len(ids)))]}
        logits, *after = session.run(
            ["logits", *(part.output_name for part in batching.state)], feeds | state
        )
        state, history = dict(zip(state, after, strict=True)), history + ids
        assert_continues(logits[0], history)


def test_it_replaces_only_its_own_work(tmp_path):
    export_triton(TEXT_BUNDLE, tmp_path)
    config = parse(export_triton(TEXT_BUNDLE, tmp_path, device="cuda", idle_seconds=5))
    assert config.sequence_batching.max_sequence_idle_microseconds == 5 * 10**6
    assert "24.06" in (tmp_path / "bundle" / "config.pbtxt").read_text()
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_GPU
    assert config.optimization.execution_accelerators.gpu_execution_accelerator[0].parameters == {
        "use_tf32": "0"
    }
    (tmp_path / "bundle" / "config.pbtxt").write_text('name: "theirs"')
    with pytest.raises(FileExistsError, match="something else"):
        export_triton(TEXT_BUNDLE, tmp_path)
    assert parse(tmp_path / "bundle").name == "theirs"


@pytest.mark.parametrize(
    "option",
    [
        {"name": "../a"},
        {"device": "gpu"},
        {"max_sequences": 0},
        {"idle_seconds": 0},
        {"backend": "ort"},
        {"device": "cpu", "backend": "tensorrt"},
        {"max_sequences": 1 << 17, "backend": "python"},
    ],
)
def test_bad_options_write_nothing(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        export_triton(TEXT_BUNDLE, tmp_path / "models", **option)
    assert not any(tmp_path.iterdir())


def test_several_state_rows_a_stream_are_not_batched(tmp_path):
    bundle, manifest = shutil.copytree(TEXT_BUNDLE, tmp_path / "bands"), read_manifest(TEXT_BUNDLE)
    fields = {
        "inputs": (TensorSpec("x", "float16", (3,)),),
        "outputs": (TensorSpec("y", "bool", per="call"),),
    }
    layers = (dataclasses.replace(manifest.layers[0], rows=3),)
    write_manifest(bundle, dataclasses.replace(manifest, kind="module", layers=layers, **fields))
    config = parse(export_triton(bundle, tmp_path / "models"))
    assert config.max_batch_size == 0
    assert {t.name: t.dims for t in (*config.input, *config.output)} == {
        "x": [1, -1, 3],
        "lengths": [1],
        "y": [-1],  # Triton holds outputs, unlike inputs, to exactly the graph's shape
    }
    assert config.sequence_batching.state[0].dims == [3, 2, 2]

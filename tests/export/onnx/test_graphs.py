"""The graphs of a bundle, driven through ONNX Runtime as a user would."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from mamba3_model import LayerState
from mamba3_runtime.bundle.folder import Bundle
from tests.bundles import golden_bundle
from tests.model.helpers import golden
from tests.support import CASES, LOGITS_BOUND, STATE_BOUND, error, expected

BUNDLES = [*((case, "f32") for case in CASES), ("mimo", "bf16"), ("siso", "f16")]


def run(session, ids, state, lengths=None):
    batch, time = ids.shape
    feeds = {
        "input_ids": ids,
        "lengths": np.int32(lengths or [time] * batch),
        "positions": np.tile(np.arange(time), (batch, 1)),
    }
    logits, *after = session.run(["logits", *(f"next_{name}" for name in state)], feeds | state)
    return logits, dict(zip(state, after, strict=True))


@pytest.mark.parametrize("graph", ["model.onnx", "step.onnx"])
@pytest.mark.parametrize(("case", "dtype"), BUNDLES)
def test_golden(case, dtype, graph):
    path, (want, _) = golden_bundle(case, dtype), expected(case)
    session, ids = onnxruntime.InferenceSession(path / graph), want["input_ids"]
    state = {name: np.zeros_like(want[name]) for name in Bundle(path).manifest.state}
    pieces = []
    for piece in np.split(ids, ids.shape[1] if graph == "step.onnx" else 1, 1):
        logits, state = run(session, piece, state)
        pieces.append(logits)
    assert error(np.concatenate(pieces, 1), want["logits"]) < LOGITS_BOUND[dtype]
    for name, got in state.items():
        assert error(got, want[name], circle=name.endswith("angle")) < STATE_BOUND[dtype], name


@pytest.mark.parametrize("case", CASES)
def test_batch_3_length_37_from_a_random_state_with_garbage_padding(case):
    model, path, lengths = golden(case)[0], golden_bundle(case), [37, 17, 0]
    torch.manual_seed(0)
    start = [LayerState(*(torch.randn(3, *s) for s in model.config.layer_shape.state.values())) for _ in "ab"]
    ids = torch.randint(250, (3, 37))
    ids[1, 17:], ids[2] = -(10**9), 10**9
    with torch.no_grad():
        want = model(ids, start, lengths=torch.tensor(lengths))
    state = dict(zip(Bundle(path).manifest.state, (x.numpy() for layer in start for x in layer), strict=True))
    logits, after = run(onnxruntime.InferenceSession(path / "model.onnx"), ids.numpy(), state, lengths)
    for row in (0, 1):
        assert error(logits[row, : lengths[row]], want.logits[row, : lengths[row]]) < 1e-4
    for (name, got), part in zip(after.items(), (x for layer in want.state for x in layer), strict=True):
        assert error(got, part, circle=name.endswith("angle")) < 1e-4, name
        assert np.array_equal(got[2], state[name][2])


@pytest.mark.parametrize("graph", ["model.onnx", "step.onnx"])
@pytest.mark.parametrize(("case", "dtype"), BUNDLES)
def test_graphs_are_standard_and_point_at_the_unchanged_weights(case, dtype, graph):
    path = golden_bundle(case, dtype)
    onnx.checker.check_model(path / graph, full_check=True)
    proto = onnx.load(path / graph, load_external_data=False)
    assert [opset.domain for opset in proto.opset_import] == [""] and not proto.functions
    assert b"mamba3_model" not in (path / graph).read_bytes()  # no stack traces

    stored, data = load_file(path / "weights.safetensors"), (path / "weights.safetensors").read_bytes()
    originals = dict(golden(case)[0].named_parameters())
    external = {t.name: {e.key: e.value for e in t.external_data} for t in proto.graph.initializer}
    assert {name for name, place in external.items() if place} == stored.keys() == originals.keys()
    for name, tensor in stored.items():
        start, size = int(external[name]["offset"]), int(external[name]["length"])
        assert data[start : start + size] == tensor.view(torch.uint8).numpy().tobytes()
        assert torch.equal(tensor, originals[name].to(tensor.dtype))
    assert stored["backbone.embedding.weight"].itemsize == (4 if dtype == "f32" else 2)


def test_f16_reaches_matrix_products_alone():
    proto = onnx.load(golden_bundle("siso", "f16") / "step.onnx", load_external_data=False)
    graph = onnx.shape_inference.infer_shapes(proto).graph
    halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert {node.op_type for node in graph.node if halves & set(node.output)} == {"Cast", "Gather", "Gemm"}

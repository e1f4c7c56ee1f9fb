"""Tensors of every type and shape that a manifest can name, against tritonclient's own codec."""

import contextlib
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

pytest.importorskip("fastapi")
triton = pytest.importorskip("tritonclient.http")

from mamba3_plugins.tensors import TENSOR_DTYPES, Rate, TensorSpec  # noqa: E402
from mamba3_runtime import Scheduler  # noqa: E402
from mamba3_runtime.bundle.manifest import read_manifest  # noqa: E402
from mamba3_runtime.bundle.snapshot import Parked  # noqa: E402
from mamba3_runtime.server import Limits, create_app, wire  # noqa: E402
from tests.runtime.serving import NAME, TEXT_BUNDLE, in_thread  # noqa: E402


def as_input(spec, array, binary=True):
    tensor = triton.InferInput(spec.name, [1, *array.shape], wire.datatype(spec))
    return tensor.set_data_from_numpy(array[None], binary_data=binary)


@st.composite
def messages(draw):
    time, tensors = draw(st.integers(1, 3)), {}
    for name in "abc"[: draw(st.integers(1, 3))]:
        dtype, shape = draw(st.sampled_from(TENSOR_DTYPES)), draw(st.sampled_from([(), (2,), (1, 3)]))
        spec = TensorSpec(name, dtype, shape, draw(st.sampled_from(["token", "call"])))
        finite = {"allow_nan": False, "allow_infinity": False} if "float" in dtype else None
        tensors[spec] = draw(arrays(dtype, (time,) * (spec.per == "token") + shape, elements=finite))
    body, length = triton.InferenceServerClient.generate_request_body(
        [as_input(spec, array, draw(st.booleans())) for spec, array in tensors.items()],
        [triton.InferRequestedOutput(spec.name, draw(st.booleans())) for spec in tensors],
    )
    return tensors, body, length and str(length)


@given(messages())
def test_tensors_go_there_and_back_unchanged(message):
    tensors, body, length = message
    request, decoded = wire.decode(body, length, list(tensors))
    response = wire.encode({}, wire.wanted_outputs(request, list(tensors)), decoded)
    result = triton.InferenceServerClient.parse_response_body(
        bytes(response.body), header_length=response.headers.get(wire.JSON_LENGTH)
    )
    for spec, array in tensors.items():
        np.testing.assert_array_equal(result.as_numpy(spec.name), array[None], strict=True)


@given(messages(), st.data())
def test_a_damaged_message_is_never_worse_than_a_value_error(message, data):
    tensors, body, length = message
    for cut in (body[:-1], body + b"\0"):
        with pytest.raises(ValueError):
            wire.decode(cut, length, list(tensors))
    at = data.draw(st.integers(0, len(body) - 1))
    changed = body[:at] + data.draw(st.sampled_from([b"", b"9", b"-", b"[", b'"', b"\xff"])) + body[at + 1 :]
    with contextlib.suppress(ValueError):
        wire.decode(changed, data.draw(st.sampled_from([length, None, "-1", "x", "9" * 5000])), list(tensors))


class Accumulator:
    """Stands in for the runtime of a module: running sums of `x` times `gain`, and the call's last."""

    device, max_streams = "cpu", 2
    INPUTS = (TensorSpec("x", "float32", (2,)), TensorSpec("gain", "int8", per="call"))
    OUTPUTS = (TensorSpec("sums", "float32", (2,)), TensorSpec("last", "float64", (2,), "call"))

    class Stream:
        total = 0

        def close(self):
            pass

        def copy_to_host(self):
            return Parked([self.total], 0)

    adapters, weights_version, free_slots = (), 0, 2

    def find_adapter(self, adapter):
        return None

    def prepare_swap(self, *_):
        return True

    def open(self, adapter=None):
        return self.Stream()

    def __init__(self):
        fields = {"kind": "module", "inputs": self.INPUTS, "outputs": self.OUTPUTS}
        self.manifest = dataclasses.replace(read_manifest(TEXT_BUNDLE), **fields)

    def feed(self, inputs):
        results = {}
        for stream, named in inputs.items():
            sums = stream.total + (named["x"] * named["gain"]).cumsum(0)
            stream.total, results[stream] = sums[-1], {"sums": sums, "last": sums[-1].astype(np.float64)}
        return results


def test_last_only_does_not_hide_the_size_of_a_resampled_output(monkeypatch):
    upsampled = TensorSpec("sums", "float32", (2,), "call", rate=Rate(1, 0, 4, 0))
    monkeypatch.setattr(Accumulator, "OUTPUTS", (upsampled,))
    x, gain = Accumulator.INPUTS
    with (
        Scheduler(Accumulator()) as scheduler,
        in_thread(create_app(scheduler, NAME, limits=Limits(response_bytes=100))) as server,
        triton.InferenceServerClient(server.address) as client,
        pytest.raises(triton.InferenceServerException, match="would take 640 bytes"),
    ):
        inputs = [as_input(gain, np.array(2, np.int8)), as_input(x, np.ones((20, 2), np.float32))]
        client.infer(NAME, inputs, parameters={"last_only": True})


def test_the_routes_and_the_scheduler_follow_the_manifest():
    x, gain = Accumulator.INPUTS
    with (
        Scheduler(Accumulator(), block_tokens=1) as scheduler,
        in_thread(create_app(scheduler, NAME)) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        assert [tensor["shape"] for tensor in client.get_model_metadata(NAME)["inputs"]] == [[1, -1, 2], [1]]
        inputs = [as_input(gain, np.array(2, np.int8)), as_input(x, np.ones((20, 2), np.float32))]
        client.infer(NAME, inputs, sequence_id=1, sequence_start=True)
        result = client.infer(NAME, inputs, sequence_id=1)
        assert result.as_numpy("sums")[0, :, 0].tolist() == list(range(42, 82, 2))
        assert result.as_numpy("last").tolist() == [[80, 80]]
        assert server.send("/v1/models")[0] == 404
        for bad, message in [
            ({"x": [[1, 2]]}, "exactly the keys"),
            ({"x": [1, 2], "gain": 1}, r"shape \['time', 2\]"),
            ({"x": [[1, 2]], "gain": 1.5}, "must hold int8"),
            ({"x": [[1, 2]], "gain": 300}, "range of int8"),
            ({"x": [[1, 1e300]], "gain": 1}, "range of float32"),
        ]:
            with pytest.raises(ValueError, match=message):
                scheduler.feed(bad)

"""A real Triton server, on loopback, runs the repository that we write for its Python back end.

The server is nvidia-pytriton's, which `.ci/run` unpacks into the environment's folder `triton`.
"""

import functools
import os
import queue
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from mamba3_export import export_triton
from tests.modules import causal, zoo
from tests.runtime.serving import TEXT_BUNDLE, assert_continues, until
from tests.support import error

TRITON = Path(sys.prefix, "triton/pytriton/tritonserver")
pytestmark = pytest.mark.skipif(not TRITON.is_dir(), reason="needs the Triton server that .ci/run installs")
pytest.importorskip("tritonclient.grpc")
from tritonclient import grpc, http, utils  # noqa: E402

SLOTS = 4


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def connect(tmp_path_factory):
    """Gives a new client of either protocol."""
    root, ports = tmp_path_factory.mktemp("triton"), {http: free_port(), grpc: free_port()}
    write = functools.partial(export_triton, repository=root / "models", backend="python")
    write(TEXT_BUNDLE, name="text", max_sequences=SLOTS)
    write(TEXT_BUNDLE, name="brief", max_sequences=1, idle_seconds=0.05)
    write(zoo.bundle("policy"), name="policy", max_sequences=2)
    write(causal.bundle("denoiser"), name="denoiser", max_sequences=2)
    stub = TRITON / f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub"
    backend = shutil.copytree(TRITON / "backends", root / "backends", copy_function=os.symlink) / "python"
    (backend / stub.name).symlink_to(stub)
    command = [TRITON / "bin/tritonserver", f"--model-repository={root}/models", "--allow-metrics=false"]
    command += [f"--backend-directory={backend.parent}", "--exit-timeout-secs=0"]
    for name, protocol in (("http", http), ("grpc", grpc)):
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={ports[protocol]}"]
    # Triton takes the environment of the first Python on PATH, and ignores PYTHONPATH.
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath])}
    for model in root.glob("models/*/1/model.py"):
        model.write_text(
            f"import sys\nsys.path[:0] = {[*map(os.path.abspath, sys.path)]}\n{model.read_text()}"
        )

    def client(protocol):
        return protocol.InferenceServerClient(f"127.0.0.1:{ports[protocol]}")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports[http])) == 0

    with (root / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        until(lambda: server.poll() is not None or "Started HTTPService" in (root / "log").read_text(), 180)
        assert server.poll() is None, (root / "log").read_text()
        until(is_listening)  # the log says so a little early
        yield client
    finally:
        server.terminate()
        server.wait()


def tensors(protocol, arrays):
    arrays = arrays if isinstance(arrays, dict) else {"input_ids": np.int64(arrays)}
    return [
        protocol.InferInput(name, [1, *x.shape], utils.np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x[None]
        )
        for name, x in arrays.items()
    ]


def infer(client, model, sequence, arrays, start=False, end=False, **parameters):
    given = tensors(http if isinstance(client, http.InferenceServerClient) else grpc, arrays)
    return client.infer(
        model, given, sequence_id=sequence, sequence_start=start, sequence_end=end, parameters=parameters
    )


def test_interleaved_sequences_equal_their_solo_runs(connect):
    """More clients than slots, over both protocols, with pieces of different lengths in one batch."""

    def talk(number):
        random, history = np.random.default_rng(number), []
        with connect((http, grpc)[number % 2]) as client:
            for turn in range(12):
                ids = random.integers(256, size=random.choice([1, 1, 2, 9, 70])).tolist()
                history, last_only = history + ids, bool(random.integers(2))
                sequence = f"talk {number}" if number < 2 else number
                result = infer(client, "text", sequence, ids, turn == 0, turn == 11, last_only=last_only)
                (logits,) = result.as_numpy("logits")
                assert len(logits) == (1 if last_only else len(ids))
                yield logits, history

    with ThreadPoolExecutor(SLOTS + 2) as threads:
        for logits, history in chain(*threads.map(list, map(talk, range(SLOTS + 2)))):
            assert_continues(logits, history)
    with connect(http) as client:
        (statistics,) = client.get_inference_statistics("text")["model_stats"]
    assert max(batch["batch_size"] for batch in statistics["batch_stats"]) > 1


def test_an_id_that_is_reused_before_its_sequence_has_run_starts_afresh(connect):
    replies, wanted = queue.Queue(), {}
    with connect(grpc) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for text in (b"first one", b"second", b"and a third"):
            for end in range(1, len(text) + 1):
                wanted[name := text[:end].decode()] = text[:end]
                flags = {"sequence_start": end == 1, "sequence_end": end == len(text)}
                given = tensors(grpc, [text[end - 1]])
                client.async_stream_infer("text", given, request_id=name, sequence_id=50, **flags)
        for _ in wanted:
            result = replies.get(timeout=60)
            assert_continues(result.as_numpy("logits")[0], wanted[result.get_response().id])


def test_a_refused_request_changes_nothing_and_harms_no_other(connect):
    with connect(http) as client:
        infer(client, "text", 60, [5, 6], start=True)
        with pytest.raises(utils.InferenceServerException, match="last_only must be true or false"):
            infer(client, "text", 60, [7], last_only="no")
        replies = queue.Queue()
        with connect(grpc) as other:  # a long request first, so that the next two wait and share a batch
            other.start_stream(lambda result, error: replies.put(error or result))
            whole = {"sequence_start": True, "sequence_end": True}
            other.async_stream_infer("text", tensors(grpc, [1] * 2000), "", None, "long", 61, **whole)
            other.async_stream_infer("text", tensors(grpc, [7, 999]), "", None, "bad", 60)
            other.async_stream_infer("text", tensors(grpc, [3, 4]), "", None, "good", 62, **whole)
            results = [replies.get(timeout=60) for _ in range(3)]
        (refusal,) = [x for x in results if isinstance(x, Exception)]
        assert "token id 999 at position 1 is outside the vocabulary" in str(refusal)
        (good,) = [x for x in results if x is not refusal and x.get_response().id == "good"]
        assert_continues(good.as_numpy("logits")[0], [3, 4])
        assert_continues(infer(client, "text", 60, [8]).as_numpy("logits")[0], [5, 6, 8])
        assert infer(client, "text", 60, [], end=True).as_numpy("logits").shape[:2] == (1, 0)


def test_an_expired_sequence_is_refused_and_its_slot_starts_afresh(connect):
    with connect(http) as client:
        infer(client, "brief", 1, [5, 6], start=True)
        # It waits in Triton's backlog for the only slot, which is free once the first has expired.
        assert_continues(infer(client, "brief", 2, [9], True, True).as_numpy("logits")[0], [9])
        with pytest.raises(utils.InferenceServerException, match="START"):
            infer(client, "brief", 1, [7])


@pytest.mark.parametrize("protocol", [http, grpc])
def test_a_module_with_several_inputs_and_outputs(connect, protocol):
    module = zoo.make("policy")
    inputs = zoo.sequence(module, 5)
    with connect(protocol) as client:
        infer(client, "policy", 1, zoo.frames(inputs, 0, 3), start=True)
        result, wanted = (
            infer(client, "policy", 1, zoo.frames(inputs, 3), end=True),
            zoo.offline(module, inputs),
        )
    got = {name: result.as_numpy(name)[0] for name in wanted}
    zoo.assert_same(got | {"value": got["value"].squeeze(0)}, wanted)  # Triton gives a scalar an axis


def test_a_module_with_a_delay_gives_its_last_frames_at_the_end(connect, tmp_path):
    module = causal.make("denoiser")
    x = module.example(1, 101)[0].numpy()
    with connect(grpc) as client:
        results = [
            infer(client, "denoiser", 1, {"x": piece}, start=index == 0, end=index == 2)
            for index, piece in enumerate(np.split(x, [3, 50], module.time_axis - 1))
        ]
    for name, want in causal.offline(module, x).items():
        got = np.concatenate([result.as_numpy(name) for result in results], module.time_axis)
        assert error(got[0], want) < 1e-4
    with pytest.warns(UserWarning, match="framing.*--backend python"):
        export_triton(causal.bundle("denoiser"), tmp_path)

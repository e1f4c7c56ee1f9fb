import gzip
import json
import time

import numpy as np
import pytest

from tests.runtime.serving import (
    INFER,
    NAME,
    assert_continues,
    inference,
    logits_of,
    read,
    triton_infer,
    until,
)

pytest.importorskip("fastapi")
triton = pytest.importorskip("tritonclient.http")


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address, concurrency=8) as client:
        yield client


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(NAME) and client.is_model_ready(NAME, "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(NAME, "2")
    assert {"sequence", "binary_tensor_data"} <= set(client.get_server_metadata()["extensions"])
    model = client.get_model_metadata(NAME)
    assert model["inputs"] == [{"name": "input_ids", "datatype": "INT64", "shape": [1, -1]}]
    assert model["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [1, -1, 256]}]
    assert client.get_model_config(NAME)["output"][0]["dims"] == [1, -1, 256]
    assert client.get_model_repository_index() == [{"name": NAME, "version": "1", "state": "READY"}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"binary": False},
        {"model_version": "1", "request_id": "a", "timeout": 10**6, "priority": 1},
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate"},
    ],
)
def test_a_request_without_a_sequence_starts_from_zero(client, options):
    logits = triton_infer(client, b"Mamba", **options)
    assert (logits.shape, logits.dtype) == ((5, 256), np.float32)
    assert_continues(logits, b"Mamba")


def test_large_empty_and_last_only_outputs(client):
    assert_continues(triton_infer(client, b"ab" * 1000), b"ab" * 1000)
    assert triton_infer(client, b"").shape == (0, 256)
    logits = triton_infer(client, b"Mamba", parameters={"last_only": True})
    assert len(logits) == 1
    assert_continues(logits, b"Mamba")


def test_interleaved_sequences_on_too_few_slots(client):
    texts = {id: f"{id!r} and so on".encode() for id in (1, "1", 2**64 - 1, "é/\n", 5, 6)}
    for start, end in ((0, 3), (3, 4), (4, 99)):
        for id, text in texts.items():
            flags = {"sequence_start": not start, "sequence_end": end == 99}
            assert_continues(triton_infer(client, text[start:end], sequence_id=id, **flags), text[:end])
    for id in (1, "never started"):
        with pytest.raises(triton.InferenceServerException, match="is not open") as caught:
            triton_infer(client, b"a", sequence_id=id)
        assert caught.value.status() == "404"


def test_asynchronous_requests(client):
    def send(id):
        tensor = triton.InferInput("input_ids", [1, 2], "INT64").set_data_from_numpy(np.int64([[id, id]]))
        return client.async_infer(NAME, [tensor], request_id=str(id))

    for id, result in enumerate([pending.get_result() for pending in list(map(send, range(8)))]):
        assert result.get_response()["id"] == str(id)
        assert_continues(result.as_numpy("logits")[0], [id, id])


def test_starting_again_and_offsets(server):
    server.infer(b"old", sequence_id="again", sequence_start=True)
    assert_continues(logits_of(server.infer(b"ne", sequence_id="again", sequence_start=True)), b"ne")
    status, record = server.infer(b"e", sequence_id="again", sequence_offset=1)
    assert status == 409 and "has taken in 2 tokens" in record["error"]
    reply = server.infer(b"w", sequence_id="again", sequence_offset=2, sequence_end=True)
    assert reply[1]["parameters"]["sequence_length"] == 3
    assert_continues(logits_of(reply), b"new")


def spoiled(top=None, parameters=None, **fields):
    record = inference([1, 2], sequence_id="spoiled", sequence_start=True, sequence_end=True)
    record["inputs"][0] |= fields
    record["parameters"] |= parameters or {}
    return record | (top or {})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "JSON object"),
        (spoiled({"inputs": []}), "inputs must be ['input_ids']"),
        (spoiled({"sequence_id": 1}), "sequence_id: Extra"),
        (spoiled({"outputs": [{"name": "y"}]}), "no output 'y'"),
        (spoiled({"outputs": [{"name": "logits", "parameters": {"classification": 2}}]}), "classification"),
        (spoiled(datatype="INT32"), "must be INT64"),
        (spoiled(shape=[2, 1]), "must have shape [1, -1]"),
        (spoiled(shape=[1, 3]), "its data has [2]"),
        (spoiled(shape=[1, -2]), "shape.1"),
        (spoiled(data=[1, 256]), "256 at position 1 is outside the vocabulary"),
        (spoiled(data=[1, 2**70]), "outside the range"),
        (spoiled(data=[1, 2.5]), "not 2.5"),
        (spoiled(data=[1, True]), "not True"),
        (spoiled(data=[[1], [2, 3]]), "not [1]"),
        (spoiled(data=None), "either data or binary_data_size"),
        (spoiled(parameters={"sequence_id": -1}), "unsigned"),
        (spoiled(parameters={"sequence_id": 0}), "needs a sequence_id"),
        (spoiled(parameters={"sequenceId": 3}), "'sequenceId' is unknown"),
        (spoiled(parameters={"sequence_start": "false"}), "sequence_start"),
    ],
)
def test_a_malformed_request_is_explained_and_leaves_its_sequence_alone(server, body, message):
    server.infer(b"a", sequence_id="spoiled", sequence_start=True)
    status, record = server.send(INFER, body)
    assert status == 400 and message in record["error"]
    assert_continues(logits_of(server.infer(b"b", sequence_id="spoiled", sequence_end=True)), b"ab")


def test_an_idle_sequence_expires_but_a_busy_one_does_not(embedded):
    it = embedded(limits={"idle_seconds": 1})
    connection = it.server.connect()
    with it.tap.held():
        connection.request("POST", INFER, json.dumps(inference(b"a", sequence_id=1, sequence_start=True)))
        time.sleep(1.1)
        assert it.server.metrics()["mamba3_sessions"] == 1
    assert read(connection)[0] == 200
    assert it.server.infer(b"b", sequence_id=1)[0] == 200
    time.sleep(1.1)
    assert it.server.infer(b"c", sequence_id=1)[0] == 404
    until(lambda: it.scheduler.stats()[:4] == (0, 0, 0, 0))


def test_a_client_that_leaves_frees_its_slot_and_ends_its_sequence(embedded):
    it = embedded()
    connection = it.server.connect()
    with it.tap.held():
        connection.request(
            "POST", INFER, json.dumps(inference(b"a" * 5000, sequence_id=1, sequence_start=True))
        )
        assert it.tap.entered.wait(20)
        connection.close()
        until(lambda: 'mamba3_requests_total{route="infer",status="499"}' in it.server.metrics())
    until(lambda: it.scheduler.stats()[:4] == (0, 0, 0, 0))
    assert len(it.tap.batches) == 1
    assert it.server.infer(b"a", sequence_id=1)[0] == 404


def test_overload_gets_429_and_changes_nothing(embedded):
    it = embedded(max_queue=1, max_sessions=1)
    connection = it.server.connect()
    with it.tap.held():
        connection.request("POST", INFER, json.dumps(inference(b"a", sequence_id=1, sequence_start=True)))
        assert it.tap.entered.wait(20)
        assert it.server.infer(b"x", sequence_id=1)[0] == 429
        assert it.server.send("/v1/completions", {"prompt": "a"})[1]["error"]["type"] == "rate_limit_error"
        assert it.server.send("/health")[0] == it.server.send("/ready")[0] == 200
    assert read(connection)[0] == 200
    assert it.server.infer(b"x", sequence_id=2, sequence_start=True)[0] == 429
    assert_continues(logits_of(it.server.infer(b"b", sequence_id=1)), b"ab")
    assert_continues(logits_of(it.server.infer(b"c", sequence_id=1, sequence_start=True)), b"c")
    it.scheduler.close()
    assert it.server.send("/ready")[0] == it.server.infer(b"a")[0] == 503


def test_a_body_past_a_limit_is_refused_before_it_has_all_arrived(embedded):
    server = embedded(limits={"request_bytes": 1000, "upload_seconds": 0.3}).server
    for header, value, start, status in [
        ("Content-Length", 1001, b"", 413),
        ("Transfer-Encoding", "chunked", b"400\r\n" + b" " * 0x400 + b"\r\n", 413),
        ("Content-Length", 1000, b"{", 408),
    ]:
        connection = server.connect()
        connection.putrequest("POST", INFER)
        connection.putheader(header, value)
        connection.endheaders(start)
        assert read(connection)[0] == status
    zipped = {"Content-Encoding": "gzip"}
    assert server.send(INFER, gzip.compress(b" " * 100_000), zipped)[0] == 413
    assert (
        server.send(INFER, gzip.compress(b"{}")[:-1], zipped)[0]
        == server.send(INFER, b"{}", zipped)[0]
        == 400
    )
    assert server.send(INFER, b"{}", {"Content-Encoding": "br"})[0] == 415


def test_work_past_a_limit_is_refused_before_it_runs(embedded, server):
    it = embedded(limits={"tokens": 20, "response_bytes": 10 * 1024})
    assert it.server.infer(b"a" * 21, last_only=True)[0] == it.server.infer(b"a" * 11)[0] == 413
    assert it.server.send("/v1/completions", {"prompt": "a", "max_tokens": 10, "n": 2})[0] == 413
    assert not it.tap.batches
    assert it.server.infer(b"a" * 20, last_only=True)[0] == it.server.infer(b"a" * 10)[0] == 200
    assert "ask for binary data" in server.infer(b"a" * 9000)[1]["error"]


def test_a_failing_model_is_reported_and_its_sequence_ends(embedded):
    it = embedded()
    for spoil, status in [(lambda _, outputs: outputs["logits"].fill(np.nan), 422), (lambda *_: 1 / 0, 500)]:
        it.tap.spoil = spoil
        assert it.server.infer(b"a", sequence_id=1, sequence_start=True)[0] == status
        assert it.server.infer(b"a", sequence_id=1)[0] == 404


def test_health_fails_while_the_back_end_keeps_failing(embedded, monkeypatch):
    def health():
        paths = "/health", "/ready", f"/v2/models/{NAME}/ready"
        return {it.server.send(path)[0] for path in paths}

    def fail(times):
        it.tap.spoil = lambda *_: 1 / 0
        assert [it.server.infer(b"a")[0] for _ in range(times)] == [500] * times
        it.tap.spoil = lambda *_: None

    it = embedded()
    fail(2)
    assert health() == {200}
    fail(1)
    assert health() == {503}
    assert it.server.infer(b"a")[0] == 200 and health() == {200}
    fail(3)
    monkeypatch.setattr("mamba3_runtime.scheduling.worker._FAILING_SECONDS", 0)
    assert health() == {200}  # or a server that gets no requests while unready would stay so


def test_unknown_routes_and_metrics(server):
    before = server.metrics()
    assert "no such route" in server.send("/v2/nothing")[1]["error"]
    assert server.send(INFER)[0] == 405
    server.infer(b"abc")
    after = server.metrics()
    assert after["mamba3_tokens_total"] - before["mamba3_tokens_total"] == 3
    assert after["mamba3_slots"] == 4
    assert after['mamba3_requests_total{route="none",status="404"}'] >= 1
    assert after['mamba3_request_seconds_count{route="infer"}'] >= 1

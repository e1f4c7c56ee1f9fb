"""What one client can make the server hold or compute."""

import contextlib
import gzip
import json
import socket
import threading

import pytest

pytest.importorskip("fastapi")

from mamba3_runtime.scheduling import worker
from mamba3_runtime.server import connections, wire
from mamba3_runtime.text.tokenizer import ByteTokenizer
from tests.runtime.serving import INFER, assert_continues, inference, logits_of, read, until

COMPLETE, HELD = "/v1/completions", "mamba3_request_bytes"


@pytest.fixture
def dial(stack):
    """Opens a raw connection, and sends the start of a request."""

    def dial(server, data=b""):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=10))
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return connection

    return dial


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def post(server, path, record):
    (connection := server.connect()).request("POST", path, json.dumps(record))
    return connection


def is_dropped(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 20):
            pass
    return True  # else the socket's timeout has raised


def test_a_post_to_a_health_route_needs_the_key(embedded, dial):
    server = embedded(api_key="k", max_queue=2).server
    for path in ("/health", "/ready", "/v2/health/live"):
        assert dial(server, head(path, 9)).recv(12) == b"HTTP/1.1 401"
    assert server.infer(b"a", {"Authorization": "Bearer k"})[0] == 200


def test_unfinished_bodies_take_no_place_in_the_queue_but_their_bytes_count(embedded, dial):
    server = embedded(max_queue=2, limits={"memory_bytes": 100_000}).server
    unfinished = [dial(server, head(INFER, 90_000) + b" " * 10_000) for _ in range(3)]
    assert server.send(COMPLETE, {"prompt": "a"})[0] == 200
    until(lambda: server.metrics()[HELD] == 30_000)
    assert server.send(INFER, b" " * 40_000)[0] == 429
    assert server.send(INFER, gzip.compress(b" " * 40_000), {"Content-Encoding": "gzip"})[0] == 429
    assert server.infer(b"a" * 40)[0] == server.send(COMPLETE, {"prompt": "a", "max_tokens": 999})[0] == 429
    for connection in unfinished:
        connection.close()
    until(lambda: server.metrics()[HELD] == 0)
    assert server.infer(b"a" * 40)[0] == 200


def test_headers_are_bounded_in_size(server, dial):
    assert is_dropped(dial(server, b"GET /health HTTP/1.1\r\n" + b"A: %b\r\n" % (b"a" * 1000) * 600))
    assert server.send("/health", headers={"Cookie": "a" * 30_000})[0] == 200


def test_headers_are_bounded_in_time_but_a_slow_request_is_not(embedded, dial):
    it = embedded(limits={"upload_seconds": 0.5})
    whole = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    with it.tap.held():
        slow, again = post(it.server, INFER, inference(b"a")), dial(it.server, whole)
        until(lambda: again.recv(999).endswith(b"}"))
        again.sendall(whole[:9])
        assert all(map(is_dropped, [dial(it.server), dial(it.server, whole[:-2]), again]))
    assert read(slow)[0] == 200


def test_idle_connections_make_way_for_new_ones(embedded, dial, monkeypatch):
    monkeypatch.setattr(connections, "_SPARE_CONNECTIONS", 4)
    it = embedded(max_queue=2)
    with it.tap.held():
        busy = post(it.server, INFER, inference(b"a"))
        assert it.tap.entered.wait(20)
        idle = [dial(it.server, b"GET /") for _ in range(20)]
        assert all(map(is_dropped, idle[:10]))
    assert read(busy)[0] == it.server.infer(b"a")[0] == 200


def test_unfinished_bodies_make_way_for_new_connections(embedded, dial, monkeypatch):
    monkeypatch.setattr(connections, "_SPARE_CONNECTIONS", 4)
    server = embedded(max_queue=2).server
    for _ in range(6):
        waiting = dial(server, head(INFER, 9).replace(b"Host", b"Expect: 100-continue\r\nHost"))
        assert waiting.recv(12) == b"HTTP/1.1 100"
    assert server.send("/health")[0] == server.infer(b"a")[0] == 200


def test_an_unread_response_stays_counted_until_its_client_is_dropped(embedded, dial):
    it = embedded(limits={"upload_seconds": 1})
    body = json.dumps(inference(b"a" * 30_000, binary_data_output=True)).encode()
    connection = dial(it.server, head(INFER, len(body)) + body)
    assert connection.recv(12) == b"HTTP/1.1 200"
    assert it.server.metrics()[HELD] > 30_000 * 1024
    until(lambda: it.server.metrics()[HELD] == 0)
    assert is_dropped(connection)


@pytest.mark.parametrize("path", [COMPLETE, "/tokenize"])
def test_a_huge_prompt_is_refused_before_it_is_tokenized_whole(embedded, path):
    class Counting(ByteTokenizer):
        seen = 0

        def _encode(self, text):
            self.seen += len(text)
            return super()._encode(text)

    server = embedded(tokenizer=(tokenizer := Counting()), limits={"tokens": 1000}).server
    for prompt in ["a " * 1_000_000, ["a" * 900] * 1000][: 2 if path == COMPLETE else 1]:
        body = gzip.compress(json.dumps({"prompt": prompt, "max_tokens": 0}).encode())
        assert server.send(path, body, {"Content-Encoding": "gzip"})[0] == 413
    assert tokenizer.seen < 50_000


def test_what_takes_far_more_memory_than_its_json_is_refused(embedded):
    server = embedded(limits={"tokens": 20_000, "response_bytes": 5000}).server
    for path, body, message in [
        (INFER, b"[" + b"[]," * 300_000, "arrays"),
        (COMPLETE, {"prompt": "a"} | dict.fromkeys(map(str, range(5000)), 1), "keys"),
        (COMPLETE, {"prompt": "a" * 1000, "n": 6, "echo": True, "max_tokens": 0}, "echoed"),
        ("/detokenize", {"tokens": [1] * 20_001}, "tokens"),
    ]:
        status, record = server.send(path, body)
        assert status == 413 and message in str(record)


def test_half_a_surrogate_pair_is_refused_before_the_sequence_moves(server):
    server.infer(b"a", sequence_id="half", sequence_start=True)
    record = inference(b"x", sequence_id="half")
    for bad in (record | {"id": "\ud800"}, record | {"\ud800": 1}, inference(b"x", sequence_id="\ud800")):
        assert server.send(INFER, bad)[0] == 400
    assert_continues(logits_of(server.infer(b"b", sequence_id="half", sequence_end=True)), b"ab")


def test_parsing_a_large_request_holds_up_only_its_own_sequence(embedded, monkeypatch):
    def decode(body, *arguments, decode=wire.decode):
        if len(body) > 100_000:
            parsing.set()
            assert finish.wait(10)
        return decode(body, *arguments)

    server, parsing, finish = embedded().server, threading.Event(), threading.Event()
    monkeypatch.setattr(wire, "decode", decode)
    server.infer(b"a", sequence_id=1, sequence_start=True)
    large = post(server, INFER, inference(b"b", sequence_id=1, padding=" " * 100_000))
    assert parsing.wait(20)
    small = post(server, INFER, inference(b"c", sequence_id=1))
    assert server.send("/health")[0] == server.infer(b"x", sequence_id=2, sequence_start=True)[0] == 200
    finish.set()
    assert_continues(logits_of(read(large)), b"ab")
    assert_continues(logits_of(read(small)), b"abc")


@pytest.mark.parametrize("n", [4, 1024])
def test_a_short_request_gets_past_many_long_choices(embedded, monkeypatch, n):
    monkeypatch.setattr(worker, "MAX_UNREAD", 10**9)
    it = embedded()
    with contextlib.closing(post(it.server, COMPLETE, {"prompt": "a", "n": n, "max_tokens": 10**6 // n})):
        until(lambda: it.scheduler.stats().slots_used == 4)
        assert it.server.send(COMPLETE, {"prompt": "a", "max_tokens": 1})[0] == 200
        assert it.scheduler.stats().calls >= 4


def test_more_choices_than_run_at_once_come_back_in_order(embedded):
    server, asked = embedded(max_queue=1).server, {"prompt": "a", "max_tokens": 5}
    choices = server.send(COMPLETE, asked | {"n": 30, "seed": 0})[1]["choices"]
    assert [choice["index"] for choice in choices] == list(range(30))
    assert choices[29]["text"] == server.send(COMPLETE, asked | {"seed": 29})[1]["choices"][0]["text"]

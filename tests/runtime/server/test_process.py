"""Starting, stopping and starting again."""

import asyncio
import errno
import json
import logging
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fastapi")

from mamba3_cli import main
from mamba3_runtime import Scheduler
from mamba3_runtime.server import process, serve, store
from mamba3_runtime.server.sequences import Key, Sequences
from mamba3_runtime.server.store import INDEX, Store
from mamba3_runtime.server.wire import Parameters
from tests.runtime.serving import (
    INFER,
    NAME,
    TEXT_BUNDLE,
    Endpoint,
    Tap,
    assert_continues,
    in_process,
    inference,
    logits_of,
    read,
    until,
)
from tests.runtime.targets import FORMAT_V1


def test_sequences_survive_sigterm_and_never_come_back_stale(tmp_path):
    options = (f"--state-dir={tmp_path / 'state'}", "--max-streams=2", "--block-tokens=1")
    ids, long = (1, "1", "../é"), b"ab" * 1500
    with in_process(tmp_path, *options) as server:
        for id in ids:
            server.infer(repr(id).encode(), sequence_id=id, sequence_start=True)
        feeding, streaming = server.connect(), server.connect()
        feeding.request(
            "POST", INFER, json.dumps(inference(long, sequence_id=7, sequence_start=True, last_only=True))
        )
        streaming.request(
            "POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 300, "stream": True})
        )
        until(lambda: server.metrics()["mamba3_calls"] == 2)
        server.process.terminate()
        assert read(streaming)[1].endswith('"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        assert_continues(logits_of(read(feeding)), long)
        assert server.process.wait(30) == 0
        assert "Saved 4 sequences" in server.log.read_text()
    with in_process(tmp_path, *options) as server:
        for id in ids:
            assert_continues(logits_of(server.infer(b"!", sequence_id=id)), repr(id).encode() + b"!")
        assert_continues(logits_of(server.infer(b"!", sequence_id=7, sequence_offset=len(long))), long + b"!")
    with in_process(tmp_path, *options, MAMBA3_API_KEY="k") as server:  # the last one was killed
        assert server.infer(b"?", sequence_id=1)[0] == 401
        assert server.infer(b"?", {"Authorization": "Bearer k"}, sequence_id=1)[0] == 404


def test_a_request_that_outlasts_the_drain_is_not_saved_half_done(tmp_path):
    with in_process(tmp_path, f"--state-dir={tmp_path}", "--drain-seconds=0", "--block-tokens=1") as server:
        server.infer(b"a", sequence_id="idle", sequence_start=True)
        body = inference(b"a" * 500_000, sequence_id="cut", sequence_start=True, last_only=True)
        (connection := server.connect()).request("POST", INFER, json.dumps(body))
        until(lambda: server.metrics()["mamba3_calls"] == 1)
        server.process.terminate()
        assert read(connection)[0] == 503
        assert server.process.wait(30) == 0
    assert json.loads((tmp_path / INDEX).read_text())["ids"] == ["idle"]


def test_a_failed_device_does_not_cost_the_sequences_in_host_memory(rig, tmp_path, monkeypatch):
    scheduler, _ = rig(1)
    sequences = Sequences(scheduler, 60)
    sessions = {id: scheduler.open() for id in ("in a slot", "parked")}
    for id, session in sessions.items():
        sequences.add(Key("", id), session)
    for session in reversed(sessions.values()):
        session.feed([1]).result()
    monkeypatch.setattr(scheduler.runtime._backend.pool, "read", lambda slot: 1 / 0)
    assert Store(tmp_path).save(sequences) == 1
    assert json.loads((tmp_path / INDEX).read_text())["ids"] == ["parked"]


@pytest.fixture
def refusal(capsys):
    def run(*options):
        with pytest.raises(SystemExit) as caught:
            main(["serve", str(TEXT_BUNDLE), "--device=cpu", "--port=0", *options])
        assert caught.value.code == 1
        return capsys.readouterr().err

    return run


def test_what_stops_a_server_from_starting(refusal, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "change --host or --port" in refusal(f"--port={taken.getsockname()[1]}")
    with Store(tmp_path).locked():
        assert "another server" in refusal(f"--state-dir={tmp_path}")
    assert "is a file" in refusal(f"--state-dir={__file__}")
    assert "without a slash" in refusal("--name=a/b")
    assert "idle_seconds" in refusal("--idle-seconds=nan")
    monkeypatch.setenv("MAMBA3_API_KEY", "")
    assert "not empty" in refusal()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("sequence-1.snapshot", b"MAMBA3ST", "sequence-1.snapshot: the snapshot is cut short"),
        (INDEX, b"{", "is damaged"),
        (INDEX, b'{"format_version": 1, "ids": [[]]}', "is damaged"),
        (INDEX, b'{"format_version": 1, "ids": [1, 2, 3]}', "sequence-2.snapshot: No such file"),
        (INDEX, b'{"format_version": 2}', "upgrade"),
        ("unrelated", b"", "raise --max-sequences"),
    ],
)
def test_a_state_folder_that_cannot_be_restored_is_left_as_it_is(
    rig, refusal, tmp_path, file, content, message
):
    scheduler, _ = rig()
    sequences = Sequences(scheduler, 60)
    for id in (1, 2):
        sequences.add(Key("", id), scheduler.open())
    assert Store(tmp_path).save(sequences) == 2
    (tmp_path / file).write_bytes(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in refusal(f"--state-dir={tmp_path}", f"--max-sequences={1 if file == 'unrelated' else 9}")
    assert {path: path.read_bytes() for path in before} == before


def test_a_state_folder_of_format_version_1_is_restored(rig, tmp_path):
    scheduler, _ = rig()
    sequences = Sequences(scheduler, 60)
    assert (
        Store(shutil.copytree(FORMAT_V1 / "server-state", tmp_path / "state")).take(scheduler, sequences) == 2
    )
    for id, history in ((7, b"Mamba"), ("é/7", b"It was")):
        assert_continues(sequences.sessions()[Key("", id)].feed(b"!").result(), history + b"!")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serves in the main thread, which takes the signals, while `client(server, scheduler, tap)` runs."""

    def run(client, **options):
        def make(runtime, **settings):
            made.extend([Scheduler(runtime, **settings), Tap(runtime)])
            return made[0]

        def work():
            try:
                until(lambda: signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
                until(lambda: not socket.socket().connect_ex(("127.0.0.1", port)))
                client(Endpoint(port), *made)
            finally:
                if not made[0].closed:
                    signal.raise_signal(signal.SIGTERM)

        made = []
        monkeypatch.setattr(process, "Scheduler", make)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(work)
            serve(
                TEXT_BUNDLE,
                port=port,
                name=NAME,
                state_dir=tmp_path,
                device="cpu",
                drain_seconds=0,
                **options,
            )
        outcome.result()
        return json.loads((tmp_path / INDEX).read_text())["ids"]

    return run


def test_requests_that_are_only_queued_at_the_drain_deadline_leave_their_sequences_as_they_were(served):
    flags = {"running": {}, "queued": {}, "ending": {"sequence_end": True}, "again": {"sequence_start": True}}

    def interrupt(server, scheduler, tap):
        for id in flags:
            server.infer(b"a", sequence_id=id, sequence_start=True)
        with tap.held():
            connections = []
            for id, more in (flags | {"new": {"sequence_start": True}}).items():
                connections.append(server.connect())
                connections[-1].request("POST", INFER, json.dumps(inference(b"b", sequence_id=id, **more)))
                until(lambda: tap.entered.is_set() and scheduler.stats().calls == len(connections))
            signal.raise_signal(signal.SIGTERM)
            until(lambda: scheduler.closed, 5)
        assert [read(connection)[0] for connection in connections] == [200, 503, 503, 503, 503]

    def resume(server, *_):
        for id in flags:
            assert_continues(
                logits_of(server.infer(b"c", sequence_id=id)), b"abc" if id == "running" else b"ac"
            )

    assert sorted(served(interrupt)) == sorted(served(resume)) == sorted(flags)


def test_a_long_input_that_has_partly_run_at_the_drain_deadline_can_be_sent_again(served):
    long = b"It was the best of times. " * 40

    def interrupt(server, scheduler, tap):
        server.infer(b"a", sequence_id=1, sequence_start=True)
        with tap.held():
            connection = server.connect()
            connection.request("POST", INFER, json.dumps(inference(long, sequence_id=1, last_only=True)))
            assert tap.entered.wait(20)
            signal.raise_signal(signal.SIGTERM)
            until(lambda: scheduler.closed and not scheduler._worker._inbox.empty(), 5)
        assert read(connection)[0] == 503

    def resume(server, *_):
        reply = server.infer(long, sequence_id=1, sequence_offset=1, last_only=True)
        assert_continues(logits_of(reply), b"a" + long)

    assert served(interrupt) == served(resume) == [1]


def test_a_refused_end_does_not_bring_back_a_sequence_that_has_started_again(rig):
    async def main(pool):
        def suspend_in_the_second_batch(*_):
            if len(tap.batches) == 2:
                pool.submit(scheduler.suspend)
                until(lambda: scheduler.closed)
                time.sleep(0.05)

        tap.spoil, calls = suspend_in_the_second_batch, []
        with tap.held():
            for id, flag in ((1, "sequence_start"), (2, ""), (3, "sequence_end"), (4, "sequence_start")):
                options = Parameters(**{flag: True} if flag else {})
                calls.append(asyncio.ensure_future(sequences.feed(Key("", 1), [id], 1, options)))
                await asyncio.to_thread(tap.entered.wait, 20)
        await asyncio.gather(*calls, return_exceptions=True)

    scheduler, tap = rig()
    sequences = Sequences(scheduler, 60)
    with ThreadPoolExecutor(1) as pool:
        asyncio.run(main(pool))
    assert [session.length for session in sequences.sessions().values()] == [1]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1"])
def test_every_signal_that_would_end_the_server_saves_its_sequences(served, name):
    def client(server, scheduler, _):
        server.infer(b"a", sequence_id=1, sequence_start=True)
        assert callable(signal.getsignal(number))  # else it would end the test run
        signal.raise_signal(number)
        until(lambda: scheduler.closed)

    before = signal.signal(number := getattr(signal, name), signal.SIG_DFL)
    try:
        assert served(client) == [1]
    finally:
        assert signal.signal(number, before) is signal.SIG_DFL


def test_a_disk_too_full_for_the_index_costs_one_sequence(rig, tmp_path, monkeypatch):
    def write(path, atomic_file=store.atomic_file):
        if len(list(tmp_path.glob("*.snapshot"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return atomic_file(path)

    scheduler, _ = rig()
    sequences = Sequences(scheduler, 60)
    for id in (1, 2, 3):
        sequences.add(Key("", id), scheduler.open())
    monkeypatch.setattr(store, "atomic_file", write)
    with pytest.raises(OSError, match="No space"):
        Store(tmp_path).save(sequences)
    assert json.loads((tmp_path / INDEX).read_text())["ids"] == [1]


def test_the_programs_own_log_stays_open(served, tmp_path_factory):
    handler = logging.FileHandler(path := tmp_path_factory.mktemp("logs") / "host.log", "w")
    served(lambda *_: None)
    handler.handle(logging.makeLogRecord({"msg": "still logging"}))
    handler.close()
    assert path.read_text() == "still logging\n"

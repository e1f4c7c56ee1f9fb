import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.runtime.serving import (
    NAME,
    TEXT_BUNDLE,
    Endpoint,
    assert_continues,
    logits_of,
    triton_infer,
    until,
)

if not find_spec("ray"):
    pytest.skip("needs the ray extra", allow_module_level=True)
psutil = pytest.importorskip("psutil")
triton = pytest.importorskip("tritonclient.http")


PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps every service on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def cluster(tmp_path):
    # Without this file in its home, Ray asks the clouds' metadata services where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Endpoint(probe.getsockname()[1])
    log = tmp_path / "ray.log"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        log.open("w") as file,
    ):  # a short path
        script = Path(__file__).with_name("ray_cluster.py")
        server.process = psutil.Popen(
            [sys.executable, script, TEXT_BUNDLE, NAME, str(server.port), folder],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env=os.environ | PRIVATE | {"HOME": str(tmp_path)},
        )
        try:
            until(lambda: "serving\n" in log.read_text() or server.process.poll() is not None, 180)
            assert server.process.poll() is None, log.read_text()
            yield server
        finally:
            family = [server.process, *server.process.children(True)] if server.process.poll() is None else []
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            server.process.communicate()


def test_sessions_of_a_killed_replica_get_an_error_and_the_others_go_on(cluster):
    histories = {f"user {number}": f"{number}:".encode() for number in range(16)}

    def send(session, ids, **flags):
        return cluster.infer(ids, {"x-session-id": session}, sequence_id=1, **flags)

    def all_go_on(sessions):
        for session in sessions:
            histories[session] += b"a"
            assert_continues(logits_of(send(session, b"a")), histories[session])

    for session, text in histories.items():
        assert_continues(logits_of(send(session, text, sequence_start=True)), text)
    all_go_on(histories)
    assert "x-session-id" in cluster.infer(b"a", sequence_id=1, sequence_start=True)[1]["error"]
    assert cluster.send("/v1/completions", {"prompt": "a", "stream": True})[1].endswith("[DONE]\n\n")
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for session in list(histories)[:4]:
        asked = "/v1/chat/completions", chat | {"cache_salt": session}, {"x-session-id": session}
        cold, warm = (cluster.send(*asked)[1]["usage"]["prompt_tokens_details"] for _ in range(2))
        assert cold["cached_tokens"] == 0 < warm["cached_tokens"]
    with triton.InferenceServerClient(cluster.address) as client:
        histories["user 0"] += b"b"
        logits = triton_infer(client, b"b", sequence_id=1, headers={"x-session-id": "user 0"})
        assert_continues(logits, histories["user 0"])

    family = cluster.process.children(True)
    for process in (cluster.process, *family):
        with contextlib.suppress(psutil.NoSuchProcess):
            for address in (c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN):
                assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, process.cmdline()
    victim, _ = (p for p in family if p.is_running() and "ServeReplica" in "".join(p.cmdline()[:1]))
    victim.kill()

    # An empty input asks after a sequence without moving it.
    lost = [session for session in histories if send(session, b"")[0] != 200]
    others = [session for session in histories if session not in lost]
    assert lost and others
    for session in lost:
        status, record = send(session, b"a", sequence_start=False)
        assert status in (404, 503) and "sequence_start" in record["error"]
    all_go_on(others)

    until(lambda: send(lost[0], b"")[0] == 404, 120)  # the replacement is up
    all_go_on(others)
    for session in lost:
        assert "is not open" in send(session, b"a")[1]["error"]
        assert_continues(logits_of(send(session, b"new", sequence_start=True)), b"new")

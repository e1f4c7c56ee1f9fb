"""1,000 interleaved sequences on 64 slots, in waves, from clients that also drop out and talk nonsense."""

import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.bundles import golden_bundle
from tests.runtime.serving import INFER, in_process, inference, solo, until
from tests.runtime.targets import tokens
from tests.support import LOGITS_BOUND, error

pytest.importorskip("fastapi")
psutil = pytest.importorskip("psutil")

SEQUENCES, SLOTS, CLIENTS, WAVES, LENGTH = 1000, 64, 20, 3, 6
SECONDS = 240  # after which the clients give up


class Client:
    """Takes its sequences in turn, a random cut at a time."""

    def __init__(self, server, seed, deadline):
        self.server, self.rng, self.deadline = server, random.Random(seed), deadline
        self.connection = server.connect()
        self.events = Counter()

    def post(self, body):
        assert time.monotonic() < self.deadline
        self.connection.request("POST", INFER, body)
        response = self.connection.getresponse()
        return response.status, response.read()[
            int(response.getheader("Inference-Header-Content-Length", 0)) :
        ]

    def leave(self, body, whole):
        with socket.create_connection(("127.0.0.1", self.server.port)) as connection:
            # Once the connection is accepted, the retry can't always overtake this request on a busy machine.
            connection.sendall(b"HEAD /health HTTP/1.1\r\nHost: a\r\n\r\n")
            connection.recv(4096)
            head = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + (body if whole else body[:-5]))
            time.sleep(self.rng.random() * 0.02 * whole)

    def advance(self, id, ids, want, at):
        """Where the sequence stands after one more cut."""
        end = min(at + self.rng.randint(1, LENGTH - 1), LENGTH)
        flags = {"sequence_start": not at, "sequence_end": end == LENGTH, "sequence_offset": at}
        body = json.dumps(inference(ids[at:end], sequence_id=id, binary_data_output=True, **flags)).encode()
        trouble = self.rng.choice(["malformed", "cut off", "left"]) if self.rng.random() < 0.15 else None
        self.events[trouble] += 1
        if trouble == "malformed":
            bad = self.rng.choice([body[:-9], body.replace(b'"data": [', b'"data": [-1'), b"\xff" + body])
            assert self.post(bad)[0] == 400
        elif trouble == "cut off" or (trouble == "left" and at):
            self.leave(body, whole=trouble == "left")
        status, data = self.post(body)
        if trouble == "left" and status in (404, 409):  # the dropped request ran, in whole or in part
            self.events["restarted"] += 1
            return None
        assert status == 200, data
        assert (
            error(np.frombuffer(data, np.float32).reshape(end - at, -1), want[at:end]) < LOGITS_BOUND["f32"]
        )
        return end

    def begin(self, cases):
        self.open = {id: (*case, self.advance(id, *case, 0)) for id, case in cases.items()}

    def finish(self):
        while self.open:
            id = self.rng.choice(list(self.open))
            *case, at = self.open.pop(id)
            if (at := self.advance(id, *case, at)) is None:
                self.post(json.dumps(inference([], sequence_id=id, sequence_end=True)))
                id, at = f"{id}+", 0
            if at < LENGTH:
                self.open[id] = (*case, at)


def test_every_result_equals_its_solo_run_and_nothing_leaks(tmp_path):
    bundle = golden_bundle("siso")
    cases = [(ids := tokens(LENGTH, seed), solo(ids, bundle)) for seed in range(SEQUENCES)]
    memory = []
    with (
        in_process(tmp_path, f"--max-streams={SLOTS}", bundle=bundle) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = [Client(server, seed, time.monotonic() + SECONDS) for seed in range(CLIENTS)]
        for wave in range(WAVES):
            shares = [{f"{wave}.{n}": cases[n] for n in range(c, SEQUENCES, CLIENTS)} for c in range(CLIENTS)]
            list(pool.map(Client.begin, clients, shares))
            full = server.metrics()
            gauges = ["mamba3_sessions", "mamba3_slots_used", "mamba3_parked", "mamba3_calls"]
            assert [full[gauge] for gauge in gauges] == [SEQUENCES, SLOTS, SEQUENCES - SLOTS, 0]
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            list(pool.map(Client.finish, clients))
            until(lambda gauges=gauges: not any(map(server.metrics().get, gauges)))
    events = sum((client.events for client in clients), Counter())
    print(f"resident MiB with every sequence open: {memory}; {events}")
    assert min(events[name] for name in ("malformed", "cut off", "left", "restarted")) > 20
    assert memory[-1] - memory[1] < 16  # a wave's states take 128 MiB; the first wave warms the allocators

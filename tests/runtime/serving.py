"""Solo runs to compare with, a back end that a test can hold up, and servers on loopback."""

import contextlib
import functools
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time

import numpy as np

from mamba3_runtime import Runtime
from tests.runtime.targets import TEXT_BUNDLE
from tests.support import LOGITS_BOUND, ROOT, error

NAME = "tiny"


def load(max_streams=4, bundle=TEXT_BUNDLE):
    return Runtime.load(bundle, "onnxruntime", max_streams, device="cpu")


@functools.cache
def alone(bundle=TEXT_BUNDLE):
    return load(2, bundle)


def solo(ids, bundle=TEXT_BUNDLE):
    with alone(bundle).open() as stream:
        return stream.feed(list(ids))


def solo_tokens(prompt, count, sampler=None):
    tokens = []
    with alone().open() as stream:
        for _ in range(count):
            tokens.append(alone().sample({stream: tokens[-1:] or list(prompt)}, {stream: sampler})[stream])
    return tokens


def assert_continues(logits, history, bundle=TEXT_BUNDLE):
    """`logits` are those of the last tokens of `history`."""
    assert len(logits)
    assert error(logits, solo(history, bundle)[-len(logits) :]) < LOGITS_BOUND["f32"]


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


class Tap:
    """Notes each batch's lengths, and lets a test hold batches up or spoil them."""

    def __init__(self, runtime):
        self.batches = []
        self.spoil = lambda batch, outputs: None
        self._open, self.entered = threading.Event(), threading.Event()
        self._open.set()
        self._run, runtime._backend.run = runtime._backend.run, self

    def __call__(self, batch):
        self.entered.set()
        assert self._open.wait(20)
        self.batches.append(list(batch.lengths))
        outputs = self._run(batch)
        self.spoil(batch, outputs)
        return outputs

    @contextlib.contextmanager
    def held(self):
        self.entered.clear()
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()


class Endpoint:
    def __init__(self, port):
        self.port, self.address, self.url = port, f"127.0.0.1:{port}", f"http://127.0.0.1:{port}"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

    def send(self, path, body=None, headers=None):
        """The status, and the body, parsed if it is JSON."""
        with contextlib.closing(self.connect()) as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            return read(connection)

    def infer(self, ids, headers=None, **parameters):
        return self.send(INFER, inference(ids, **parameters), headers)

    def metrics(self):
        return {
            name: float(value)
            for name, value in re.findall(r"(?m)^([^#].*) (\S+)$", self.send("/metrics")[1])
        }


INFER = f"/v2/models/{NAME}/infer"


def read(connection):
    response = connection.getresponse()
    data = response.read().decode()
    return response.status, json.loads(data) if "json" in response.getheader("Content-Type", "") else data


def inference(ids, **parameters):
    tensor = {"name": "input_ids", "datatype": "INT64", "shape": [1, len(ids)], "data": list(ids)}
    return {"inputs": [tensor], "parameters": parameters}


def logits_of(reply):
    status, record = reply
    assert status == 200, record
    (output,) = record["outputs"]
    return np.float32(output["data"]).reshape(output["shape"][1:])


def triton_infer(client, ids, binary=True, parameters=None, **options):
    from tritonclient.http import InferInput, InferRequestedOutput

    tensor = InferInput("input_ids", [1, len(ids)], "INT64")
    tensor.set_data_from_numpy(np.int64([list(ids)]), binary_data=binary)
    outputs = None if binary else [InferRequestedOutput("logits", binary_data=False)]
    (logits,) = client.infer(NAME, [tensor], outputs=outputs, parameters=parameters, **options).as_numpy(
        "logits"
    )
    return logits


@contextlib.contextmanager
def in_thread(app, config=None):
    import uvicorn

    server = uvicorn.Server(
        config or uvicorn.Config(app, log_config=None, log_level="warning", timeout_graceful_shutdown=5)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield Endpoint(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def in_process(folder, *options, bundle=TEXT_BUNDLE, **environment):
    """`mamba3 serve`. The endpoint has the `process` and its `log` too."""
    command = [
        sys.executable,
        "-m",
        "mamba3_cli",
        "serve",
        bundle,
        "--port=0",
        "--device=cpu",
        f"--name={NAME}",
    ]
    log = folder / "server.log"
    with log.open("w") as file:
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        process = subprocess.Popen([*command, *options], stderr=file, cwd=ROOT, env=environment)
    try:
        pattern = re.compile(r"at http://127.0.0.1:(\d+),")
        until(lambda: pattern.search(log.read_text()) or process.poll() is not None, 60)
        assert process.poll() is None, log.read_text()
        endpoint = Endpoint(int(pattern.search(log.read_text())[1]))
        endpoint.process, endpoint.log = process, log
        yield endpoint
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text(), log.read_text()

"""Adapters as models, and changing models over HTTP."""

import functools
import itertools
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

pytest.importorskip("fastapi")
pytest.importorskip("tritonclient")

import tritonclient.http as triton

from mamba3_runtime.server import Folders, create_app
from tests.runtime import tuned
from tests.runtime.serving import NAME, TEXT_BUNDLE, in_process, in_thread, inference, logits_of
from tests.support import error

KEY = {"Authorization": "Bearer k"}


def put(source, path):
    shutil.rmtree(path, ignore_errors=True)
    return shutil.copytree(source, path)


def infer(server, model, ids, **parameters):
    return server.send(f"/v2/models/{model}/infer", inference(ids, **parameters), KEY)


def change(server, model, query="", verb="load", body=b"{}", headers=KEY):
    return server.send(f"/v2/repository/models/{model}/{verb}{query}", body, headers)


def assert_is(reply, *stages):
    got = logits_of(reply)
    assert error(got, tuned.logits(TEXT_BUNDLE, *stages)[-len(got) :]) < 1e-4


@pytest.fixture
def open_server(rig, stack, tmp_path):
    (tmp_path / "adapters").mkdir()
    folders = Folders(put(TEXT_BUNDLE, tmp_path / "bundle"), adapter_dir=tmp_path / "adapters")
    return stack.enter_context(in_thread(create_app(rig()[0], NAME, api_key="k", allow_reload=folders)))


def test_adapters_are_models_with_their_own_sequences(open_server, tmp_path):
    server, folder = open_server, put(tuned.adapter(TEXT_BUNDLE, "a"), tmp_path / "adapters" / "x")
    with triton.InferenceServerClient(server.address) as client:
        states = {x["name"]: x["state"] for x in client.get_model_repository_index(KEY)}
        assert states == {NAME: "READY", "x": "UNAVAILABLE"} and not client.is_model_ready("x", headers=KEY)
        client.load_model("x", KEY)
        assert client.get_model_metadata("x", headers=KEY)["name"] == "x"
        assert [x["id"] for x in server.send("/v1/models", None, KEY)[1]["data"]] == [NAME, "x"]
        asked = {"model": "x", "prompt": "Ma", "max_tokens": 1, "logprobs": 0, "temperature": 0}
        reply, want = (
            server.send("/v1/completions", asked, KEY)[1],
            tuned.logits(TEXT_BUNDLE, ("a", b"Ma"))[-1],
        )
        assert reply["model"] == "x"
        (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert logprob == pytest.approx(want.max() - np.logaddexp.reduce(want), abs=1e-4)
        for model, id in ((NAME, 1), ("x", 1), ("x", 2)):
            infer(server, model, b"Ma", sequence_id=id, sequence_start=True)
        put(tuned.adapter(TEXT_BUNDLE, "b"), folder)
        client.load_model("x", KEY)
        assert_is(infer(server, "x", b"m", sequence_id=1), ("a", b"Mam"))
        assert_is(infer(server, "x", b"m", sequence_id=2, sequence_start=True), ("b", b"m"))
        client.load_model("x", KEY, {"keep_state": "true"})
        assert_is(infer(server, "x", b"b", sequence_id=1), ("a", b"Mam"), ("b", b"b"))
        client.unload_model("x", KEY)
        assert infer(server, "x", b"m")[0] == server.send("/v1/completions", asked, KEY)[0] == 404
    assert_is(infer(server, NAME, b"m", sequence_id=1), (None, b"Mam"))
    assert server.send("/metrics", None, KEY)[1].count("\nmamba3_sessions 1.0") == 1


def test_a_reload_carries_sequences_over_or_ends_them_as_asked(open_server, tmp_path):
    server = open_server
    assert change(server, NAME)[0] == 200
    infer(server, NAME, b"Ma", sequence_id=1, sequence_start=True)
    (tmp_path / "bundle" / "step.onnx").unlink()
    status, record = change(server, NAME, "?keep_state=false")
    assert status == 400 and "step.onnx is missing" in record["error"]
    put(tuned.merged_bundle(TEXT_BUNDLE, "a"), tmp_path / "bundle")
    status, record = change(server, NAME)
    assert status == 409 and "keep_state=true" in record["error"]
    assert change(server, NAME, body=b'{"parameters": {"keep_state": true}}')[0] == 200
    assert_is(infer(server, NAME, b"m", sequence_id=1, sequence_offset=2), (None, b"Ma"), ("a", b"m"))
    assert change(server, NAME, "?keep_state=False")[0] == 200
    assert infer(server, NAME, b"b", sequence_id=1)[0] == 404


def test_changes_are_off_by_default_need_the_key_and_reach_only_the_named_folders(
    open_server, embedded, tmp_path
):
    closed = embedded(api_key="k")
    assert change(closed.server, NAME)[0] == change(closed.server, "x", verb="unload")[0] == 403
    with pytest.raises(ValueError, match="needs a key"):
        create_app(closed.scheduler, NAME, allow_reload=Folders(TEXT_BUNDLE))
    server, outside = open_server, put(tuned.adapter(TEXT_BUNDLE, "a"), tmp_path / "outside")
    (tmp_path / "adapters" / "link").symlink_to(outside)
    put(outside, tmp_path / "adapters" / ".partial")
    assert change(server, NAME, headers={})[0] == 401
    for name in ("link", ".partial", "..", "..%2Foutside", str(outside).replace("/", "%2F"), "%00"):
        assert change(server, name)[0] == 404
    for query, body in [
        ("?keep_state=maybe", b""),
        ("?keepstate=true", b""),
        ("", b'{"parameters": {"config": "{}"}}'),
        ("", b'{"parameters": {"file:1/model.onnx": "AA=="}}'),
    ]:
        assert change(server, NAME, query, body=body)[0] == 400
    assert change(server, NAME, verb="unload")[0] == 400


def test_a_state_folder_remembers_adapters_and_crosses_weights_only_when_asked(tmp_path, mamba3):
    options = [f"--state-dir={tmp_path}", f"--adapter=x={tuned.adapter(TEXT_BUNDLE, 'a')}"]
    with in_process(tmp_path, *options) as server:
        for model in (NAME, "x"):
            infer(server, model, b"Ma", sequence_id=1, sequence_start=True)
        server.process.terminate()
        assert server.process.wait(30) == 0
    serve, options[1] = (
        ("serve", "--port=0", "--device=cpu"),
        f"--adapter=x={tuned.adapter(TEXT_BUNDLE, 'b')}",
    )
    assert "adapter 'x': load" in mamba3(*serve, TEXT_BUNDLE, options[0])[2]
    assert "--keep-state" in mamba3(*serve, TEXT_BUNDLE, *options)[2]
    assert "--keep-state" in mamba3(*serve, tuned.merged_bundle(TEXT_BUNDLE, "a"), options[0])[2]
    assert "NAME=FOLDER" in mamba3(*serve, TEXT_BUNDLE, "--adapter=x")[2]
    assert "needs a key" in mamba3(*serve, TEXT_BUNDLE, "--allow-reload")[2]
    with in_process(tmp_path, *options, "--keep-state") as server:
        assert_is(infer(server, "x", b"m", sequence_id=1), ("a", b"Ma"), ("b", b"m"))
        assert_is(infer(server, NAME, b"m", sequence_id=1), (None, b"Mam"))


@pytest.mark.filterwarnings("ignore:.*other base weights")
@pytest.mark.large
def test_reloads_and_swaps_under_traffic(tmp_path):
    """100 reloads and 100 swaps. Inputs are cut into blocks, and clients outnumber slots."""
    psutil = pytest.importorskip("psutil")
    bundles = [TEXT_BUNDLE, tuned.merged_bundle(TEXT_BUNDLE, "c")]
    folders = [tuned.adapter(TEXT_BUNDLE, kind) for kind in "ab"]
    text, stop, seen = list(b"It was the best of times"), threading.Event(), Counter()
    models = {}  # each that may ever serve, by name
    for bundle, folder in itertools.product(bundles, [None, *folders]):
        model = tuned.load_language_model(bundle, None, None).requires_grad_(False)
        folder and tuned.merge_adapter(model, folder)
        models.setdefault("x" if folder else NAME, []).append(model)

    def run(model, ids, state=None):
        logits, state = model(torch.tensor([ids]), state)
        return logits[0].numpy(), state

    @functools.cache
    def logprobs(model, ids):
        logits = run(model, list(ids))[0]
        return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(len(ids) - 1), ids[1:]]

    def only_match(name, errors):
        (index,) = [index for index, value in enumerate(errors) if value < 1e-4]
        seen[name, index] += 1
        return index

    def client(id):
        rng, name, state, length = random.Random(id), [NAME, "x"][id % 2], None, 0
        while not stop.wait(0.4 * rng.random()):
            if id < 4:  # one sequence from start to end, across every change
                ids = text[: rng.randint(1, len(text))]
                flags = {"sequence_id": id + 1, "sequence_start": not length, "sequence_offset": length}
                got, each = (
                    logits_of(infer(server, name, ids, **flags)),
                    [run(x, ids, state) for x in models[name]],
                )
                state, length = each[only_match(name, [error(got, x) for x, _ in each])][1], length + len(ids)
                continue
            # More choices than run at once, which must all be of one model.
            asked = {"model": name, "prompt": text, "n": 13, "max_tokens": 0, "echo": True, "logprobs": 0}
            status, record = server.send("/v1/completions", asked, KEY)
            assert status == 200, record
            got = np.array([x["logprobs"]["token_logprobs"][1:] for x in record["choices"]])
            only_match(name, [error(got, [logprobs(x, tuple(text))] * 13) for x in models[name]])

    bundle, folder = put(bundles[0], tmp_path / "bundle"), put(folders[0], tmp_path / "x")
    options = (
        "--api-key=k",
        "--allow-reload",
        f"--adapter=x={folder}",
        "--max-streams=3",
        "--block-tokens=4",
    )
    with in_process(tmp_path, *options, bundle=bundle) as server, ThreadPoolExecutor(6) as pool:
        clients, process, usage = (
            [pool.submit(client, id) for id in range(6)],
            psutil.Process(server.process.pid),
            [],
        )
        try:
            for step in range(1, 101):
                put(bundles[step % 2], bundle)
                put(folders[step // 2 % 2], folder)
                for name in (NAME, "x"):
                    assert change(server, name, "?keep_state=true") == (200, "")
                usage.append((process.memory_info().rss >> 20, len(process.memory_maps(grouped=False))))
        finally:
            stop.set()
        for one in clients:
            one.result()
    (early_mib, early_maps), (late_mib, late_maps) = (np.median(x, 0) for x in np.array_split(usage, 4)[1::2])
    print(
        f"{seen.total()} results; {early_mib} MiB and {early_maps} mappings, then {late_mib} and {late_maps}"
    )
    assert len(seen) == 6
    assert late_mib - early_mib < 10 and late_maps - early_maps < 25

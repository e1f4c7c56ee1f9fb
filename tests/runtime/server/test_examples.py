"""The FastAPI sample, and the examples of docs/serving.md and docs/chat.md."""

import re
import runpy
import shutil

import pytest

from mamba3_runtime import generate
from tests.runtime.serving import NAME, TEXT_BUNDLE, alone, in_thread, solo
from tests.support import ROOT


def test_the_fastapi_sample(monkeypatch):
    pytest.importorskip("fastapi")
    websockets = pytest.importorskip("websockets.sync.client")
    monkeypatch.setenv("BUNDLE", str(TEXT_BUNDLE))
    with in_thread(runpy.run_path(ROOT / "samples" / "fastapi" / "main.py")["app"]) as server:
        want = "".join(generate(alone(), "It was", max_tokens=200, temperature=0.8, seed=1))
        headers = {"Content-Type": "application/json"}
        assert server.send("/story", {"opening": "It was", "seed": 1}, headers) == (200, want)
        asked = {"prompt": "It was", "max_tokens": 200, "temperature": 0.8, "seed": 1}
        assert server.send("/mamba3/v1/completions", asked)[1]["choices"][0]["text"] == want
        assert "no such route" in server.send("/mamba3/v1/nothing")[1]["error"]["message"]
        with websockets.connect(f"ws://{server.address}/next", proxy=None) as socket:
            for piece, history in (("It ", b"It "), ("was", b"It was")):
                socket.send(piece)
                assert socket.recv(20) == alone().tokenizer.decode([solo(history)[-1].argmax()])


def examples(library):
    pages = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("serving.md", "chat.md"))
    blocks = re.findall(r"```python\n(.*?)```", pages, re.S)
    return [block for block in blocks if re.search(rf"(?m)^(from|import) {library}\b", block)]


def test_the_schedulers_example(tmp_path, monkeypatch, capsys):
    shutil.copytree(TEXT_BUNDLE, tmp_path / "bundles" / "tiny-lm")
    monkeypatch.chdir(tmp_path)
    (example,) = examples("mamba3_runtime")
    exec(example, {})
    assert capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("library", ["openai", "tritonclient"])
def test_the_clients_examples(library, request, capsys):
    pytest.importorskip("fastapi")
    pytest.importorskip(library)
    address = request.getfixturevalue("server").address
    assert examples(library)
    for example in examples(library):
        exec(example.replace("127.0.0.1:8000", address).replace("tiny-lm", NAME), {})
        assert capsys.readouterr().out

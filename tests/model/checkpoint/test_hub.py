"""The real huggingface_hub client, against a stand-in for the Hub on loopback."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import tokenizers
import torch
from huggingface_hub import constants

from mamba3_finetune import evaluate
from mamba3_model import Mamba3LM
from mamba3_runtime import load_tokenizer
from tests.model.helpers import golden
from tests.support import CASES, GOLDEN

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        _, repo, _, revision, name = [*self.path.strip("/").split("/"), *[""] * 5][:5]
        path, body = GOLDEN / repo / name, b""
        path = self.server.extras.get(name, path)
        if repo == "gated":
            status, code = 403, "GatedRepo"
        elif repo.isdigit():
            status, code = int(repo), ""
        elif name in self.server.extras and path is None:
            status, code = 403, ""
        elif repo not in CASES:
            status, code = 404, "RepoNotFound"
        elif revision not in ("main", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif not path.is_file():
            status, code = 404, "" if self.server.extras.get("mirror") else "EntryNotFound"
        else:
            status, code, body = 200, "", path.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def extras():
    """More files for every repository, by name."""
    return {}


@pytest.fixture
def requests(tmp_path, monkeypatch, extras):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.extras = [], extras
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.requests
        server.shutdown()


@pytest.mark.parametrize(
    ("case", "name"), [("siso", "pytorch_model.bin"), ("mimo-norm", "model.safetensors")]
)
def test_download_from_one_commit_then_load_offline(requests, monkeypatch, case, name):
    want = golden(case)[0].state_dict()
    torch.testing.assert_close(Mamba3LM.from_pretrained(f"owner/{case}").state_dict(), want, rtol=0, atol=0)
    downloads = [path.split("/resolve/")[1] for verb, path in requests if verb == "GET"]
    assert downloads == ["main/config.json", f"{COMMIT}/{name}"]
    requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(Mamba3LM.from_pretrained(f"owner/{case}").state_dict(), want, rtol=0, atol=0)
    with pytest.raises(OSError, match=r"owner/mimo .* cannot be reached"):
        Mamba3LM.from_pretrained("owner/mimo")
    assert not requests


@pytest.mark.parametrize(
    ("repo", "revision", "message"),
    [
        ("absent", None, "is neither a folder nor"),
        ("gated", None, "is gated"),
        ("siso", "v9", "has no revision"),
    ],
)
def test_refusals(requests, repo, revision, message):
    with pytest.raises(OSError, match=f"owner/{repo} {message}"):
        Mamba3LM.from_pretrained(f"owner/{repo}", revision=revision)


@pytest.mark.parametrize("load", [Mamba3LM.from_pretrained, load_tokenizer])
@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ("401", "hf auth login"),
        ("403", "HTTP 403.*access"),
        ("404", "HTTP 404.*name"),
        ("429", "HTTP 429.*wait"),
        ("500", "HTTP 500.*later"),
        ("503", "HTTP 503.*later"),
        ("gated", "is gated"),
        ("absent", "is neither a folder nor"),
    ],
)
def test_an_answer_from_the_hub_is_not_reported_as_no_connection(requests, monkeypatch, load, repo, message):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between its retries
    with pytest.raises(OSError, match=f"owner/{repo} .*{message}") as caught:
        load(f"owner/{repo}")
    assert "reached" not in str(caught.value) and "\n" not in str(caught.value)


def test_a_tokenizer_is_not_loaded_without_a_file_that_the_hub_refused(requests, extras, tmp_path):
    extras |= {"tokenizer.json": tmp_path / "own.json", "tokenizer_config.json": None}
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(tmp_path / "own.json"))
    with pytest.raises(OSError, match=r"tokenizer_config\.json.*HTTP 403"):
        load_tokenizer("owner/siso")


def test_a_partly_cached_tokenizer_loads_offline_with_a_warning(
    requests, extras, tmp_path, monkeypatch, caplog
):
    extras["tokenizer.json"] = tmp_path / "own.json"
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(tmp_path / "own.json"))
    huggingface_hub.hf_hub_download("owner/siso", "tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer("owner/siso").encode("a") == [0]
    assert "generation_config.json" in caplog.text


def test_a_mirrors_plain_404_means_that_a_file_is_absent(requests, extras, tmp_path):
    extras |= {"mirror": True, "tokenizer.json": tmp_path / "own.json"}
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(tmp_path / "own.json"))
    assert (
        load_tokenizer("owner/siso").files == Mamba3LM.from_pretrained("owner/siso").tokenizer_files.contents
    )


def test_a_mistyped_path_is_not_sent_to_the_hub(requests, tmp_path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match="no such folder"):
        Mamba3LM.from_pretrained("runs/siso")
    assert not requests


def test_a_checkpoint_on_the_hub_has_its_own_tokenizer(requests, extras, tmp_path):
    extras["tokenizer.json"] = own = tmp_path / "own.json"
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, [])).save(str(own))
    (text := tmp_path / "text.txt").write_text("abba")
    assert evaluate("owner/siso", text, device="cpu") == evaluate(
        GOLDEN / "siso", text, tokenizer=own, device="cpu"
    )
    Mamba3LM.from_pretrained("owner/siso").save_pretrained(tmp_path / "copy")
    assert (tmp_path / "copy" / "tokenizer.json").read_bytes() == own.read_bytes()


def test_a_checkpoint_on_the_hub_may_have_no_tokenizer(requests, monkeypatch, caplog):
    def files(repo):
        return Mamba3LM.from_pretrained(repo, a_activation="heavy_tail").tokenizer_files.contents

    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/mimo-norm", name)
    assert not files("owner/siso")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not files("owner/siso") and not caplog.text  # the cache remembers
    assert not files("owner/mimo-norm")
    assert "owner/mimo-norm may have tokenizer.json" in caplog.text

import contextlib
import io
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys

import pytest

from mamba3_runtime import generate
from tests.bundles import golden_bundle
from tests.runtime import tuned
from tests.runtime.chats import PLAIN
from tests.runtime.serving import TEXT_BUNDLE, alone, until

CHAT = ["chat", str(TEXT_BUNDLE), "--device=cpu", f"--chat-template={PLAIN}"]
LETTERS = dict.fromkeys(b"abcdefgh", 100)
ONLY_LETTERS = [f"--logit-bias={id}={bias}" for id, bias in LETTERS.items()]


@pytest.fixture
def piped(mamba3, monkeypatch):
    def run(data, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), newline="\n"))
        return mamba3(*arguments)

    return run


def test_piped_lines_are_turns_that_feed_only_their_own_tokens(piped):
    template = "--chat-template=" + PLAIN.replace(": ", ":")
    options = [
        "--system=Be brief.",
        "--seed=1",
        "--max-tokens=20",
        "--presence-penalty=1",
        "--stats",
        template,
    ]
    code, out, err = piped("Hi\r\n\r\nTwo\\\r\nlinés".encode("utf-8-sig"), *CHAT, *ONLY_LETTERS, *options)
    history, answers, fed, done = "system:Be brief.\n", "", [], 0
    for message in ("Hi", "Two\nlinés"):
        history += f"user:{message}\nassistant:"
        fed.append((str(len(history.encode()) - done), str(len(history.encode()))))
        answer = "".join(
            generate(alone(), history, seed=1, max_tokens=20, presence_penalty=1, logit_bias=LETTERS)
        )
        history, answers = f"{history}{answer}\n", f"{answers}{answer}\n"
        done = len(history) - 2  # the answer's last token has not been fed
    assert (code, out) == (0, answers)
    assert re.findall(r"Fed (\d+) of the prompt's (\d+)", err) == fed and "cut short" in err


def test_an_adapter_brings_its_weights_and_its_template(piped, tmp_path):
    folder = shutil.copytree(tuned.adapter(TEXT_BUNDLE, "a"), tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("{{ messages | join(attribute='content') }}")
    out = piped(b"Ma", *CHAT[:3], "--adapter", folder, "--temperature=0", "--max-tokens=1", *ONLY_LETTERS)[1]
    assert out == "abcdefgh"[tuned.logits(TEXT_BUNDLE, ("a", b"Ma"))[-1][list(LETTERS)].argmax()] + "\n"


def test_answers_follow_a_schema(piped, tmp_path):
    pytest.importorskip("llguidance")
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    out = piped(b"a\nb\n", *CHAT, "--schema", tmp_path / "schema.json")[1]
    assert [json.loads(line) in ("yes", "no") for line in out.splitlines()] == [True, True]
    code, _, err = piped(b"a\n", *CHAT, "--json-object", "--max-tokens=1", "--logit-bias=123=100")
    assert code == 1 and "JSON was cut short" in err


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        (CHAT[:3], b"", "give --chat-template"),
        ([*CHAT, "--chat-template=absent.jinja"], b"", "absent.jinja: No such file"),
        ([*CHAT, "--logit-bias=256=1"], b"", "logit_bias"),
        ([*CHAT, "--chat-template={{ raise_exception('no\x1b[2J') }}"], b"a", "failed: no\ufffd[2J"),
        (CHAT, b"caf\xe9", "must be UTF-8"),
    ],
)
def test_bad_input_gets_one_line(piped, arguments, data, message):
    code, out, err = piped(data, *arguments)
    assert (code, out) == (1, "") and message in err.partition("error: ")[2]


def test_a_bundle_without_a_tokenizer(piped):
    assert "--tokenizer" in piped(b"", "chat", golden_bundle("siso"), *CHAT[2:])[2]


def test_in_a_terminal():
    psutil = pytest.importorskip("psutil")
    leader, follower = pytest.importorskip("pty").openpty()
    command = [
        sys.executable,
        "-m",
        "mamba3_cli",
        *CHAT,
        "--stats",
        "--max-tokens=1000000",
        "--logit-bias=27=100",
    ]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    screen, environment = bytearray(), os.environ | {"TERM": "dumb", "PYTHONUTF8": "1"}

    def interruptible():  # a test run in the background ignores SIGINT, and so would its children
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def shows(text):
        def read():
            while select.select([leader], [], [], 0)[0] and text.encode() not in screen[start:]:
                screen.extend(os.read(leader, 1))
            return text.encode() in screen[start:]

        start = len(screen)
        until(read, 60)

    with contextlib.ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(command, **streams, env=environment, preexec_fn=interruptible)
        )
        for undo, *arguments in ((os.close, leader), (os.close, follower), (process.kill,)):
            stack.callback(undo, *arguments)
        shows(">>> ")
        os.write(leader, b"half a line\\\n")
        shows("... ")
        until(lambda: psutil.Process(process.pid).status() == "sleeping")  # or readline would miss the signal
        process.send_signal(signal.SIGINT)
        shows(">>> ")
        for _ in range(2):
            os.write(leader, b"Hi\n")
            start = len(screen)
            shows("\ufffd" * 3)
            assert b"\x1b" not in screen[screen.index("\ufffd".encode(), start) :]
            process.send_signal(signal.SIGINT)
            shows(">>> ")
        os.write(leader, b"\x04")
        assert process.wait(20) == 0 and b"Traceback" not in screen

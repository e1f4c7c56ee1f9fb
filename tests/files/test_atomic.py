import errno
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import mamba3_files
from mamba3_files import atomic_file, atomic_folder, read_json


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()
    }


def fill(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_in_any_encoding(tmp_path, encoding):
    text = json.dumps({"name": "é"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"name": "é"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b'{\n"a" 1}', "line 2"),
        (b'"\xe9"', "UTF-8"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
    ],
)
def test_bad_json_is_named(tmp_path, data, message):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(ValueError, match=rf"a\.json .*{message}"):
        read_json(tmp_path / "a.json")


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    fill(tmp_path, a="old")
    with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / "a") as path:
        path.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": "old"}
    with atomic_file(tmp_path / "a") as path:
        path.write_text("new")
    assert contents(tmp_path) == {"a": "new"}


def test_an_interrupted_folder_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "out") as folder:
        fill(folder, a="half")
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("mine", [{}, {"notes": "mine"}])
@pytest.mark.parametrize("inside", [False, True])
def test_a_folder_loses_only_what_is_replaced(tmp_path, monkeypatch, mine, inside):
    fill(tmp_path / "out", a="old", shard1="old", **mine)
    monkeypatch.chdir(tmp_path / "out" if inside else tmp_path)
    target = Path("." if inside else "out")
    with atomic_folder(target, replaces=["shard*"]) as folder:
        fill(folder, a="new", b="new")
    assert contents(target) == {"a": "new", "b": "new", **mine}
    assert os.listdir(tmp_path) == ["out"] and len(os.listdir(target)) == 2 + len(mine)


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_between_moves_is_rolled_back(tmp_path, monkeypatch, failing):
    calls = iter(range(99))

    def rename(origin, destination):
        if next(calls) == failing:
            raise PermissionError
        os.rename(origin, destination)

    fill(tmp_path / "out", a="old", b="old", notes="mine")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(PermissionError), atomic_folder(tmp_path / "out") as folder:
        fill(folder, a="new", b="new")
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["out"]


WRITER = """if True:
    import os, pathlib, signal, sys
    from mamba3_files import atomic_file, atomic_folder

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    kind, target, number, moment = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    moments, rename = iter(range(99)), pathlib.Path.rename

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), number)

    pathlib.Path.rename = lambda *paths: (rename(*paths), tick())
    with (atomic_folder if kind == "folder" else atomic_file)(target) as path:
        for file in (path / "a", path / "b") if kind == "folder" else [path]:
            file.write_text("new")
        tick()
"""
OLD, NEW = ({"a": text, "b": text, "notes": "mine"} for text in ("old", "new"))


def signalled(kind, target, number, moment):
    """A writer that gets a signal while it writes (moment 0), or after that many of its moves."""
    command = [sys.executable, "-c", WRITER, kind, target, str(int(number)), str(moment)]
    assert subprocess.run(command, capture_output=True).returncode == -number


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
@pytest.mark.parametrize(("kind", "moment"), [("file", 0), ("folder", 0), ("folder", 2)])
def test_a_signal_ends_the_process_with_a_whole_result_and_no_litter(tmp_path, number, kind, moment):
    fill(out := tmp_path / "out", **OLD)
    signalled(kind, out if kind == "folder" else out / "a", number, moment)
    assert contents(out) == (NEW if moment else OLD)
    assert os.listdir(tmp_path) == ["out"] and sorted(os.listdir(out)) == sorted(OLD)


@pytest.mark.parametrize("moment", range(5))
def test_a_killed_write_is_finished_or_discarded(tmp_path, moment):
    fill(out := tmp_path / "out", **OLD)
    signalled("folder", out, signal.SIGKILL, moment)
    fill(out, later="mine")
    mamba3_files.recover(out)
    assert contents(out) == (NEW if moment else OLD) | {"later": "mine"}
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["a", "b"])
def test_recovery_keeps_a_file_that_was_written_since_the_kill(tmp_path, name):
    fill(out := tmp_path / "out", **OLD)
    signalled("folder", out, signal.SIGKILL, 1)
    fill(out, **{name: "by the user"})
    mamba3_files.recover(out)
    assert contents(out)[name] == "by the user" and "new" not in contents(out).values()


def test_the_next_write_removes_a_dead_writers_files_and_leaves_a_live_ones(tmp_path):
    with atomic_file(tmp_path / "a") as live:
        live.write_text("last")
        signalled("file", tmp_path / "a", signal.SIGKILL, 0)
        with atomic_file(tmp_path / "a") as path:
            path.write_text("first")
    assert contents(tmp_path) == {"a": "last"} and os.listdir(tmp_path) == ["a"]


def test_a_programs_own_handler_is_called_and_the_write_goes_on(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, handler := lambda number, _: seen.append(number))
    with atomic_file(tmp_path / "a") as path:
        signal.raise_signal(signal.SIGTERM)
        path.write_text(str(len(seen)))
    assert signal.signal(signal.SIGTERM, previous) is handler and contents(tmp_path) == {"a": "1"}


def test_moves_that_cannot_be_undone_are_finished_later(tmp_path, monkeypatch):
    fill(out := tmp_path / "out", **OLD)
    renames = iter([os.rename])
    with monkeypatch.context() as patch, pytest.raises(OSError), atomic_folder(out) as folder:
        patch.setattr(Path, "rename", lambda *paths: next(renames, lambda *_: os.listdir(out / "x"))(*paths))
        fill(folder, a="new", b="new")
    mamba3_files.recover(out)
    assert contents(out) == NEW and os.listdir(tmp_path) == ["out"]


def test_a_pipe_or_a_device_is_never_replaced_by_a_file(tmp_path):
    """As root, a path such as /dev/null could be."""
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"), atomic_file(pipe) as temporary:
        temporary.write_text("new")
    assert pipe.is_fifo() and os.listdir(tmp_path) == ["pipe"]


def test_a_file_system_that_cannot_sync_a_folder_can_be_written(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_folder(tmp_path / "new") as folder:
        fill(folder, a="new")
    assert contents(tmp_path) == {"new/a": "new"}


@pytest.mark.parametrize("write", [atomic_file, atomic_folder])
def test_a_tilde_is_the_home_folder_as_it_is_for_recover(tmp_path, monkeypatch, write):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with write("~/new") as temporary:
        temporary.touch()
    assert os.listdir(tmp_path) == ["home"] and os.listdir(tmp_path / "home") == ["new"]

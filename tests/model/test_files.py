import json
import os
from pathlib import Path

import pytest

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

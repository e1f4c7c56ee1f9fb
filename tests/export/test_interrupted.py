"""Writing again after a process was killed while it replaced a folder that holds a user's file."""

import shutil
import signal
import subprocess
import sys

import pytest

from mamba3_export import export_triton
from mamba3_runtime import Runtime
from tests.runtime.targets import TEXT_BUNDLE

REWRITE = """if True:
    import os, pathlib, shutil, signal, sys
    from mamba3_files import atomic_folder

    def rename(origin, destination):
        os.rename(origin, destination)
        if origin.name == sys.argv[2]:
            os.kill(os.getpid(), signal.SIGKILL)

    pathlib.Path.rename = rename
    with atomic_folder(sys.argv[1]) as folder:
        shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("notes"))
"""


@pytest.mark.parametrize("marker", ["manifest.json", "config.pbtxt"])
def test_the_next_run_takes_the_folder_and_keeps_the_users_file(tmp_path, quick_export, marker):
    is_bundle = marker == "manifest.json"
    path = (
        shutil.copytree(TEXT_BUNDLE, tmp_path / "bundle")
        if is_bundle
        else export_triton(TEXT_BUNDLE, tmp_path)
    )
    (path / "notes").write_text("mine")
    assert subprocess.run([sys.executable, "-c", REWRITE, path, marker]).returncode == -signal.SIGKILL
    assert not (path / marker).exists()
    if is_bundle:
        Runtime.load(quick_export(path), "onnxruntime", device="cpu").close()
    else:
        assert (export_triton(TEXT_BUNDLE, tmp_path) / marker).exists()
    assert (path / "notes").read_text() == "mine" and list(tmp_path.iterdir()) == [path]

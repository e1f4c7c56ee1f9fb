"""A runtime on a CPU in the child of a server that loads its model before it forks."""

import os
import subprocess
import sys

import pytest

from mamba3_plugins.native.cpu.library import SWITCH
from tests.bundles import golden_bundle

PROGRAM = """
import os, signal, sys
from mamba3_runtime import Runtime

runtime = Runtime.load(sys.argv[1], device="cpu")
stream = runtime.open()
stream.feed([1, 2, 3])
want = stream.fork().feed([5] * 40)
if not (child := os.fork()):
    signal.alarm(20)
    assert (stream.feed([5] * 40) == want).all()
    runtime.reload(sys.argv[1], keep_state=True)
    runtime.close()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0 and (stream.feed([5] * 40) == want).all()
"""


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_the_child_runs_reloads_and_exits(kernels):
    command = [sys.executable, "-c", PROGRAM, golden_bundle("siso")]
    environment = os.environ | {SWITCH: kernels, "OMP_NUM_THREADS": "2"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""Bundles of the golden cases, exported once a test run. Copy one before you change it."""

import atexit
import functools
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from filelock import FileLock

from tests.support import GOLDEN, expected


@functools.cache
def _root():
    """A folder that the run's xdist workers share, and that the last of them to leave removes."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID") or uuid.uuid4().hex
    root = Path(tempfile.gettempdir()) / f"mamba3-bundles-{run}"
    claim = root / f"{os.getpid()}.user"
    claim.mkdir(parents=True)

    @atexit.register
    def leave():
        claim.rmdir()
        if not any(root.glob("*.user")):
            shutil.rmtree(root, ignore_errors=True)

    return root


def golden_bundle(case, dtype="f32", quantize=None):
    """The path of the case's bundle. It has no tokenizer."""
    from mamba3_export import export_checkpoint

    path = _root() / "-".join(filter(None, (case, dtype, quantize)))
    with FileLock(f"{path}.lock"):
        if not path.exists():
            export_checkpoint(
                GOLDEN / case, path, dtype=dtype, quantize=quantize, a_activation=expected(case)[1]
            )
    return path

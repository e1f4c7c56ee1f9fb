import re
import runpy
import sys

import pytest

from tests.support import ROOT


@pytest.mark.large
def test_the_sample_lowers_the_loss_of_streams_that_stay_open(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tritonclient")
    monkeypatch.setattr(sys, "argv", ["main.py", str(tmp_path / "run"), "--steps=8"])
    runpy.run_path(str(ROOT / "samples" / "update" / "main.py"), run_name="__main__")
    before, after = map(
        float, re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()
    )
    assert after < before - 0.1

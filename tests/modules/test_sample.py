import re
import runpy
import sys

import pytest

from tests.support import ROOT


def test_the_digits_sample(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(sys, "argv", ["main.py", str(tmp_path / "bundle"), "--steps=60", "--images=10"])
    runpy.run_path(str(ROOT / "samples/digits/main.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"accuracy: (.*)%", printed)[1]) > 40  # chance is 10
    assert printed.count("10 of 10 verdicts as offline") == 2


@pytest.mark.large
def test_the_denoiser_sample(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "samples/denoise")
    monkeypatch.setattr(sys, "argv", ["main.py", str(tmp_path / "bundle"), "--steps=60", "--clips=2"])
    runpy.run_path(str(ROOT / "samples/denoise/main.py"), run_name="__main__")
    printed = capsys.readouterr().out
    noisy, denoised = map(float, re.search(r"SI-SDR: (.*) dB noisy, (.*) dB", printed).groups())
    assert denoised > noisy + 1 and "at most 20.0 ms" in printed


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/modules.md").read_text("utf-8"), re.S)
    exec(example, {"__name__": "example"})
    assert capsys.readouterr().out == "(1, 4) (1,)\n"

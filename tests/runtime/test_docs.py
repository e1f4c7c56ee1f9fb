import re
import shutil

import pytest

from tests.runtime.targets import TEXT_BUNDLE
from tests.support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/runtime.md", "docs/sampling.md", "docs/prefix-cache.md"])
def test_the_runtime_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(TEXT_BUNDLE, tmp_path / "bundles" / "tiny-lm")
    monkeypatch.chdir(tmp_path)
    for example in re.findall(
        r"```python\n(from mamba3_runtime .*?)```", (ROOT / page).read_text("utf-8"), re.S
    ):
        exec(example, {})
    assert capsys.readouterr().out

"""The CPU benchmark runs, and times nothing that is wrong."""

import json
import sys

import pytest

from benchmarks import cpu
from mamba3_model import Mamba3LM
from tests.bundles import golden_bundle
from tests.support import GOLDEN


@pytest.fixture
def run(monkeypatch, tmp_path):
    """The command, with a golden case and its ready bundle in place of the sample."""

    def run(*more):
        for name in cpu.THREAD_VARIABLES:
            monkeypatch.setenv(name, "1")
        monkeypatch.setattr(cpu, "SAMPLE", GOLDEN / "siso")
        monkeypatch.setattr(
            cpu, "export", lambda *_, quantize=None, **__: golden_bundle("siso", "f32", quantize)
        )
        monkeypatch.setattr(cpu, "PAUSE_SECONDS", 0)
        path = tmp_path / "figures.json"
        monkeypatch.setattr(
            sys, "argv", [*f"cpu --model sample --threads 1 --seconds 1 --json {path}".split(), *more]
        )
        cpu.main()
        return json.loads(path.read_text())

    return run


def test_every_row_is_checked_and_held_against_the_fastest_products(run):
    figures = run()
    assert [row["name"] for row in figures["rows"]] == [f"sample {call}" for call in cpu.CALLS]
    for row in figures["rows"]:
        ours, _, eager, *products = row["ms"].values()
        assert 0 < row["error"] < cpu.BOUND and len(products) == 4
        assert (row["speedup"], row["over_floor"]) == (eager / ours, ours / min(products))


def test_a_wrong_result_is_not_timed(run, monkeypatch, tmp_path):
    golden_bundle("siso")  # before the reference is given the other form of A
    load = Mamba3LM.from_pretrained
    monkeypatch.setattr(Mamba3LM, "from_pretrained", lambda path, dtype: load(path, dtype, "softplus"))
    with pytest.raises(SystemExit, match="sample decode, 1 x 1 is wrong"):
        run()
    assert not any(tmp_path.iterdir())


@pytest.mark.large
def test_quantised_bundles_are_checked_timed_and_weighed_beside_the_others(run):
    rows = run("--quantized")["rows"]
    ways = {f"{way}, {kind}" for way in ("ours", "standard") for kind in cpu.STORAGE}
    for row in rows[: len(cpu.CALLS)]:
        assert row["ms"].keys() == ways and 0 < row["error"] < cpu.BOUND
    weighed = {row["name"].removeprefix("sample memory, "): row["MiB"] for row in rows[len(cpu.CALLS) :]}
    assert weighed.keys() == ways and all(10 < x["resident"] <= x["peak"] for x in weighed.values())

"""The parts of the GPU benchmark that need no GPU."""

import sys
from dataclasses import asdict
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import layers, peer
from benchmarks.chart import chart, grid
from benchmarks.rows import Row, checked


def test_the_peer_is_taken_at_its_best():
    row = Row("scan", 0, 0.5, 0, 0, floor_ms=0.1)
    assert row.ratio is None and row.share == pytest.approx(0.2)
    row.peer_recorded_ms = 2
    assert row.ratio == 4
    row.peer_ms = 1.5
    assert row.ratio == 3


def test_the_peer_loads_twice_without_running_its_init(tmp_path, monkeypatch):
    (tmp_path / "mamba_ssm").mkdir()
    (tmp_path / "mamba_ssm" / "__init__.py").write_text("import an_extension_that_is_not_built")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("mamba_ssm", None)
        assert peer.load(autotune=True) and peer.load(autotune=True)


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(SystemExit, match="scan is wrong"):
        checked("scan", torch.full((4,), wrong), torch.ones(4))


def test_floors_count_each_byte_once_and_each_rank():
    size, flop = layers.least(layers.SISO, 8, 2048)
    assert size == 8 * 2048 * (8672 + 4096) * 2
    assert layers.least(layers.MIMO, 8, 2048)[1] == 4 * flop
    assert layers.state_bytes(layers.SISO, 128) == 2**28 * 9 / 8


def test_the_chart_has_a_bar_for_each_ratio_and_keeps_names_as_text():
    rows = [Row("a <b>", 0, 1, 0, 0, 3), Row("alone", 0, 1, 0, 0), Row("c & d", 0, 2, 0, 0, 3)]
    svg = ElementTree.fromstring(
        chart({"gpu": "<X>", "rows": [asdict(r) | {"ratio": r.ratio} for r in rows]})
    )
    first, second = (int(bar.get("width")) for bar in svg if bar.get("opacity"))
    assert first == 2 * second
    assert {"a <b>", "c & d", "3.00", "1.50"} <= set(svg.itertext())


def test_the_grid_places_each_size_and_leaves_out_the_padded_ones():
    names = [
        "H32 P16 N128, 8 x 2048, forward",
        "H32 P24 N32, 8 x 2048, forward",
        "H32 P128 N16, 8 x 2048, with backward",
    ]
    rows = [
        {"name": name, "ratio": ratio, "ours_ms": 1}
        for name, ratio in zip(names, (2.5, 7.7, None), strict=True)
    ]
    svg = ElementTree.fromstring(grid({"gpu": "<X>", "rows": rows}))
    places = {text.text: (text.get("x"), text.get("y")) for text in svg if text.get("font-size") == "17"}
    assert places == {"2.5": ("304", "90"), "–": ("472", "282")}

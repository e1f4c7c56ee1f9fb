"""The benchmark of quantised weights, on a tiny model and a CPU."""

import pytest

from benchmarks import finetune, quantized, sizes


def test_each_row_is_checked_and_stands_beside_bf16(monkeypatch):
    monkeypatch.setitem(sizes.SIZES, "siso-tiny", (64, 1, 128))
    monkeypatch.setattr(sizes, "VOCAB_SIZE", 256)
    calls = [(2, 1), (1, 16)]
    first, _, third, *_, last = quantized.beside_bf16(quantized.inference("siso-tiny", calls, "cpu"))
    assert first["least_ms"] <= first["ms"] <= first["most_ms"]
    assert first["speed_up"] == 1 and third["speed_up"] == pytest.approx(first["ms"] / third["ms"], rel=0.01)
    assert (last["weights"], last["work"]) == ("int4", "prefill, 1 x 16") and last["error"] < 1e-4

    monkeypatch.setattr(finetune, "VOCAB_SIZE", 256)
    monkeypatch.setattr(finetune, "LENGTH", 16)
    monkeypatch.setattr(finetune, "measure", lambda step: (step(), step(), (1.0, 2.0))[2])
    assert quantized.lora("siso-tiny", "int8", False, "cpu") == {
        "work": "LoRA, 1 x 16",
        "ms": 1,
        "peak_gib": 2,
    }

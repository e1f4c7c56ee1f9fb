"""The quantiser, the stored layout and the reference layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import quantize, quantize_language_model
from mamba3_model.layers import quantized
from mamba3_plugins.quantized import Packing
from tests.model.helpers import golden
from tests.support import error


@settings(max_examples=60)
@given(
    bits=st.sampled_from([4, 8]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    columns=st.integers(1, 200),
    tail=st.integers(0, 2),
    size=st.sampled_from([0, 1e-6, 1e-3, 1, 1e3]),
    shift=st.sampled_from([-5, 0, 5]),
)
def test_the_stored_tensors_mean_what_the_docs_say(bits, dtype, columns, tail, size, shift):
    torch.manual_seed(columns)
    weight, packing = (
        ((torch.randn(5, columns) + shift) * size).to(dtype),
        Packing(bits, 64, 5, columns, tail),
    )
    stored = quantize(weight, packing)
    assert {part: tuple(x.shape) for part, x in stored.named_buffers()} == packing.shapes
    assert stored.scales.dtype == dtype and (stored.scales > 0).all()
    planes = np.unpackbits(stored.codes.numpy(), -1, bitorder="little").reshape(5 - tail, -1, bits)
    codes = planes @ 2 ** np.arange(bits)
    assert codes.max() <= packing.highest and (codes[:, columns:] == packing.zero).all()
    scales = stored.scales.double().numpy().repeat(64, 1)
    values = np.concatenate([((codes - packing.zero) * scales)[:, :columns], weight[5 - tail :].double()])
    assert np.array_equal(stored.dequantize(dtype=torch.float32), values)
    assert np.array_equal(stored.dequantize(2, 4, torch.float32), values[2:4])
    if (size, dtype) != (1e-6, torch.float16):  # whose scales are a few subnormal steps
        assert error(values, weight) < {8: 1e-2, 4: 0.15}[bits]


def test_the_search_for_scales_beats_taking_the_largest_weight():
    torch.manual_seed(0)
    weight = torch.randn(256, 64)
    scales = weight.abs().amax(1, keepdim=True) / 7
    plain = error((weight / scales).round() * scales, weight)
    assert error(quantize(weight, Packing(4, 64, 256, 64)).dequantize(), weight) < 0.92 * plain


def test_a_product_in_pieces(monkeypatch):
    monkeypatch.setattr(quantized, "_PIECE", 3 * 70)
    weight, x, bias = (
        quantize(torch.randn(11, 70), Packing(4, 64, 11, 70, 4)),
        torch.randn(2, 70),
        torch.randn(11),
    )
    assert error(weight.linear(x, bias), F.linear(x, weight.dequantize(), bias)) < 1e-6


def test_a_model_is_built_from_its_own_tensors_and_from_no_others(tmp_path):
    model, want = golden("mimo")
    packed = quantize_language_model(model, "int4")
    assert packed.lm_head.weight is packed.backbone.embedding.weight
    packings = {name: x.packing for name, x in quantized.quantized_weights(packed).items()}
    again = Mamba3LM.from_weights(model.config, tensors := packed.state_dict(), None, packings)
    assert torch.equal(again(want["input_ids"]).logits, packed(want["input_ids"]).logits)
    name = "backbone.layers.0.mlp.fc1.weight"
    with pytest.raises(ValueError, match=r"fc1\.weight\.scales' is missing, or does not fit"):
        Mamba3LM.from_weights(model.config, tensors | {f"{name}.scales": torch.ones(1)}, None, packings)
    with pytest.raises(ValueError, match="checkpoint can't hold quantised weights"):
        packed.save_pretrained(tmp_path / "saved")
    assert not any(tmp_path.iterdir())

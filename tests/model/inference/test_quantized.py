"""Quantised language models on the kernels, against the float32 model on the same weights."""

import copy

import pytest
import torch

from mamba3_files.adapters import Factors
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_model.checkpoint.quantizer import dequantize_language_model, quantize, quantize_language_model
from mamba3_model.inference.adapters import AdapterBank
from mamba3_model.inference.fused import FusedLM
from mamba3_model.layers.quantized import QuantizedWeight
from mamba3_model.ops import gpu, quantized
from mamba3_plugins.dense import matmul, qualify
from mamba3_plugins.quantized import Packing
from tests.kernels import TORCH_DTYPES, Bench, bench, empty_cache, gpu_bench, pool_for
from tests.support import LOGITS_BOUND, error

__all__ = ["bench", "empty_cache", "gpu_bench"]
large = pytest.mark.large


def models(mode, dtype, width, **changes):
    torch.manual_seed(0)
    sizes = {"d_model": width, "n_layer": 2, "d_intermediate": 2 * width, "vocab_size": 150}
    layer = {"ssm_cfg": {"layer": "Mamba3", "d_state": 8, "headdim": 4}, "a_activation": "heavy_tail"}
    model = Mamba3LM(Mamba3Config.from_dict(sizes | layer | changes), dtype=TORCH_DTYPES[dtype])
    model = quantize_language_model(model, mode).requires_grad_(False)
    return model, dequantize_language_model(copy.deepcopy(model)).requires_grad_(False)


@pytest.mark.parametrize(
    "mode, dtype, width, changes",
    [
        ("int4", "bf16", 64, {}),
        pytest.param("int8", "f16", 72, {"tie_embeddings": False, "rms_norm": False}, marks=large),
        pytest.param("int4", "f32", 36, {"projection_bias": True}, marks=large),
        pytest.param("int8", "bf16", 18, {}, marks=large),  # whose rows are too ragged for matvec.cu
    ],
)
def test_prompts_and_steps_with_and_without_an_adapter(bench, monkeypatch, mode, dtype, width, changes):
    model, exact = models(mode, dtype, width, **changes)
    ids, place = torch.randint(150, (9, 10)), bench.torch_device
    factors = {
        name: Factors(
            *(0.1 * torch.randn(2, size).numpy() for size in exact.get_submodule(name).weight.shape[::-1])
        )
        for name in ("backbone.layers.0.mixer.in_proj", "backbone.layers.1.mlp.fc2")
    }
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "device_of", lambda tensor: None)
        base = exact(ids).logits
        for name, (down, up) in factors.items():
            exact.get_submodule(name).weight += torch.tensor(up.T @ down)
        adapted = exact(ids).logits
    assert error(adapted, base) > 2 * LOGITS_BOUND[dtype]

    monkeypatch.setenv("MAMBA3_ROUTE", "general")
    monkeypatch.setattr(quantized, "PIECE_WEIGHTS", {"cpu": 1, "cuda": 1})  # 64 rows at a time
    monkeypatch.setattr(matmul, "MAX_TOKENS", 48)  # so that the first call is a long prompt
    monkeypatch.setattr(qualify, "matmul", qualify.matmul.__wrapped__)
    monkeypatch.setattr(QuantizedWeight, "_unpack", None)  # nothing may fall back to PyTorch
    fused, bank = FusedLM(model.to(place), pool_for(model, 9, "f32")), AdapterBank(model, 9)
    bank.add(1, factors)
    bank.of_slot.fill_(1)
    for want, adapters in ((base, None), (adapted, bank)):
        for slot in range(9):
            fused.pool.clear(slot)
        for rows, first, last in ((9, 0, 6), (9, 6, 7), (3, 7, 9), (1, 9, 10)):
            slots = torch.arange(rows, dtype=torch.int32, device=place)
            positions = torch.arange(last - first, device=place).expand(rows, -1)
            given = ids[:rows, first:last].int().to(place)
            got = fused(given, slots, torch.full_like(slots, last - first), positions, adapters)
            assert got.dtype == torch.float32 and error(got, want[:rows, first:last]) < LOGITS_BOUND[dtype]


def test_kernels_that_fail_their_check_leave_the_work_to_pytorch(bench, empty_cache, monkeypatch):
    weight = quantize(torch.randn(70, 64).bfloat16(), Packing(4, 64, 70, 64, 2)).to(bench.torch_device)
    for name, value in ("QUALIFIED", ()), ("_verdicts", {}), ("matvecs", qualify.matvecs.__wrapped__):
        monkeypatch.setattr(qualify, name, value)
    for name in ("matmul", "tilings"):
        monkeypatch.setattr(qualify, name, getattr(qualify, name).__wrapped__)
    for name in ("matmul_fault", "matvec_fault", "dequantize_fault"):
        monkeypatch.setattr(qualify, name, lambda *sizes: "it is wrong")
    monkeypatch.setattr(gpu, "run", None)
    x = torch.randn(20, 64, device=bench.torch_device).bfloat16()
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:
        assert error(weight.linear(x), x.double() @ weight.dequantize().double().T) < 4e-3
    assert len(caught) == 2 + len(matmul.tilings("bf16", weight.packing, bench.device.target.arch))
    ids = torch.tensor([[3, 1]], device=bench.torch_device)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert torch.equal(quantized.lookup(weight, ids), weight.dequantize(dtype=torch.float32)[ids])


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_embedded_rows_reach_the_residual_unrounded(bench, dtype):
    table = torch.randn(70, 72).to(TORCH_DTYPES[dtype])
    weight = quantize(table, Packing(8, 64, 70, 72)).to(bench.torch_device)
    ids = torch.tensor([[3, 69, 0]], device=bench.torch_device)
    assert torch.equal(quantized.lookup(weight, ids).float(), weight.dequantize(dtype=torch.float32)[ids])


@pytest.mark.gpu
@pytest.mark.parametrize("bits, block", [(4, 64), (8, 128)])
@pytest.mark.parametrize("rows, columns, tail", [(8672, 2048, 224), (2048, 3824, 0), (50257, 768, 0)])
def test_products_of_full_size_repeat_bit_for_bit(gpu_bench, rows, columns, tail, bits, block):
    torch.manual_seed(0)
    floats = torch.randn(rows, columns, device="cuda").bfloat16()
    weight = quantize(floats, Packing(bits, block, rows, columns, tail))
    for tokens in (
        1,
        8,
        9,
        16,
        17,
        48,
        64,
        100,
        128,
        160,
        257,
        384,
        500,
        768,
        matmul.MAX_TOKENS,
        matmul.MAX_TOKENS + 1,
    ):
        x = torch.randn(tokens, columns, device="cuda").bfloat16()
        first, *others = (quantized.product(x, weight, wide=True, overlap=True) for _ in range(4))
        assert error(first, x.double() @ weight.dequantize().double().T) < 1e-4, tokens
        assert all(torch.equal(first, other) for other in others), tokens


@pytest.mark.parametrize("bits", [4, 8])
def test_bf16_kernels_round_weights_of_any_size_as_pytorch_does(bench, bits):
    torch.manual_seed(0)
    sizes = torch.cat([torch.zeros(1), 2.0 ** torch.arange(-70, 25, 3)])
    floats = (torch.randn(len(sizes), 64) * sizes[:, None]).bfloat16()
    weight = quantize(floats, Packing(bits, 64, *floats.shape)).to(bench.torch_device)
    want, eye = weight.dequantize(), torch.eye(64, dtype=torch.bfloat16, device=bench.torch_device)
    assert torch.equal(next(quantized.pieces(weight, torch.bfloat16))[1], want)
    for tokens in (1, 20):
        assert torch.equal(quantized.product(eye[-tokens:], weight), want.T[-tokens:])


@pytest.mark.parametrize("bits", [4, 8])
def test_bf16_scales_are_exact_to_their_stated_limits_and_never_finite_and_wrong_above(monkeypatch, bits):
    Bench("twin", monkeypatch)
    weight = quantize(torch.linspace(-1, 1, 64).expand(3, -1).bfloat16(), Packing(bits, 64, 3, 64))
    weight.scales[:, 0] = torch.tensor([2.0**-94 * 129 / 128, 2.0**27 * 255 / 256, 2.0**27])
    got = next(quantized.pieces(weight, torch.bfloat16))[1]
    assert torch.equal(got[:2], weight.dequantize()[:2])
    assert not quantized.product(torch.ones(1, 64).bfloat16(), weight)[0, 2].isfinite()

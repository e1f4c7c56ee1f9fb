"""The fused linear layer for a few tokens, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from mamba3_model.ops import gpu
from mamba3_plugins import dense
from tests.kernels import TORCH_DTYPES
from tests.support import error


@pytest.mark.parametrize("kind", dense.MATVEC_KINDS)
@pytest.mark.parametrize(
    "dtype, columns, layer_norm, tokens",
    [("bf16", 2048, False, 3), ("f16", 200, True, 7), ("f32", 36, False, 2), ("bf16", 768, False, 1)],
)
def test_each_kind_for_a_few_tokens(bench, kind, dtype, columns, layer_norm, tokens):
    torch.manual_seed(0)
    rows, narrow = 21, TORCH_DTYPES[dtype]

    def random(*size, dtype=torch.float32):
        return bench.empty(size, dtype).copy_(torch.randn(size))

    weight, gain, bias = (
        random(rows * (1 + (kind == "gate")), columns, dtype=narrow),
        random(columns),
        random(columns),
    )
    plan = dense.matvec(kind, dtype, rows, columns, layer_norm, 1e-5, tokens)
    bench.device.load(*plan.kernels)
    if kind == "add":
        x, got = random(tokens, columns, dtype=narrow), random(tokens, rows)
        want = got + x.double() @ weight.double().T
        gpu.run(bench.device, plan, weight=weight, input=x, residual=got)
    elif kind == "linear":
        x, got = random(tokens, columns, dtype=narrow), bench.empty((tokens, rows), narrow)
        want = x.double() @ weight.double().T
        gpu.run(bench.device, plan, weight=weight, input=x, out=got)
    else:
        x, got = (
            random(tokens, columns),
            bench.empty((tokens, rows), torch.float32 if kind == "logits" else narrow),
        )
        normed = (
            F.layer_norm(x, [columns], gain, bias) if layer_norm else F.rms_norm(x, [columns], gain, 1e-5)
        )
        want = normed.to(narrow).double() @ weight.double().T
        want = want[:, :rows] * F.silu(want[:, rows:]) if kind == "gate" else want
        result = {"logits" if kind == "logits" else "out": got}
        gpu.run(bench.device, plan, weight=weight, residual=x, norm_weight=gain, norm_bias=bias, **result)
    assert error(got, want) < {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}[dtype]

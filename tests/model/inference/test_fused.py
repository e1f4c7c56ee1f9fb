"""The fused model under a live runtime. tests/plugins compares its results with the golden cases."""

import pytest
import torch

from mamba3_finetune import add_lora
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_runtime import Runtime
from tests.kernels import bench

__all__ = ["bench"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.backbone.layers[0].mixer.register_forward_hook(print), "mixer has a hook"),
        (lambda m: add_lora(m, 2), "merge it first"),
    ],
)
def test_code_that_is_added_later_is_not_skipped(bench, change, message):
    torch.manual_seed(0)
    model = Mamba3LM(Mamba3Config(16, 1, 32, 0, {"d_state": 8, "headdim": 8}), bench.torch_device)
    with Runtime.from_module(model) as runtime:
        stream = runtime.open()
        stream.feed([1])
        change(model)
        with pytest.raises(ValueError, match=message):
            stream.feed([2])

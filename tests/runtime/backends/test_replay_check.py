"""What a live module may do inside a CUDA graph. Here the CPU stands for the GPU, and "meta" for the host."""

import pytest
import torch

from mamba3_runtime.backends.pytorch.module import _ReplayCheck


@pytest.mark.parametrize(
    "work, found, writes_weights",
    [
        (lambda x, weight: torch.cat([x, weight]).mul_(2).split(2), "", False),
        (lambda x, weight: x[torch.ones(2, dtype=torch.long)], "", False),
        (lambda x, weight: x.sort().values.max(0), "", False),
        (lambda x, weight: x[x > 0], "index", False),
        (lambda x, weight: x.sum().item(), "_local_scalar_dense", False),
        (lambda x, weight: x.to("meta"), "_to_copy", False),
        (lambda x, weight: weight[1:].add_(1), "", True),
        (lambda x, weight: torch.add(x, x, out=weight), "", True),
        (lambda x, weight: torch._foreach_add_([x, weight], 1), "", True),
    ],
)
def test_it_finds_waits_other_devices_and_writes_to_weights(work, found, writes_weights):
    x, weight = torch.ones(4), torch.ones(4)
    with _ReplayCheck(x.device, [weight]) as check:
        work(x, weight)
    assert (check.found, check.writes_weights) == (found, writes_weights)

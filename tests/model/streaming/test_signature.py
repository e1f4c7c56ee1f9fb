import numpy as np
import torch
from torch import nn

from mamba3_export import export
from mamba3_runtime import Runtime
from tests.modules import zoo
from tests.support import error


class Awkward(nn.Module):
    """Names that the tracer also uses, tied and loose tensors, a written input and an unread one."""

    def __init__(self):
        super().__init__()
        self.mixer, self.first, self.second = zoo.layer(), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight, self.gain, self.loose = (
            self.first.weight,
            nn.Parameter(torch.tensor(2.0)),
            torch.randn(8),
        )
        self.register_buffer("order", torch.tensor([1, 0, 3]))

    def forward(self, *, add, mask, pixels, unused):
        add += 1
        h = self.mixer(self.second(self.first(add * self.gain + self.loose + pixels / 255)) * mask[..., None])
        return {"linear": h, "view": h, "mul": h[..., self.order] > 0, "echo": mask}

    def example(self, batch, time):
        return {
            "add": torch.randn(batch, time, 8),
            "mask": torch.rand(batch, time) > 0.3,
            "pixels": torch.randint(255, (batch, time, 8), dtype=torch.uint8),
            "unused": torch.zeros(batch, time),
        }


def test_an_awkward_module(tmp_path):
    torch.manual_seed(0)
    module = Awkward()
    example, inputs = module.example(2, 5), zoo.sequence(module, 9)
    want, kept = zoo.offline(module, inputs), example["add"].clone()
    export(module, tmp_path, example_inputs=example)
    for runtime in (Runtime.load(tmp_path, device="cpu"), Runtime.from_module(module, example)):
        stream = runtime.open()
        pieces = [stream.feed(zoo.frames(inputs, *span)) for span in ((0, 1), (1, 9))]
        for name, x in want.items():
            got = np.concatenate([piece[name] for piece in pieces])
            assert got.dtype == x.dtype and error(got, x) < 1e-4
    assert torch.equal(example["add"], kept)

"""Networks written as people write them for upstream's layer, with no thought of export."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import nn

from mamba3_export import export
from tests.bundles import _root
from tests.modules.zoo import layer


class Vision(nn.Module):
    """Patches, a class token in the middle, a table of positions, and both directions in one batch."""

    def __init__(self):
        super().__init__()
        self.patches, self.mixer, self.norm = nn.Conv2d(3, 8, 4, stride=4), layer(), nn.LayerNorm(8)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(1, 13, 8))
        self.head, self.paint = nn.Linear(8, 5), nn.Conv2d(8, 2, 1)

    def forward(self, image):
        height, width = image.shape[-2:]
        if (pad := -width % 4) > 0:
            image = F.pad(image, (0, pad))
        x = self.patches(image).flatten(2).transpose(1, 2)
        batch, middle = x.shape[0], x.shape[1] // 2
        x = torch.cat([x[:, :middle], self.token.expand(batch, -1, -1), x[:, middle:]], 1) + self.positions
        forwards, backwards = self.mixer(torch.cat([x, x.flip(1)])).chunk(2)
        x = self.norm(x + forwards + backwards.flip(1))
        grid = torch.cat([x[:, :middle], x[:, middle + 1 :]], 1).mT.reshape(batch, 8, height // 4, -1)
        mask = F.interpolate(self.paint(grid), size=(height, width), mode="bilinear")
        return SimpleNamespace(logits=self.head(x[:, middle]), mask=mask, loss=None)


class Vibration(nn.Module):
    """One channel first, pooling, and a head that flattens time."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(1, 8, 16, 4, 6), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2))
        self.mixer, self.head = layer(), nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(40 * 8, 4))

    def forward(self, signal):
        return self.head(self.mixer(self.stem(signal).permute(0, 2, 1)))


class Forecast(nn.Module):
    """Normalised over time, cut into patches, with each variable as a sequence of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.mixer, self.head = nn.Linear(8, 8), layer(), nn.Linear(5 * 8, 6)
        self.calendar = nn.ModuleList([nn.Embedding(2, 8), nn.Embedding(24, 8)])

    def forward(self, history, marks):
        batch, _, variables = history.shape
        mean, spread = history.mean(1, keepdim=True), history.std(1, keepdim=True) + 1e-5
        x = self.embed(((history - mean) / spread).transpose(1, 2).unfold(-1, 8, 4))
        x = x + sum(table(marks[:, i]) for i, table in enumerate(self.calendar))[:, None, None]
        y = self.mixer(x.reshape(batch * variables, -1, 8)).view(batch, variables, -1)
        return self.head(y).transpose(1, 2) * spread + mean


class Enhancer(nn.Module):
    """A mask on a spectrogram that is normalised over the whole clip."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32), persistent=False)
        self.front, self.norm, self.mixer = nn.Conv1d(17, 8, 3, padding=1), nn.InstanceNorm1d(8), layer()
        self.mask = nn.Linear(8, 17)

    def forward(self, waveform):
        spectrum = torch.stft(waveform, 32, 8, window=self.window, return_complex=True)
        mask = self.mask(self.mixer(self.norm(self.front(spectrum.abs().log1p())).mT)).sigmoid().mT
        return torch.istft(spectrum * mask, 32, 8, window=self.window, length=waveform.shape[-1])


class Table(nn.Module):
    """Columns of ids, each with a range of its own, as the steps of a sequence."""

    def __init__(self):
        super().__init__()
        self.columns, self.mixer = nn.ModuleList([nn.Embedding(2, 8), nn.Embedding(24, 8)]), layer()

    def forward(self, marks):
        return self.mixer(torch.stack([table(marks[:, i]) for i, table in enumerate(self.columns)], 1))[:, -1]


class Control(nn.Module):
    """Float32 around a layer in 16 bits."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.front, self.mixer, self.head = nn.Linear(5, 8), layer(dtype=dtype), nn.Linear(8, 3)

    def forward(self, observation):
        h = self.mixer(self.front(observation).to(self.mixer.in_proj.weight.dtype)).float()
        return SimpleNamespace(action=self.head(h).tanh(), features=h.half())


class Autocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.mixer, self.head = nn.Linear(5, 8), layer(), nn.Linear(8, 3)

    def forward(self, observation):
        with torch.autocast(observation.device.type, torch.bfloat16):
            h = self.mixer(self.front(observation))
        return self.head(h.float())


class Halved(nn.Module):
    """Wholly in float16, with a convolution and a norm."""

    def __init__(self):
        super().__init__()
        self.front, self.norm, self.mixer = nn.Conv1d(5, 8, 1), nn.LayerNorm(8), layer()
        self.half()

    def forward(self, x):
        h = self.norm(self.front(x.half().mT).mT) + torch.ones(8, dtype=torch.float16, device=x.device)
        return self.mixer(h.type(torch.float16))


class Activity(nn.Module):
    """Windows of any length, with both directions in one batch, parted in two ways."""

    def __init__(self):
        super().__init__()
        self.front, self.first, self.second, self.head = nn.Linear(6, 8), layer(), layer(), nn.Linear(16, 4)

    def forward(self, window):
        x = self.front(window)
        forwards, backwards = torch.chunk(self.first(torch.cat([x, x.flip(1)], dim=0)), 2, dim=0)
        x = x + forwards + backwards.flip(1)
        forwards, backwards = self.second(torch.cat([x, x.flip(1)])).split(x.size(0))
        return self.head(torch.cat([forwards, backwards.flip(1)], -1).mean(1))


class Case(NamedTuple):
    make: type
    shapes: dict  # of each input, without the batch
    options: dict
    bound: float = 1e-4  # against the module itself, which may round to 16 bits


FIXED = {"fixed_shapes": True}
CASES = {
    "vision": Case(Vision, {"image": (3, 12, 14)}, FIXED),
    "vibration": Case(Vibration, {"signal": (1, 320)}, FIXED),
    "forecast": Case(Forecast, {"history": (24, 3), "marks": (2,)}, FIXED),
    "clip": Case(Enhancer, {"waveform": (203,)}, FIXED),
    "speech": Case(Enhancer, {"waveform": (203,)}, {"whole_sequence": True}),
    "table": Case(Table, {"marks": (2,)}, FIXED),
    "control": Case(Control, {"observation": (9, 5)}, {}, 3e-2),
    "autocast": Case(Autocast, {"observation": (9, 5)}, {}, 3e-2),
    "halved": Case(Halved, {"x": (9, 5)}, {}, 3e-2),
    "activity": Case(Activity, {"window": (20, 6)}, {"whole_sequence": True}),
}


def make(name):
    torch.manual_seed(0)
    return CASES[name].make().eval()


def example(name, batch=1):
    inputs = {key: torch.randn(batch, *shape) for key, shape in CASES[name].shapes.items()}
    if "marks" in inputs:
        inputs["marks"] = torch.stack([torch.randint(2, (batch,)), torch.randint(12, 24, (batch,))], 1)
    return inputs


@functools.cache
def bundle(name):
    path = _root() / f"network-{name}"
    with FileLock(f"{path}.lock"):
        return path if path.exists() else export(make(name), path, example(name), **CASES[name].options)

"""Small networks that look across time in other ways than through their Mamba-3 layers."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import nn

from mamba3_export import export
from mamba3_model import Stateful
from tests.bundles import _root
from tests.modules.zoo import layer
from tests.support import error


class Net(nn.Module):
    """`function(self, x)` on inputs of `shape`, in which -1 is time."""

    def __init__(self, function, shape=(8, -1), **parts):
        super().__init__()
        self.function, self.shape, self.time_axis = function, shape, shape.index(-1) + 1
        for name, part in ({"mixer": layer()} | parts).items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def mix(self, x):
        """A residual layer on (batch, channels, time)."""
        return x + self.mixer(x.transpose(1, 2)).transpose(1, 2)

    def forward(self, x):
        return self.function(self, x)

    def example(self, batch, time):
        return torch.randn(batch, *(time if size < 0 else size for size in self.shape))


class Peak(Stateful):
    """The largest magnitude so far, which no rule covers."""

    def __init__(self):
        super().__init__(peak=(8,))

    def advance(self, x, peak):
        earlier = torch.arange(x.shape[1], device=x.device)
        visible = (earlier[:, None] >= earlier)[:, :, None]
        peaks = torch.maximum((x.abs()[:, None] * visible).amax(2), peak[:, None])
        return x / (1 + peaks), peaks[:, -1]


def spotter():
    """Waveform to class: an STFT, causal convolutions in 2-D and 1-D, pooling, recurrent layers and sums."""

    def function(m, x):
        spectrum = torch.stft(x, 24, 8, window=m.window, center=False, return_complex=True)
        h = torch.log(spectrum.abs() + 0.5)[:, None]
        h = m.plane(F.pad(h, (2, 0))).relu().flatten(1, 2)
        h = m.strided(F.pad(h, (2, 0)))
        h = h + m.dilated(h)[..., : h.shape[-1]]
        h = F.max_pool1d(F.pad(h, (2, 0), value=-1e9), 3, 1) + F.avg_pool1d(
            F.pad(h, (1, 0), "replicate"), 2, 1
        )
        h = m.mix(h).transpose(1, 2)
        h = h - h.cumsum(1) / torch.arange(1, h.shape[1] + 1, device=h.device)[:, None] / 2
        h = m.peak(m.lstm(m.gru(h)[0])[0] + h)
        return {"frames": h, "verdict": m.head(h.mean(1))}

    return Net(
        function,
        (-1,),
        window=torch.hann_window(24),
        plane=nn.Conv2d(1, 2, 3, stride=(2, 1)),
        strided=nn.Conv1d(12, 8, 3, stride=2),
        dilated=nn.Conv1d(8, 8, 3, padding=4, dilation=2, groups=4),
        gru=nn.GRU(8, 8, batch_first=True),
        lstm=nn.LSTM(8, 8, batch_first=True),
        peak=Peak(),
        head=nn.Linear(8, 3),
    )


def denoiser():
    """Waveform to waveform, with look-ahead: a centred STFT, a U-Net over frames, and overlap-add."""

    def function(m, x):
        spectrum = torch.stft(x[:, 0], 14, 4, window=m.window, return_complex=True)
        h = m.ahead(spectrum.abs())
        low = m.gru(m.mix(m.down(F.pad(h, (3, 0)))).permute(2, 0, 1))[0].permute(1, 2, 0)
        mask = torch.sigmoid(h + m.up(low)[..., : h.shape[-1]])
        return torch.istft(spectrum * mask, 14, 4, window=m.window, length=x.shape[-1])[:, None]

    return Net(
        function,
        (1, -1),
        window=torch.hann_window(14),
        ahead=nn.Conv1d(8, 8, 5, padding=2),
        down=nn.Conv1d(8, 8, 4, stride=2),
        gru=nn.GRU(8, 8),
        up=nn.ConvTranspose1d(8, 8, 4, stride=2),
    )


def _to_multiple(m, x):
    time = x.shape[-1]
    if extra := -time % 4:
        x = F.pad(x, (0, extra))
    return m.up(m.mix(m.down(x)))[..., :time]


def _bands(m, x):
    h = m.conv(F.pad(x, (1, 1, 2, 0)))  # (batch, channels, time, bands)
    batch, width, time, bands = h.shape
    h = h.permute(0, 2, 3, 1).reshape(batch * time, bands, width)
    h = (h + m.across(h)[0] + m.fresh(h)).view(batch, time, bands, width).permute(2, 0, 1, 3).flatten(0, 1)
    h = m.along(m.mixer(h) + h)[0].view(bands, batch, time, width).permute(1, 3, 2, 0)
    return m.back(h)[:, :, :-1]


def _folded(m, x):
    frames = torch.fft.rfft(F.pad(x, (10, 0)).unfold(-1, 14, 4) * m.window)
    frames = torch.fft.irfft(frames * m.mixer(frames.abs()).sigmoid(), 14) * m.window
    size = (1, (frames.shape[1] - 1) * 4 + 14)
    return F.fold(frames.transpose(1, 2), size, (1, 14), stride=(1, 4))[:, 0, 0, 10:]


def _normalised_overlap(m, x):
    h = m.mix(m.down(x[:, None]))
    weights = F.conv_transpose1d(
        torch.ones(1, 1, h.shape[-1], device=x.device), m.window.view(1, 1, 8), stride=4
    )
    return (m.up(h) / weights).squeeze(1)


def _cumulative_norm(m, x):
    count = torch.arange(8, 8 * (x.shape[2] + 1), 8, device=x.device).view(1, -1).expand_as(x[:, 0])
    mean, power = x.sum(1).cumsum(1) / count, x.pow(2).sum(1).cumsum(dim=1) / count
    return m.mix((x - mean.unsqueeze(1)) / (power - mean**2 + 0.1).sqrt().unsqueeze(1))


def _heads(m, x):
    h, (hidden, cell) = m.lstm(m.mix(m.conv(x)).transpose(1, 2))
    pooled = F.adaptive_avg_pool1d(h.transpose(1, 2), 1).squeeze(-1)
    return h[:, -1], hidden[-1], cell[0], pooled, h.max(1).values, h.amin(1), h.sum((1, 2))


def _statistics(m, x):
    h = m.mix(m.conv(x))
    variance, mean = torch.var_mean(h, dim=-1, unbiased=False)
    spreads = (h + 100).std(2), h.var((1, 2), correction=2, keepdim=True), torch.std_mean(h, 2, False)[0]
    norms = h.norm(dim=-1), torch.linalg.vector_norm(h, 1, 2), torch.linalg.norm(h, dim=2, keepdim=True)
    pools = F.avg_pool1d(h, h.shape[-1]), F.max_pool1d(h, h.size(2)), F.avg_pool2d(h[:, None], h.shape[1:])
    return variance, mean, *spreads, *norms, *pools


def _interpolated(m, x):
    h = F.interpolate(m.mix(x), scale_factor=3, mode="linear")
    return F.interpolate(h[:, None], scale_factor=(2, 2.0), mode="bilinear", align_corners=False)


def _in_place(m, x):
    h = F.relu(m.conv(torch.cat([x.new_zeros(x.shape[0], 8, 2), x], 2)), inplace=True)
    h += x
    h[:, :2] = 0
    return m.mix(h)


def _joined(m, x):
    change = x - torch.cat([torch.zeros_like(x[..., :1]), x[..., :-1]], 2)
    ends = change[..., :1].repeat(1, 1, 2), change[..., -1:].expand(-1, -1, 2)
    h = m.mix(F.avg_pool1d(torch.cat([ends[0], change, ends[1]], 2), 5, 1))
    return h, h.sum(2) / h.shape[2]


def _attentive(m, x):
    """Attention pooling, as a product and a sum. The scores come later than the frames that they weigh."""
    h = m.mix(x)
    scores = 30 * m.conv(h)
    each, one = F.softmax(scores, dim=-1), scores[:, 0].masked_fill(x[:, 0] < 0, -torch.inf).softmax(1)
    return (each * h).sum(2), (h * one.unsqueeze(1)).mean(2), (each * h * h).sum((1, 2)), scores.logsumexp(2)


def _contracted(m, x):
    """The same, and other sums over time, as matrix products."""
    h = m.mixer(m.conv(x).transpose(1, 2))
    weights = m.score(h).softmax(1)
    heads = h.unflatten(2, (2, 4)).transpose(1, 2).flatten(0, 1)
    folded = torch.bmm(weights.transpose(1, 2).reshape(-1, 1, h.shape[1]), heads)
    return (
        weights.transpose(1, 2) @ h,
        torch.einsum("...t, ...td -> ...d", weights[..., 0], h),
        folded.reshape(x.shape[0], 8),
        h.transpose(1, 2).matmul(h) / h.shape[1],
    )


def _queried(m, x):
    """Learned queries attend to all frames."""
    h, queries = m.mixer(x), m.queries.expand(x.shape[0], -1, -1)
    plain = F.scaled_dot_product_attention(queries[:, None], h[:, None], h[:, None])
    return m.attention(queries, h, h)[0], plain[:, 0]


def _prefixed(m, x):
    """Learned frames before a convolution, and learned tokens before a layer."""
    h = m.conv(torch.cat([m.start.expand(x.shape[0], -1, -1), x], 2)).transpose(1, 2)
    h = m.mixer(torch.cat([m.tokens.repeat(x.shape[0], 1, 1), h], dim=1))
    return h[:, 3:], h.mean(1)


def _learned(*shape):
    return nn.Parameter(torch.randn(shape))


def _after(*parts, shape=(8, -1)):
    return lambda: Net(
        lambda m, x: m.mix(m.parts(x)), shape, parts=nn.Sequential(*(part() for part in parts))
    )


def _conv(*args, **options):
    return lambda: nn.Conv1d(8, 8, *args, **options)


RICH = {"spotter": spotter, "denoiser": denoiser}
SPELLINGS = {
    "layout": lambda: Net(lambda m, x: m.mix(x)),
    "same": _after(_conv(4, padding="same"), nn.GELU, _conv(3, padding="same", dilation=3)),
    "valid": _after(_conv(5, 3), lambda: nn.BatchNorm1d(8), _conv(1, 2)),
    "reflected": _after(
        _conv(5, padding=2, padding_mode="reflect"), lambda: nn.ReflectionPad1d((4, 0)), _conv(5, 2)
    ),
    "replicated": _after(lambda: nn.ReplicationPad1d(3), lambda: nn.AvgPool1d(7, 1)),
    "pooled": _after(
        lambda: nn.MaxPool1d(3, 2, 1),
        lambda: nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        lambda: nn.AvgPool1d(2, ceil_mode=True),
    ),
    "upsampled": _after(
        lambda: nn.Upsample(scale_factor=2),
        lambda: nn.ConvTranspose1d(8, 8, 5, 3, 2, 1),
        lambda: nn.ConvTranspose1d(8, 8, 1, 2),
    ),
    "weight_norm": _after(
        lambda: nn.ConstantPad1d((2, 0), 0.5), lambda: nn.utils.parametrizations.weight_norm(_conv(3)())
    ),
    "shifted": lambda: Net(lambda m, x: m.mixer(x - F.pad(x, (0, 0, 1, -1))).diff(dim=1)[:, ::3], (-1, 8)),
    "patches": lambda: Net(lambda m, x: m.mixer(x.view(x.shape[0], -1, 8)).flatten(1), (-1,)),
    "positions": lambda: Net(
        lambda m, x: m.mixer(x + torch.arange(x.shape[1], device=x.device)[:, None].sin()), (-1, 8)
    ),
    "to_multiple": lambda: Net(_to_multiple, down=nn.Conv1d(8, 8, 4, 4), up=nn.ConvTranspose1d(8, 8, 4, 4)),
    "bands": lambda: Net(
        _bands,
        (2, -1, 3),
        conv=nn.Conv2d(2, 8, 3),
        across=nn.GRU(8, 4, batch_first=True, bidirectional=True),
        fresh=layer(fresh=True),
        along=nn.LSTM(8, 8, 2, batch_first=True),
        back=nn.ConvTranspose2d(8, 2, (2, 3), (1, 2)),
    ),
    "folded": lambda: Net(_folded, (-1,), window=torch.hann_window(14)),
    "normalised_overlap": lambda: Net(
        _normalised_overlap,
        (-1,),
        down=nn.Conv1d(1, 8, 8, 4),
        up=nn.ConvTranspose1d(8, 1, 8, 4),
        window=torch.hamming_window(8),
    ),
    "cumulative_norm": lambda: Net(_cumulative_norm),
    "heads": lambda: Net(_heads, conv=nn.Conv1d(8, 8, 5, 2, 2), lstm=nn.LSTM(8, 4, 2, batch_first=True)),
    "statistics": lambda: Net(_statistics, conv=nn.Conv1d(8, 8, 5, 2, 2)),
    "interpolated": lambda: Net(_interpolated),
    "projected": lambda: Net(
        lambda m, x: (m.mixer((y := m.lstm(m.conv(x).transpose(1, 2)))[0]), y[1][0][0], y[1][1][1]),
        conv=nn.Conv1d(8, 8, 3, padding=1),
        lstm=nn.LSTM(8, 12, 2, proj_size=8, batch_first=True),
    ),
    "attentive": lambda: Net(_attentive, conv=nn.Conv1d(8, 8, 3, padding=1)),
    "contracted": lambda: Net(_contracted, conv=nn.Conv1d(8, 8, 4, 2), score=nn.Linear(8, 2)),
    "queried": lambda: Net(
        _queried, (-1, 8), queries=_learned(1, 3, 8), attention=nn.MultiheadAttention(8, 2, batch_first=True)
    ),
    "prefixed": lambda: Net(
        _prefixed, conv=nn.Conv1d(8, 8, 3, 2), start=_learned(1, 8, 2), tokens=_learned(1, 3, 8)
    ),
    "joined": lambda: Net(_joined),
    "in_place": lambda: Net(_in_place, conv=nn.Conv1d(8, 8, 3)),
    "elman": lambda: Net(
        lambda m, x: m.mixer(m.rnn(x)[0]), (-1, 8), rnn=nn.RNN(8, 8, bias=False, batch_first=True)
    ),
}


def make(name):
    torch.manual_seed(0)
    return (RICH | SPELLINGS)[name]().eval()


def options(module):
    return {"example_inputs": module.example(1, 64), "time_axis": module.time_axis}


@functools.cache
def bundle(name):
    path = _root() / f"causal-{name}"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            module = make(name)
            export(module, path, **options(module))
    return path


@torch.no_grad()
def offline(module, x):
    result = module(torch.tensor(x)[None])
    if not isinstance(result, dict):
        result = (
            {f"output_{i}": y for i, y in enumerate(result)}
            if isinstance(result, tuple)
            else {"output": result}
        )
    return {name: y[0].numpy() for name, y in result.items()}


def assert_streams(module, runtime, seed=0, restore_on=None):
    """Two streams of different lengths, cut at random points, through a snapshot and a fork, and flushed."""
    random, axis = np.random.default_rng(seed), module.time_axis - 1
    step = 8 if runtime.manifest.framing and runtime.manifest.framing.whole_hops else 1
    whole = [module.example(1, int(random.integers(90, 130)) // step * step)[0].numpy() for _ in range(2)]
    pieces = [np.split(x, np.sort(random.integers(x.shape[axis], size=7)), axis) for x in whole]
    streams, results = [runtime.open(), runtime.open()], [[], []]
    for index, parts in enumerate(zip(*pieces, strict=True)):
        if index == 4:
            with streams[0] as first, streams[1] as second:
                streams = [(restore_on or runtime).restore(first.snapshot()), second.fork()]
        if restore_on and index >= 4:
            outputs = [stream.feed({"x": x}) for stream, x in zip(streams, parts, strict=True)]
        else:
            outputs = runtime.feed({s: {"x": x} for s, x in zip(streams, parts, strict=True)}).values()
        for own, output in zip(results, outputs, strict=True):
            own.append(output)
    for stream, x, own in zip(streams, whole, results, strict=True):
        own.append(stream.flush())
        stream.close()
        want = offline(module, x)
        assert list(own[-1]) == list(want)
        for spec in runtime.outputs:
            parts = [part[spec.name] for part in own]
            got = parts[-1] if spec.per == "call" else np.concatenate(parts, spec.time_axis - 1)
            assert got.shape == want[spec.name].shape == spec.batched(1, x.shape[axis])[1:], spec.name
            assert error(got, want[spec.name]) < 1e-4, spec.name

"""Train a causal speech denoiser, from waveform to waveform, export it, and stream it in blocks of 10 ms."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sounds import RATE, mixtures
from torch import Tensor, nn

from mamba3_export import export
from mamba3_finetune import Schedule, Trainer
from mamba3_model import Mamba3
from mamba3_runtime import Runtime

BLOCK, WINDOW = RATE // 100, RATE // 50  # 10 and 20 ms
BOUND = 1e-4  # on the relative L2 distance from the offline model's output


class Denoiser(nn.Module):
    """Takes (batch, samples), and masks its spectrum. It knows nothing of state or blocks."""

    window: Tensor

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW).sqrt())
        self.front = nn.Conv1d(WINDOW // 2 + 1, width, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), Mamba3(width, d_state=16, headdim=32, expand=1))
            for _ in range(2)
        )
        self.mask = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, WINDOW // 2 + 1), nn.Sigmoid())

    def forward(self, noisy: Tensor) -> Tensor:
        spectrum = torch.stft(noisy, WINDOW, BLOCK, window=self.window, return_complex=True)
        level = torch.log(spectrum.abs() + 0.01) + 1
        h = F.gelu(self.front(F.pad(level, (1, 0)))).transpose(1, 2)
        for block in self.blocks:
            h = h + block(h)
        kept = spectrum * self.mask(h).transpose(1, 2)
        return torch.istft(kept, WINDOW, BLOCK, window=self.window, length=noisy.shape[-1])


def si_sdr(estimate: Tensor, clean: Tensor) -> Tensor:
    """The mean scale-invariant signal-to-distortion ratio, in dB."""
    target = clean * (estimate * clean).sum(-1, keepdim=True) / clean.square().sum(-1, keepdim=True)
    return 10 * (target.square().sum(-1) / (estimate - target).square().sum(-1)).log10().mean()


def train(steps: int) -> Denoiser:
    torch.manual_seed(0)
    noisy, clean = map(torch.tensor, mixtures(min(8 * steps, 2000), seconds=1, seed=0))
    model = Denoiser()
    trainer = Trainer(model, lambda m, batch: -si_sdr(m(batch[0]), batch[1]), Schedule(steps, lr=1e-2))
    start = time.process_time()
    for _ in range(steps):
        rows = torch.randint(len(noisy), (8,))
        trainer.step((noisy[rows], clean[rows]))
    weights = sum(x.numel() for x in model.parameters())
    print(f"trained {weights:,} weights for {steps} steps in {time.process_time() - start:.0f} s of CPU time")
    return model.eval()


def stream(runtime: Runtime, clips: np.ndarray) -> np.ndarray:
    """Feed each clip as a microphone would, and return what comes back."""
    results, seconds, behind = [], [], 0
    with runtime.open() as microphone:
        for clip in clips:
            pieces, waiting = [], 0
            for block in clip.reshape(-1, BLOCK):
                start = time.perf_counter()
                pieces.append(microphone.feed(block))
                seconds.append(time.perf_counter() - start)
                waiting += BLOCK - len(pieces[-1])
                behind = max(behind, waiting)
            results.append(np.concatenate([*pieces, microphone.flush()]))
    median, slow = 1e3 * np.percentile(seconds, [50, 99])
    print(f"delay: at most {1e3 * runtime.outputs[0].delay / RATE:.1f} ms; ", end="")
    print(f"after a block, the output is {1e3 * behind / RATE:.1f} ms behind")
    print(f"real-time factor: {sum(seconds) * RATE / clips.size:.3f}; ", end="")
    print(f"{median:.2f} ms a block, 99% under {slow:.2f} ms")
    return np.array(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="the folder to export to")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--clips", type=int, default=16, help="how many held-out clips of 4 s to stream")
    args = parser.parse_args()
    if min(args.steps, args.clips) < 1:
        parser.error("--steps and --clips must be at least 1")

    model = train(args.steps)
    noisy, clean = map(torch.tensor, mixtures(args.clips, seconds=4, seed=1))
    export(model, args.bundle, example_inputs=noisy[:1, :RATE])
    with Runtime.load(args.bundle, device="cpu") as runtime, torch.no_grad():
        streamed, offline = torch.tensor(stream(runtime, noisy.numpy())), model(noisy)
    print(f"held-out SI-SDR: {si_sdr(noisy, clean):.1f} dB noisy, {si_sdr(streamed, clean):.1f} dB streamed")
    error = float((streamed - offline).norm() / offline.norm())
    print(f"error from the offline model: {error:.1e}")
    if not error <= BOUND:
        raise RuntimeError("streaming does not give the offline model's output")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")

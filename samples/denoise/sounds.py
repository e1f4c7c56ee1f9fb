"""Synthetic speech and noise, so that the sample needs no data."""

from __future__ import annotations

import numpy as np

RATE = 16_000


def mixtures(count: int, seconds: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy and clean clips, each (count, samples), with signal-to-noise ratios from -5 to 10 dB."""
    random, samples = np.random.default_rng(seed), seconds * RATE
    clean = np.array([_speech(random, samples) * random.uniform(0.02, 0.1) for _ in range(count)])
    noise = np.array([_noise(random, samples) for _ in range(count)])
    noise *= clean.std(1, keepdims=True) * 10 ** (-random.uniform(-5, 10, (count, 1)) / 20)
    return (clean + noise).astype(np.float32), clean.astype(np.float32)


def _speech(random: np.random.Generator, samples: int) -> np.ndarray:
    """One voice's vowels and fricatives, with pauses between them."""
    pitch, parts = random.uniform(90, 260), list[np.ndarray]()
    while sum(map(len, parts)) < samples:
        length = 160 * int(random.integers(8, 30))
        if random.random() < 0.8:  # glottal pulses at a gliding pitch, through three formants
            cycles = np.cumsum(pitch * np.linspace(*random.uniform(0.85, 1.15, 2), length)) / RATE
            source = np.diff(np.floor(cycles), prepend=0)
            peaks, width, level = random.uniform((300, 900, 2300), (850, 2200, 3200)), 90, 1.0
        else:
            source = random.standard_normal(length)
            peaks, width, level = random.uniform(3500, 7000, 1), 700, 0.4
        gain = sum(1 / (1 + ((_hertz(length) - peak) / width) ** 2) / n for n, peak in enumerate(peaks, 1))
        sound = _filtered(source, gain) * np.hanning(length) ** 0.5 * level * random.uniform(0.5, 1)
        parts += [np.zeros(int(random.exponential(0.08) * RATE) % 8000), sound]
    speech = np.concatenate(parts)[:samples]
    return speech / speech.std()


def _noise(random: np.random.Generator, samples: int) -> np.ndarray:
    """Noise of a random colour that swells and fades, and in half of the clips a whine."""
    seconds = np.arange(samples) / RATE
    colour = np.exp(np.interp(_hertz(samples) ** 0.5, np.linspace(0, 90, 8), random.normal(0, 0.8, 8)))
    noise = _filtered(random.standard_normal(samples), colour)
    noise *= 1 + random.uniform(0, 0.6) * np.sin(
        2 * np.pi * (random.uniform(0.2, 2) * seconds + random.random())
    )
    noise += (random.random() < 0.5) * np.sin(2 * np.pi * random.uniform(100, 3000) * seconds)
    return noise / noise.std()


def _hertz(samples: int) -> np.ndarray:
    return np.fft.rfftfreq(samples, 1 / RATE)


def _filtered(source: np.ndarray, gain: np.ndarray) -> np.ndarray:
    sound = np.fft.irfft(np.fft.rfft(source) * gain, len(source))
    return sound / sound.std()

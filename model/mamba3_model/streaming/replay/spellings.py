"""Torch functions written in terms of simpler ones, so that few need a rule for streaming.

Each takes its original's arguments, and returns NotImplemented for those that it does not cover. Fourier
transforms become matrix products, which every back end has.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LONGEST_TRANSFORM = 4096  # its matrix takes 64 MiB


def each(value: Any, count: int) -> list[Any]:
    """An argument that may be given once for all of `count` axes."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * count if len(values) == 1 else values


def _fourier(size: int, inverse: bool, norm: str | None) -> Tensor:
    """From samples to the interleaved real and imaginary parts of their spectrum, or back."""
    return torch.from_numpy(_matrix(size, inverse, norm))  # not cached, since a trace makes it a fake tensor


@functools.lru_cache(maxsize=8)
def _matrix(size: int, inverse: bool, norm: str | None) -> np.ndarray:
    if inverse:
        matrix = np.fft.irfft(np.eye(size // 2 * 2 + 2).view(complex), size, norm=norm)  # type: ignore[arg-type]
    else:
        matrix = np.ascontiguousarray(np.fft.rfft(np.eye(size), norm=norm)).view(float)  # type: ignore[arg-type]
    return matrix.astype(np.float32)


def _resized(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))


def _rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    if (n := n or input.shape[dim]) > _LONGEST_TRANSFORM:
        return NotImplemented
    parts = (_resized(input.movedim(dim, -1), n) @ _fourier(n, False, norm)).unflatten(-1, (-1, 2))
    return torch.view_as_complex(parts.movedim(-2, dim % input.ndim).contiguous())


def _irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    if (n := n or 2 * input.shape[dim] - 2) > _LONGEST_TRANSFORM or not input.is_complex():
        return NotImplemented
    parts = torch.view_as_real(input).movedim(dim % input.ndim, -2).flatten(-2)
    return (_resized(parts, n // 2 * 2 + 2) @ _fourier(n, True, norm)).movedim(-1, dim)


def _window(window: Tensor | None, length: int | None, size: int) -> Tensor:
    window = torch.ones(length or size) if window is None else window
    missing = size - len(window)
    return F.pad(window, (missing // 2, missing - missing // 2)) if missing else window


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if input.is_complex() or onesided is False or align_to_window or n_fft > _LONGEST_TRANSFORM:
        return NotImplemented
    if center:
        input = F.pad(input, (n_fft // 2, n_fft // 2), pad_mode)
    frames = input.unfold(-1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft)
    parts = frames @ _fourier(n_fft, False, "ortho" if normalized else None)
    parts = parts.unflatten(-1, (-1, 2)).transpose(-2, -3).contiguous()
    return torch.view_as_complex(parts) if return_complex else parts


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """From (..., frames, size) to (..., (frames - 1) * hop + size)."""
    count = math.ceil((size := frames.shape[-1]) / hop)
    parts = _resized(frames, count * hop).split(hop, -1)
    shifted = [F.pad(part, (0, 0, index, count - 1 - index)) for index, part in enumerate(parts)]
    return functools.reduce(torch.add, shifted).flatten(-2)[..., : size - count * hop or None]


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    if input.shape[-2] != n_fft // 2 + 1 or return_complex or n_fft > _LONGEST_TRANSFORM:
        return NotImplemented
    window = _window(window, win_length, n_fft)
    frames = _irfft(input, n_fft, -2, "ortho" if normalized else None).transpose(-1, -2)
    both = torch.stack([frames, torch.ones_like(frames) * window], -3) * window
    start = n_fft // 2 if center else 0
    stop = (-start or None) if length is None else start + length
    signal, envelope = _overlap_add(both, hop_length or n_fft // 4)[..., start:stop].unbind(-2)
    return signal / envelope if length is None else F.pad(signal / envelope, (0, length - signal.shape[-1]))


def _fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    sizes, kernel = each(output_size, 2), each(kernel_size, 2)
    if 1 not in sizes or each(dilation, 2) != [1, 1]:
        return NotImplemented
    axis = 1 - sizes.index(1)
    frames, start = input.unflatten(-2, (-1, kernel[axis])).transpose(-1, -2), each(padding, 2)[axis]
    signal = _overlap_add(frames, each(stride, 2)[axis])[..., start : start + sizes[axis]]
    return F.pad(signal, (0, sizes[axis] - signal.shape[-1])).unsqueeze(-1 - axis)


def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    parts = [x for x in (prepend, input, append) if x is not None]
    input = torch.cat(parts, dim) if len(parts) > 1 else input
    for _ in range(n):
        input = _index(input, dim, slice(1, None)) - _index(input, dim, slice(-1))
    return input


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Any:
    """Linear upsampling by whole factors, as a weighted sum of each frame and its two neighbours."""
    factors = each(scale_factor or 0, input.ndim - 2)
    if "linear" not in mode or options.get("align_corners") or any(n < 1 or n % 1 for n in factors):
        return NotImplemented
    for axis, factor in enumerate(map(int, factors), 2):
        if factor > 1:
            moved = input.movedim(axis, -1)
            rows = F.pad(moved.flatten(1, -2), (1, 1), "replicate").unfold(-1, 3, 1)
            at = (torch.arange(factor) + 0.5) / factor - 0.5
            weights = torch.stack([(-at).clamp(min=0), 1 - at.abs(), at.clamp(min=0)])
            input = (rows @ weights).flatten(-2).unflatten(1, moved.shape[1:-1]).movedim(-1, axis)
    return input


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *more: Any, scale: Any = None, **options: Any
) -> Any:
    """Without a mask, since a few learned queries may pool over time."""
    if any(isinstance(x, Tensor) or x for x in (*more, *options.values())):
        return NotImplemented
    return (query @ key.transpose(-1, -2) * (scale or query.shape[-1] ** -0.5)).softmax(-1) @ value


def _cross_attention(
    query: Tensor, key: Tensor, value: Tensor, _: int, heads: int, *args: Any, **options: Any
) -> Any:
    """What `nn.MultiheadAttention` calls, with (length, batch, width) inputs and no mask."""
    weight, bias, extra_key, _, zero_key, _, out_weight, out_bias = args
    masks = extra_key, options.get("attn_mask"), options.get("key_padding_mask")
    if query is key or query.ndim != 3 or zero_key or any(x is not None for x in masks):
        return NotImplemented
    weights = [options[f"{x}_proj_weight"] for x in "qkv"] if weight is None else weight.chunk(3)
    inputs = zip((query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3), strict=True)
    q, k, v = (F.linear(*own).unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for own in inputs)
    shares = (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5).softmax(-1)
    output = F.linear((shares @ v).permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
    if not options.get("need_weights", True):
        return output, None
    return output, shares.mean(1) if options.get("average_attn_weights", True) else shares


def _index(x: Tensor, axis: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


def _global_pool(
    reduce: Any, axes: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    sizes = dict(enumerate(each(output_size, axes), -axes))
    if return_indices or not {1} <= set(sizes.values()) <= {1, None}:
        return NotImplemented
    return reduce(input, [axis for axis, size in sizes.items() if size], keepdim=True)


def _squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """By naming the axes, since the batch and time axes of a replay may have size 1 too."""
    axes = range(input.ndim) if dim is None else [axis % input.ndim for axis in each(dim, 1)]
    return input[tuple(0 if axis in axes and n == 1 else slice(None) for axis, n in enumerate(input.shape))]


SPELLINGS: dict[str, Callable[..., Any]] = {
    "fft_rfft": _rfft,
    "fft_irfft": _irfft,
    "stft": _stft,
    "istft": _istft,
    "fold": _fold,
    "diff": _diff,
    "interpolate": _interpolate,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _cross_attention,
    "squeeze": _squeeze,
    "view": lambda x, *shape: NotImplemented if isinstance(shape[0], torch.dtype) else x.reshape(*shape),
    "view_as": lambda x, other: x.reshape(other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: x.expand(other.shape),
    "zeros_like": lambda input, dtype=None, **_: torch.zeros(input.shape, dtype=dtype or input.dtype),
    "select": lambda input, dim, index: _index(input, dim, index),
    "narrow": lambda input, dim, start, length: _index(input, dim, slice(start, start + length or None)),
    "constant_pad_nd": lambda input, pad, value=0: F.pad(input, pad, value=value),
    **{f"adaptive_avg_pool{n}d": functools.partial(_global_pool, torch.mean, n) for n in (1, 2)},
    **{f"adaptive_max_pool{n}d": functools.partial(_global_pool, torch.amax, n) for n in (1, 2)},
}

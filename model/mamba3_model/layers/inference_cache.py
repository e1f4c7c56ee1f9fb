"""Upstream's inference cache, which a call updates in place, and what that means for gradients.

Activation checkpointing runs a call again in the backward pass, when the cache has moved on. So each call
under autograd records the state that it started from, and its second run starts from that record. The records
belong to the layer, since by then the cache may have been replaced.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

Stream = Callable[[Tensor, Sequence[Tensor] | None], tuple[Tensor, Sequence[Tensor]]]
_USE_STREAM = "carry the state yourself with `y, state = layer.stream(u, state)`"
_TRUNCATED = "Gradients stop at the in-place cache of inference_params and step, and miss the earlier calls: "
_TRUNCATED += _USE_STREAM


@dataclass(eq=False)
class _Call:
    checksum: Tensor  # of its input, by which its second run finds it
    state: list[Tensor] | None
    cache: int  # the id of the cache's first tensor
    replayed: bool = False


@dataclass
class _History:
    calls: WeakSet[_Call] = field(default_factory=WeakSet)  # each lives as long as its autograd graph
    continued: bool = False  # some call has started from a cache, not from zero


@dataclass
class _LastWrite:
    call: _Call  # kept alive, since a frozen layer has no graph, and may still be in a checkpointed region
    detached: bool = False  # the cache holds a state that had a gradient


_histories = WeakIdKeyDictionary()  # by layer
_last_writes = WeakIdKeyDictionary()  # by a cache's first tensor, if autograd was on


def advance(layer: object, stream: Stream, u: Tensor, cache: Sequence[Tensor], fresh: bool) -> Tensor:
    """Run `stream` from `cache`, or from zero if `fresh`, and write the next state into `cache`."""
    if torch.compiler.is_compiling():
        if torch.is_grad_enabled():
            return torch.compiler.disable(_advance)(layer, stream, u, cache, fresh)
        return _store(cache, *stream(u, None if fresh else cache))
    return _advance(layer, stream, u, cache, fresh)


def _advance(layer: object, stream: Stream, u: Tensor, cache: Sequence[Tensor], fresh: bool) -> Tensor:
    history = _histories.setdefault(layer, _History())
    if not torch.is_grad_enabled():
        history.continued |= not fresh
        _last_writes.pop(cache[0], None)
        return _store(cache, *stream(u, None if fresh else cache))
    weights = torch.arange(1, u.numel() + 1, device=u.device, dtype=torch.float32).sin()
    checksum = (u.detach().flatten() * weights).nan_to_num().sum()
    if ModuleTracker().is_bw:
        return stream(u, _recorded_state(history, checksum, id(cache[0])))[0]
    history.continued |= not fresh
    call = _Call(checksum, None if fresh else [part.clone() for part in cache], id(cache[0]))
    y, after = stream(u, call.state)
    if y.grad_fn is not None:
        y.grad_fn.metadata["mamba3_call"] = call  # type: ignore[index]
        if not fresh and (last := _last_writes.get(cache[0])) and last.detached:
            y.register_hook(lambda _: warnings.warn(_TRUNCATED, RuntimeWarning, stacklevel=1))
    history.calls.add(call)
    _last_writes[cache[0]] = _LastWrite(call, any(part.requires_grad for part in after))
    return _store(cache, y, after)


def _store(cache: Sequence[Tensor], y: Tensor, after: Sequence[Tensor]) -> Tensor:
    for part, value in zip(cache, after, strict=True):
        part.copy_(value.detach())
    return y


def _recorded_state(history: _History, checksum: Tensor, cache: int) -> list[Tensor] | None:
    matches = [call for call in history.calls if torch.equal(call.checksum, checksum)]
    matches = [call for call in matches if call.cache == cache] or matches
    matches = [call for call in matches if not call.replayed] or matches
    if len(matches) == 1:
        matches[0].replayed = True
        return matches[0].state
    if not history.continued:
        return None
    raise RuntimeError(
        "activation checkpointing ran this layer again, and the in-place cache no longer holds the state "
        "that the first run started from. This happens with use_reentrant=True, and when several calls "
        f"have the same input: {_USE_STREAM}"
    )

"""Carrying the state of a module's Mamba-3 layers for it, so that its `forward` needn't know of any."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from mamba3_model.inference.state_pool import StatePool
from mamba3_model.layers.interception import intercepted
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.ops import gpu
from mamba3_model.ops.scan import scan
from mamba3_plugins.scan.forward import early_step


@dataclass(frozen=True)
class Use:
    """One call of a layer within a module's `forward`. A layer that is called twice has two states."""

    name: str  # of the layer in the module
    index: int | None  # of its state, or None if it starts fresh
    rows: int = 1  # of the layer's batch, for each stream
    inner: int = 1  # the layer's batch axis is (rows / inner, streams, inner), flattened
    steps: int = 1  # of the layer's time axis, for each frame


# Maps `in_proj`'s output and its rows' lengths to `out_proj`'s input. Each stream's rows are adjacent.
Advance = Callable[[Use, Mamba3, Tensor, Tensor | None], Tensor]


@contextmanager
def carrying_state(
    module: nn.Module, uses: Sequence[Use], lengths: Tensor, time: int, advance: Advance
) -> Iterator[None]:
    """Hand each scan of one call of `module` to `advance`. `lengths` are the streams', in frames."""
    pending, streams = iter(uses), lengths.shape[0]

    def step(layer: Mamba3, proj: Tensor, *_: object) -> tuple[Tensor, None]:
        use = next(pending, None)
        if use is None or module.get_submodule(use.name) is not layer:
            raise ValueError("forward must call the same Mamba3 layers in the same order, whatever its input")
        if use.index is None:
            return advance(use, layer, proj, None), None
        if proj.shape[0] != streams * use.rows or proj.shape[1] != time * use.steps:
            raise ValueError(
                f"layer {use.name!r} got (batch, time) = {tuple(proj.shape[:2])}, and its state is for "
                f"{(streams * use.rows, time * use.steps)}"
            )
        own = lengths if use.steps == 1 else lengths * use.steps
        own = own if use.rows == 1 else own[:, None].expand(-1, use.rows).reshape(-1)
        if (outer := use.rows // use.inner) == 1:
            return advance(use, layer, proj, own), None
        out = advance(use, layer, _swap(proj, (outer, streams, use.inner)), own)
        return _swap(out, (streams, outer, use.inner)), None

    with intercepted(step):
        yield
    if missed := next(pending, None):
        raise ValueError(f"forward must call the same Mamba3 layers every time, and left out {missed.name!r}")


def _swap(x: Tensor, factors: tuple[int, int, int]) -> Tensor:
    return x.reshape(*factors, *x.shape[1:]).transpose(0, 1).reshape(x.shape)


def advance_in_pool(
    pool: StatePool,
    slots: Tensor,
    use: Use,
    layer: Mamba3,
    proj: Tensor,
    lengths: Tensor | None,
    flattened: Mapping[nn.Module, Tensor],
) -> Tensor:
    """An `Advance`, given a pool of plain layouts and int32 slots. On the kernels it never synchronises.

    `flattened` holds the small parameters of those layers for which the caller has flattened them already.
    A launch that overlaps with no other must come between that and the layer's scan.
    """
    params, shape = layer.scan_parameters(), layer.shape
    if use.index is None or lengths is None:
        return scan(proj, params, shape)[0]
    own = pool.layers[use.index]
    rows = own.rows_of(slots)
    if proj.dtype in gpu.DTYPES and (device := gpu.device_of(proj)):
        flat, plan = flattened.get(layer), None
        if flat is None:
            flat = gpu.flatten_parameters(params, shape)
        elif use.rows == proj.shape[1] == 1:  # nothing but `proj` was computed for this step
            plan = early_step(shape, gpu.DTYPES[proj.dtype], device.target, len(proj))
            device.load(*plan.kernels if plan else ())
        return own.scan(shape, gpu.readable(proj), flat, rows, lengths.contiguous(), plan)
    # Rows of length 0 share a spare slot, and write back what they read.
    out, after = scan(proj, params, shape, own.gather(rows), lengths)
    own.scatter(rows, after)
    return out

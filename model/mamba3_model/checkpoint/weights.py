"""Fitting stored tensors to a model: their names, shapes, dtypes and values."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor, nn

EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be None or one of {', '.join(map(str, DTYPES))}, not {dtype!r}")


def fill(model: nn.Module, tensors: Mapping[str, Tensor], dtype: torch.dtype | None, copy: bool) -> None:
    """Give a model that was built on the meta device its parameters."""
    blanks = dict(model.named_parameters())
    for name, tensor in fit_weights(blanks, tensors, dtype, copy).items():
        parameter = nn.Parameter(tensor)
        vars(parameter).update(vars(blanks[name]))
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, parameter)


def fit_weights(
    blanks: Mapping[str, Tensor], tensors: Mapping[str, Tensor], dtype: torch.dtype | None, copy: bool
) -> dict[str, Tensor]:
    """A checked tensor for each of the model's parameters `blanks`, which lack the head if it is tied.

    Matrices and their biases take `dtype`; for None, the narrowest that holds all matrices. A small parameter
    in any other dtype becomes float32, since dt_bias and its like suffer most from rounding.
    """
    tensors = dict(tensors)
    tied_head = tensors.pop(HEAD, None) if HEAD not in blanks else None
    if tied_head is not None:
        tensors.setdefault(EMBEDDING, tied_head)
    _check_layout(blanks, tensors)
    dtype = dtype or reduce(torch.promote_types, (t.dtype for t in tensors.values() if t.ndim == 2))
    fitted = {}
    for name in blanks:
        stored = tensors[name].detach()
        plain = stored.ndim == 2 or name.endswith("_proj.bias") or stored.dtype == dtype
        target = dtype if plain else torch.promote_types(dtype, torch.float32)
        fitted[name] = stored.to(target, copy=copy).contiguous()
        if not _finite(fitted[name]):
            if _finite(stored):
                raise ValueError(f"tensor {name!r} holds values too large for {target}; use a wider dtype")
            raise ValueError(f"tensor {name!r} holds NaN or infinity: it is damaged, or training diverged")
    if tied_head is not None and not torch.equal(tied_head, tensors[EMBEDDING]):
        raise ValueError(f"tensor {HEAD!r} differs from {EMBEDDING!r}, but the config sets tie_embeddings")
    return fitted


def _check_layout(blanks: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    missing = [name for name in blanks if name not in tensors]
    extra = [name for name in tensors if name not in blanks]
    problems = [
        f"{kind} tensor {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for kind, names in (("missing", missing), ("unexpected", extra))
        if names
    ]
    if problems:
        raise ValueError(f"the weights do not match the config: {'; '.join(problems)}")
    for name, blank in blanks.items():
        tensor = tensors[name]
        if tensor.shape != blank.shape:
            raise ValueError(
                f"tensor {name!r} has shape {tuple(tensor.shape)}, "
                f"but the config implies {tuple(blank.shape)}"
            )
        if tensor.dtype not in DTYPES:
            raise ValueError(f"tensor {name!r} is {tensor.dtype}; quantised weights are not supported")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"tensor {name!r} holds no dense data")


def _finite(tensor: Tensor) -> bool:
    # The extremes carry any NaN or infinity, and need no temporary of the tensor's size.
    return all(bool(extreme.isfinite()) for extreme in tensor.aminmax())

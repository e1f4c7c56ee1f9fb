"""Turning the `mamba_ssm.Mamba3` layers of a live model into ours."""

from __future__ import annotations

import logging
from operator import attrgetter
from typing import Any, TypeVar

from torch import nn

from mamba3_model.checkpoint.config import layer_shape
from mamba3_model.interop.probe import UnknownCode, form_of_a
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.layers.norms import RMSNorm
from mamba3_model.torch_internals import has_hooks
from mamba3_plugins.scan.shape import LayerShape

_log = logging.getLogger(__name__)
_Module = TypeVar("_Module", bound=nn.Module)

_METHODS = ("forward", "step", "_preprocess", "_postprocess")
_OUR_NAMES = ("shape", "stream", "scan_parameters", "run_scan", "_project_and_scan", "state_spec")
_HARMLESS = ("__init__", "__repr__", "extra_repr")


def convert(module: _Module, a_activation: str | None = None) -> _Module:
    """Make every `mamba_ssm.Mamba3` in `module`, or `module` itself, a `Mamba3`, and return `module`.

    Layers change class in place and keep their parameters, so optimizers and other references stay valid.
    The form of A is found from each layer's behaviour unless it is given.
    Raises ValueError, and changes nothing, if a layer may compute something other than Mamba-3.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"convert takes a torch.nn.Module, not {type(module).__name__}")
    found, notes = [], list[str]()
    for name, layer in module.named_modules():
        if base := _upstream_class(layer):
            try:
                found.append((layer, _examine(layer, base, a_activation, notes)))
            except ValueError as error:
                raise ValueError(f"cannot convert {name or type(layer).__name__}: {error}") from None
    if not found and not any(isinstance(layer, Mamba3) for layer in module.modules()):
        raise ValueError(f"{type(module).__name__} holds no mamba_ssm.Mamba3 layer")
    for note in dict.fromkeys(notes):
        _log.warning(note)
    for layer, shape in found:
        _adopt(layer, shape)
    return module


def _upstream_class(layer: nn.Module) -> type | None:
    """By name, so that mamba_ssm is never imported, and a copy of its file counts too."""
    if isinstance(layer, Mamba3) or not hasattr(layer, "dt_bias"):
        return None
    return next((cls for cls in reversed(type(layer).__mro__) if cls.__name__ == "Mamba3"), None)


def _examine(layer: nn.Module, base: type, a_activation: str | None, notes: list[str]) -> LayerShape:
    _check_subclass(type(layer), base, notes)
    _check_untouched(layer, base, "it")
    shape = _shape(layer, "heavy_tail" if a_activation is None else a_activation)
    for name in _norms(shape):
        _check_norm(layer, name, shape)
    if clash := [name for name in _OUR_NAMES if hasattr(layer, name)]:
        raise ValueError(f"our layer needs the name {clash[0]!r}; rename that attribute")
    try:
        form = form_of_a(layer, shape)
    except UnknownCode as error:
        if base.__module__.partition(".")[0] != "mamba_ssm":
            raise ValueError(
                f"{base.__module__}.Mamba3 is not mamba_ssm's, and its maths cannot be checked ({error}); "
                "build mamba3_model.Mamba3 layers, load its state dict and compare their output"
            ) from None
        if a_activation is None:
            raise ValueError(
                f"its form of A cannot be worked out ({error}); pass a_activation='heavy_tail' or 'softplus'"
            ) from None
        notes.append(f"This version of mamba_ssm.Mamba3 could not be checked ({error}); compare the outputs.")
        return shape
    if a_activation not in (None, form):
        notes.append(f"Using a_activation {a_activation}, although the layers computed {form} until now.")
    return _shape(layer, a_activation or form)


def _check_subclass(cls: type, base: type, notes: list[str]) -> None:
    for child in (c for c in cls.__mro__ if c not in base.__mro__):
        for name, value in vars(child).items():
            if name in (*_HARMLESS, "__dict__", "__weakref__") or not hasattr(value, "__get__"):
                continue
            if hasattr(base, name) or isinstance(value, property):
                raise ValueError(
                    f"its class {child.__name__} defines {name}, which may change the maths; derive it from "
                    "mamba3_model.Mamba3 instead, or move that code into a module around the layer"
                )
            notes.append(f"Converted layers lose the method {child.__name__}.{name}.")


def _check_untouched(module: nn.Module, cls: type, subject: str) -> None:
    if has_hooks(module):
        raise ValueError(f"{subject} has a hook, which may change the maths; remove it first")
    for name in _METHODS:
        method = getattr(cls, name, None)
        # A patch can copy a method's name, but not the module whose globals it runs in.
        home = getattr(method, "__globals__", {}).get("__name__"), getattr(method, "__qualname__", None)
        patched = method is not None and home != (cls.__module__, f"{cls.__qualname__}.{name}")
        if patched or name in vars(module):
            raise ValueError(f"{subject} has a patched {name}, which may change the maths; undo the patch")


def _shape(layer: Any, a_activation: str) -> LayerShape:
    """From the live attributes, which upstream reads at every call."""
    try:
        same = ("d_state", "expand", "headdim", "A_floor", "is_outproj_norm", "is_mimo", "mimo_rank")
        options = {name: getattr(layer, name) for name in same}
        options |= {"ngroups": layer.num_bc_heads, "rope_fraction": 2 / layer.rotary_dim_divisor}
        shape = layer_shape(layer.d_model, a_activation, layer.B_norm.eps, **options)
        sizes = {name: tuple(attrgetter(name)(layer).shape) for name in shape.parameters}
    except AttributeError as error:
        raise ValueError(
            f"it is not laid out as mamba_ssm's layer ({error}); for a model of flash-linear-attention, "
            "save it and use Mamba3LM.from_pretrained"
        ) from None
    for name, size in shape.parameters.items():
        if sizes[name] != size:
            raise ValueError(f"{name} has shape {sizes[name]}, and the layer's attributes imply {size}")
    return shape


def _norms(shape: LayerShape) -> list[str]:
    return [name.removesuffix(".weight") for name in shape.parameters if name.endswith(".weight")]


def _check_norm(layer: nn.Module, name: str, shape: LayerShape) -> None:
    """The scan reads a norm's weight and never calls it."""
    norm = layer.get_submodule(name)
    cls = type(norm)
    if cls is not nn.RMSNorm and (cls.__name__, cls.__module__.split(".")[-1]) != (
        "RMSNorm",
        "layernorm_gated",
    ):
        raise ValueError(f"{name} is a {cls.__module__}.{cls.__name__}, not mamba_ssm's gated RMSNorm")
    _check_untouched(norm, cls, name)
    want: dict[str, tuple[Any, ...]] = {"eps": (shape.norm_eps,), "group_size": (None, shape.state_size)}
    if name == "norm":
        want |= {"group_size": (shape.head_dim,), "norm_before_gate": (True,)}
    for key, values in want.items():
        if (value := getattr(norm, key, None)) not in values:
            raise ValueError(f"{name}.{key} is {value}, and only {values[0]} is supported here")
    if getattr(norm, "bias", None) is not None:
        raise ValueError(f"{name} has a bias, which Mamba-3's norms lack")


def _adopt(layer: Any, shape: LayerShape) -> None:
    """in_proj and out_proj stay, and are still called: so do their adapters and hooks."""
    for name in _norms(shape):
        old = getattr(layer, name)
        norm = RMSNorm(len(old.weight), shape.norm_eps, device="meta").train(old.training)
        norm.weight = old.weight
        setattr(layer, name, norm)
    vars(layer).pop("A_floor", None)
    layer.__class__ = Mamba3
    layer.shape, layer._form_assumed = shape, False

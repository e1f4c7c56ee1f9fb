"""Models saved by the Rust crate mamba-rs: features in, SISO layers, features out."""

from __future__ import annotations

import logging
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from mamba3_model.checkpoint.config import LIMITS
from mamba3_model.checkpoint.files import read_tensors
from mamba3_model.checkpoint.weights import fill, fit_weights
from mamba3_model.layers.mixer import Mamba3
from mamba3_model.layers.norms import RMSNorm

_log = logging.getLogger(__name__)

# The metadata's keys, each with the entry of LIMITS that bounds it.
_METADATA = {key: key for key in ("d_model", "d_state", "expand", "headdim", "ngroups", "rope_fraction")}
_METADATA |= {"a_floor": "A_floor", "n_layers": "n_layer", "input_dim": "d_model"}
_GATE = ".norm_gate.weight"


class _Block(nn.Module):
    def __init__(self, d_model: int, **options: Any) -> None:
        super().__init__()
        self.norm, self.mixer = RMSNorm(d_model), Mamba3(d_model, **options)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mixer(self.norm(x))


class FeatureModel(nn.Module):
    """(batch, time, input_dim) to (batch, time, d_model)."""

    def __init__(self, input_dim: int, d_model: int, n_layers: int, **options: Any) -> None:
        super().__init__()
        self.input_proj = nn.Linear(input_dim, d_model)
        self.layers = nn.Sequential(*(_Block(d_model, layer_idx=i, **options) for i in range(n_layers)))
        self.norm_f = RMSNorm(d_model)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm_f(self.layers(self.input_proj(features)))


def load_mamba_rs(
    path: str | os.PathLike[str], *, a_activation: str | None = None, is_outproj_norm: bool | None = None
) -> nn.Module:
    """Load a file written by mamba-rs's `save_mamba3` onto the CPU, in float32.

    The file records neither option, and a warning says what was assumed for one that is left out.
    Returns a module from (batch, time, input_dim) to (batch, time, d_model), in eval mode.
    Raises ValueError if the file's metadata or tensors are not those of such a model.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the safetensors file that mamba-rs wrote")
    tensors = read_tensors(path, safetensors=True)
    # The out-norm's gains are stored either way. Unused, they get no gradient, and so stay all alike.
    trained = any(len(gain.unique()) > 1 for name, gain in tensors.items() if name.endswith(_GATE))
    out_norm = trained if is_outproj_norm is None else is_outproj_norm
    try:
        form = "heavy_tail" if a_activation is None else a_activation
        with torch.device("meta"):
            model = FeatureModel(**_read_sizes(path), a_activation=form, is_outproj_norm=out_norm)
        _fill(model, {name: t for name, t in tensors.items() if out_norm or not name.endswith(_GATE)})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if a_activation is None:
        _log.warning(
            "%s does not record its form of A, so heavy_tail is assumed, as in mamba-rs 0.4.0 and later. "
            "For 0.3.1 or earlier, pass a_activation='softplus'.",
            path,
        )
    if is_outproj_norm is None or (trained and not out_norm):
        _log.warning(
            "%s does not record is_outproj_norm. Using %s; its norm_gate weights look %s.",
            path,
            out_norm,
            "trained" if trained else "unused",
        )
    return model.eval()


def _read_sizes(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if (version := metadata.get("mamba_version")) != "3":
        raise ValueError(f"its mamba_version is {reprlib.repr(version)}: it is no Mamba-3 file of mamba-rs")
    sizes = {}
    for key, limit in _METADATA.items():
        low, high = LIMITS[limit]
        try:
            value = type(low)(metadata[key])
        except (KeyError, ValueError):
            value = -1
        if not low <= value <= high:
            found = reprlib.repr(metadata.get(key))
            raise ValueError(f"the metadata's {key} must be a number from {low} to {high}, not {found}")
        sizes["A_floor" if key == "a_floor" else key] = value
    return sizes


def _fill(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Tensors are checked under their stored names and shapes, so that an error speaks of the file."""
    blanks = dict(model.named_parameters())
    stored = {_stored_name(name): _as_stored(blank) for name, blank in blanks.items()}
    checked = fit_weights(stored, tensors, torch.float32, copy=False)
    ours = {}
    for name, blank in blanks.items():
        tensor = checked[_stored_name(name)]
        ours[name] = tensor.T if blank.ndim == 2 else tensor.view(blank.shape)
    fill(model, ours, torch.float32, copy=True)


def _stored_name(name: str) -> str:
    name = name.replace(".mixer.norm.weight", _GATE).replace(".mixer.", ".")
    return name.replace(".B_", ".b_").replace(".C_", ".c_")


def _as_stored(blank: Tensor) -> Tensor:
    """Matrices are stored as (in, out), and the biases of B and C without their rank axis."""
    return blank.T if blank.ndim == 2 else blank[:, 0] if blank.ndim == 3 else blank

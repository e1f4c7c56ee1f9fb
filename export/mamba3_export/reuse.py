"""Taking the graphs of an earlier bundle instead of tracing.

A graph holds no weight, only its place in the weights file, so it serves any weights with the same layout.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from mamba3_export import ExportError
from mamba3_export.onnx.weights import references
from mamba3_plugins.quantized import Packing
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import WEIGHTS, Manifest

_QUANTIZED_OTHERWISE = "the model differs in how it is quantised"
_log = logging.getLogger("mamba3_export")


class GraphSource(NamedTuple):
    bundle: str | os.PathLike[str]
    required: bool  # whether graphs that do not fit are an error, or a reason to trace

    def copy(self, names: Collection[str], folder: Path, manifest: Manifest) -> bool:
        """Put the graphs into `folder`, which holds the new weights, and say whether they fit."""
        bundle = Bundle(self.bundle)
        if (reason := _difference(bundle, names, folder, manifest)) is None:
            _log.info("Reusing the graphs of %s", bundle.path)
            for name in names:
                bundle.copy(name, folder)
        elif self.required:
            raise self._misfit(reason)
        else:
            _log.info("The graphs of %s do not fit, since %s", bundle.path, reason)
        return reason is None

    def packings(self, weights: Mapping[str, Tensor], mode: str) -> dict[str, Packing]:
        """How the graphs expect a module's weights to be quantised, which saves a trace."""
        old = Bundle(self.bundle).manifest.quantization
        if old is None or old.mode != mode:
            raise self._misfit(_QUANTIZED_OTHERWISE)
        for name, packing in old.weights.items():
            if name not in weights or weights[name].shape != (packing.rows, packing.columns):
                raise self._misfit(f"{name} is missing, or has another shape")
        return old.weights

    def _misfit(self, reason: str) -> ExportError:
        return ExportError(
            f"no bundle was written: the graphs of {self.bundle} do not fit, since {reason}. Only the "
            "values of weights may change; for any other change, export without reusing graphs"
        )


def _difference(bundle: Bundle, names: Collection[str], folder: Path, new: Manifest) -> str | None:
    old = bundle.manifest
    for key in ("kind", "dtype", "inputs", "outputs", "layers", "vocab_size", "whole_calls", "framing"):
        if getattr(old, key) != getattr(new, key):
            return f"the model differs in its {key}"
    if old.packings != new.packings:
        return _QUANTIZED_OTHERWISE
    if missing := sorted(set(names) - old.files.keys()):
        return f"it has no {missing[0]}"
    before, after = (_layout(place / WEIGHTS) for place in (bundle.path, folder))
    if changed := before.keys() ^ after.keys() or {name for name in after if before[name] != after[name]}:
        return f"the weights differ in their names, shapes or dtypes, from {min(changed)} on"
    return None


def _layout(path: Path) -> dict[str, object]:
    return {name: (x.dtype, x.shape.numpy(), x.offset) for name, x in references(path).items()}

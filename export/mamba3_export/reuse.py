"""Taking the graphs of an earlier bundle instead of tracing.

A graph holds no weight, only its place in the weights file, so it serves any weights of the same shapes.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from mamba3_export import ExportError
from mamba3_export.onnx.weights import references
from mamba3_export.trace.exportable import Exportable
from mamba3_plugins.quantized import SCALES, Packing
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import WEIGHTS, Manifest

Stored = Mapping[str, ir.ExternalTensor]
_QUANTIZED_OTHERWISE = "the model differs in how it is quantised"
_log = logging.getLogger("mamba3_export")


class GraphSource(NamedTuple):
    bundle: str | os.PathLike[str]
    required: bool  # whether graphs that do not fit are an error, or a reason to trace

    def widen(self, source: Exportable) -> None:
        """Store in float32 the weights that the graphs read in float32, such as a 16-bit module's head."""
        if (bundle := Bundle(self.bundle)).manifest.dtype != source.manifest.dtype:
            return
        reference = source.module.state_dict(keep_vars=True)
        for stored, tensor in references(bundle.path / WEIGHTS).items():
            name = stored if stored in source.weights else stored.removesuffix(f".{SCALES}")
            weight = source.weights.get(name)
            if tensor.dtype == ir.DataType.FLOAT and weight is not None and weight.itemsize < 4:
                exact = source.unrounded.get(name, weight).detach().to("cpu", torch.float32, copy=True)
                source.weights[name] = reference[name].data = exact.contiguous()

    def copy(self, names: Collection[str], folder: Path, manifest: Manifest) -> bool:
        """Put the graphs into `folder`, which holds the new weights, and say whether they fit."""
        bundle = Bundle(self.bundle)
        before, after = (references(place / WEIGHTS) for place in (bundle.path, folder))
        if (reason := _difference(bundle, names, manifest) or _other_weights(before, after)) is None:
            _log.info("Reusing the graphs of %s", bundle.path)
            for name in names:
                bundle.copy(name, folder)
                if any((x.dtype, x.offset) != (after[k].dtype, after[k].offset) for k, x in before.items()):
                    _relink(folder / name, {x.offset: (x, after[key]) for key, x in before.items()})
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


def _difference(bundle: Bundle, names: Collection[str], new: Manifest) -> str | None:
    old = bundle.manifest
    for key in ("kind", "dtype", "inputs", "outputs", "layers", "vocab_size", "whole_calls", "framing"):
        if getattr(old, key) != getattr(new, key):
            return f"the model differs in its {key}"
    if old.packings != new.packings:
        return _QUANTIZED_OTHERWISE
    if missing := sorted(set(names) - old.files.keys()):
        return f"it has no {missing[0]}"
    return None


def _other_weights(before: Stored, after: Stored) -> str | None:
    """A weight that is no matrix may have become float32, since the graphs read it only through a Cast."""

    def fits(old: ir.ExternalTensor, new: ir.ExternalTensor) -> bool:
        widened = new.dtype == ir.DataType.FLOAT and len(new.shape) != 2
        return old.shape == new.shape and (old.dtype == new.dtype or widened)

    if changed := before.keys() ^ after.keys() or {x for x in after if not fits(before[x], after[x])}:
        return f"the weights differ in their names, shapes or dtypes, from {min(changed)} on"
    return None


def _relink(path: Path, moved: Mapping[int | None, tuple[ir.ExternalTensor, ir.ExternalTensor]]) -> None:
    """Point a graph at each weight's new place and type. `moved` has both, by the old offset."""
    model = onnx.load(path, load_external_data=False)
    declared = {x.name: x.type.tensor_type for x in model.graph.value_info}
    for weight in model.graph.initializer:
        if entries := {entry.key: entry for entry in weight.external_data}:
            old, new = moved[int(entries["offset"].value)]
            entries["offset"].value, entries["length"].value = str(new.offset), str(new.length)
            if new.dtype != old.dtype:
                weight.data_type = new.dtype
                if weight.name in declared:
                    declared[weight.name].elem_type = new.dtype
    path.write_bytes(model.SerializeToString())

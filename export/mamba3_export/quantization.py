"""The step of an export that quantises: which matrices, and what it cost."""

from __future__ import annotations

import dataclasses
import logging
import math
import warnings
from collections.abc import Mapping

import onnx_ir as ir
from torch import Tensor

from mamba3_export.checks.cost import start_meter
from mamba3_export.onnx.quantized import readers
from mamba3_export.trace.exportable import Exportable
from mamba3_model.checkpoint.quantizer import choose_packings, quantize, stored_tensors
from mamba3_plugins.quantized import CODES, Packing
from mamba3_runtime.bundle.manifest import Quantization

_FEWEST_ROWS = 16  # a narrower layer saves little, and is often a model's output
_log = logging.getLogger("mamba3_export")


def module_packings(source: Exportable, traced: ir.Model, mode: str) -> dict[str, Packing]:
    """The matrices that the graph reads as a linear layer's, however the module spells that.

    One that is also read in another way stays as it is, since that reader would need a widened copy.
    """
    uses = {name: readers(x) for name, x in traced.graph.initializers.items() if name in source.weights}
    names = [name for name, kinds in uses.items() if kinds - {"rows"} == {"product"}]
    packings = choose_packings(source.module, sorted(names), mode, [x for x in names if "rows" in uses[x]])
    packings = {name: x for name, x in packings.items() if _is_worthwhile(x, source.weights[name])}
    if not packings:
        warnings.warn(
            f"no linear layer of this module gets smaller as {mode}, so none is quantised", stacklevel=2
        )
    return packings


def _is_worthwhile(packing: Packing, weight: Tensor) -> bool:
    sizes = (math.prod(x) * (1 if part == CODES else weight.itemsize) for part, x in packing.shapes.items())
    return packing.rows - packing.tail >= _FEWEST_ROWS and sum(sizes) < weight.nbytes


def quantize_weights(source: Exportable, mode: str, packings: Mapping[str, Packing]) -> None:
    """Quantise the weights to store, give the reference exactly their values, and record the cost."""
    if not packings:
        return
    _log.info("Quantising %d matrices to %s", len(packings), mode)
    measure, reference = start_meter(source), source.module.state_dict(keep_vars=True)
    before = sum(x.nbytes for x in source.weights.values())
    for name, packing in packings.items():
        weight = quantize(source.weights.pop(name), packing)
        if not weight.scales.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity, so it can't be quantised")
        source.weights |= stored_tensors({name: weight})
        reference[name].data = weight.dequantize(dtype=reference[name].dtype)  # the old may be the caller's
    if sum(x.nbytes for x in source.weights.values()) > before:
        message = f"as {mode} the weights take more room, since the model is too narrow to fill their blocks"
        warnings.warn(message, stacklevel=2)
    quantization = Quantization(mode, dict(packings), measure())
    source.manifest = dataclasses.replace(source.manifest, quantization=quantization)

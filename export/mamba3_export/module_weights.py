"""Moving weights between a bundle and the user's own class, to train what is deployed."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_export.checks.measures import OUTPUT_BOUND, error
from mamba3_export.exporter import StrPath, export
from mamba3_export.trace.exportable import AnalyzedModule, LanguageModel
from mamba3_model import Mamba3LM
from mamba3_model.layers.quantized import QuantizedWeight
from mamba3_model.streaming.analysis import plain_torch
from mamba3_model.streaming.equivalence import analyze
from mamba3_runtime.backends.pytorch.stored import stored_weights
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import EXPECTED, LANGUAGE_MODEL


def load_weights(module: nn.Module, bundle: StrPath) -> None:
    """Copy a bundle's weights into `module`, a new instance of the class that was exported, on any device.

    Raises ValueError, and changes nothing, if a weight does not fit or the module then gives other outputs
    than the bundle recorded. Raises BundleError if the bundle is damaged. Quantised weights are widened.
    """
    weights = stored_weights(opened := Bundle(bundle))
    for name, packing in opened.manifest.packings.items():
        parts = {part: weights.pop(f"{name}.{part}") for part in packing.shapes}
        weights[name] = QuantizedWeight(packing, **parts).dequantize(dtype=torch.float32)
    with plain_torch():
        _assign(trial := copy.deepcopy(module).cpu().float(), weights, opened.path)
        _check_outputs(trial, opened)
    _assign(module, weights, opened.path)


def save_weights(module: nn.Module, bundle: StrPath, output: StrPath | None = None) -> Path:
    """Write `bundle` again with the weights of `module`, at `output` or else in place, and return the path.

    The graphs are reused without tracing, and checked against the module. A quantised bundle stays so.
    Raises as `export` does, and ExportError if more than the values of weights has changed.
    """
    opened = Bundle(bundle)
    if opened.manifest.kind == LANGUAGE_MODEL:
        options: dict[str, Any] = {"tokenizer": opened.tokenizer(), "dtype": opened.manifest.dtype}
    else:
        options = _export_arguments(module, opened)
    return export(module, bundle if output is None else output, graphs_from=bundle, **options)


def _export_arguments(module: nn.Module, bundle: Bundle) -> dict[str, Any]:
    """What the module was exported with, as the bundle records it."""
    manifest, (recorded, _) = bundle.manifest, bundle.tensors(EXPECTED)
    inputs = {spec.name: torch.tensor(recorded[spec.name]) for spec in manifest.public.inputs}
    axes = {spec.name: spec.time_axis for spec in manifest.public.inputs if spec.per == "token"}
    if framing := manifest.framing:
        for name, axis in axes.items():
            x = inputs[name].flatten(1, 2) if framing.hop > 1 else inputs[name]
            inputs[name] = x[:, framing.lead if framing.whole_hops else 0 :].movedim(1, axis)
    parameters = inspect.signature(module.forward).parameters.values()
    keywords = {p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY}
    by_name = inputs.keys() <= keywords or not inputs.keys() & {*(p.name for p in parameters), "input_0"}
    return {
        "example_inputs": inputs if by_name else tuple(inputs.values()),
        "dtype": manifest.dtype,
        "whole_sequence": manifest.whole_calls and not manifest.layers,
        "fixed_shapes": manifest.fixed_shapes,
        "time_axis": axes if framing else None,
    }


@torch.no_grad()
def _assign(module: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    own: dict[int, tuple[str, Tensor]] = {}  # a tied weight is stored under its first name
    for name, x in module.state_dict(keep_vars=True).items():
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            own.setdefault(id(x), (name, x))
    targets = dict(own.values())
    for name in sorted(targets.keys() | weights.keys()):
        here, there = (tuple(x[name].shape) if name in x else "absent" for x in (targets, weights))
        if here != there:
            raise ValueError(
                f"{name} is {here} in the module and {there} in {origin}: give the class and the settings "
                "that were exported, and add any adapter afterwards"
            )
    for name, target in targets.items():
        target.copy_(weights[name])


def _check_outputs(module: nn.Module, bundle: Bundle) -> None:
    """Notices what the weights file does not hold: the code, its settings, and buffers of integers."""
    if bundle.manifest.kind == LANGUAGE_MODEL and isinstance(module, Mamba3LM):
        run = LanguageModel(module, None).run
    else:
        arguments = _export_arguments(module, bundle)
        arguments["dtype"] = "f32"  # the weights are rounded already
        run = AnalyzedModule(analyze(module, **arguments)).run
    arrays, notes = bundle.tensors(EXPECTED)
    recorded = {name: torch.tensor(x) for name, x in arrays.items()}
    rows, time = recorded[bundle.manifest.timed_input].shape[:2]
    want = {spec.name: recorded.pop(spec.name) for spec in bundle.manifest.outputs}
    got = run(recorded | run.zeros(rows) | {"lengths": torch.full((rows,), time, dtype=torch.int32)})
    for name, x in want.items():
        found = error(got[name].numpy(), x.numpy()) if name in got else float("inf")
        if found > (OUTPUT_BOUND | notes.get("bounds", {}))["f32"]:
            raise ValueError(
                f"with the weights of {bundle.path}, the module gives another {name} than was exported "
                f"(error {found:.1e}): its code or settings differ, or a tensor that is not a stored weight, "
                "such as a buffer of integers"
            )

"""The steps of an export: store the weights, trace, lower, check, and only then keep the bundle."""

from __future__ import annotations

import dataclasses
import glob
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import nn

from mamba3_export import ExportError
from mamba3_export.checks.graphs import check_graph, make_trials, write_expected
from mamba3_export.checks.measures import describe_cost
from mamba3_export.onnx.graphs import RECIPES, write_graph
from mamba3_export.onnx.weights import references, write_tensors
from mamba3_export.quantization import module_packings, quantize_weights
from mamba3_export.reuse import GraphSource
from mamba3_export.trace.exportable import AnalyzedModule, Exportable, LanguageModel
from mamba3_export.trace.tracer import trace
from mamba3_files import atomic_folder, read_json, recover
from mamba3_model import Mamba3, Mamba3LM
from mamba3_model.checkpoint.adapters import merge_adapter
from mamba3_model.checkpoint.quantizer import check_mode, language_packings
from mamba3_model.streaming.analysis import DTYPES, NotStreamable, plain_torch
from mamba3_model.streaming.equivalence import analyze
from mamba3_runtime.backends.pytorch.stored import is_bundle, load_language_model
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import (
    ENGINE,
    ENGINE_RECORD,
    EXPECTED,
    LANGUAGE_MODEL,
    MANIFEST,
    WEIGHTS,
    write_manifest,
)
from mamba3_runtime.text.tokenizer import Tokenizer, find_tokenizer

StrPath = str | os.PathLike[str]
_log = logging.getLogger("mamba3_export")


def export(
    model: nn.Module,
    path: StrPath,
    example_inputs: Any = None,
    *,
    dtype: str | None = None,
    tokenizer: StrPath | Tokenizer | None = None,
    whole_sequence: bool = False,
    fixed_shapes: bool = False,
    time_axis: int | Mapping[str, int] | None = None,
    graphs_from: StrPath | None = None,
    quantize: str | None = None,
) -> Path:
    """Write `model` as a bundle of ONNX graphs, checked against PyTorch, and return its path.

    Args:
        model: A `Mamba3LM`, or any module that holds `Mamba3` layers, on any device. It is not changed.
        path: A new or empty folder, or an earlier bundle to replace.
        example_inputs: For a module of your own, a tuple or dict of what its forward takes.
        dtype: "f32", "f16" or "bf16". The default is the model's.
        tokenizer: A Hugging Face id, a path or "bytes". The default is the one that the language model was
            loaded with, else the one that its config names.
        whole_sequence: Carry no state, and take each call as a sequence of its own.
        fixed_shapes: The same, and take only the example's shapes, but for the batch size.
        time_axis: Which axis of the inputs is time, counting the batch axis, or a dict of that by input and
            output name. The default is 1, and an output's is found.
        graphs_from: A bundle of the same model with other weights. Its graphs are reused and checked, and
            its dtype and quantisation are the defaults.
        quantize: "int8" or "int4", to store the weights of linear layers in that many bits. The manifest's
            `quantization` records how far that moved the outputs.

    Raises:
        ExportError: The model can't be streamed or traced, or a graph differs from it.
        ValueError: An argument is invalid, or a weight does not fit `dtype`.
        OSError: `path` holds something other than a bundle, or can't be written.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"export takes a Mamba3LM or another torch module, not {type(model).__name__}; "
            "for a folder, use export_checkpoint"
        )
    dtype, quantize = _storage(dtype, quantize, graphs_from)
    graphs = GraphSource(graphs_from, True) if graphs_from else None
    if convert := getattr(model, "to_language_model", None):  # Mamba3ForCausalLM, also inside PEFT's wrapper
        model = convert()
    if not isinstance(model, Mamba3LM) or example_inputs is not None or whole_sequence or fixed_shapes:
        if tokenizer is not None:
            raise ValueError("a tokenizer goes with a Mamba3LM that is exported without example_inputs")
        arguments = model, example_inputs, dtype, whole_sequence, fixed_shapes, time_axis
        try:
            return _write_bundle(
                lambda: (AnalyzedModule(analyze(*arguments), model.state_dict()), None),
                path,
                graphs,
                quantize,
            )
        except NotStreamable as error:
            raise ExportError(f"no bundle was written: {error}") from error
    codec = _tokenizer(model, tokenizer)
    return _write_bundle(lambda: (LanguageModel(model, dtype), codec), path, graphs, quantize)


def export_checkpoint(
    source: StrPath,
    path: StrPath,
    *,
    dtype: str | None = None,
    adapter: StrPath | None = None,
    a_activation: str | None = None,
    tokenizer: StrPath | Tokenizer | None = None,
    graphs_from: StrPath | None = None,
    retrace: bool = False,
    quantize: str | None = None,
) -> Path:
    """Load a checkpoint and `export` it, with the same result, errors and remaining arguments.

    Args:
        source: A checkpoint folder, a Hugging Face id, or a bundle, whose graphs are reused if they fit.
            A quantised bundle stays quantised.
        adapter: A LoRA adapter to merge. Its tokenizer, if it has one, takes the place of the checkpoint's.
        a_activation: "heavy_tail" or "softplus". The default is the config's, else "heavy_tail".
        retrace: Make new graphs although `source` is a bundle.
    """
    if retrace and graphs_from:
        raise ValueError("give graphs_from or retrace, not both")
    (dtype, quantize), graphs = _storage(dtype, quantize, graphs_from), None
    if graphs_from or (is_bundle(source) and not retrace):
        graphs = GraphSource(graphs_from or source, required=bool(graphs_from))

    def load() -> tuple[Exportable, Tokenizer | None]:
        _log.info("Loading %s", source)
        earlier = Bundle(source).manifest.quantization if is_bundle(source) else None
        in_place = Path(source).expanduser().resolve() == Path(path).expanduser().resolve()
        if in_place and quantize and not earlier:
            raise ValueError(
                f"quantising {source} in place would lose its original weights: give another folder"
            )
        model = load_language_model(source, None if dtype is None else DTYPES[dtype], a_activation)
        if adapter is not None and earlier:
            raise ValueError(
                f"{source} is quantised, and rounding again would lose much of a merged adapter: load the "
                "adapter into the running bundle, or export the unquantised checkpoint with it"
            )
        if adapter is not None:
            merge_adapter(model, adapter)
        codec, exportable = _tokenizer(model, tokenizer), LanguageModel(model, dtype)
        if earlier:  # which knows the cost
            exportable.manifest = dataclasses.replace(exportable.manifest, quantization=earlier)
        return exportable, codec

    return _write_bundle(load, path, graphs, quantize)


def _tokenizer(model: Mamba3LM, given: StrPath | Tokenizer | None) -> Tokenizer | None:
    config, files = model.config, model.tokenizer_files.under(model.config)
    return find_tokenizer(given, vocab_size=config.vocab_size, recorded=config.tokenizer, files=files)


def _storage(dtype: str | None, quantize: str | None, graphs_from: StrPath | None) -> tuple[Any, Any]:
    """The dtype and the quantisation, which default to those of the graphs."""
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(map(repr, DTYPES))}, not {dtype!r}")
    check_mode(quantize)
    if not graphs_from:
        return dtype, quantize
    old = Bundle(graphs_from).manifest
    return dtype or old.dtype, quantize or (old.quantization and old.quantization.mode)


@plain_torch()
def _write_bundle(
    load: Callable[[], tuple[Exportable, Tokenizer | None]],
    path: StrPath,
    graphs: GraphSource | None,
    quantize: str | None,
) -> Path:
    """Takes a loader, so that nothing else holds the model when ONNX Runtime needs the memory."""
    target = Path(path).expanduser()
    replaces = _earlier_bundle(target)
    source, tokenizer = load()
    manifest = source.manifest
    shapes = [layer.shape for layer in source.module.modules() if isinstance(layer, Mamba3)]
    forms = " and ".join(sorted({shape.a_activation for shape in shapes}))
    # Without state there are no steps, and the module may not even take a single frame.
    recipes = {name: r for name, r in RECIPES.items() if manifest.layers or r.time is None}
    _log.info("Exporting %d layers as %s, with a_activation %s", len(shapes), manifest.dtype, forms)
    with atomic_folder(target, replaces) as folder:
        if graphs:
            graphs.widen(source)
        traced = _quantize(source, quantize, graphs) if quantize else None
        manifest = source.manifest
        write_tensors(folder / WEIGHTS, source.weights)
        if graphs and graphs.copy(recipes, folder, manifest):
            source.reuse_graphs()
        else:
            traced, weights = traced or trace(source), references(folder / WEIGHTS)
            for name, recipe in recipes.items():
                write_graph(folder / name, traced, recipe, source, weights)
        _log.info("Running the reference")
        state = write_expected(source, folder / EXPECTED)
        # Only TensorRT can run plugin nodes, so their graph is checked when an engine is built.
        trials = {name: list(make_trials(source, state, r.time)) for name, r in recipes.items() if r.lower}
        source.release()
        for name, own in trials.items():
            _log.info(
                "%s matches the reference, with error %.1e", name, check_graph(source, folder / name, own)
            )
        write_manifest(folder, manifest, tokenizer)
    if manifest.quantization:
        _log.info("%s", describe_cost(manifest.quantization))
    return target


def _quantize(source: Exportable, mode: str, graphs: GraphSource | None) -> ir.Model | None:
    """Returns the trace, if it took one to find a module's linear layers."""
    traced = None
    if earlier := source.manifest.quantization:
        if earlier.mode != mode:
            raise ValueError(
                f"the model is quantised to {earlier.mode} already: for {mode}, export the unquantised one"
            )
        return None
    if isinstance(source.module, Mamba3LM) and source.manifest.kind == LANGUAGE_MODEL:
        packings = language_packings(source.module, mode)
    elif graphs:
        packings = graphs.packings(source.weights, mode)
    else:
        packings = module_packings(source, traced := trace(source), mode)
    quantize_weights(source, mode, packings)
    return traced


def _earlier_bundle(target: Path) -> list[str]:
    """Globs for the bundle at `target` and its engine. Refuses a folder that holds something else."""
    recover(target)
    if not target.is_dir():
        if target.exists():
            raise NotADirectoryError(f"{target} is a file: give the name of a new folder for the bundle")
        return []
    if all(name.startswith(".") for name in os.listdir(target)):
        return []
    try:
        record = read_json(target / MANIFEST)
        if {"format_version", "fingerprint"} <= record.keys() and WEIGHTS in record["files"]:
            return [glob.escape(name) for name in (*record["files"], ENGINE, ENGINE_RECORD)]
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        pass
    raise FileExistsError(
        f"{target} is not empty and holds no bundle's {MANIFEST}: give a new folder, or remove it yourself"
    )

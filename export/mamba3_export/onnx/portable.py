"""A bundle as one ONNX file of standard operators, for other runtimes. It needs no torch."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from mamba3_export import ExportError
from mamba3_export.checks.portable import check_file
from mamba3_export.onnx import loops, quantized
from mamba3_export.onnx.builder import Builder
from mamba3_files import atomic_file
from mamba3_plugins.quantized import CODES, Packing
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import GRAPH, MANIFEST, STEP_GRAPH, WEIGHTS, Manifest
from mamba3_runtime.text.sampling import is_whole

MAX_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
MAX_NODES = 200_000  # after unrolling
MAX_FRAMES = 1 << 20  # batch times frames
_BFLOAT16 = ir.DataType.BFLOAT16


def export_onnx(
    bundle: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    batch: int | None = None,
    frames: int | None = None,
) -> Path:
    """Write a bundle's graph and weights as one ONNX file, checked against the bundle, and return its path.

    Args:
        bundle: A folder that `export` wrote.
        path: The file to write or replace.
        batch: The one batch size that the file takes. The default is any.
        frames: The one length that it takes. With `batch`, all shapes are fixed and there is no control flow.

    Raises:
        ExportError: The model does not fit such a file, or the file differs from the bundle.
        ValueError: A size is invalid, or the bundle is damaged.
        OSError: `path` can't be written.
    """
    source, target = Bundle(bundle), Path(path).expanduser()
    manifest = source.manifest
    frames = _check_sizes(manifest, batch, frames)
    if target.exists() and any(target.samefile(source.path / name) for name in (*manifest.files, MANIFEST)):
        raise FileExistsError(f"{target} is part of the bundle: give another name")
    model = _with_weights(source, STEP_GRAPH if frames == 1 and STEP_GRAPH in manifest.files else GRAPH)
    _fix_shapes(model.graph, manifest, batch, frames)
    _refine_softplus(model.graph)
    _rewrite_loops(model)
    _unshare_square_matrices(model.graph)
    if batch and frames and (node := _control_flow(model.graph)):
        raise ExportError(
            f"no file was written: the model needs control flow even at fixed shapes ({node.op_type} "
            f"{node.name!r}): write its torch.cond with torch.where, or leave out --batch"
        )
    model.metadata_props["mamba3.manifest"] = json.dumps(dataclasses.asdict(manifest))
    with atomic_file(target) as temporary:
        onnx.save(ir.to_proto(model), temporary, format="protobuf")
        del model
        check_file(source, temporary, batch, frames)
    return target


def _check_sizes(manifest: Manifest, batch: int | None, frames: int | None) -> int | None:
    """The size to fix the graph's time axis at. A bundle of fixed shapes has one already."""
    for name, size in (("batch", batch), ("frames", frames)):
        if size is not None and (not is_whole(size) or size < 1):
            raise ValueError(f"{name} must be a whole number, at least 1, not {size!r}")
    if manifest.fixed_shapes:
        if frames not in (None, manifest.min_frames):
            raise ValueError(f"this bundle fixes the shape of {manifest.timed_input!r}: leave out frames")
        return manifest.min_frames
    if (frames or manifest.min_frames) < manifest.min_frames:
        raise ValueError(f"input {manifest.timed_input!r} needs at least {manifest.min_frames} frames")
    hop = manifest.framing.hop if manifest.framing else 1
    if frames and frames % hop:
        raise ValueError(
            f"this model takes input {manifest.timed_input!r} in hops of {hop} frames, so frames must be a "
            f"multiple of {hop}, not {frames}"
        )
    if (batch or 1) * (frames or 1) > MAX_FRAMES:
        raise ValueError(f"batch times frames must be at most {MAX_FRAMES}")
    return frames and frames // hop


def _with_weights(bundle: Bundle, name: str) -> ir.Model:
    """bfloat16 becomes float32, since few runtimes know it. Quantised weights keep their bits."""
    model, data = ir.from_proto(onnx.load_from_string(bundle.read(name))), bundle.map(WEIGHTS)
    if packings := bundle.manifest.packings:
        quantized.dequantize_products(model, ())
        _sign_codes(model.graph, packings, data)
    stored = {
        value: tensor
        for value in model.graph.initializers.values()
        if isinstance(tensor := value.const_value, ir.ExternalTensor)
    }
    if (size := sum(x.nbytes * (1 + (x.dtype == _BFLOAT16)) for x in stored.values())) > MAX_BYTES:
        advice = "use the bundle's model.onnx" if packings else "export it with --quantize, or as f16"
        raise ExportError(
            f"no file was written: the weights take {size / 2**30:.1f} GiB, and one ONNX file holds "
            f"less than 2: {advice}"
        )
    for value, tensor in stored.items():
        content = quantized.content(value, data)
        if tensor.dtype.bitwidth == 4:
            value.const_value = ir.PackedTensor(content, tensor.dtype, shape=tensor.shape, name=value.name)
            continue
        array = content.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        array = array.astype(np.float32) if tensor.dtype == _BFLOAT16 else array
        value.const_value = ir.tensor(array, name=value.name)
        value.dtype = value.const_value.dtype
    return model


def _sign_codes(graph: ir.Graph, packings: Mapping[str, Packing], weights: Any) -> None:
    """Signed codes need no zero point, which not every runtime takes. They are changed in `weights`."""
    for name, packing in packings.items():
        codes: Any = graph.initializers[f"{name}.{CODES}"]
        stored = quantized.content(codes, weights)
        stored ^= 0x80 if packing.bits == 8 else 0x88
        quantized.reinterpret(codes, ir.DataType[f"INT{packing.bits}"], list(codes.shape))
        for node in codes.consumers():
            if node.op_type == "Gather":
                subtraction: Any = quantized.follow(node, "Sub")
                subtraction.outputs[0].replace_all_uses_with(subtraction.inputs[0])
            else:
                node.resize_inputs(2)


def _fix_shapes(graph: ir.Graph, manifest: Manifest, batch: int | None, frames: int | None) -> None:
    sizes = {"batch": batch, "time": frames, "count": frames and 1}  # `count` is that of the positions
    sizes |= {f"batch_x{layer.rows}": batch and batch * layer.rows for layer in manifest.layers}
    for value in (*graph.inputs, *graph.outputs):
        value.shape = ir.Shape([sizes.get(str(axis)) or axis for axis in value.shape or ()])


def _refine_softplus(graph: ir.Graph) -> None:
    """OpenVINO's is log(1 + exp(x)), which gets a small dt wrong by 1e-4 of itself or more.

    Below -2 we use the series of 2 atanh(z), where z = exp(x) / (2 + exp(x)), which is exact in float32.
    """
    for node in [node for node in graph if node.op_type == "Softplus"]:
        g, x = Builder(f"{node.name}/refined"), node.inputs[0]
        z = g.Sigmoid(g.Sub(x, math.log(2)))
        square = g.Mul(z, z)
        series = g.Mul(z, g.Add(2.0, g.Mul(square, g.Add(2 / 3, g.Mul(square, 2 / 5)))))
        g.replace(node, [g.Where(g.Less(x, -2.0), series, g.Softplus(x))])


def _unshare_square_matrices(graph: ir.Graph) -> None:
    """OpenVINO gives wrong results if one is multiplied by both as it is and transposed."""
    for value in list(graph.initializers.values()):
        tensor, uses = value.const_value, list(value.uses())
        plain = [(node, at) for node, at in uses if node.op_type == "MatMul"]
        if tensor is not None and 0 < len(plain) < len(uses) and [*tensor.shape] == [*tensor.shape[:1]] * 2:
            name = f"{value.name}/copy"
            copy = ir.val(name, const_value=ir.tensor(tensor.numpy(), name=name))
            graph.register_initializer(copy)
            for node, at in plain:
                node.replace_input_with(at, copy)


def _simplify(model: ir.Model) -> None:
    """Infer every shape, and compute what depends only on shapes and small weights."""
    optimizer.fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
    )(model)


def _rewrite_loops(model: ir.Model) -> None:
    """Unroll those whose length is known. That can reveal the length of later ones."""
    for scan in loops.scans(model.graph):
        loops.declare_types(scan)
    _simplify(model)
    while known := {scan: n for scan in loops.scans(model.graph) if (n := loops.iterations(scan))}:
        if len(model.graph) + sum(n * len(loops.body_of(scan)) for scan, n in known.items()) > MAX_NODES:
            raise ExportError(
                f"no file was written: without loops it would have over {MAX_NODES} nodes: give fewer frames"
            )
        for scan, count in known.items():
            loops.unroll(scan, count)
        _simplify(model)
    for scan in loops.scans(model.graph):
        loops.pass_captured_values(scan)


def _control_flow(graph: ir.Graph) -> ir.Node | None:
    return next((node for node in graph if node.op_type in ("If", "Loop", "Scan")), None)

"""Our builder on TensorRT-RTX's real parser and builder, with no torch. They need no GPU, but may abort.

Usage: with_rtx.py CHECK FOLDER BUNDLE...
"""

import contextlib
import hashlib
import json
import re
import sys
from pathlib import Path
from unittest import mock

sys.modules["torch"] = None

import onnx  # noqa: E402
import tensorrt_rtx as trt  # noqa: E402

from mamba3_export.tensorrt.engine import profiles  # noqa: E402
from mamba3_export.tensorrt.plan import BuildError, make_plan  # noqa: E402
from mamba3_export.tensorrt.quantized import repack  # noqa: E402
from mamba3_export.tensorrt.rtx import multiply_in_bf16  # noqa: E402
from mamba3_export.tensorrt.state_io import expose_state  # noqa: E402
from mamba3_plugins.tensorrt import fields, library, plugin  # noqa: E402
from mamba3_runtime.bundle.engines import Limits  # noqa: E402
from mamba3_runtime.bundle.folder import Bundle  # noqa: E402
from mamba3_runtime.bundle.manifest import GRAPH, PLUGIN_GRAPH, WEIGHTS  # noqa: E402

seen = []


class Listener(plugin.creator_class(trt)):
    def create_plugin(self, name, field_collection, phase):
        layer = fields.Layer.decode(plugin.read_fields(field_collection)[fields.FIELD])
        seen.append((layer, phase))  # and no plugin, which RTX can't take


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.bytes = {"Weights": [], "Activation": []}

    def log(self, severity, message):
        if found := re.search(r"Total (Weights|Activation) Memory: (\d+)", message):
            self.bytes[found[1]].append(int(found[2]))
        elif severity == trt.ILogger.ERROR:
            print(message, file=sys.stderr)


def without_plugins(bundle, folder, keep=None, state_io=False):
    """The plugin graph, with a slice of the right type and shape in place of each node but one."""
    graph, _ = bundle.copy(PLUGIN_GRAPH, folder), bundle.copy(WEIGHTS, folder)
    if state_io:
        expose_state(graph, bundle.manifest)
    if bundle.manifest.quantization:
        repack(graph, bundle.manifest, True)
    model = onnx.load(graph, load_external_data=False)
    for index, node in enumerate([node for node in model.graph.node if node.domain]):
        if index != keep:
            names = [f"{node.name}/{part}" for part in ("start", "end", "axis")]
            for name, value in zip(names, (0, bundle.manifest.layers[index].shape.inner, 2), strict=True):
                model.graph.initializer.append(
                    onnx.helper.make_tensor(name, onnx.TensorProto.INT64, [1], [value])
                )
            for before, after in zip(node.input[3:], node.output[1:], strict=False):
                model.graph.node.append(onnx.helper.make_node("Neg", [before], [after]))
            node.CopyFrom(onnx.helper.make_node("Slice", [node.input[0], *names], node.output[:1], node.name))
    (folder / PLUGIN_GRAPH).write_bytes(model.SerializeToString())
    return folder / PLUGIN_GRAPH


def build(bundle, graph, folder, inputs_of=None):
    phases, timings = [], folder / "timings"
    options = {"workspace": 1 << 34, "timing_cache": timings, "progress": lambda *step: phases.append(step)}
    plan = make_plan(trt, graph, profiles(bundle.manifest, inputs_of or graph.name, Limits()), **options)
    (folder / "plan").write_bytes(plan)
    assert (folder / "plan").stat().st_size == plan.nbytes > 0
    assert hashlib.sha256(plan).digest() == hashlib.sha256((folder / "plan").read_bytes()).digest()
    assert phases and all(0 <= done <= total for _, done, total in phases), phases
    timings.write_bytes(b"damaged")  # which the next build must pass over


def nodes(bundle, folder):
    for index, layer in enumerate(layer for layer in bundle.manifest.layers if layer.shape):
        seen.clear()
        try:
            make_plan(trt, without_plugins(bundle, folder, keep=index), [])
        except BuildError as error:
            assert "can't read" in str(error)
        assert seen == [(fields.Layer(layer.shape, bundle.manifest.dtype, index), trt.TensorRTPhase.BUILD)], (
            seen
        )


def standard(bundle, folder):
    build(bundle, bundle.path / GRAPH, folder)


def narrow(bundle, folder):
    graph, weights = bundle.copy(GRAPH, folder), bundle.copy(WEIGHTS, folder)
    sizes = []
    for rewrite in (lambda graph: None, multiply_in_bf16):
        rewrite(graph)
        build(bundle, graph, folder)
        sizes.append((folder / "plan").stat().st_size)
    print("weights", weights.stat().st_size, "engines", *sizes)
    assert sizes[0] - sizes[1] > weights.stat().st_size / 2, sizes


def packed(bundle, folder):
    """Prints the bytes of the weights file, and those that the builder reports for each graph's engine."""
    log = Log()
    with mock.patch.object(library, "logger", return_value=log):
        make_plan(
            trt, without_plugins(bundle, folder), profiles(bundle.manifest, PLUGIN_GRAPH, Limits(1, 1, 2))[:1]
        )
        graph, _ = bundle.copy(GRAPH, folder), bundle.copy(WEIGHTS, folder)
        repack(graph, bundle.manifest, True)
        multiply_in_bf16(graph)
        make_plan(trt, graph, profiles(bundle.manifest, GRAPH, Limits(1, 1, 2))[:1])
    print(json.dumps({"file": bundle.manifest.files[WEIGHTS].size} | log.bytes))


def cut(bundle, folder):
    build(bundle, without_plugins(bundle, folder), folder)


def state_io(bundle, folder):
    seen.clear()
    with contextlib.suppress(BuildError):
        make_plan(trt, without_plugins(bundle, folder, keep=0, state_io=True), [])
    assert [layer.pool for layer, _ in seen] == [None], seen
    build(bundle, without_plugins(bundle, folder, state_io=True), folder, inputs_of=GRAPH)


listener = Listener()
assert trt.get_plugin_registry().register_creator(listener, fields.NAMESPACE)
for path in sys.argv[3:]:
    globals()[sys.argv[1]](Bundle(path), Path(sys.argv[2]))
    print("passed", path)

"""The plugin and its creator.

Inputs: `in_proj`'s output (batch, time, width), the small parameters as one float32 vector, int32 slots and
lengths (batch), and int64 `pools` (layers, 6). Output: the gated result (batch, time, heads * head width).
The state that `pools` describes is updated in place; TensorRT does not know about it.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Target
from mamba3_plugins.scan import forward, routes
from mamba3_plugins.scan.loader import Scan, load_scan
from mamba3_plugins.tensorrt import library
from mamba3_plugins.tensorrt.errors import recorded
from mamba3_plugins.tensorrt.fields import FIELD, NAME, NAMESPACE, POOL_WORDS, VERSION, Layer

_PROBE_TOKENS = (1, 1 << 20)  # the workspace is affine in the tokens, so two sizes determine it
_lock = threading.Lock()


def register_plugins() -> None:
    """Make the plugin known to TensorRT, before parsing a graph or loading an engine. May be called again.

    Raises:
        ImportError: TensorRT is missing, older than 10.3, or built for a newer CUDA than the driver's.
        RuntimeError: TensorRT's registry refused the plugin.
    """
    found = library.installed()
    register(
        library.load(library.LEAN if library.LEAN in found and library.FULL not in found else library.FULL)
    )


def register(trt: Any) -> None:
    with _lock:
        registry = trt.get_plugin_registry()
        if registry.get_creator(NAME, VERSION, NAMESPACE) is not None:
            return
        if not registry.register_creator(_keep_alive(creator_class(trt)()), NAMESPACE):
            raise RuntimeError(f"TensorRT {trt.__version__} refused to register the plugin {NAME}")


def _keep_alive(instance: Any) -> Any:
    """TensorRT deletes a plugin's C++ object itself, so Python must never collect it, not even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    return instance


def _workspace(layer: Layer, target: Target, tokens: int) -> int:
    """Enough for any route, since the one that runs is chosen when the engine is loaded."""
    admitted = routes.admitted(layer.shape, layer.dtype, target)
    return max(forward.workspace_bound(route, target, tokens) for route in admitted)


def _fields(trt: Any, text: str) -> tuple[Any, list[Any]]:
    """A collection of the one field, and the objects that it points into, which it does not own."""
    data = np.frombuffer(text.encode() + b"\0", np.uint8).copy()
    field = trt.PluginField(FIELD, data, trt.PluginFieldType.CHAR)
    vector = trt.PluginFieldCollection([field])
    return trt.PluginFieldCollection_(vector), [data, field, vector]


@functools.cache
def creator_class(trt: Any) -> type:
    """The base classes belong to one package, so the subclasses are made for each."""
    types = {"f32": trt.DataType.FLOAT, "f16": trt.DataType.HALF, "bf16": trt.DataType.BF16}

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        def __init__(self, layer: Layer, scan: Scan, live: bool) -> None:
            trt.IPluginV3.__init__(self)
            trt.IPluginV3OneCore.__init__(self)
            trt.IPluginV3OneBuild.__init__(self)
            trt.IPluginV3OneRuntime.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.num_outputs = 1
            self.layer, self.scan, self.live = layer, scan, live  # `live` is false in the build phase
            self._fields, self._field_storage = _fields(trt, layer.encode())
            _keep_alive(self)

        def get_capability_interface(self, type: Any) -> Plugin:
            return self

        @recorded
        def clone(self) -> Plugin:
            return Plugin(self.layer, self.scan, self.live)

        def attach_to_context(self, resource_context: Any) -> Plugin:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields  # 10.3 keeps a bare pointer to it

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [types[self.layer.dtype]]

        @recorded
        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, expr_builder: Any) -> list[Any]:
            out = trt.DimsExprs(3)
            out[0], out[1], out[2] = inputs[0][0], inputs[0][1], expr_builder.constant(self.layer.shape.inner)
            return [out]

        @recorded
        def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
            kind, own, given = trt.DataType, types[self.layer.dtype], in_out[pos].desc
            wanted = (own, kind.FLOAT, kind.INT32, kind.INT32, kind.INT64, own)
            return len(in_out) == 6 and given.format == trt.TensorFormat.LINEAR and given.type == wanted[pos]

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            pass

        @recorded
        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            return _workspace(self.layer, self.scan.device.target, inputs[0].max[0] * inputs[0].max[1])

        def set_tactic(self, tactic: int) -> None:
            pass

        @recorded
        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            if self.live:
                _check_shapes(self.layer, [tuple(tensor.dims) for tensor in inputs])

        @recorded
        def enqueue(
            self,
            input_desc: Sequence[Any],
            output_desc: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            if not self.live:  # the builder times plugins on arbitrary data, which describes no pool
                return
            proj, params, slots, lengths, pools = inputs
            self.scan.forward(input_desc[0].dims[0], input_desc[0].dims[1], rings=True).run(
                self.scan.device,
                stream,
                workspace,
                proj=proj,
                params=params,
                slots=slots,
                lengths=lengths,
                table=pools + 8 * POOL_WORDS * self.layer.pool,
                out=outputs[0],
            )

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.field_names, self._field_storage = _fields(trt, "")

        @recorded
        def create_plugin(self, name: str, field_collection: Any, phase: Any) -> Plugin:
            layer, live = read_layer(field_collection), phase == trt.TensorRTPhase.RUNTIME
            # Here, on the caller's thread and context: `enqueue` must not compile.
            # An engine that was built when only the general route admitted the layer reserves nothing.
            general = live and layer.workspace == (0, 0)
            scan = load_scan(driver.current(), layer.shape, layer.dtype, route="general" if general else None)
            target = scan.device.target
            needed = tuple(0 if general else _workspace(layer, target, tokens) for tokens in _PROBE_TOKENS)
            if not live:
                layer = dataclasses.replace(layer, workspace=needed)
            elif not layer.workspace or any(map(int.__gt__, needed, layer.workspace)):
                raise RuntimeError(
                    "the engine reserves too little workspace for this GPU or this release's kernels: "
                    "run `mamba3 build` again"
                )
            return Plugin(layer, scan, live)

    return Creator


class _PluginField(ctypes.Structure):
    """`nvinfer1::PluginField`, as NvInferRuntimePlugin.h declares it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


def read_layer(field_collection: Any) -> Layer:
    return Layer.decode(b"".join(_field_bytes(field) for field in field_collection if field.name == FIELD))


def _field_bytes(field: Any) -> bytes:
    """With NumPy 2, `data` in the bindings of TensorRT 10.3 to 10.15 repeats its first element.

    There we read the C++ struct, whose address pybind11 stores right after the Python object's header.
    """
    if type(field)(FIELD, b"ab", type(field.type).CHAR).data.tobytes() == b"ab":
        return field.data.tobytes()
    raw = _PluginField.from_address(ctypes.c_size_t.from_address(id(field) + object.__basicsize__).value)
    if (raw.type, raw.length) != (int(field.type), field.size):
        raise ImportError("this TensorRT can't read plugin fields: upgrade it to 10.16, or install 'numpy<2'")
    return ctypes.string_at(raw.data, raw.length)


def _check_shapes(layer: Layer, shapes: list[tuple[int, ...]]) -> None:
    """The kernels trust these sizes, and a graph may have been edited."""
    proj, _, _, _, pools = shapes
    wanted = [(*proj[:2], layer.shape.width), (_parameter_count(layer),), proj[:1], proj[:1]]
    if shapes != [*wanted, (max(pools[0], layer.pool + 1), POOL_WORDS)]:
        raise ValueError(f"{NAME} needs inputs of shapes {wanted} and (layers, {POOL_WORDS}), not {shapes}")


@functools.cache
def _parameter_count(layer: Layer) -> int:
    return sum(int(np.prod(size)) for size in layer.shape.parameters.values())

"""The Python plugin and its creator. node.py says what the node takes, gives and launches."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Device, Target
from mamba3_plugins.scan import forward, routes
from mamba3_plugins.scan.loader import Scan, load_scan
from mamba3_plugins.tensorrt import library, node, program
from mamba3_plugins.tensorrt.errors import recorded
from mamba3_plugins.tensorrt.fields import CODE, FIELD, NAME, NAMESPACE, VERSION, Layer

_PROBE_TOKENS = (1, 1 << 20)  # the workspace is affine in the tokens, so two sizes determine it
_lock = threading.Lock()


def register_plugins() -> None:
    """Make the plugin known to TensorRT, before parsing a graph or loading an engine. May be called again.

    It takes the place of a native library that has registered itself.

    Raises:
        ImportError: TensorRT is missing, older than 10.3, or built for a newer CUDA than the driver's.
        RuntimeError: TensorRT's registry refused the plugin, or has the native one from `load_library`.
    """
    found = library.installed()
    register(
        library.load(library.LEAN if library.LEAN in found and library.FULL not in found else library.FULL)
    )


def register(trt: Any) -> None:
    """The native plugin can't build, and runs an engine's own kernels, whose pools may differ from ours."""
    with _lock:
        registry = trt.get_plugin_registry()
        if (found := registry.get_creator(NAME, VERSION, NAMESPACE)) is not None:
            if type(found).__module__ == __name__:
                return
            if not registry.deregister_creator(found):
                raise RuntimeError(
                    "the Python plugin is needed, and load_library has registered the native one: "
                    "call deregister_library first, or use another process"
                )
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


@functools.cache  # plugins are never freed, so those with the same code share it
def _fields(trt: Any, **stored: bytes) -> tuple[Any, list[Any]]:
    """A collection of fields, and the objects that it points into, which it does not own."""
    arrays = {name: np.frombuffer(data, np.uint8) for name, data in stored.items()}
    kinds = {FIELD: trt.PluginFieldType.CHAR, CODE: trt.PluginFieldType.UNKNOWN}
    fields = [trt.PluginField(name, array, kinds[name]) for name, array in arrays.items()]
    vector = trt.PluginFieldCollection(fields)
    return trt.PluginFieldCollection_(vector), [arrays, fields, vector]


def _scan_within(layer: Layer, device: Device) -> Scan:
    """The best route or, if a built engine reserves too little workspace for it, the one that needs none."""
    if not layer.workspace:
        raise RuntimeError("the engine does not say what workspace it reserves: run `mamba3 build` again")
    if any(layer.workspace):
        scan = load_scan(device, layer.shape, layer.dtype)
        needed = (forward.workspace_bound(scan.route, device.target, tokens) for tokens in _PROBE_TOKENS)
        if all(map(int.__le__, needed, layer.workspace)):
            return scan
        message = "the engine reserves too little workspace for this release's fastest kernels"
        warnings.warn(
            f"{message}, so prefill is slower: run `mamba3 build` again", RuntimeWarning, stacklevel=2
        )
    return load_scan(device, layer.shape, layer.dtype, route="general")


@functools.cache
def creator_class(trt: Any) -> type:
    """The base classes belong to one package, so the subclasses are made for each."""
    types = {"f32": trt.DataType.FLOAT, "f16": trt.DataType.HALF, "bf16": trt.DataType.BF16}
    types |= {"int32": trt.DataType.INT32, "int64": trt.DataType.INT64}

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        def __init__(self, layer: Layer, scan: Scan, live: bool, fields: tuple[Any, list[Any]]) -> None:
            trt.IPluginV3.__init__(self)
            trt.IPluginV3OneCore.__init__(self)
            trt.IPluginV3OneBuild.__init__(self)
            trt.IPluginV3OneRuntime.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self._inputs, self._outputs = node.ports(layer)
            self.num_outputs = len(self._outputs)
            self.layer, self.scan, self.live = layer, scan, live  # `live` is false in the build phase
            self._fields = fields
            _keep_alive(self)

        def get_capability_interface(self, type: Any) -> Plugin:
            return self

        @recorded
        def clone(self) -> Plugin:
            return Plugin(self.layer, self.scan, self.live, self._fields)

        def attach_to_context(self, resource_context: Any) -> Plugin:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields[0]  # 10.3 keeps a bare pointer to it

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [types[port.dtype] for port in self._outputs]

        @recorded
        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, expr_builder: Any) -> list[Any]:
            free: dict[Any, Any] = {node.BATCH: inputs[0][0], node.TIME: inputs[0][1]}
            shapes = [trt.DimsExprs(len(port.axes)) for port in self._outputs]
            for shape, port in zip(shapes, self._outputs, strict=True):
                for index, axis in enumerate(port.axes):
                    shape[index] = free[axis] if axis in free else expr_builder.constant(axis)
            return shapes

        @recorded
        def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
            ports, given = self._inputs + self._outputs, in_out[pos].desc
            is_linear = given.format == trt.TensorFormat.LINEAR
            return len(in_out) == len(ports) and is_linear and given.type == types[ports[pos].dtype]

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
                node.check_shapes(self.layer, [tuple(tensor.dims) for tensor in inputs])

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
            batch, time, device = input_desc[0].dims[0], input_desc[0].dims[1], self.scan.device
            arguments = node.arguments(self.layer, batch, [*inputs, *outputs])
            plan = node.plan(self.layer, self.scan.route, device.target, batch, time)
            plan.run(device, stream, workspace, **arguments)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.field_names, self._field_storage = _fields(trt, **{FIELD: b"\0"})

        @recorded
        def create_plugin(self, name: str, field_collection: Any, phase: Any) -> Plugin:
            stored, live = read_fields(field_collection), phase == trt.TensorRTPhase.RUNTIME
            # Kernels are loaded here, on the caller's thread and context: `enqueue` must not compile.
            layer, device = Layer.decode(stored.get(FIELD, b"")), driver.current()
            if layer.pool is None:
                device.load(node.COPY_STATE)
            if live:
                return Plugin(layer, _scan_within(layer, device), live, _fields(trt, **stored))
            scan = load_scan(device, layer.shape, layer.dtype)
            reserved = tuple(_workspace(layer, device.target, tokens) for tokens in _PROBE_TOKENS)
            layer = dataclasses.replace(layer, workspace=reserved)
            stored = {FIELD: layer.encode().encode() + b"\0", CODE: program.encode(layer, scan.route, device)}
            return Plugin(layer, scan, live, _fields(trt, **stored))

    return Creator


class _PluginField(ctypes.Structure):
    """`nvinfer1::PluginField`, as NvInferRuntimePlugin.h declares it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


def read_fields(field_collection: Any) -> dict[str, bytes]:
    return {field.name: _field_bytes(field) for field in field_collection if field.name in (FIELD, CODE)}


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

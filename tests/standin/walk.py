"""Walks a graph as TensorRT would: standard operators in torch, and each plugin through its callbacks."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import tensorrt_lean as trt
import torch

from mamba3_plugins.cuda import driver
from tests.standin import cuda
from tests.standin.operators import HOST_INPUTS, ON_SHAPES, ON_TENSORS, TYPES, on_host, reads, through_host

TRT_TYPES = {
    torch.float32: trt.float32,
    torch.float16: trt.float16,
    torch.bfloat16: trt.bfloat16,
    torch.int32: trt.int32,
    torch.int64: trt.int64,
}


class CallbackFailed(Exception):
    """All that TensorRT learns of an exception in a callback."""


def callback(method, *args):
    try:
        return method(*args)
    except BaseException as error:
        raise CallbackFailed(repr(error)) from None


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def create_plugin(node, fields, phase):
    """Through the real registry and the real C++ interface. `fields` maps names to bytes."""
    given = attributes(node)
    version, namespace = given["plugin_version"].decode(), given["plugin_namespace"].decode()
    creator = trt.get_plugin_registry().get_creator(node.op_type, version, namespace)
    if creator is None:
        raise CallbackFailed(f"no creator for {node.op_type}")
    if fields is None:
        fields = {field.name: given[field.name] + b"\0" for field in creator.field_names}
    kinds = {"layer": trt.PluginFieldType.CHAR, "code": trt.PluginFieldType.UNKNOWN}
    made = [trt.PluginField(name, data, kinds[name]) for name, data in fields.items()]
    plugin = trt.IPluginCreatorV3One.create_plugin(creator, node.name, trt.PluginFieldCollection(made), phase)
    if plugin is None:
        raise CallbackFailed(f"could not create the plugin of {node.name}")
    return plugin


def capability(plugin, name):
    return trt.IPluginV3.get_capability_interface(plugin, getattr(trt.PluginCapabilityType, name))


def describe(tensor):
    desc = trt.PluginTensorDesc()
    desc.dims, desc.type = tuple(tensor.shape), TRT_TYPES[tensor.dtype]
    return desc


def describe_range(least, usual, most):
    """The lean runtime's own descriptor can't hold a format, which only a builder knows."""
    dims = trt.Dims([a if a == b else -1 for a, b in zip(least.shape, most.shape, strict=True)])
    desc = SimpleNamespace(dims=dims, type=TRT_TYPES[usual.dtype], format=trt.TensorFormat.LINEAR)
    least, usual, most = (trt.Dims(tuple(tensor.shape)) for tensor in (least, usual, most))
    return SimpleNamespace(desc=desc, min=least, opt=usual, max=most)


def plugin_outputs(plugin, inputs):
    """Real dimension expressions exist only inside a real build, so these are plain numbers."""
    build = capability(plugin, "BUILD")
    kinds = build.get_output_data_types([TRT_TYPES[x.dtype] for x in inputs])
    with mock.patch.object(trt, "DimsExprs", lambda rank: [None] * rank):
        shapes = build.get_output_shapes([list(x.shape) for x in inputs], [], SimpleNamespace(constant=int))
    dtypes = [next(own for own, theirs in TRT_TYPES.items() if theirs == kind) for kind in kinds]
    return [
        torch.full(shape, torch.nan, dtype=dtype, device=inputs[0].device)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def on(stream):
    if cuda.active:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream > 1 else torch.cuda.default_stream())


def submit(stream, work):
    return cuda.active.submit(stream, work) if cuda.active else work()


def load_constants(graph, device):
    """Each initializer as (tensor, array). Only integers and a Resize's scales are also on the host."""
    constants, scales = {}, {x for node in graph.node if node.op_type == "Resize" for x in node.input[1:]}
    for proto in graph.initializer:
        if proto.data_type == onnx.TensorProto.INT4:  # which only DequantizeLinear reads
            constants[proto.name] = (
                torch.tensor(onnx.numpy_helper.to_array(proto).astype(np.int8)).to(device),
                None,
            )
            continue
        array, dtype = onnx.numpy_helper.to_array(proto), TYPES[proto.data_type]
        data = torch.tensor(array.astype(np.float32) if dtype.is_floating_point else array)
        on_the_host = proto.name in scales or not dtype.is_floating_point
        constants[proto.name] = data.to(device, dtype), array if on_the_host else None
    return constants


class Program:
    """A graph at one set of shapes: fixed tensors, and the steps that fill them."""

    def __init__(self, graph, constants, plugins, shapes, device):
        self.inputs = {
            x.name: torch.zeros(shapes[x.name], dtype=TYPES[x.type.tensor_type.elem_type], device=device)
            for x in graph.input
        }
        tensors = self.inputs | {name: pair[0] for name, pair in constants.items()}
        host = {name: pair[1] for name, pair in constants.items() if pair[1] is not None}
        self.steps, self.calls, self.valid = [], {}, True
        for node in graph.node:
            op, given, first = node.op_type, attributes(node), node.output[0]
            if op == "Shape":
                host[first] = np.array(tensors[node.input[0]].shape[given.get("start") : given.get("end")])
            elif op in ON_SHAPES and all(name in host for name in node.input):
                host[first] = ON_SHAPES[op](*(host[name] for name in node.input), **given)
            elif all(name in host for name in reads(node)):
                host |= dict(
                    zip(node.output, on_host(node, [np.asarray(host[x]) for x in reads(node)]), strict=True)
                )
            elif node.name in plugins:
                inputs = [tensors[name] for name in node.input]
                outputs = plugin_outputs(plugins[node.name], inputs)
                tensors |= dict(zip(node.output, outputs, strict=True))
                self.calls[node.name] = inputs, outputs
                self.steps.append((capability(plugins[node.name], "RUNTIME"), *self.calls[node.name]))
            else:
                compute = _step(node, host, tensors, device)
                outputs = [x.clone(memory_format=torch.contiguous_format) for x in _several(compute())]
                tensors |= dict(zip(node.output, outputs, strict=False))
                self.steps.append((None, compute, outputs))
        self.outputs = {x.name: tensors[x.name] for x in graph.output}
        self._announced = False

    def enqueue(self, addresses, workspace, stream):
        for name, tensor in self.inputs.items():
            driver.call("cuMemcpyAsync", tensor.data_ptr(), addresses[name], tensor.nbytes, stream)
        for plugin, inputs, outputs in self.steps:
            if plugin is None:
                submit(stream, functools.partial(self._compute, inputs, outputs))
                continue
            descs = [*map(describe, inputs)], [*map(describe, outputs)]
            if not self._announced:
                callback(plugin.set_tactic, 0)
                callback(plugin.on_shape_change, *descs)
            pointers = ([x.data_ptr() for x in tensors] for tensors in (inputs, outputs))
            callback(plugin.enqueue, *descs, *pointers, workspace, stream)
        self._announced = True
        for name, tensor in self.outputs.items():
            driver.call("cuMemcpyAsync", addresses[name], tensor.data_ptr(), tensor.nbytes, stream)

    def _compute(self, compute, outputs):
        assert self.valid, "the context was changed while its work was queued, or held by a CUDA graph"
        for output, value in zip(outputs, _several(compute()), strict=True):
            output.copy_(value)


def _step(node, host, tensors, device):
    if node.op_type not in ON_TENSORS:
        inputs = [np.asarray(host[name]) if name in host else tensors[name] for name in reads(node)]
        return functools.partial(through_host, node, inputs, device)

    def operand(position, name):
        if position in HOST_INPUTS.get(node.op_type, ()):
            return host[name]
        return tensors[name] if name in tensors else _constant(host[name], device)

    inputs = [operand(position, name) for position, name in enumerate(node.input) if name]
    return functools.partial(ON_TENSORS[node.op_type], *inputs, **attributes(node))


def _constant(array, device):
    """From the default stream's memory: on a capturing one, an earlier graph writes to what it freed."""
    with on(0) if device == "cuda" else contextlib.nullcontext():
        return torch.tensor(array, device=device)


def _several(result):
    return result if isinstance(result, tuple) else (result,)

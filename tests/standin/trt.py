"""TensorRT's builder and runtime classes, holding callers to the rules that its headers state.

As in TensorRT, a failure is a False or a None. A test holds every name here to the real bindings.
"""

import enum
import functools
import pickle
import sys
import types
from importlib.machinery import ModuleSpec

import numpy as np
import onnx
import onnxruntime
import tensorrt_lean as lean
import torch

from mamba3_plugins.cuda import driver
from tests.standin import cuda, walk

NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
TensorFormat = enum.Enum("TensorFormat", "LINEAR")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
CudaGraphStrategy = enum.Enum("CudaGraphStrategy", "WHOLE_GRAPH_CAPTURE")
DynamicShapesKernelSpecializationStrategy = enum.Enum(
    "DynamicShapesKernelSpecializationStrategy", "EAGER NONE"
)


@functools.cache
def module(name):
    made = types.ModuleType(name)
    made.__spec__, made.__version__ = ModuleSpec(name, None), "11.0.0.stand-in"
    made.__getattr__ = lambda attribute: globals().get(attribute) or getattr(lean, attribute)
    return made


def _device():
    return "cpu" if cuda.active else "cuda"


def _plugin_nodes(model):
    return [node for node in model.graph.node if node.domain]


def _fixed_shapes(model):
    dims = {
        x.name: [d.dim_value if d.HasField("dim_value") else -1 for d in x.type.tensor_type.shape.dim]
        for x in model.graph.input
    }
    return {name: tuple(shape) for name, shape in dims.items() if -1 not in shape}


def _for_a_cpu(serialised):
    """No CPU kernel multiplies bf16, so such a product is computed in float32 and rounded."""
    model, nodes, make = onnx.load_from_string(serialised), [], onnx.helper.make_node
    narrow = {x.name for x in model.graph.initializer if x.data_type == onnx.TensorProto.BFLOAT16}
    for node in model.graph.node:
        operands = {"Gemm": (0, 1), "DequantizeLinear": (1,), "Pad": (0,)}.get(node.op_type)
        if node.op_type == "Cast" and walk.attributes(node)["to"] == onnx.TensorProto.BFLOAT16:
            narrow.add(node.output[0])
        if operands and node.input[operands[-1]] in narrow:
            narrow.add(result := node.output[0])
            for index in operands:
                nodes.append(
                    make("Cast", [node.input[index]], [f"{result}/{index}"], to=onnx.TensorProto.FLOAT)
                )
                node.input[index] = f"{result}/{index}"
            node.output[0] = f"{result}/wide"
            nodes += [node, make("Cast", node.output, [result], to=onnx.TensorProto.BFLOAT16)]
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def _fail(error, result):
    print(f"[TRT] [E] {error}", file=sys.stderr)
    return result


class INetworkDefinition:
    pass


class ParserError(str):
    def desc(self):
        return str(self)


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse_from_file(self, model):
        self._network._model = proto = onnx.load(model)
        try:
            self._network._plugins = {
                node.name: walk.callback(walk.create_plugin(node, None, lean.TensorRTPhase.BUILD).clone)
                for node in _plugin_nodes(proto)
            }
        except walk.CallbackFailed as error:
            self._errors.append(ParserError(error))
        return not self._errors

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        assert all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        self._shapes[input] = min, opt, max


class ITimingCache:
    def serialize(self):
        return self._data + b"."


class IBuilderConfig:
    max_aux_streams = progress_monitor = None

    def __init__(self):
        self._flags, self._profiles = {BuilderFlag.TF32}, []

    def clear_flag(self, flag):
        self._flags.remove(flag)

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        cache = ITimingCache()
        cache._data = serialized_timing_cache
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        return not cache._data.strip(b".")


class Builder:
    def __init__(self, logger):
        assert int(driver.call("cuCtxGetCurrent"))

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        assert not config._flags, "TF32 is on"
        model, monitor, workspace = network._model, config.progress_monitor, 0
        monitor.phase_start("Building [engine]", None, len(config._profiles))
        for step, profile in enumerate(config._profiles):
            assert profile.keys() | _fixed_shapes(model).keys() == {x.name for x in model.graph.input}
            if network._plugins:
                workspace = max(workspace, self._configure(model, network._plugins, profile))
            if not monitor.step_complete("Building [engine]", step):
                return None
        monitor.phase_finish("Building [engine]")
        if workspace > getattr(config, "_workspace", workspace):
            return _fail("no tactic fits the workspace", None)
        fields = {}
        for name, plugin in network._plugins.items():
            kept = walk.capability(plugin, "RUNTIME").get_fields_to_serialize()
            fields[name] = {field.name: field.data.tobytes() for field in kept}
        return pickle.dumps((model.SerializeToString(), config._profiles, fields, workspace))

    def _configure(self, model, plugins, profile):
        constants, workspace = walk.load_constants(model.graph, "meta"), 0
        shapes = [
            _fixed_shapes(model) | {name: three[i] for name, three in profile.items()} for i in range(3)
        ]
        programs = [walk.Program(model.graph, constants, plugins, one, "meta") for one in shapes]
        for name, plugin in plugins.items():
            build, calls = walk.capability(plugin, "BUILD"), [program.calls[name] for program in programs]
            inputs, outputs = ([*map(walk.describe_range, *(call[i] for call in calls))] for i in (0, 1))
            assert build.num_outputs == len(outputs)
            for position in range(len(inputs + outputs)):
                assert build.supports_format_combination(position, inputs + outputs, len(inputs))
            build.configure_plugin(inputs, outputs)
            workspace = max(workspace, build.get_workspace_size(inputs, outputs))
            # It is timed on addresses that would fault, and on no stream at all.
            timed = walk.capability(plugin, "RUNTIME").attach_to_context(None)
            descs = [[*map(walk.describe, tensors)] for tensors in calls[1]]
            timed.set_tactic(0)
            timed.on_shape_change(*descs)
            timed.enqueue(*descs, [8] * len(inputs), [8] * len(outputs), 8, -1)
        return workspace


class Runtime:
    def __init__(self, logger):
        assert int(driver.call("cuCtxGetCurrent"))

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            return ICudaEngine(*pickle.loads(serialized_engine))
        except walk.CallbackFailed as error:
            return _fail(error, None)


class IRuntimeConfig:
    cuda_graph_strategy = dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine:
    def __init__(self, model, profiles, fields, workspace):
        self._model, self._profiles, self._size = onnx.load_from_string(model), profiles, workspace
        self._plugins = {
            node.name: walk.create_plugin(node, fields[node.name], lean.TensorRTPhase.RUNTIME)
            for node in _plugin_nodes(self._model)
        }
        self._shapes = {}  # of the outputs, by those of the inputs
        self._is_walked = self._model.graph.name != "model"  # which is for TensorRT-RTX
        if self._is_walked:
            self._constants = walk.load_constants(self._model.graph, _device())
            if not cuda.active:
                torch.cuda.synchronize()
        else:
            self._session = onnxruntime.InferenceSession(
                _for_a_cpu(model), providers=["CPUExecutionProvider"]
            )

    def _output_shapes(self, inputs):
        graph, shapes = self._model.graph, dict(inputs)
        if inputs in self._shapes:
            return self._shapes[inputs]
        if self._is_walked:
            outputs = walk.Program(
                graph, walk.load_constants(graph, "meta"), self._plugins, shapes, "meta"
            ).outputs
        else:
            kinds = {
                x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
                for x in graph.input
            }
            arrays = self._session.run(None, {name: np.ones(shapes[name], kinds[name]) for name in kinds})
            outputs = {x.name: array for x, array in zip(graph.output, arrays, strict=True)}
        return self._shapes.setdefault(
            inputs, {name: lean.Dims(tuple(x.shape)) for name, x in outputs.items()}
        )

    @property
    def device_memory_size_v2(self):
        return self._size

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        assert (
            getattr(strategy, "_strategy", strategy) == lean.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._profile, self._memory, self._program = engine, 0, None, None
        self._shapes, self._addresses = _fixed_shapes(engine._model), {}
        self._plugins = {
            name: walk.capability(plugin, "RUNTIME").attach_to_context(None)
            for name, plugin in engine._plugins.items()
        }

    @property
    def active_optimization_profile(self):
        return self._profile

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert self._shapes == _fixed_shapes(self._engine._model), "the profile comes before any shape"
        self._profile = profile_index

    def set_device_memory(self, memory, size):
        assert memory % 256 == 0 and size >= self._engine._size
        self._memory = memory

    def set_input_shape(self, name, shape):
        least, _, most = self._engine._profiles[self._profile][name]
        if not all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True)):
            return _fail(f"{shape} is outside the profile of {name}", False)
        if self._program and self._shapes[name] != shape:
            self._program.valid, self._program = False, None
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, memory):
        graph = self._engine._model.graph
        if not memory or memory % 256 or name not in {x.name for x in (*graph.input, *graph.output)}:
            return _fail(f"{name} can't be at {memory}", False)
        self._addresses[name] = memory
        return True

    def get_tensor_shape(self, name):
        return self._engine._output_shapes(tuple(self._shapes.items()))[name]

    def execute_async_v3(self, stream_handle):
        assert self._memory, "the context has no device memory"
        engine, addresses = self._engine, dict(self._addresses)
        if not engine._is_walked:
            self._run_standard_graph(addresses, stream_handle)
            return True
        try:
            with walk.on(stream_handle):
                self._program = self._program or walk.Program(
                    engine._model.graph, engine._constants, self._plugins, self._shapes, _device()
                )
                self._program.enqueue(addresses, self._memory, stream_handle)
        except walk.CallbackFailed as error:
            return _fail(error, False)
        return True

    def _run_standard_graph(self, addresses, stream):
        """In place of TensorRT-RTX: through the host and ONNX Runtime."""
        graph, feeds = self._engine._model.graph, {}
        for x in graph.input:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
            feeds[x.name] = array = np.empty(self._shapes[x.name], dtype)
            driver.call("cuMemcpyDtoHAsync", array.ctypes.data, addresses[x.name], array.nbytes, stream)
        driver.call("cuStreamSynchronize", stream)
        for x, array in zip(graph.output, self._engine._session.run(None, feeds), strict=True):
            driver.call("cuMemcpyHtoDAsync", addresses[x.name], array.ctypes.data, array.nbytes, stream)

"""The plugin against TensorRT's real registry and base classes, and our calls against its real signatures."""

import dataclasses
import enum
import gc
import inspect
import re
import subprocess
import sys

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.driver import entered
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.scan import forward, routes
from mamba3_plugins.scan.shape import LayerShape
from mamba3_plugins.tensorrt import fields, plugin, plugin_errors, register_plugins
from mamba3_plugins.tensorrt.fields import Layer
from tests import standin

trt = pytest.importorskip("tensorrt_lean")
from tests.standin import trt as fake  # noqa: E402
from tests.standin import walk  # noqa: E402

LAYER = Layer(LayerShape(2, 64, 128, 32, rank=4, is_mimo=True, a_floor=0.1 + 0.2), "bf16", 1)
BUILD, RUNTIME = trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME


@pytest.fixture(params=standin.PLACES)
def device(request, monkeypatch):
    standin.install(monkeypatch, request.param)
    register_plugins()
    with entered(Queue().context):
        yield driver.current()


def create(stored, phase):
    stored = stored if isinstance(stored, dict) else {"layer": stored}
    node = onnx.helper.make_node(fields.NAME, [], [], "node", plugin_version="1", plugin_namespace="mamba3")
    with plugin_errors():
        return walk.create_plugin(node, stored, phase)


def serialised(made):
    kept, kinds = list(walk.capability(made, "RUNTIME").get_fields_to_serialize()), trt.PluginFieldType
    assert [(field.name, field.type) for field in kept] == [("layer", kinds.CHAR), ("code", kinds.UNKNOWN)]
    return {field.name: field.data.tobytes() for field in kept}


def tensors(batch=3, time=5, **changes):
    count = sum(torch.Size(size).numel() for size in LAYER.shape.parameters.values())
    given = {
        "proj": ((batch, time, LAYER.shape.width), torch.bfloat16),
        "params": ((count,), torch.float32),
        "slots": ((batch,), torch.int32),
        "lengths": ((batch,), torch.int32),
        "pools": ((2, 6), torch.int64),
        "out": ((batch, time, LAYER.shape.inner), torch.bfloat16),
    }
    return [torch.empty(size, dtype=dtype, device="meta") for size, dtype in (given | changes).values()]


def test_one_call_registers_once_with_no_torch_and_the_process_ends_cleanly():
    script = """if True:
        import gc, sys
        sys.modules["torch"] = sys.modules["tensorrt"] = None
        from mamba3_plugins.tensorrt import register_plugins
        register_plugins(), register_plugins(), gc.collect()
        import tensorrt_lean as trt
        creators = [c for c in trt.get_plugin_registry().all_creators if c.plugin_namespace == "mamba3"]
        print([(c.name, c.plugin_version, [f.name for f in c.field_names]) for c in creators])
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "[('Mamba3Scan', '1', ['layer'])]\n"


def test_fields_survive_serialising_and_creating_again(device):
    built = create(LAYER.encode().encode(), BUILD).clone()
    gc.collect()
    loaded = create(serialised(built), RUNTIME)
    attached = walk.capability(loaded, "RUNTIME").attach_to_context(None)
    assert attached is not loaded and (built.live, attached.live) == (False, True)
    assert dataclasses.replace(attached.layer, workspace=()) == LAYER
    assert serialised(attached) == serialised(built)
    core = walk.capability(attached, "CORE")
    assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == ("Mamba3Scan", "1", "mamba3")


def test_an_engine_with_too_little_workspace_gets_the_route_that_needs_none(device):
    layer = create(LAYER.encode().encode(), BUILD).layer
    assert create(layer.encode().encode(), RUNTIME).scan.route.name != "general"
    smaller = dataclasses.replace(layer, workspace=(layer.workspace[0] - 1, layer.workspace[1]))
    with pytest.warns(RuntimeWarning, match="too little workspace.*mamba3 build"):
        route = create(smaller.encode().encode(), RUNTIME).scan.route
    assert forward.workspace_bound(route, device.target, 1 << 20) == 0
    with pytest.raises(RuntimeError, match="mamba3 build"):
        create(LAYER.encode().encode(), RUNTIME)


@pytest.mark.parametrize("change", [{"pool": -1}, {"pool": 0.5}, {"workspace": ("1", "2")}])
def test_a_field_that_would_reach_outside_its_pools_is_refused(change):
    with pytest.raises(ValueError, match="damaged"):
        Layer.decode(dataclasses.replace(LAYER, **change).encode().encode())


def test_a_released_engine_of_a_layer_that_had_no_tensor_route_keeps_the_general_one(device):
    small = Layer(LayerShape(2, 16, 16, 4), "f32", 0)
    assert create(small.encode().encode(), BUILD).scan.route.name != "general"
    assert (
        create(dataclasses.replace(small, workspace=(0, 0)).encode().encode(), RUNTIME).scan.route.name
        == "general"
    )


@given(st.binary(max_size=20) | st.integers(0, 250).map(lambda end: LAYER.encode().encode()[:end]))
def test_a_damaged_field_is_a_clear_error(data):
    with pytest.raises(ValueError, match="damaged"):
        Layer.decode(data)


def test_the_workspace_covers_every_smaller_problem_on_every_route(device):
    made = create(LAYER.encode().encode(), BUILD)
    descs = list(map(walk.describe_range, tensors(1, 1), tensors(1, 9), tensors(40, 700)))
    size = made.get_workspace_size(descs[:5], descs[5:])
    for route in routes.admitted(LAYER.shape, LAYER.dtype, device.target):
        for batch in range(1, 41):
            for time in (1, 2, 63, 64, 65, 300, 699, 700):
                assert forward.plan(route, device.target, batch, time).workspace_bytes <= size


def test_only_the_layers_own_types_in_linear_format_are_supported(device):
    rtx = pytest.importorskip("tensorrt_rtx")  # whose real descriptors have formats
    given, _behind = plugin._fields(rtx, layer=LAYER.encode().encode())
    made = plugin.creator_class(rtx)().create_plugin("node", given, rtx.TensorRTPhase.BUILD)
    for position in range(6):
        descs = [rtx.DynamicPluginTensorDesc() for _ in range(6)]
        for one, kind in zip(descs, ("BF16", "FLOAT", "INT32", "INT32", "INT64", "BF16"), strict=True):
            one.desc.type, one.desc.format = getattr(rtx.DataType, kind), rtx.TensorFormat.LINEAR
        assert made.supports_format_combination(position, descs, 5) is True
        descs[position].desc.format = rtx.TensorFormat.CHW4
        assert made.supports_format_combination(position, descs, 5) is False
        descs[position].desc.format, descs[position].desc.type = rtx.TensorFormat.LINEAR, rtx.float16
        assert made.supports_format_combination(position, descs, 5) is False
    descs[0].max = (4, 100, LAYER.shape.width)
    assert made.get_workspace_size(descs[:5], descs[5:]) == plugin._workspace(LAYER, device.target, 400) > 0


@pytest.mark.parametrize(
    "change",
    [{"params": ((7,), torch.float32)}, {"slots": ((2,), torch.int32)}, {"pools": ((1, 6), torch.int64)}],
)
def test_inputs_that_the_kernels_would_overrun_are_refused(device, change):
    made = create(serialised(create(LAYER.encode().encode(), BUILD)), RUNTIME)
    descs = list(map(walk.describe, tensors(**change)))
    with pytest.raises(ValueError, match="needs inputs of shapes"):
        made.on_shape_change(descs[:5], descs[5:])


def signatures(real):
    """The parameter names of each overload of a pybind11 function, which only its docstring gives."""
    lines = re.findall(rf"^(?:\d+\. )?{real.__name__}\((self: .*)\) ->", real.__doc__, re.M)
    return [re.findall(r"(?:^|, )(\w+): ", line) for line in lines]


def test_each_callback_overrides_a_real_one_with_as_many_parameters(device):
    made = create(LAYER.encode().encode(), BUILD)
    checked = 0
    for cls in (type(made), plugin.creator_class(trt)):
        for name, method in vars(cls).items():
            if name[0] != "_":
                (real,) = [getattr(base, name) for base in cls.__bases__ if hasattr(base, name)]
                assert len(inspect.signature(method).parameters) == len(signatures(real)[0]), name
                checked += 1
    assert checked == 13
    with pytest.raises(TypeError, match="IDimensionExpr"):  # as get_output_shapes makes and fills one
        trt.DimsExprs(3)[0] = 1
    assert len(signatures(trt.IExprBuilder.constant)[0]) == 2


@pytest.mark.parametrize(
    "name",
    [n for n, c in vars(fake).items() if getattr(c, "__module__", "") == fake.__name__ and n[0].isupper()],
)
def test_the_stand_in_has_only_real_names_and_signatures(name):
    """Our code runs against the stand-in, so this holds each of its calls to the real bindings."""
    cls, rtx = getattr(fake, name), pytest.importorskip("tensorrt_rtx")
    reals = [getattr(rtx, name)]
    if name in ("Runtime", "ICudaEngine", "IExecutionContext"):
        reals.append(getattr(trt, name))
    members = cls.__members__ if issubclass(cls, enum.Enum) else vars(cls)
    for real in reals:
        for member, value in members.items():
            if member[0] != "_":
                assert hasattr(real, member), member
                if inspect.isfunction(value):
                    assert list(inspect.signature(value).parameters) in signatures(getattr(real, member)), (
                        member
                    )
                elif not isinstance(value, enum.Enum):
                    assert isinstance(getattr(real, member), property), member

"""The plugin on the full TensorRT's real Python bindings, over libraries that do nothing.

Usage: with_bindings.py FIELD_FILE. Prints the field that the plugin would store in an engine.
"""

import sys
from pathlib import Path
from unittest import mock

import tensorrt_bindings as trt

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Target
from mamba3_plugins.tensorrt import plugin, plugin_errors

CODE = bytes(range(256))
device = mock.Mock(target=Target(75, 16), machine_code=lambda kernel: CODE)
driver.current = lambda: device
creator = plugin._keep_alive(plugin.creator_class(trt)())
released = trt.PluginFieldCollection(
    [trt.PluginField("layer", data := Path(sys.argv[1]).read_bytes(), trt.PluginFieldType.CHAR)]
)


def create(fields, phase):
    with plugin_errors():  # through the C++ interface, as the parser and the runtime call it
        return trt.IPluginCreatorV3One.create_plugin(creator, "node", fields, phase).clone()


made = create(released, trt.TensorRTPhase.BUILD)
stored = plugin.read_fields(made.get_fields_to_serialize())
loaded = create(made.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
assert plugin.read_fields(loaded.get_fields_to_serialize()) == stored and CODE in stored["code"]
assert create(released, trt.TensorRTPhase.RUNTIME).layer == loaded.layer
print(stored["layer"].decode(), end="")

descs = [trt.DynamicPluginTensorDesc() for _ in range(6)]
for one, kind in zip(descs, ("FLOAT", "FLOAT", "INT32", "INT32", "INT64", "FLOAT"), strict=True):
    one.desc.type, one.desc.format = getattr(trt.DataType, kind), trt.TensorFormat.LINEAR
descs[0].max = (4, 100, made.layer.shape.width)
assert all(made.supports_format_combination(position, descs, 5) is True for position in range(6))
assert made.get_workspace_size(descs[:5], descs[5:]) == 0
for name in vars(type(made)):
    assert name[0] == "_" or any(hasattr(base, name) for base in type(made).__bases__), name
assert hasattr(trt.IPluginRegistry, "deregister_creator")
for name in sys.argv[2:]:
    owner, member = name.split(".")
    assert hasattr(getattr(trt, owner), member), name

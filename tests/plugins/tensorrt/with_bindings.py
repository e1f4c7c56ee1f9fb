"""The plugin on the full TensorRT's real Python bindings, over libraries that do nothing.

Usage: with_bindings.py FIELD_FILE. Prints the field that the plugin would store in an engine.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import tensorrt_bindings as trt

from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.launch import Target
from mamba3_plugins.tensorrt import plugin, plugin_errors

scan = SimpleNamespace(device=SimpleNamespace(target=Target(87, 16)))
driver.current, plugin.load_scan = lambda: None, lambda *_: scan
creator = plugin._keep_alive(plugin.creator_class(trt)())
fields = trt.PluginFieldCollection(
    [trt.PluginField("layer", data := Path(sys.argv[1]).read_bytes(), trt.PluginFieldType.CHAR)]
)
for phase in (trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME):
    with plugin_errors():  # through the C++ interface, as the parser and the runtime call it
        made = trt.IPluginCreatorV3One.create_plugin(creator, "node", fields, phase)
    fields = made.clone().get_fields_to_serialize()
print(plugin.read_layer(fields).encode(), end="\0")

descs = [trt.DynamicPluginTensorDesc() for _ in range(6)]
for one, kind in zip(descs, ("FLOAT", "FLOAT", "INT32", "INT32", "INT64", "FLOAT"), strict=True):
    one.desc.type, one.desc.format = getattr(trt.DataType, kind), trt.TensorFormat.LINEAR
descs[0].max = (4, 100, made.layer.shape.width)
assert all(made.supports_format_combination(position, descs, 5) is True for position in range(6))
assert made.get_workspace_size(descs[:5], descs[5:]) == 0
for name in vars(type(made)):
    assert name[0] == "_" or any(hasattr(base, name) for base in type(made).__bases__), name
for name in sys.argv[2:]:
    owner, member = name.split(".")
    assert hasattr(getattr(trt, owner), member), name

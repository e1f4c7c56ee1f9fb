"""The standard operators of a plugin graph. Shapes are NumPy arrays on the host, and all else is in torch."""

import functools

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F

TYPES = {
    1: torch.float32,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    16: torch.bfloat16,
}
# Inputs that say how to compute, by position. They must be known on the host.
HOST_INPUTS = {
    "Reshape": [1],
    "Unsqueeze": [1],
    "Expand": [1],
    "ReduceMean": [1],
    "Slice": [1, 2, 3, 4],
}
ON_SHAPES = {"Concat": lambda *parts, axis: np.concatenate(parts, axis), "Squeeze": np.squeeze}


def reads(node):
    """The names of a node's inputs, and of the outer values that its body reads."""
    names = [*node.input]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*body.input, *body.initializer)} | {y for n in body.node for y in n.output}
        names += [name for inner in body.node for name in inner.input if name not in own]
    return [name for name in dict.fromkeys(names) if name]


@functools.cache
def _session(node, types):
    node, make = onnx.NodeProto.FromString(node), onnx.helper
    inputs = [
        make.make_tensor_value_info(name, kind, None) for name, kind in zip(reads(node), types, strict=True)
    ]
    node.output[:] = [name or f"unused{index}" for index, name in enumerate(node.output)]
    graph = make.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 18)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def on_host(node, arrays):
    """Any other node, through ONNX Runtime. `arrays` are in the order of `reads`."""
    types = tuple(onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for x in arrays)
    return _session(node.SerializeToString(), types).run(None, dict(zip(reads(node), arrays, strict=True)))


def through_host(node, inputs, device):
    def array(x):
        if not torch.is_tensor(x):
            return x
        x = x.float() if x.dtype == torch.bfloat16 else x
        return (torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x.cpu()).numpy()

    results = tuple(torch.tensor(y, device=device) for y in on_host(node, [*map(array, inputs)]))
    return tuple(y.to(inputs[0].dtype) for y in results) if node.op_type == "Pad" else results


def _slice(x, starts, ends, axes, steps=(1,) * 8):
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=False):
        picks = range(x.shape[axis])[int(start) : int(end) : int(step)]
        x = x.index_select(int(axis), torch.arange(picks.start, picks.stop, picks.step, device=x.device))
    return x


def _gather(x, index, axis=0):
    axis %= x.ndim
    return x[(slice(None),) * axis + (index.flatten(),)].view(
        *x.shape[:axis], *index.shape, *x.shape[axis + 1 :]
    )


def _layer_norm(x, weight, bias=None, *, epsilon, **_):
    return F.layer_norm(x, weight.shape, weight, bias, epsilon)


def _dequantize(codes, scales, *, axis, block_size):
    """Only what TensorRT's weight-only products take: signed 4-bit codes, and no zero point."""
    assert codes.dtype == torch.int8 and block_size in (64, 128)
    return codes.to(scales.dtype) * scales.repeat_interleave(block_size, axis)


ON_TENSORS = {
    "Add": torch.add,
    "Cast": lambda x, to: x.to(TYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "DequantizeLinear": _dequantize,
    "Div": torch.div,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(tuple(x.shape), tuple(shape.tolist()))),
    "Gather": _gather,
    "GatherElements": lambda x, index, axis: x.gather(axis, index),
    "Gemm": lambda *operands, **_: F.linear(*operands),
    "LayerNormalization": _layer_norm,
    "Less": torch.lt,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "ReduceMean": lambda x, axes, keepdims=1, **_: x.mean(axes.tolist(), keepdim=bool(keepdims)),
    "Reshape": lambda x, shape, **_: x.reshape(shape.tolist()),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Split": lambda x, axis, num_outputs: x.chunk(num_outputs, axis),
    "Sqrt": torch.sqrt,
    "Unsqueeze": lambda x, axes: x.reshape(
        np.expand_dims(np.broadcast_to(0, x.shape), tuple(axes.flat)).shape
    ),
    "Where": torch.where,
}

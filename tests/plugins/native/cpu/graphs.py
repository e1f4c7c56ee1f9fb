"""Small graphs of our CPU operators, and float64 references for them."""

import ml_dtypes
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from mamba3_model.ops.reference import scan_sequential
from mamba3_plugins.native.cpu import library
from mamba3_plugins.pools import PLAIN_TAG
from mamba3_plugins.tensorrt.fields import Layer

BOUND = 2e-5  # against float64, as for the GPU's float32 kernels
WEIGHT_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
INTEGERS = {"slots": TensorProto.INT32, "lengths": TensorProto.INT32, "pools": TensorProto.INT64}


def model(nodes, inputs, constants=None):
    """A graph whose output is "y"."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, INTEGERS.get(name, TensorProto.FLOAT), None) for name in inputs],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("mamba3", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def session(graph, threads=1, instructions=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.register_custom_ops_library(library.load(instructions).path)
    data = graph if isinstance(graph, bytes) else graph.SerializeToString()
    return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)


def scan_node(shape, proj="x", params="params", out="y", pool=0, field=None):
    field = field or Layer(shape, "f32", pool).encode()
    return helper.make_node("Mamba3Scan", [proj, params, *INTEGERS], [out], domain="mamba3", layer=field)


def linear_node(inputs, out="y", **attributes):
    return helper.make_node("Mamba3Linear", inputs, [out], domain="mamba3", **attributes)


def random_blocks(random, rows, depth, bits, block, dtype):
    """Codes and scales, and the weight that they stand for. The padding's codes are random too."""
    codes = random.integers(1 << bits, size=(rows, -(-depth // block), block), dtype=np.uint8)
    scales = (random.uniform(0.1, 1, codes.shape[:2]) / 2**bits).astype(dtype)
    weight = (codes - 2.0 ** (bits - 1)) * scales.astype(np.float64)[..., None]
    packed = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    return packed, scales, weight.reshape(rows, -1)[:, :depth]


def random_params(shape, random):
    """Heads forget at rates from a few tokens to hundreds."""
    params = {
        name: 0.5 + 0.5 * random.standard_normal(size, np.float32) for name, size in shape.parameters.items()
    }
    return params | {"dt_bias": random.uniform(-6, 0, shape.heads).astype(np.float32)}


def flat(params):
    return np.concatenate([value.ravel() for value in params.values()])


def pool_row(state):
    return [PLAIN_TAG, len(state[0]), *(part.ctypes.data for part in state)]


def reference_scan(proj, params, shape, state=None, lengths=None):
    def wide(x):
        return torch.tensor(x, dtype=torch.float64)

    out, after = scan_sequential(
        wide(proj),
        {name: wide(value) for name, value in params.items()},
        shape,
        state and [wide(part) for part in state],
        None if lengths is None else torch.tensor(lengths),
    )
    return out.numpy(), [part.numpy() for part in after]

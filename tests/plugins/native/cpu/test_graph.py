"""Rewriting the plugin graph: what is joined, and that what only looks the same is left right."""

from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from mamba3_plugins.native.cpu.fusion import fuse_mixers
from mamba3_plugins.native.cpu.graph import for_cpu
from mamba3_plugins.native.cpu.proto import parse_model
from tests.bundles import golden_bundle
from tests.modules import zoo
from tests.plugins.native.cpu.graphs import (
    INTEGERS,
    flat,
    linear_node,
    model,
    pool_row,
    random_params,
    scan_node,
    session,
)
from tests.plugins.shapes import SMALL
from tests.support import error


def op_types(data):
    return Counter(node.op_type for node in onnx.load_from_string(data).graph.node)


def test_fields_that_we_do_not_declare_survive():
    data = (golden_bundle("siso") / "model.onnx").read_bytes()
    assert onnx.load_from_string(parse_model(data).SerializeToString()) == onnx.load_from_string(data)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_no_linear_layer_of_an_exported_module_keeps_its_reshapes_or_casts(dtype):
    data = fuse_mixers(for_cpu((zoo.bundle("policy", dtype) / "model.plugin.onnx").read_bytes()))
    nodes = onnx.load_from_string(data).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    counts = op_types(data)
    assert (counts["Mamba3Mixer"], counts["Mamba3Linear"], counts["Gemm"]) == (2, 4, 0)
    for node in (node for node in nodes if node.domain == "mamba3"):
        assert makers.get(node.input[0]) not in ("Reshape", "Cast")


def test_a_language_models_mixers_take_in_their_norms_and_additions():
    data = fuse_mixers(for_cpu((golden_bundle("siso") / "model.plugin.onnx").read_bytes()))
    assert (op_types(data)["Mamba3Mixer"], op_types(data)["ReduceMean"]) == (2, 3)
    mixers = [node for node in onnx.load_from_string(data).graph.node if node.op_type == "Mamba3Mixer"]
    assert all(onnx.helper.get_node_attr_value(node, "residual") for node in mixers)


def test_a_quantised_language_model_has_the_same_operators_and_widens_no_weight():
    plain, quantized = (
        op_types(
            fuse_mixers(for_cpu((golden_bundle("siso", "f32", mode) / "model.plugin.onnx").read_bytes()))
        )
        for mode in (None, "int4")
    )
    for name in ("Mamba3Mixer", "Mamba3Linear", "ReduceMean", "Add"):
        assert quantized[name] == plain[name] > 0, name
    assert not quantized.keys() & {"DequantizeLinear", "ConstantOfShape", "Gemm", "Pad"}


@pytest.mark.parametrize("settings", [{"transB": 0}, {"transB": 1, "alpha": 2.0}, {"transB": 1, "transA": 1}])
def test_a_product_that_is_no_linear_layer_is_only_widened(settings):
    x, weight = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)
    weight = weight.astype(ml_dtypes.bfloat16)
    nodes = [
        make_node("Cast", ["x"], ["narrow"], to=TensorProto.BFLOAT16),
        make_node("Gemm", ["narrow", "w"], ["product"], **settings),
        make_node("Cast", ["product"], ["y"], to=TensorProto.FLOAT),
    ]
    data = for_cpu(model(nodes, ["x"], {"w": weight}).SerializeToString())
    wide = weight.astype(np.float64)
    want = (
        settings.get("alpha", 1)
        * (x.T if "transA" in settings else x)
        @ (wide.T if settings["transB"] else wide)
    )
    assert error(session(data).run(None, {"x": x})[0], want) < 1e-6


@pytest.mark.parametrize(
    ("change", "mixers", "adds", "norms"),
    [
        ({}, 1, 0, 0),
        ({"power": np.float32(4)}, 1, 2, 1),
        ({"axes": [1]}, 1, 2, 1),
        ({"gain": np.float32([2])}, 1, 2, 1),
        ({"out": np.ones((1, SMALL.inner), np.float32), "out_bias": np.float32([3])}, 1, 1, 0),
        ({"added": "normed"}, 1, 2, 1),
        ({"added": "proj_sum"}, 0, 2, 1),
        ({"added": "scanned_sum"}, 0, 2, 1),
    ],
)
def test_a_mixer_takes_in_only_what_it_computes(change, mixers, adds, norms):
    random, change = np.random.default_rng(0), dict(change)
    sizes = {
        "gain": 6,
        "in": (SMALL.width, 6),
        "in_bias": SMALL.width,
        "out": (6, SMALL.inner),
        "out_bias": 6,
    }
    added = change.pop("added", "x")
    constants = {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
    constants |= {"power": np.float32(2), "axes": [-1], "epsilon": np.float32(0.5)}
    constants |= {"params": flat(random_params(SMALL, random))} | change
    nodes = [
        make_node("Pow", ["x", "power"], ["squares"]),
        make_node("ReduceMean", ["squares", "axes"], ["mean"]),
        make_node("Add", ["mean", "epsilon"], ["sum"]),
        make_node("Sqrt", ["sum"], ["root"]),
        make_node("Div", ["x", "root"], ["unit"]),
        make_node("Mul", ["unit", "gain"], ["normed"]),
        linear_node(["normed", "in", "in_bias"], "proj"),
        scan_node(SMALL, "proj", out="scanned"),
        linear_node(["scanned", "out", "out_bias"], "branch"),
        *(make_node("ReduceSum", [name], [added]) for name in ("proj", "scanned") if added == f"{name}_sum"),
        make_node("Add", [added, "branch"], ["y"]),
    ]
    plain = model(nodes, ["x", *INTEGERS], constants).SerializeToString()
    counts = op_types(fused := fuse_mixers(plain))
    assert (counts["Mamba3Mixer"], counts["Add"], counts["Sqrt"]) == (mixers, adds, norms)
    assert counts["Mamba3Scan"] == 1 - mixers
    feeds = {
        "x": random.standard_normal((2, 9, 6), np.float32),
        "slots": np.int32([1, 0]),
        "lengths": np.int32([9, 2]),
    }

    def run(graph):
        state = [np.zeros((2, *size), np.float32) for size in SMALL.state.values()]
        return session(graph).run(None, feeds | {"pools": np.array([pool_row(state)])})[0], state[1]

    for got, want in zip(run(fused), run(plain), strict=True):
        assert error(got, want) < 1e-5

"""The back ends that the conformance suite runs on, and the reference that it holds them to."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch

from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import dequantize_language_model, quantize_language_model
from mamba3_plugins.scan.shape import STATE_PARTS
from mamba3_runtime import Runtime
from mamba3_runtime.backends.ort_cpu import KernelBackend
from mamba3_runtime.bundle import snapshot
from mamba3_runtime.bundle.manifest import read_manifest
from tests import standin
from tests.bundles import golden_bundle
from tests.support import GOLDEN, LOGITS_BOUND, ROOT, error, expected

CASE = "siso"  # the official head shape, and a padded vocabulary
VOCAB, WIDTH = 250, 256


class Target(NamedTuple):
    backend: str
    device: str
    dtype: str = "f32"
    place: str = ""  # of an engine: "real", or where its stand-in runs, "twin" or "gpu"
    library: str = "tensorrt"
    standard: bool = False  # whether ONNX Runtime on a CPU runs the standard graphs, in place of our kernels
    quantize: str | None = None

    def bundle(self, case=CASE):
        if self.place:
            return standin.built_bundle(case, self.dtype, self.place, self.library, self.quantize)
        return golden_bundle(case, self.dtype, self.quantize)

    def load(self, case=CASE, max_streams=8, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MAMBA3_CPU_KERNELS", "0" if self.standard else "1")
            runtime = Runtime.load(
                self.bundle(case), self.backend, max_streams, device=self.device, **options
            )
        if self[:2] == ("onnxruntime", "cpu"):
            assert isinstance(runtime._backend, KernelBackend) != self.standard
        return runtime


def _param(*fields, marks=()):
    return pytest.param(Target(*fields), id="-".join(fields), marks=marks)


ORT = Target("onnxruntime", "cpu")
ORT_STANDARD = ORT._replace(standard=True)
CPU_TARGETS = [_param("onnxruntime", "cpu"), _param("torch", "cpu")]
TORCH_TARGETS = [
    CPU_TARGETS[1],
    _param("torch", "cuda", "f32", marks=pytest.mark.gpu),
    _param("torch", "cuda", "bf16", marks=pytest.mark.gpu),
]
PLUGIN_TARGETS = [
    _param("tensorrt", "cuda", "f32", "twin"),
    *(_param("tensorrt", "cuda", dtype, "gpu", marks=pytest.mark.gpu) for dtype in ("f32", "bf16")),
]
ENGINE_TARGETS = [
    *PLUGIN_TARGETS,
    *(_param("tensorrt", "cuda", dtype, "real", marks=pytest.mark.tensorrt) for dtype in LOGITS_BOUND),
    _param("tensorrt", "cuda", "f32", "real", "tensorrt_rtx", marks=pytest.mark.rtx),
]
TARGETS = [
    CPU_TARGETS[0],
    pytest.param(ORT_STANDARD, id="onnxruntime-cpu-standard"),
    *ENGINE_TARGETS,
    *TORCH_TARGETS,
    _param("onnxruntime", "cuda", marks=[pytest.mark.gpu, pytest.mark.cuda_provider]),
]


def _quantized(target, quantize, marks=()):
    name = "-".join(
        [*target[:3], *["standard"] * target.standard, *(target[3:5] if target.place else ()), quantize]
    )
    return pytest.param(target._replace(quantize=quantize), id=name, marks=marks)


# An int4 model has an 8-bit head, so it takes both kinds of product.
QUANTIZED_TARGETS = [
    _quantized(Target("tensorrt", "cuda", "f32", "twin"), "int4", pytest.mark.large),
    *(
        _quantized(Target("tensorrt", "cuda", dtype, "real", library), mode, mark)
        for dtype, mode in (("bf16", "int8"), ("f32", "int4"))
        for library, mark in (("tensorrt", pytest.mark.tensorrt), ("tensorrt_rtx", pytest.mark.rtx))
    ),
    *(_quantized(target, "int4") for target in (ORT, ORT_STANDARD)),
    *(_quantized(target, "int8", pytest.mark.large) for target in (ORT, ORT_STANDARD)),
    *(
        _quantized(Target("onnxruntime", "cuda"), mode, [pytest.mark.gpu, pytest.mark.cuda_provider])
        for mode in ("int8", "int4")
    ),
    _quantized(Target("torch", "cpu"), "int4", pytest.mark.large),
    *(
        _quantized(Target("torch", "cuda", dtype), mode, pytest.mark.gpu)
        for dtype, mode in (("f32", "int4"), ("bf16", "int4"), ("bf16", "int8"), ("f16", "int8"))
    ),
]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count).tolist()


@functools.cache
def _model(case, quantize):
    model = Mamba3LM.from_pretrained(GOLDEN / case, a_activation=expected(case)[1])
    return dequantize_language_model(quantize_language_model(model, quantize)) if quantize else model


@torch.no_grad()
def reference(ids, quantize=None):
    """The float32 model's logits for one whole sequence."""
    if not ids:
        return np.zeros((0, WIDTH), np.float32)
    return _model(CASE, quantize)(torch.tensor([ids])).logits[0].numpy()


@torch.no_grad()
def golden(case, quantize=None):
    """The case's ids, logits and state. For quantised weights the reference computes them."""
    want, _ = expected(case)
    if not quantize:
        return want
    logits, state = _model(case, quantize)(torch.tensor(want["input_ids"]))
    parts = {
        f"state.{i}.{name}": x
        for i, layer in enumerate(state)
        for name, x in zip(STATE_PARTS, layer, strict=True)
    }
    return {"input_ids": want["input_ids"], "logits": logits} | parts


class Judge:
    """Holds logits to the reference: each result in f32, and in bf16 all together, as its bound is a mean."""

    def __init__(self, dtype, quantize=None):
        self.dtype, self.quantize, self.got, self.want = dtype, quantize, [], []

    def __call__(self, logits, history):
        """`logits` belong to the last tokens of `history`."""
        assert logits.dtype == np.float32
        self.got.append(logits)
        self.want.append(reference(history, self.quantize)[len(history) - len(logits) :])
        if self.dtype == "f32":
            assert error(logits, self.want[-1]) < LOGITS_BOUND["f32"]

    def conclude(self):
        if self.got:
            assert error(np.concatenate(self.got), np.concatenate(self.want)) < LOGITS_BOUND[self.dtype]


def state_of(stream, bundle):
    manifest = read_manifest(bundle)
    return dict(zip(manifest.state, snapshot.decode(manifest, stream.snapshot())[0], strict=True))


def nan_snapshot(bundle):
    manifest = read_manifest(bundle)
    return snapshot.encode(manifest, [np.full(shape, np.nan) for shape in manifest.state.values()], 1)


# Written by release 0.1.0, and never to be written again: a random byte-level model, with a snapshot after
# b"Mamba" and the reference's logits for the b"-3" that follows.
FORMAT_V1 = ROOT / "tests" / "data" / "format-v1"
TEXT_BUNDLE = FORMAT_V1 / "bundle"

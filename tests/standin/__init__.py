"""Stand-ins for what can't run here, so that all of our own TensorRT code can.

`trt` stands in for TensorRT's parser, builder, engine and contexts, over the real lean runtime's registry and
plugin classes. `cuda` stands in for the CUDA driver, over the kernels' host twin, except on a GPU.
"""

import functools
import shutil
import sys
import uuid
from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest

from mamba3_export import build
from mamba3_export.tensorrt import engine
from tests.bundles import golden_bundle

# Small enough that ordinary tests are cut to fit, with a largest batch that is not a power of two.
LIMITS = {"max_batch": 6, "prefill_batch": 3, "prefill_tokens": 100}
PLACES = ["twin", pytest.param("gpu", marks=pytest.mark.gpu)]


def install(monkeypatch, place, library="tensorrt"):
    """Put the stand-ins in place for one test. Gives the driver's, or None on a GPU."""
    if not find_spec("tensorrt_lean"):
        pytest.skip("needs tensorrt-lean-cu13")
    from tests.standin import cuda, trt

    monkeypatch.setitem(sys.modules, library, trt.module(library))
    monkeypatch.setattr(trt.lean, "TensorFormat", trt.TensorFormat, raising=False)
    return cuda.install(monkeypatch) if place == "twin" else None


@functools.cache
def built_bundle(case, dtype, place, library="tensorrt", quantize=None):
    """A copy of a golden bundle, with an engine from whichever TensorRT is in place."""
    source = golden_bundle(case, dtype, quantize)
    path = shutil.copytree(source, source.with_name(f"{source.name}-{place}-{library}-{uuid.uuid4().hex}"))
    # The twin is slow at the limits, which tests/export/tensorrt/test_build.py checks with a smaller model.
    with mock.patch.object(engine, "fault_at_limits", return_value="") if place == "twin" else nullcontext():
        build(path, **LIMITS, rtx=library == "tensorrt_rtx", timing_cache=path.with_suffix(".timings"))
    return path

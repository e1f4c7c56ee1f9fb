"""Models of the official sizes with random weights, made on the GPU."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from mamba3_export.onnx.weights import write_tensors
from mamba3_export.trace.exportable import LanguageModel
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_runtime import Runtime
from mamba3_runtime.bundle.manifest import WEIGHTS, write_manifest

VOCAB_SIZE = 128256
# d_model, layers, d_intermediate
SIZES = {"siso-187m": (768, 12, 1536), "siso-1.5b": (2048, 24, 4096), "mimo-1.5b": (2048, 24, 3824)}


def random_model(name: str, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Mamba3LM:
    width, layers, hidden = SIZES[name]
    config = {
        "d_model": width,
        "n_layer": layers,
        "d_intermediate": hidden,
        "vocab_size": VOCAB_SIZE,
        "pad_vocab_size_multiple": 16,
        "ssm_cfg": {"layer": "Mamba3", "is_mimo": name.startswith("mimo")},
        "a_activation": "heavy_tail",
    }
    torch.manual_seed(0)
    return Mamba3LM(Mamba3Config.from_dict(config), device=device, dtype=dtype)


@contextlib.contextmanager
def runtime_of(model: Mamba3LM, max_streams: int, state_dtype: str = "f32") -> Iterator[Runtime]:
    """The `torch` back end on a bundle without its ONNX graphs, which take minutes and are not needed."""
    with tempfile.TemporaryDirectory() as name:
        subject = LanguageModel(model, None)
        write_tensors(Path(name) / WEIGHTS, subject.weights)
        write_manifest(Path(name), subject.manifest)
        with Runtime.load(
            name, "torch", max_streams, device=model.lm_head.weight.device.type, state_dtype=state_dtype
        ) as runtime:
            yield runtime


def random_runtime(name: str, max_streams: int) -> contextlib.AbstractContextManager[Runtime]:
    return runtime_of(random_model(name), max_streams)

"""Points plain `torch.onnx.export`, which has no translation of the scan, to `mamba3_export`."""

from contextvars import ContextVar

import torch

has_translation = ContextVar("has_translation", default=False)  # set by mamba3_export while it traces


def refuse_plain_onnx_export() -> None:
    if torch.onnx.is_in_onnx_export() and not has_translation.get():
        raise RuntimeError(
            "torch.onnx.export can't translate a Mamba3 layer: use mamba3_export.export(module, path, "
            "example_inputs), which writes ONNX graphs for any length, with the layers' state"
        )

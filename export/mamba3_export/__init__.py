"""Turn a PyTorch model into a bundle, and build a bundle's engine and check it on this machine."""

from typing import TYPE_CHECKING, Any

from mamba3_export.checks.verification import Verdict, verify
from mamba3_export.tensorrt.engine import build
from mamba3_export.tensorrt.plan import BuildError
from mamba3_export.triton_repository import export_triton

if TYPE_CHECKING:
    from mamba3_export.exporter import export, export_checkpoint
    from mamba3_export.module_weights import load_weights, save_weights
    from mamba3_export.onnx.portable import export_onnx

__all__ = [
    "BuildError",
    "ExportError",
    "Verdict",
    "build",
    "export",
    "export_checkpoint",
    "export_onnx",
    "export_triton",
    "load_weights",
    "save_weights",
    "verify",
]


class ExportError(RuntimeError):
    """A graph could not be made, or does not compute what the model does. No bundle was written."""


def __getattr__(name: str) -> Any:
    if name in ("export", "export_checkpoint"):  # they need torch, which a deployment may not have
        from mamba3_export import exporter

        return getattr(exporter, name)
    if name in ("load_weights", "save_weights"):
        from mamba3_export import module_weights

        return getattr(module_weights, name)
    if name == "export_onnx":
        from mamba3_export.onnx.portable import export_onnx

        return export_onnx
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

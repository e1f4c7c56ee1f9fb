"""The `torch` back end: the only part of the runtime that imports torch or the model."""

from mamba3_runtime.backends.pytorch.backend import TorchBackend

__all__ = ["TorchBackend"]

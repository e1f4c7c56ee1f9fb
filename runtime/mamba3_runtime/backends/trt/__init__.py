"""The `tensorrt` back end. It imports no torch."""

from mamba3_runtime.backends.trt.backend import TrtBackend

__all__ = ["TrtBackend"]

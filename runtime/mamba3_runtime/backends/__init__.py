"""Choosing a back end. None of their libraries is imported until it is a real candidate."""

from __future__ import annotations

import logging
import re
import warnings
from importlib.util import find_spec

import mamba3_plugins
from mamba3_plugins.cuda.queues import NoSuchGpuError, Queue
from mamba3_plugins.pools import RING_TAGS
from mamba3_plugins.tensorrt import library
from mamba3_runtime.backends.base import Backend
from mamba3_runtime.bundle.engines import has_engine
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import MODULE
from mamba3_runtime.errors import BackendUnavailableError

__all__ = ["CANDIDATES", "Backend", "open_backend", "unavailable"]

# (back end, kind of device), in the order that `auto` tries them.
CANDIDATES = (
    ("tensorrt", "cuda"),
    ("torch", "cuda"),
    ("onnxruntime", "cuda"),
    ("onnxruntime", "cpu"),
    ("torch", "cpu"),
)
_EMBEDDABLE = (("tensorrt", "cuda"), ("torch", "cuda"))  # these run our kernels, and take a CUDA stream
_GPU_EXTRAS = {"torch": "torch,cuda", "onnxruntime": "onnxruntime-gpu"}
_log = logging.getLogger("mamba3_runtime")


def unavailable(name: str, device: str, bundle: Bundle | None = None) -> str | None:
    """Why this back end can't run on "cpu" or "cuda" here, with the fix, or None if it can."""
    if name == "tensorrt":
        try:
            library.builder()
        except ImportError as error:
            return str(error)
        if bundle is not None and not has_engine(bundle):
            return f"{bundle.path} has no engine: run `mamba3 build` on it"
        return mamba3_plugins.unavailable()
    if name == "torch" and bundle is not None and bundle.manifest.kind == MODULE:
        return "a bundle holds no Python class: give the module itself to Runtime.from_module"
    on_gpu = device != "cpu"
    extra = _GPU_EXTRAS[name] if on_gpu else name
    if find_spec(name) is None:
        return f"{name} is not installed: pip install 'mamba3-runtime[{extra}]'"
    if not on_gpu:
        return None
    if name == "onnxruntime":
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers() or not find_spec("cuda"):
            return (
                f"it needs the GPU build: pip uninstall onnxruntime && pip install 'mamba3-runtime[{extra}]'"
            )
        return None
    if reason := mamba3_plugins.unavailable():  # first, so that a machine with no GPU never imports torch
        return reason
    import torch

    return (
        None if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU: install a CUDA build"
    )


def open_backend(
    bundle: Bundle, backend: str, device: str, slots: int, stream: int | None = None, state_dtype: str = "f32"
) -> Backend:
    """The first candidate that fits `backend` and `device`, either of which may be "auto", and runs here."""
    names = ["auto", *sorted({name for name, _ in CANDIDATES})]
    if backend not in names:
        raise ValueError(f"backend must be one of {', '.join(names)}, not {backend!r}")
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", device := str(device)):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if not isinstance(state_dtype, str) or state_dtype not in RING_TAGS:
        raise ValueError(f"state_dtype must be f32 or f16, not {state_dtype!r}")
    special = "cuda_stream" if stream is not None else "an f16 state" if state_dtype == "f16" else None
    wanted, _, index = device.partition(":")
    fitting = [
        (name, kind)
        for name, kind in (_EMBEDDABLE if special else CANDIDATES)
        if backend in ("auto", name) and wanted in ("auto", kind)
    ]
    if not fitting:
        why = f"{special} needs tensorrt or torch on a GPU" if special else "tensorrt runs only on a GPU"
        raise ValueError(f"backend {backend!r} can't run on device {device!r}: {why}")
    has_cpu, reasons = any(kind == "cpu" for _, kind in fitting), []
    for name, kind in fitting:
        reason = unavailable(name, kind, bundle)
        if reason is None:
            try:
                opened = _construct(
                    name, kind, int(index) if index else None, stream, bundle, slots, state_dtype
                )
            except BackendUnavailableError as error:
                reason = str(error)
                if (name, kind) != fitting[-1]:
                    warnings.warn(f"passing over {name} on {kind}: {reason}", stacklevel=3)
            else:
                _log.info("%s runs on the %s back end, on %s", bundle.path, name, opened.device)
                return opened
        if kind == "cpu" or not has_cpu:  # nobody needs a GPU's extras to get going
            reasons.append(f"{name} on {kind}: {reason}")
    raise BackendUnavailableError(
        f"backend {backend!r} can't run on device {device!r} ({'; '.join(reasons)})"
    )


def _construct(
    name: str,
    kind: str,
    ordinal: int | None,
    stream: int | None,
    bundle: Bundle,
    slots: int,
    state_dtype: str,
) -> Backend:
    queue, device = None, kind if kind == "cpu" else f"cuda:{ordinal or 0}"
    if (name, kind) in _EMBEDDABLE:
        try:
            queue = Queue(ordinal, stream)
        except NoSuchGpuError as error:
            raise BackendUnavailableError(str(error)) from None
        device = f"cuda:{queue.ordinal}"
    if name == "tensorrt":
        from mamba3_runtime.backends.trt import TrtBackend

        assert queue is not None
        return TrtBackend.open(bundle, queue, slots, state_dtype)
    if name == "torch":
        from mamba3_runtime.backends.pytorch import TorchBackend

        return TorchBackend(bundle, device, slots, queue, state_dtype)
    if device == "cpu":
        from mamba3_runtime.backends.ort import OrtBackend

        return OrtBackend(bundle, device, slots)
    from mamba3_runtime.backends.ort_cuda import OrtCudaBackend

    return OrtCudaBackend(bundle, device, slots)

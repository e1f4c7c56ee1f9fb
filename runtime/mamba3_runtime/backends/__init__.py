"""Choosing a back end. A new one is a subclass of `Backend` and a row of `CANDIDATES`."""

from __future__ import annotations

import logging
import pkgutil
import re
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import mamba3_plugins
from mamba3_plugins.cuda.queues import NoSuchGpuError, Queue
from mamba3_plugins.pools import RING_TAGS
from mamba3_plugins.tensorrt import library
from mamba3_runtime.backends.base import Backend
from mamba3_runtime.bundle.engines import has_engine
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import MODULE
from mamba3_runtime.errors import BackendUnavailableError

__all__ = ["CANDIDATES", "Backend", "open_backend", "reopen_backend", "unavailable"]

_log = logging.getLogger("mamba3_runtime")


class Candidate(NamedTuple):
    """One back end on one kind of device. Its library is not imported until it is tried."""

    factory: str  # within this package; it takes (bundle, device, slots)
    unavailable: Callable[[str, Bundle | None], str | None]
    runs_kernels: bool = False  # ours, so its factory also takes a CUDA queue and the state's dtype


def _missing(package: str, extra: str) -> str | None:
    return (
        None if find_spec(package) else f"{package} is not installed: pip install 'mamba3-runtime[{extra}]'"
    )


def _tensorrt_unavailable(device: str, bundle: Bundle | None) -> str | None:
    try:
        library.builder()
    except ImportError as error:
        return str(error)
    if bundle is not None and not has_engine(bundle):
        return f"{bundle.path} has no engine: run `mamba3 build` on it"
    return mamba3_plugins.unavailable()


def _torch_unavailable(device: str, bundle: Bundle | None) -> str | None:
    if bundle is not None and bundle.manifest.kind == MODULE:
        return "a bundle holds no Python class: give the module itself to Runtime.from_module"
    if device == "cpu":
        return _missing("torch", "torch")
    if reason := _missing("torch", "torch,cuda") or mamba3_plugins.unavailable():
        return reason  # so a machine with no GPU never imports torch
    import torch

    return (
        None if torch.cuda.is_available() else f"torch {torch.__version__} sees no GPU: install a CUDA build"
    )


def _onnxruntime_unavailable(device: str, bundle: Bundle | None) -> str | None:
    extra = "onnxruntime" if device == "cpu" else "onnxruntime-gpu"
    if (reason := _missing("onnxruntime", extra)) or device == "cpu":
        return reason
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers() and find_spec("cuda"):
        return None
    return f"it needs the GPU build: pip uninstall onnxruntime && pip install 'mamba3-runtime[{extra}]'"


# By (back end, kind of device), in the order that `auto` tries them.
CANDIDATES = {
    ("tensorrt", "cuda"): Candidate("trt:TrtBackend.open", _tensorrt_unavailable, runs_kernels=True),
    ("torch", "cuda"): Candidate("pytorch.language:LanguageBackend", _torch_unavailable, runs_kernels=True),
    ("onnxruntime", "cuda"): Candidate("ort_cuda:OrtCudaBackend", _onnxruntime_unavailable),
    ("onnxruntime", "cpu"): Candidate("ort_cpu:open_on_cpu", _onnxruntime_unavailable),
    ("torch", "cpu"): Candidate("pytorch.language:LanguageBackend", _torch_unavailable),
}


def unavailable(name: str, device: str, bundle: Bundle | None = None) -> str | None:
    """Why this back end can't run on "cpu" or "cuda" here, with the fix, or None if it can."""
    return CANDIDATES[name, device].unavailable(device, bundle)


def reopen_backend(like: Backend, bundle: Bundle) -> Backend:
    """A back end for another bundle, of the same kind and with the same settings."""
    candidate = CANDIDATES[like.name, kind := like.device.partition(":")[0]]
    if reason := candidate.unavailable(kind, bundle):
        raise BackendUnavailableError(f"the {like.name} back end can't run the new bundle: {reason}")
    settings = (like.queue, like.state_dtype) if candidate.runs_kernels else ()
    return pkgutil.resolve_name(f"{__name__}.{candidate.factory}")(bundle, like.device, like.slots, *settings)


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
        for (name, kind), candidate in CANDIDATES.items()
        if backend in ("auto", name) and wanted in ("auto", kind) and (candidate.runs_kernels or not special)
    ]
    if not fitting:
        why = f"{special} needs tensorrt or torch on a GPU" if special else f"{backend} runs only on a GPU"
        raise ValueError(f"backend {backend!r} can't run on device {device!r}: {why}")
    has_cpu, reasons = any(kind == "cpu" for _, kind in fitting), []
    for name, kind in fitting:
        if (reason := unavailable(name, kind, bundle)) is None:
            factory = pkgutil.resolve_name(f"{__name__}.{CANDIDATES[name, kind].factory}")
            try:
                if CANDIDATES[name, kind].runs_kernels:
                    queue = Queue(int(index) if index else None, stream)
                    opened = factory(bundle, f"cuda:{queue.ordinal}", slots, queue, state_dtype)
                else:
                    opened = factory(bundle, kind if kind == "cpu" else f"cuda:{int(index or 0)}", slots)
            except (BackendUnavailableError, NoSuchGpuError) as error:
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

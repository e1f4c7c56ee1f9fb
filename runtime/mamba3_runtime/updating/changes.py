"""How a runtime takes a change. All that can fail happens beside the running model, before the switch."""

from __future__ import annotations

import dataclasses
import mmap
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from mamba3_files.tokenizer_files import NAMES
from mamba3_runtime.backends import Backend, reopen_backend
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import TOKENIZER, WEIGHTS, Manifest
from mamba3_runtime.errors import BundleError
from mamba3_runtime.updating.adapters import check_name, read_weights

if TYPE_CHECKING:
    from mamba3_runtime.streams.runtime import Runtime

# A scheduler's: it holds the scheduler between requests. Its argument says whether the change resets streams.
Gate = Callable[[bool], AbstractContextManager[None]]
_gates: WeakKeyDictionary[Runtime, list[Gate]] = WeakKeyDictionary()
_MAY_DIFFER = ("dtype", "quantization", "config", "tokenizer", "files", "fingerprint")
_SIZES = ("d_model", "n_layer", "d_intermediate", "rms_norm", "tie_embeddings")  # of a language model


def gates(runtime: Runtime) -> list[Gate]:
    """What a change of the model waits for. A scheduler adds its gate, and removes it on closing."""
    return _gates.setdefault(runtime, [])


def reload(runtime: Runtime, path: str | os.PathLike[str], keep_state: bool) -> None:
    check_flag(keep_state)
    with runtime._changing:
        runtime._check_open()
        if not runtime.manifest.files:
            raise ValueError("a live module needs no reload: each call uses its weights as they are then")
        bundle, old = _ReadAhead(path), runtime._backend
        _check_alike(runtime.manifest, bundle)
        if old.name != "tensorrt":
            bundle.weights = bundle.map(WEIGHTS)
        # On a GPU, loading must not overlap a call, which may be capturing a graph on the same CUDA stream.
        device: Any = nullcontext() if old.device == "cpu" else runtime._lock
        with runtime._lock:
            runtime._check_open()
            adapters = runtime._adapters.held(old)  # which keeps them from being freed during the reload
        with device:
            new = reopen_backend(old, bundle)
        try:
            with device:
                for weights in adapters:
                    new.load_adapter(weights.index, weights.layers)
                runtime._adapters.warn_of_other_base(new)
            with _between_requests(runtime, not keep_state), runtime._lock:
                runtime._check_open()
                _switch(runtime, bundle, new, keep_state)
        finally:
            with device:
                (old if runtime._backend is new else new).close()


def load_adapter(runtime: Runtime, name: str, source: str | os.PathLike[str], keep_state: bool) -> None:
    check_name(name)
    check_flag(keep_state)
    with runtime._changing:
        with runtime._lock:
            runtime._check_open()
            base = runtime._backend.adapter_base()
        weights = read_weights(source, base, runtime.manifest)
        with runtime._lock:
            runtime._check_open()
            runtime._adapters.place(runtime._backend, weights)
        with _between_requests(runtime, False) if keep_state else nullcontext(), runtime._lock:
            runtime._check_open()
            runtime._adapters.name(name, weights, keep_state)
            if keep_state:
                _assign_adapters(runtime, runtime._backend)
            runtime._adapters.collect(runtime._backend)


def unload_adapter(runtime: Runtime, name: str) -> None:
    with runtime._changing, runtime._lock:
        runtime._check_open()
        runtime._adapters.forget(name)
        runtime._adapters.collect(runtime._backend)


def check_flag(keep_state: bool) -> None:
    if not isinstance(keep_state, bool):
        raise ValueError(f"keep_state must be True or False, not {keep_state!r}")


class _ReadAhead(Bundle):
    """Copying and hashing the weights is most of a load, and needs no lock."""

    weights: mmap.mmap | memoryview | None = None

    def map(self, name: str) -> mmap.mmap | memoryview:
        if name != WEIGHTS or (ready := self.weights) is None:
            return super().map(name)
        self.weights = None
        return ready


def _check_alike(running: Manifest, bundle: Bundle) -> None:
    def traits(manifest: Manifest) -> dict[str, Any]:
        spec = manifest.tokenizer
        found = {key: manifest.config.get(key) for key in _SIZES}
        found |= {x.name: getattr(manifest, x.name) for x in dataclasses.fields(manifest)}
        found = {key: value for key, value in found.items() if key not in _MAY_DIFFER}
        return found | {"tokenizer": spec and (spec.bos_id, spec.eos_ids, manifest.files.get(TOKENIZER))}

    wanted = traits(running)
    if differing := [key for key, value in traits(bundle.manifest).items() if value != wanted[key]]:
        raise BundleError(
            f"{bundle.path} differs from the running model in {', '.join(differing)}, and a reload changes "
            "only weights: load it as a new runtime"
        )


def _between_requests(runtime: Runtime, resets: bool) -> ExitStack:
    with ExitStack() as held:
        for gate in list(gates(runtime)):
            held.enter_context(gate(resets))
        return held.pop_all()


def _switch(runtime: Runtime, bundle: Bundle, new: Backend, keep_state: bool) -> None:
    runtime._fail_call()
    for stream in list(runtime._set_aside):
        stream._release()
    old, streams = runtime._backend, [stream for stream in runtime._streams if not stream._closed]
    for stream in streams:
        if keep_state and not stream._fault:
            new.transfers.write(new.states, stream._slot, old.transfers.read(old.states, stream._slot))
        else:
            with new.states() as pool:
                pool.clear(stream._slot)
    _assign_adapters(runtime, new)
    if any(runtime.manifest.files.get(name) != bundle.manifest.files.get(name) for name in NAMES):
        vars(runtime).pop("tokenizer", None)  # its ids are the same, but its chat template may be new
    runtime._use(bundle, new)
    runtime._reloads += 1
    if not keep_state:
        runtime._resets += 1
        for stream in streams:
            stream._length, stream._fault = 0, None


def _assign_adapters(runtime: Runtime, backend: Backend) -> None:
    for stream in runtime._streams:
        if stream._adapter:
            backend.assign_adapter(stream._slot, stream._adapter.weights.index)

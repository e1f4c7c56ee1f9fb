"""The `torch` back end over a live module, whose own parameters it reads at every call."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mamba3_model import Mamba3, Mamba3LM
from mamba3_model.inference.fused import FusedLM
from mamba3_model.inference.pooled import PooledLM
from mamba3_model.ops import gpu
from mamba3_model.streaming.analysis import ModuleAnalysis, own_dtype
from mamba3_model.streaming.carried_state import PooledLayers, threaded
from mamba3_model.streaming.equivalence import analyze
from mamba3_model.streaming.signature import Tensors
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.backends.base import Batch
from mamba3_runtime.backends.pytorch.backend import MAX_RECORDINGS, TorchBackend, _placed
from mamba3_runtime.backends.pytorch.graphs import Recording
from mamba3_runtime.backends.pytorch.staging import Shape, bucket
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import MODULE, LayerSpec, Manifest, fingerprint, tensor_metadata

_log = logging.getLogger("mamba3_runtime")


class Live(Bundle):
    """In place of a bundle. Its fingerprint is that of the module's export, so the two share snapshots."""

    def __init__(self, module: nn.Module, manifest: Manifest, weights: Tensors) -> None:
        stored = save({name: x.detach().cpu().contiguous() for name, x in weights.items()}, tensor_metadata())
        mark = fingerprint(hashlib.sha256(stored).hexdigest(), manifest.layers)
        self.module, self.path = module, Path(type(module).__name__)
        self.manifest = dataclasses.replace(manifest, fingerprint=mark)


def language_manifest(model: Mamba3LM, dtype: str) -> Manifest:
    if type(model).forward is not Mamba3LM.forward:
        raise ValueError(f"{type(model).__name__} overrides forward: give example_inputs, as for any module")
    config = model.config
    layers = tuple(LayerSpec(name, m.shape) for name, m in model.named_modules() if isinstance(m, Mamba3))
    return Manifest.for_language_model(
        config.to_dict(), dtype, layers, config.vocab_size, config.padded_vocab_size
    )


def module_manifest(analysis: ModuleAnalysis) -> Manifest:
    mixers: dict[str, Any] = dict(analysis.module.named_modules())
    layers = tuple(LayerSpec(label, mixers[u.name].shape, u.rows) for label, u in analysis.stateful.items())
    return Manifest(
        MODULE, analysis.dtype, analysis.inputs, analysis.outputs, layers, whole_calls=analysis.whole_calls
    )


def open_module(
    module: Any, example_inputs: Any, slots: int, whole_sequence: bool, cuda_graphs: bool
) -> tuple[Bundle, TorchBackend]:
    if not isinstance(module, nn.Module):
        raise ValueError(f"from_module takes a torch module, not {type(module).__name__}: use Runtime.load")
    dtype, places = own_dtype(module), {parameter.device for parameter in module.parameters()}
    if len(places) > 1 or (device := places.pop()).type not in ("cpu", "cuda"):
        raise ValueError("the module must be wholly on the CPU or on one NVIDIA GPU: move it with `to`")
    queue = Queue(device.index) if device.type == "cuda" else None
    if isinstance(module, Mamba3LM) and example_inputs is None and not whole_sequence:
        live = Live(module, language_manifest(module, dtype), dict(module.named_parameters()))
        return live, _LanguageBackend(live, str(device), slots, queue)
    analysis = analyze(module, example_inputs, dtype, whole_sequence)
    live = Live(module, module_manifest(analysis), analysis.weights)
    return live, _ModuleBackend(live, analysis, str(device), slots, queue, cuda_graphs)


class _LanguageBackend(TorchBackend):
    def _load(self, bundle: Any, slots: int) -> Any:
        return (FusedLM if self._on_gpu else PooledLM)(bundle.module, slots)


class _Stage:
    """One shape's arguments in one buffer, so that one copy takes them to the device."""

    def __init__(self, manifest: Manifest, rows: int, time: int, device: torch.device, pinned: bool) -> None:
        fields = {spec.name: (spec.dtype, spec.batched(rows, time)) for spec in manifest.inputs}
        fields |= dict.fromkeys(("slots", "lengths"), ("int32", (rows,)))
        spans, end = {}, 0
        for name, (dtype, shape) in fields.items():
            spans[name] = slice(end, end + np.dtype(dtype).itemsize * math.prod(shape))
            end = -(-spans[name].stop // 256) * 256
        self.rows, self.time = rows, time
        self._source = torch.zeros(end, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._target = torch.empty(end, dtype=torch.uint8, device=device)

        def views(buffer: Tensor) -> Tensors:
            return {n: buffer[spans[n]].view(getattr(torch, t)).view(s) for n, (t, s) in fields.items()}

        self.tensors = views(self._target)
        self._host = {name: view.numpy() for name, view in views(self._source).items()}

    def load(self, batch: Batch, idle_slot: int, live: bool = True) -> None:
        """Spare rows repeat the first, which the module is sure to accept, and touch no state."""
        host, rows = self._host, len(batch.slots)
        for name, array in batch.inputs.items():
            host[name][:rows], host[name][rows:] = array, array[0]
        host["slots"][:rows], host["slots"][rows:] = batch.slots, idle_slot
        host["lengths"][:rows], host["lengths"][rows:] = batch.lengths if live else 0, 0
        self._target.copy_(self._source, non_blocking=live)


class _Watch(TorchDispatchMode):
    """Notes an operation that a CUDA graph can't replay: one that involves the host, or waits for data."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.found = device, ""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name.strip("_") in ("index", "index_put", "index_put_impl"):
            waits = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        if waits or name.startswith("lift_fresh") or any(x.device != self.device for x in tensors):
            self.found = self.found or name
        return result


class _ModuleBackend(TorchBackend):
    def __init__(
        self,
        live: Live,
        analysis: ModuleAnalysis,
        device: str,
        slots: int,
        queue: Queue | None,
        replays: bool,
    ) -> None:
        self._module, self._signature, self._uses = live.module, analysis.signature, analysis.uses
        self._parts = list(live.module.modules())
        self._tensors = [*live.module.parameters(), *live.module.buffers()]
        self._addresses: list[int] = []
        self._replays = replays and gpu.device_of(self._tensors[0]) is not None
        self._graphs: OrderedDict[Shape, tuple[_Stage, Recording]] = OrderedDict()
        super().__init__(live, device, slots, queue)

    def _load(self, bundle: Bundle, slots: int) -> Any:
        return PooledLayers(self._module, self._uses, slots)

    @_placed
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        if self._unfinished and self._on_gpu:  # an interrupted call may have yet to read its stage
            torch.cuda.synchronize(self._device)
        self._unfinished = True
        rows, time = batch.inputs[self.manifest.timed_input].shape[:2]
        if recorded := self._recorded(batch, rows, time):
            stage, recording = recorded
            stage.load(batch, self.slots)
            recording.replay()
            packed = recording.output
        else:
            with self._context():
                stage = _Stage(self.manifest, rows, time, self._device, pinned=False)
            stage.load(batch, self.slots)
            packed = self._call(stage)
        data, outputs, offset = packed.cpu().numpy(), {}, 0
        self._unfinished = False
        for spec in self.manifest.outputs:
            array: np.ndarray = np.ndarray(spec.batched(stage.rows, time), spec.dtype, data, offset)
            outputs[spec.name], offset = array[:rows], offset + array.nbytes
        return outputs

    def _recorded(self, batch: Batch, rows: int, time: int) -> tuple[_Stage, Recording] | None:
        if not self._replays or (shape := bucket(Shape(rows, time, 1))) is None:
            return None
        if (addresses := [x.data_ptr() for x in self._tensors]) != self._addresses:
            self._addresses = addresses
            self._graphs.clear()
        shape = shape._replace(time=time)  # a head may read the last frame, so time is never padded here
        if shape not in self._graphs:
            with self._context():
                stage = _Stage(self.manifest, shape.rows, time, self._device, self._on_gpu)
                stage.load(batch, self.slots, live=False)
                with _Watch(self._device) as watch:
                    self._call(stage)
                if watch.found:
                    _log.info("Running without CUDA graphs, which can't replay forward's %s", watch.found)
                else:
                    try:
                        self._graphs[shape] = stage, self._recorder.record(partial(self._call, stage))
                    except RuntimeError as error:
                        _log.warning("Running without CUDA graphs, since capture failed: %s", error)
            if shape not in self._graphs:
                self._replays = False
                return None
            if len(self._graphs) > MAX_RECORDINGS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(shape)
        return self._graphs[shape]

    def _call(self, stage: _Stage) -> Tensor:
        """Every output's bytes, end to end, so that one copy brings them back."""
        given, parts = stage.tensors, []
        advance = partial(self._model.advance, given["slots"])
        with self._context(), self._evaluating():
            inputs = {
                name: given[name].to(dtype, copy=True) for name, dtype in self._signature.dtypes.items()
            }
            with threaded(self._module, self._uses, given["lengths"], stage.time, advance):
                outputs = self._signature.call(self._module, inputs)
            for spec in self.manifest.outputs:
                x, wanted = outputs[spec.name], spec.batched(stage.rows, stage.time)
                if x.shape != wanted:
                    raise RuntimeError(f"output {spec.name!r} has shape {tuple(x.shape)}, not {wanted}")
                flat = x.to(getattr(torch, spec.dtype)).reshape(-1)
                flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
                parts.append(flat.view(torch.uint8))
            return parts[0] if len(parts) == 1 else torch.cat(parts)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Eval mode for this call alone, and cuDNN without the TF32 that it defaults to."""
        training = [part for part in self._parts if part.training]
        cudnn: Any = torch.backends.cudnn
        tf32 = [x for x in (cudnn.conv, cudnn.rnn) if x.fp32_precision == "tf32"] if self._on_gpu else []
        try:
            for part in training:
                part.training = False
            for kind in tf32:
                kind.fp32_precision = "ieee"
            yield
        finally:
            for part in training:
                part.training = True
            for kind in tf32:
                kind.fp32_precision = "tf32"

    def close(self) -> None:
        super().close()
        self._graphs.clear()

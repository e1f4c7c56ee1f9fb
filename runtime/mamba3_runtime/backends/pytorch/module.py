"""The `torch` back end over a live module, whose own parameters it reads at every call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mamba3_model import Mamba3LM
from mamba3_model.inference.fused import FusedLM
from mamba3_model.inference.pooled import PooledLM
from mamba3_model.ops import gpu
from mamba3_model.streaming.analysis import ModuleAnalysis, own_dtype
from mamba3_model.streaming.carried_state import advance_in_pool, carrying_state
from mamba3_model.streaming.equivalence import analyze
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.backends.base import Batch
from mamba3_runtime.backends.pytorch.backend import TorchBackend, placed
from mamba3_runtime.backends.pytorch.graphs import Recording, TensorStage, bucket, staging_buffers
from mamba3_runtime.backends.pytorch.language import LanguageBackend
from mamba3_runtime.backends.pytorch.live import LiveModule, language_manifest, module_manifest
from mamba3_runtime.bundle.engines import Size

_log = logging.getLogger("mamba3_runtime")


def open_module(
    module: Any, example_inputs: Any, slots: int, whole_sequence: bool, cuda_graphs: bool, fixed_shapes: bool
) -> tuple[LiveModule, TorchBackend]:
    if not isinstance(module, nn.Module):
        raise ValueError(f"from_module takes a torch module, not {type(module).__name__}: use Runtime.load")
    dtype, places = own_dtype(module), {parameter.device for parameter in module.parameters()}
    if len(places) > 1 or (device := places.pop()).type not in ("cpu", "cuda"):
        raise ValueError("the module must be wholly on the CPU or on one NVIDIA GPU: move it with `to`")
    queue = Queue(device.index) if device.type == "cuda" else None
    if isinstance(module, Mamba3LM) and example_inputs is None and not (whole_sequence or fixed_shapes):
        live = LiveModule(module, language_manifest(module, dtype), {})
        return live, _LiveLanguageBackend(live, str(device), slots, queue)
    analysis = analyze(module, example_inputs, dtype, whole_sequence, fixed_shapes)
    dtypes = {name: x.dtype for name, x in analysis.weights.items()}
    live = LiveModule(module, module_manifest(analysis), dtypes)
    return live, _ModuleBackend(live, analysis, str(device), slots, queue, cuda_graphs)


class _LiveBackend(TorchBackend):
    def _attach(self, live: LiveModule) -> None:
        self._live = live
        self.pool = self._make_pool(None)  # the tokens in a ring would be read with later weights

    def _begin(self) -> None:
        super()._begin()
        if self._live.was_rebuilt():
            self._forget()

    def _forget(self) -> None:
        self._recordings.clear()


class _LiveLanguageBackend(_LiveBackend, LanguageBackend):
    def _load_model(self, live: Any) -> Callable[..., Tensor]:
        self._attach(live)
        if gpu.device_of(live.module.lm_head.weight) is None:
            return PooledLM(live.module, self.pool)
        self._fused: FusedLM | None = FusedLM(live.module, self.pool)
        return self._call_fused

    def _forget(self) -> None:
        super()._forget()
        self._fused = None

    def close(self) -> None:
        super().close()
        self._fused = None

    def _call_fused(self, *arguments: Tensor) -> Tensor:
        self._fused = self._fused or FusedLM(self._live.module, self.pool)
        self._fused.read_weights()  # within the call, so that a CUDA graph repeats it
        return self._fused(*arguments)


class _ReplayCheck(TorchDispatchMode):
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


class _ModuleBackend(_LiveBackend):
    def __init__(
        self,
        live: LiveModule,
        analysis: ModuleAnalysis,
        device: str,
        slots: int,
        queue: Queue | None,
        replays: bool,
    ) -> None:
        self._module, self._signature, self._uses = live.module, analysis.signature, analysis.uses
        self._replays = replays and gpu.device_of(torch.empty(0, device=device)) is not None
        super().__init__(live, device, slots, queue)

    def _load(self, live: Any) -> None:
        self._attach(live)

    @placed
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        self._begin()
        size = self.size_of(batch)
        if recording := self._recording(batch, size):
            stage, replay, packed = recording
            stage.load(batch, size)
            stage.upload()
            replay()
        else:
            with self._inference():
                stage = self._stage(size, pinned=False)
            stage.load(batch, size)
            stage.upload()
            packed = self._call(stage)
        data, outputs, offset = packed.cpu().numpy(), {}, 0
        self._unfinished = False
        for spec in self.manifest.outputs:
            array: np.ndarray = np.ndarray(spec.batched(stage.size.rows, size.time), spec.dtype, data, offset)
            outputs[spec.name], offset = array[: size.rows], offset + array.nbytes
        return outputs

    def _stage(self, size: Size, pinned: bool) -> TensorStage:
        return TensorStage(self.manifest, size, self.slots, partial(staging_buffers, self._device, pinned))

    def _recording(self, batch: Batch, size: Size) -> Recording | None:
        if not self._replays or (padded := bucket(size)) is None:
            return None
        padded = padded._replace(time=size.time)  # a head may read the last frame, so time is never padded
        if padded not in self._recordings:
            with self._inference():
                stage = self._stage(padded, self._on_gpu)
                stage.load(batch._replace(lengths=[0] * size.rows), size)
                stage.upload()
                self._wait()
                with _ReplayCheck(self._device) as check:
                    self._call(stage)
                if check.found:
                    _log.info("Running without CUDA graphs, which can't replay forward's %s", check.found)
                else:
                    try:
                        self._recordings.record(padded, stage, partial(self._call, stage))
                    except RuntimeError as error:
                        _log.warning("Running without CUDA graphs, since capture failed: %s", error)
            if padded not in self._recordings:
                self._replays = False
                return None
        self._recordings.move_to_end(padded)
        return self._recordings[padded]

    def _call(self, stage: TensorStage) -> Tensor:
        """Every output's bytes, end to end, so that one copy brings them back."""
        given, parts, (rows, time, _) = stage.tensors, [], stage.size
        advance = partial(advance_in_pool, self.pool, given["slots"])
        with self._inference(), self._evaluating():
            inputs = {
                name: given[name].to(dtype, copy=True) for name, dtype in self._signature.dtypes.items()
            }
            with carrying_state(self._module, self._uses, given["lengths"], time, advance):
                outputs = self._signature.call(self._module, inputs)
            for spec in self.manifest.outputs:
                x, wanted = outputs[spec.name], spec.batched(rows, time)
                if x.shape != wanted:
                    raise RuntimeError(f"output {spec.name!r} has shape {tuple(x.shape)}, not {wanted}")
                flat = x.to(getattr(torch, spec.dtype)).reshape(-1)
                flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
                parts.append(flat.view(torch.uint8))
            return parts[0] if len(parts) == 1 else torch.cat(parts)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Eval mode for this call alone, and cuDNN without the TF32 that it defaults to."""
        training = [part for part in self._live.parts if part.training]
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

"""The `torch` back end over a live module, whose own parameters it reads at every call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mamba3_model import Mamba3, Mamba3LM
from mamba3_model.inference.fused import FusedLM
from mamba3_model.inference.pooled import PooledLM
from mamba3_model.ops import gpu
from mamba3_model.streaming.analysis import ModuleAnalysis, own_dtype
from mamba3_model.streaming.carried_state import advance_in_pool, carrying_state
from mamba3_model.streaming.equivalence import analyze_live
from mamba3_model.streaming.replay.recording import tensors_of
from mamba3_model.torch_internals import TorchDispatchMode, is_in_place, raw_stream
from mamba3_plugins.cuda import driver
from mamba3_plugins.cuda.arrays import View
from mamba3_plugins.cuda.queues import Queue
from mamba3_runtime.backends.base import Batch, DeviceOutputs
from mamba3_runtime.backends.pytorch.backend import TorchBackend, placed
from mamba3_runtime.backends.pytorch.graphs import Recording, TensorStage, staging_buffers
from mamba3_runtime.backends.pytorch.language import LanguageBackend
from mamba3_runtime.backends.pytorch.live import LiveModule, language_manifest, module_manifest
from mamba3_runtime.backends.pytorch.outputs import Outputs
from mamba3_runtime.backends.pytorch.projections import FusedProjections
from mamba3_runtime.bundle.engines import Size

_log = logging.getLogger("mamba3_runtime")


def open_module(
    module: Any,
    example_inputs: Any,
    slots: int,
    whole_sequence: bool,
    cuda_graphs: bool,
    fixed_shapes: bool,
    time_axis: Any,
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
    analysis = analyze_live(module, example_inputs, dtype, whole_sequence, fixed_shapes, time_axis)
    dtypes = {name: x.dtype for name, x in analysis.weights.items()}
    live = LiveModule(module, module_manifest(analysis), dtypes)
    return live, _ModuleBackend(live, analysis, str(device), slots, queue, cuda_graphs)


class _LiveBackend(TorchBackend):
    def _attach(self, live: LiveModule) -> None:
        self._live = live
        self.pool = self._make_pool(None)  # the tokens in a ring would be read with later weights

    def check(self) -> None:
        if self._live.was_rebuilt():
            self._forget()

    @placed
    def _forget(self) -> None:
        self._wait()  # an interrupted call's graph may still be running
        self._recordings.clear()


class _LiveLanguageBackend(_LiveBackend, LanguageBackend):
    _captures_at_load = False  # the next replaced parameter would throw the graphs away

    def _load_model(self, live: Any) -> Callable[..., Tensor]:
        self._attach(live)
        self._module = live.module
        self._fuses = gpu.device_of(live.module.backbone.norm_f.weight) is not None
        if not self._fuses:
            return PooledLM(live.module, self.pool)
        self._fused: FusedLM | None = FusedLM(live.module, self.pool)
        return self._call_fused

    def check(self) -> None:
        super().check()
        if self._fuses and self._fused is None:
            with self._placement(), self._inference():
                self._fused = FusedLM(self._live.module, self.pool)

    def _forget(self) -> None:
        super()._forget()
        self._fused = None

    def close(self) -> None:
        super().close()
        self._fused = None

    def _call_fused(self, *arguments: Any) -> Tensor:
        assert self._fused is not None
        self._fused.read_weights()  # within the call, so that a CUDA graph repeats it
        return self._fused(*arguments)


class _ReplayCheck(TorchDispatchMode):
    """Notes an operation that a CUDA graph can't replay: one that involves the host, or waits for data."""

    def __init__(self, device: torch.device, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.device, self.found, self.writes_weights = device, "", False
        self._weights = _storages(weights)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name.strip("_") in ("index", "index_put", "index_put_impl"):
            waits = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        tensors = tensors_of((args, kwargs, result))
        if waits or name.startswith("lift_fresh") or any(x.device != self.device for x in tensors):
            self.found = self.found or name
        if is_in_place(func):
            self.writes_weights |= bool(self._weights & _storages(tensors))
        return result


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tensors if x.layout is torch.strided}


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
        self._program, self._carried = analysis.program, [spec.name for spec in analysis.carried]
        self._replays = replays and gpu.device_of(torch.empty(0, device=device)) is not None
        super().__init__(live, device, slots, queue)

    def _load(self, live: Any) -> None:
        self._attach(live)
        if self._program:
            self._constants = {key: x.to(self._device) for key, x in self._program.constants.items()}

    @placed
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        outputs = self._launch(batch, False).on_host(len(batch.slots), self._wait)
        self._unfinished = False
        return outputs

    @placed
    def run_on_device(self, batch: Batch) -> DeviceOutputs:
        outputs = self._launch(batch, True).on_device(len(batch.slots), self._wait)
        self._unfinished = False
        return outputs

    def _launch(self, batch: Batch, on_device: bool) -> Outputs:
        self._begin()
        size, from_device = self.size_of(batch), View in map(type, batch.inputs.values())
        padded = self._buckets.padded(size) if self._replays else None
        key = padded, from_device, on_device
        recording = self._recordings.get(key)
        if recording is None and padded and self._buckets.is_due(padded, key):
            recording = self._record(batch, padded, from_device, on_device)
        if recording is None:
            with self._inference():  # padded even without a graph, to give a graph's bits
                stage = self._stage(padded if padded and self._replays else size, pinned=False)
                outputs = Outputs(self.manifest, stage.size, self._device, on_device, pinned=False)
            stage.load(batch, size)
            self._upload(stage, batch)
            outputs.store(self._call(stage))
            return outputs
        self._recordings.move_to_end(key)
        recording.stage.load(batch, size)
        if from_device:
            self._upload(recording.stage, batch)
        recording.views.clear_findings()
        recording.replay()
        return recording.views

    def _stage(self, size: Size, pinned: bool) -> TensorStage:
        return TensorStage(self.manifest, size, self.slots, partial(staging_buffers, self._device, pinned))

    def _upload(self, stage: TensorStage, batch: Batch) -> None:
        if stage.uploaded_rows is not stage.rows or any(type(x) is not View for x in batch.inputs.values()):
            stage.upload()
            stage.uploaded_rows = stage.rows
        if self.queue and (copies := stage.device_copies(batch, stage.address)):
            self.queue.synchronize()  # the inputs are ready in its order, and torch works on another stream
            stream = raw_stream(self.queue.ordinal)
            for copy in copies:
                driver.call("cuMemcpyAsync", *copy, stream)

    def _record(self, batch: Batch, size: Size, from_device: bool, on_device: bool) -> Recording | None:
        """A graph uploads its own inputs, unless some of them are on the device."""
        with self._inference():
            stage, key = self._stage(size, self._on_gpu), (size, from_device, on_device)
            outputs = Outputs(self.manifest, size, self._device, on_device, self._on_gpu)
            stage.load(batch._replace(lengths=[0] * len(batch.slots)), self.size_of(batch))
            self._upload(stage, batch)
            self._wait()
            with _ReplayCheck(self._device, self._module.parameters()) as check:
                self._call(stage, keep_inputs=from_device)

            def call() -> Tensor:
                if not from_device:
                    stage.upload()
                fuses = size.rows * size.time == 1 and not check.writes_weights
                with FusedProjections(self._live.watch.parts) if fuses else nullcontext():
                    results = self._call(stage, from_device, not check.writes_weights)
                return outputs.store(results)

            if check.found:
                _log.info("Running without CUDA graphs, which can't replay forward's %s", check.found)
            else:
                try:
                    self._recordings.record(key, stage, call, outputs)
                    self._recordings[key] = self._recordings[key]._replace(held=self._live.watch.values)
                except RuntimeError as error:
                    _log.warning("Running without CUDA graphs, since capture failed: %s", error)
        self._replays = key in self._recordings
        return self._recordings.get(key)

    def _call(
        self, stage: TensorStage, keep_inputs: bool = False, gather_early: bool = False
    ) -> dict[str, Tensor]:
        """The module's outputs. Unless `keep_inputs`, its `forward` may write to the stage's device copy."""
        given = stage.tensors
        with self._inference(), self._evaluating(), self._naming_dtypes():
            flat = self._scan_parameters() if gather_early else {}
            advance = partial(advance_in_pool, self.pool, given["slots"], flattened=flat)
            with carrying_state(self._module, self._uses, given["lengths"], stage.size.time, advance):
                if self._program:
                    return self._replay(given)
                dtypes = self._signature.dtypes.items()
                inputs = {name: given[name].to(dtype, copy=keep_inputs) for name, dtype in dtypes}
                return self._signature.call(self._module, inputs)

    def _replay(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rows of length 0 share a spare slot, and write back what they read."""
        pool, slots = self.pool.layers[-1] if self._carried else None, given["slots"].long()
        state = dict(zip(self._carried, pool.gather(slots), strict=True)) if pool else {}
        outputs, after = self._program(self._module, given, state, self._constants)
        if pool:
            pool.scatter(slots, [after[name] for name in self._carried])
        return outputs

    def _scan_parameters(self) -> dict[nn.Module, Tensor]:
        """Each plain layer's flattened small parameters. In a graph, one launch for all saves one a layer."""
        pieces, sizes = [], {}
        for layer in self._live.watch.parts:
            if isinstance(layer, Mamba3) and all(
                type(x) is nn.Parameter and x.shape == layer.shape.parameters[name]
                for name, x in layer.scan_parameters().items()
            ):
                own = list(layer.scan_parameters().values())
                if spare := -(size := sum(x.numel() for x in own)) % 4:  # kernels need 16-byte alignment
                    own += [layer.D[:1]] * spare
                pieces += own
                sizes[layer] = size + spare
        if narrow := [
            x for x in pieces if x.dtype != torch.float32
        ]:  # mixed types would be copied one by one
            widened = iter(gpu.concatenate(narrow).split([x.numel() for x in narrow]))
            pieces = [x if x.dtype == torch.float32 else next(widened) for x in pieces]
        flat = gpu.concatenate(pieces).split(list(sizes.values())) if pieces else ()
        return dict(zip(sizes, flat, strict=True))

    @contextmanager
    def _naming_dtypes(self) -> Iterator[None]:
        """The checks ran on a float32 copy, so they passed an input whose dtype does not suit the weights."""
        try:
            yield
        except RuntimeError as error:
            layers = (part for part in self._module.modules() if isinstance(part, Mamba3))
            small = {x for layer in layers for x in layer.scan_parameters().values()}  # often float32
            own = {x.dtype for x in self._module.parameters() if x not in small}
            for name, dtype in self._signature.dtypes.items():
                if dtype.is_floating_point and dtype not in own and "type" in str(error):
                    raise RuntimeError(
                        f"{error}. example_inputs has {name!r} as {dtype}, and the module's weights "
                        f"are {' and '.join(sorted(map(str, own)))}: unless forward converts it, "
                        "give the example their dtype"
                    ) from error
            raise

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Eval mode for this call alone, and cuDNN without the TF32 that it defaults to."""
        training = [part for part in self._live.watch.parts if part.training]
        cudnn: Any = torch.backends.cudnn
        tf32 = [x for x in (cudnn.conv, cudnn.rnn) if x.fp32_precision == "tf32"] if self._on_gpu else []
        try:
            for part in training:
                part.training = False
            for kind in tf32:
                kind.fp32_precision = "ieee"
            yield
        finally:
            self._live.watch.accept_attributes()
            for part in training:
                part.training = True
            for kind in tf32:
                kind.fp32_precision = "tf32"

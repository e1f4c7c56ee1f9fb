"""A language model on torch: our kernels under CUDA graphs on a GPU, and the reference on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mamba3_files.adapters import Base, Factors
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_model.checkpoint.adapters import describe, weights_of
from mamba3_model.inference.adapters import AdapterBank
from mamba3_model.inference.fused import FusedLM
from mamba3_model.inference.pooled import PooledLM
from mamba3_model.ops import gpu
from mamba3_plugins.cuda.queues import Queue
from mamba3_plugins.sampling import pick as pick_plan
from mamba3_runtime.backends.adjuster import Adjuster
from mamba3_runtime.backends.base import Adjustments, Batch, DeviceOutputs, OnLaunch
from mamba3_runtime.backends.buckets import MAX_TOKENS
from mamba3_runtime.backends.pytorch.backend import TorchBackend, placed
from mamba3_runtime.backends.pytorch.graphs import TensorStage, staging_buffers
from mamba3_runtime.backends.pytorch.stored import stored_weights
from mamba3_runtime.backends.staging import Stage
from mamba3_runtime.bundle.engines import Size
from mamba3_runtime.text.sampling import Draw


class LanguageBackend(TorchBackend):
    _captures_at_load = True
    _module: Mamba3LM
    _bank: AdapterBank | None = None

    def _load(self, bundle: Any) -> None:
        self._model = self._load_model(bundle)
        rows = max(self.block_tokens, MAX_TOKENS)
        largest = Stage(self.manifest, Size(rows, 1, 1), self.slots).data.nbytes
        buffers = staging_buffers(self._device, self._on_gpu, largest)
        self._stage = partial(TensorStage, self.manifest, idle_slot=self.slots, buffers=lambda size: buffers)
        # The sampling kernel writes its tokens straight into host memory, which saves a copy.
        self._tokens = torch.zeros(rows, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
        self._picked = self._tokens.numpy()
        self._adjuster = Adjuster(self.manifest.outputs[0].shape[0], self.manifest.vocab_size or 0)
        if self._on_gpu and self._captures_at_load:  # so that no lone prompt waits for a capture
            for size in self._buckets.prompts():
                self._record(size, samples=True)

    def close(self) -> None:
        super().close()
        self._adjuster.close()
        self._bank = None
        del self._module, self._model, self._stage, self._tokens, self._picked

    def _load_model(self, bundle: Any) -> Callable[..., Tensor]:
        weights = {name: x.to(self._device) for name, x in stored_weights(bundle).items()}
        config, dtype = Mamba3Config.from_dict(self.manifest.config), None if self._on_gpu else torch.float32
        self._module = model = Mamba3LM.from_weights(config, weights, dtype, self.manifest.packings)
        self.pool = self._make_pool(self.state_dtype if self._on_gpu else None)
        return (FusedLM if self._on_gpu else PooledLM)(model, self.pool)

    @placed
    def adapter_base(self) -> Base:
        base = describe(self._module)  # read now, in this context: the caller holds no lock later
        samples = {name: base.sample(name) for name in weights_of(self._module)}
        return base._replace(sample=lambda name: samples.get(name, []))

    @placed
    def load_adapter(self, index: int, layers: Mapping[str, Factors]) -> None:
        with self._inference():
            self._bank = self._bank or AdapterBank(self._module, self.slots + 1)
            self._bank.add(index, layers)
            self._wait()

    @placed
    def unload_adapter(self, index: int) -> None:
        assert self._bank is not None
        with self._inference():
            self._bank.remove(index)
            self._wait()

    @placed
    def assign_adapter(self, slot: int, index: int) -> None:
        if self._bank and index != self.slot_adapters.get(slot, 0):
            self._bank.of_slot[slot].fill_(index)
            self._wait()
        super().assign_adapter(slot, index)

    @placed
    def run(self, batch: Batch) -> dict[str, np.ndarray]:
        rows, count = batch.positions.shape
        logits = self._launch(batch)[1][:rows, :count].cpu()
        self._unfinished = False
        return {"logits": logits.numpy()}

    @placed
    def run_on_device(self, batch: Batch) -> DeviceOutputs:
        rows, count = batch.positions.shape
        logits = self._launch(batch)[1].contiguous()
        finite = logits[:rows, :count].isfinite().all(2).cpu().numpy()
        self._unfinished = False
        return DeviceOutputs({"logits": (logits.data_ptr(), logits[0].nbytes)}, finite, logits)

    @placed
    def pick(
        self, batch: Batch, draws: Sequence[Draw], on_launch: OnLaunch, adjustments: Adjustments
    ) -> list[int]:
        if not self._on_gpu:
            return super().pick(batch, draws, on_launch, adjustments)
        stage, output = self._launch(batch, draws, not adjustments)
        if adjustments:  # after the graph for logits, so that the host prepares this while the model runs
            with self._inference():
                queue = Queue(self._device.index, torch.cuda.current_stream(self._device).cuda_stream)
                self._adjuster.run(queue, output.data_ptr(), batch.slots, adjustments)
                self._choose(output[: len(draws)], stage)
        if on_launch:
            on_launch()
        self._wait()
        self._unfinished = False
        return self._picked[: len(draws)].tolist()

    def _launch(
        self, batch: Batch, draws: Sequence[Draw] = (), samples: bool = False
    ) -> tuple[TensorStage, Tensor]:
        """The batch's arguments on the device, and its logits or, if it `samples`, its tokens."""
        self._begin()
        size = self.size_of(batch)
        bank = self._bank if self.is_adapted(batch) else None
        key = _key(padded := self._buckets.padded(size), samples, bank)
        if key not in self._recordings:
            if padded is None or not self._buckets.is_due(padded, key):
                stage = self._stage(padded or size)  # padded even without a graph, to give a graph's bits
                stage.load(batch, size, draws)
                return stage, self._forward(stage, samples, bank)
            self._record(padded, samples, bank)
        self._recordings.move_to_end(key)
        stage, replay, output, *_ = self._recordings[key]
        stage.load(batch, size, draws)
        replay()
        return stage, output

    def _record(self, size: Size, samples: bool, bank: AdapterBank | None = None) -> None:
        with self._inference():
            stage = self._stage(size)
            self._recordings.record(
                _key(size, samples, bank), stage, partial(self._forward, stage, samples, bank)
            )

    def _forward(self, stage: TensorStage, samples: bool, bank: AdapterBank | None) -> Tensor:
        with self._inference():
            given = stage.upload()  # as part of the graph, which saves a call at each replay
            logits = self._model(
                given["input_ids"], given["slots"], given["lengths"], given["positions"], bank
            )
            return self._choose(logits, stage) if samples else logits

    def _choose(self, logits: Tensor, stage: TensorStage) -> Tensor:
        (rows, _, width), device = logits.shape, gpu.device_of(logits)
        plan = pick_plan(rows, width, self.manifest.vocab_size or 0)
        assert device is not None
        device.load(*plan.kernels)
        gpu.run(device, plan, logits=logits, draws=stage.tensors["draws"], tokens=self._tokens)
        return self._tokens[:rows]


def _key(size: Size | None, samples: bool, bank: AdapterBank | None) -> tuple[Any, ...]:
    return (size, samples) if bank is None else (size, samples, bank.signature)

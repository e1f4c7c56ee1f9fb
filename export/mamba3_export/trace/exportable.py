"""A language model or any other module, behind the one interface that tracing and checking use."""

from __future__ import annotations

import dataclasses
import warnings
from abc import ABC, abstractmethod

import torch

from mamba3_model import Mamba3LM
from mamba3_model.checkpoint.quantizer import float_weights, least_scale, stored_tensors
from mamba3_model.layers.quantized import quantization_of, quantized_weights
from mamba3_model.streaming.analysis import DTYPES, ModuleAnalysis, own_dtype
from mamba3_model.streaming.carried_state import Use
from mamba3_model.streaming.explicit_state import ExplicitState
from mamba3_model.streaming.signature import Tensors
from mamba3_model.torch_internals import forward_is_altered
from mamba3_runtime.backends.pytorch.live import language_manifest, module_manifest
from mamba3_runtime.bundle.manifest import Manifest, Quantization


class Exportable(ABC):
    """`run` calls a float32 copy of the model on the CPU, which holds exactly the values of `weights`."""

    # Lengths to trace at, to record expected outputs at, and to check the graphs at.
    trace_time, expected_time, trial_time = 7, 75, 37
    brief = False  # whether the checks may skip what does not depend on the weights

    def __init__(self, run: ExplicitState, weights: Tensors, manifest: Manifest) -> None:
        self.run, self.module, self.weights, self.manifest = run, run.module, weights, manifest
        self.weight_names = [*weights]  # as the module has them, which quantising does not change
        self.unrounded: Tensors = {}  # the caller's own weights, where `weights` may be narrower
        self.other_times: list[int] = []  # further lengths to check, at which a user's code may trace wrongly
        self.origins: dict[str, str] = {}  # the line of code behind each traced node, for error messages

    @abstractmethod
    def example(self, lengths: list[int], time: int) -> Tensors:
        """Random inputs other than the state, with garbage past each row's length."""

    def axes(self) -> dict[str, list[str]]:
        """The names of the dynamic axes, which come first, of every input and output."""
        specs = *self.manifest.inputs, *self.manifest.outputs
        axes = {
            spec.name: ["batch", "time"][: 1 + (spec.per == "token" and not spec.frames)] for spec in specs
        }
        for name, (use, _) in self.run.state.items():
            axes[name] = axes[f"next_{name}"] = ["batch" if use.rows == 1 else f"batch_x{use.rows}"]
        return axes | {"lengths": ["batch"]}

    def reuse_graphs(self) -> None:
        """Note that the graphs have passed every check with other weights."""
        return  # a user's code may have changed too, so it is checked in full

    def release(self) -> None:
        """Free the weights now. The tracer's caches would keep the parameters alive."""
        self.weights.clear()
        for tensor in self.module.state_dict(keep_vars=True).values():
            tensor.data = torch.empty(0)


class LanguageModel(Exportable):
    def __init__(self, model: Mamba3LM, dtype: str | None) -> None:
        dtype, config = dtype or own_dtype(model), model.config
        manifest = language_manifest(model, dtype)
        model.check_as_configured()
        if altered := [name or "the model" for name, m in model.named_modules() if forward_is_altered(m)]:
            message = f"{altered[0]} has a hook or a patched forward, which the bundle leaves out"
            warnings.warn(message, stacklevel=2)  # not an error, since most hooks only observe
        tensors = {name: x.cpu() for name, x in model.state_dict().items()}
        packings = {name: x.packing for name, x in quantized_weights(model).items()}
        stored = Mamba3LM.from_weights(config, tensors, DTYPES[dtype], packings)
        for matrix in (packed := quantized_weights(stored)).values():  # f16 may have rounded a scale to 0
            matrix.scales = matrix.scales.clamp(min=least_scale(matrix.dtype))
        weights = float_weights(stored)
        uses = [Use(layer.name, index) for index, layer in enumerate(manifest.layers)]
        copy = Mamba3LM.from_weights(config, weights, torch.float32).eval()
        super().__init__(ExplicitState(copy, uses, "input_ids", self._forward), weights, manifest)
        if packed:  # a quantised bundle's model keeps its codes
            plain = {name: x for name, x in weights.items() if name not in packed}
            self.weights, mode = plain | stored_tensors(packed), quantization_of(model)
            self.manifest = dataclasses.replace(manifest, quantization=Quantization(mode, packings))
        self._generator = torch.Generator().manual_seed(0)

    def reuse_graphs(self) -> None:
        self.brief, self.trial_time = True, 3

    def _forward(self, inputs: Tensors) -> Tensors:
        out = self.module(inputs["input_ids"], lengths=inputs["lengths"], positions=inputs["positions"])
        return {"logits": out.logits}

    def axes(self) -> dict[str, list[str]]:
        return super().axes() | {name: ["batch", "count"] for name in ("positions", "logits")}

    def example(self, lengths: list[int], time: int) -> Tensors:
        real = torch.tensor(lengths, dtype=torch.int32)[:, None]
        ids = torch.randint(self.manifest.vocab_size or 0, (len(lengths), time), generator=self._generator)
        # Few positions, since each is a whole vocabulary wide: the first, the last and some between.
        positions = (torch.linspace(0, 1, min(time, 4)) * (real - 1).clamp(min=0)).long()
        ids = ids.where(torch.arange(time) < real, 1 << 30)
        return {"input_ids": ids, "lengths": real[:, 0], "positions": positions}


class AnalyzedModule(Exportable):
    def __init__(self, analysis: ModuleAnalysis, unrounded: Tensors | None = None) -> None:
        super().__init__(analysis.run, analysis.weights, module_manifest(analysis))
        self.unrounded = unrounded or {}
        if clash := analysis.weights.keys() & self.axes().keys():
            raise ValueError(f"{min(clash)!r} names both a weight and an input or output: rename one")
        self._draw, shortest = analysis.draw, analysis.min_frames
        self.other_times = [*range(shortest, shortest + 8), analysis.signature.time, analysis.long_time]
        if analysis.whole_calls:  # it may not take every length
            self.trace_time = self.expected_time = analysis.time
            self.trial_time = analysis.time - 1
        if analysis.program:  # whose lengths are in hops, and must outlast its delay
            self.other_times, self.expected_time = [1, 2, 3, analysis.long_time], analysis.time
        if analysis.fixed_shapes:
            self.other_times, self.trial_time = [analysis.time], analysis.time

    def example(self, lengths: list[int], time: int) -> Tensors:
        return self._draw(len(lengths), time) | {"lengths": torch.tensor(lengths, dtype=torch.int32)}

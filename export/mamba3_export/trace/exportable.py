"""What is being exported, in the one form that tracing and checking understand."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from mamba3_export import ExportError
from mamba3_model import LayerState, Mamba3, Mamba3LM
from mamba3_model.layers.checks import forward_is_altered
from mamba3_model.streaming.analysis import NotStreamable, Scan, own_dtype, reference
from mamba3_model.streaming.carried_state import Use, intercepted
from mamba3_model.streaming.equivalence import analyze
from mamba3_plugins.scan.shape import STATE_PARTS
from mamba3_runtime.backends.pytorch.live import language_manifest, module_manifest
from mamba3_runtime.bundle.manifest import Manifest

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
Tensors = dict[str, Tensor]


class Subject(nn.Module, ABC):
    """A private float32 copy of a model on the CPU, called as its graphs are: named tensors in and out.

    `weights` are the tensors to store, by parameter name, and `module` holds exactly their values.
    """

    # Lengths to trace at, to record expected outputs at, and to check the graphs at.
    trace_time, expected_time, trial_time = 7, 75, 37

    def __init__(self, module: nn.Module, weights: Tensors, manifest: Manifest) -> None:
        super().__init__()
        self.module, self.weights, self.manifest = module, weights, manifest
        self.scan: Scan = reference  # what every layer runs; the tracer puts its own here
        self.eval()

    @abstractmethod
    def forward(self, inputs: Tensors) -> Tensors:
        """The manifest's outputs, then "next_" + each of its state names."""

    @abstractmethod
    def example(self, lengths: list[int], time: int, generator: torch.Generator) -> Tensors:
        """Random inputs other than the state, with garbage past each row's length."""

    def axes(self) -> dict[str, list[str]]:
        """The names of the free axes, which come first, of every input and output."""
        specs = *self.manifest.inputs, *self.manifest.outputs
        axes = {spec.name: ["batch", "time"][: 1 + (spec.per == "token")] for spec in specs}
        for name, (rows, *_) in self.manifest.state.items():
            axes[name] = axes[f"next_{name}"] = ["batch" if rows == 1 else f"batch_x{rows}"]
        return axes | {"lengths": ["batch"]}

    def zero_state(self, batch: int) -> Tensors:
        return {name: torch.zeros(batch * rows, *size) for name, (rows, *size) in self.manifest.state.items()}

    def release(self) -> None:
        """Free the weights now. The tracer's caches would keep the parameters alive."""
        self.weights.clear()
        for tensor in self.state_dict(keep_vars=True).values():
            tensor.data = torch.empty(0)


class LanguageModel(Subject):
    def __init__(self, model: Mamba3LM, dtype: str | None) -> None:
        dtype, config = dtype or own_dtype(model), model.config
        manifest = language_manifest(model, dtype)
        model.check_as_configured()
        for name, part in model.named_modules():
            if forward_is_altered(part):
                warnings.warn(  # not an error, since most only watch
                    f"{name or 'the model'} has a hook or a patched forward, which the bundle leaves out",
                    stacklevel=2,
                )
                break
        stored = Mamba3LM.from_weights(
            config, {k: v.cpu() for k, v in model.state_dict().items()}, DTYPES[dtype]
        )
        weights = {name: parameter.detach() for name, parameter in stored.named_parameters()}
        super().__init__(Mamba3LM.from_weights(config, weights, torch.float32), weights, manifest)

    def axes(self) -> dict[str, list[str]]:
        return super().axes() | {name: ["batch", "count"] for name in ("positions", "logits")}

    def forward(self, inputs: Tensors) -> Tensors:
        layers = range(len(self.manifest.layers))
        state = [LayerState(*(inputs[f"state.{i}.{part}"] for part in STATE_PARTS)) for i in layers]
        uses = (Use(layer.name, index) for index, layer in enumerate(self.manifest.layers))

        def scan(layer: Mamba3, proj: Tensor, before: LayerState, lengths: Tensor, _: None) -> Any:
            return self.scan(next(uses), layer, proj, before, lengths)

        with intercepted(scan):
            out = self.module(
                inputs["input_ids"], state, lengths=inputs["lengths"], positions=inputs["positions"]
            )
        after = (part for layer in out.state for part in layer)
        return {"logits": out.logits} | {
            f"next_{n}": x for n, x in zip(self.manifest.state, after, strict=True)
        }

    def example(self, lengths: list[int], time: int, generator: torch.Generator) -> Tensors:
        real = torch.tensor(lengths, dtype=torch.int32)[:, None]
        ids = torch.randint(self.manifest.vocab_size or 0, (len(lengths), time), generator=generator)
        # Few positions, since each is a whole vocabulary wide: the first, the last and some between.
        positions = (torch.linspace(0, 1, min(time, 4)) * (real - 1).clamp(min=0)).long()
        ids = ids.where(torch.arange(time) < real, 1 << 30)
        return {"input_ids": ids, "lengths": real[:, 0], "positions": positions}


class AnyModule(Subject):
    """A module that knows nothing of state, and has been seen to stream."""

    def __init__(
        self, module: nn.Module, example_inputs: Any, dtype: str | None, whole_sequence: bool
    ) -> None:
        try:
            self._analysis = analysis = analyze(module, example_inputs, dtype, whole_sequence)
        except NotStreamable as error:
            raise ExportError(f"no bundle was written: {error}") from error
        super().__init__(analysis.module, analysis.weights, module_manifest(analysis))
        if clash := analysis.weights.keys() & self.axes().keys():
            raise ValueError(f"{min(clash)!r} names both a weight and an input or output: rename one")
        if analysis.whole_calls:  # it may not take every length
            self.trace_time, self.expected_time, self.trial_time = (
                analysis.time,
                analysis.time,
                analysis.time - 1,
            )
            if analysis.signature.time > analysis.time:  # forward may branch on the length
                self.trial_time = analysis.signature.time

    def forward(self, inputs: Tensors) -> Tensors:
        results = self._analysis.run(inputs, self.scan)
        return results | {x.name: results[x.name].clone() for x in self.manifest.outputs}  # two may be one

    def example(self, lengths: list[int], time: int, generator: torch.Generator) -> Tensors:
        inputs = self._analysis.signature.draw(len(lengths), time, generator)
        return inputs | {"lengths": torch.tensor(lengths, dtype=torch.int32)}

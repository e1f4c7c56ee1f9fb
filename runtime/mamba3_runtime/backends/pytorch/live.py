"""A live torch module in place of a bundle. Its owner may go on training it while it is streamed."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from mamba3_model import Mamba3, Mamba3LM
from mamba3_model.layers.quantized import quantized_tensors
from mamba3_model.streaming.analysis import ModuleAnalysis
from mamba3_runtime.backends.pytorch.watch import Watch
from mamba3_runtime.bundle.folder import Bundle
from mamba3_runtime.bundle.manifest import MODULE, LayerSpec, Manifest, fingerprint, tensor_metadata

_CHECKSUM_WORDS = 1 << 20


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
    layers += (LayerSpec("", None, state=analysis.carried),) if analysis.carried else ()
    manifest = Manifest(
        MODULE, analysis.dtype, analysis.inputs, analysis.outputs, layers, framing=analysis.framing
    )
    return dataclasses.replace(manifest, whole_calls=analysis.whole_calls, min_frames=analysis.min_frames)


class LiveModule(Bundle):
    """`dtypes` are those in which export would store the weights, where they are not the module's own."""

    def __init__(self, module: Any, manifest: Manifest, dtypes: dict[str, torch.dtype]) -> None:
        self.module, self.manifest, self._dtypes = module, manifest, dtypes
        self.path = Path(type(module).__name__)
        self._hashed: tuple[Any, str] = None, ""  # the weights' checksums, and their SHA-256 at that time
        self._device, self.watch = next(module.parameters()).device, Watch(module)

    def current_manifest(self) -> Manifest:
        """Has the fingerprint that an export would have now, so the two share snapshots.

        Writes through `.data` or by an optimizer's own kernels leave no trace, so every weight is read.
        """
        weights: dict[int, tuple[str, Tensor]] = {}  # a tied weight is stored under its first name
        packed = set(map(id, quantized_tensors(self.module)))
        for name, x in self.module.state_dict(keep_vars=True).items():
            if isinstance(x, Tensor) and (x.is_floating_point() or id(x) in packed) and x.numel():
                weights.setdefault(id(x), (name, x.detach()))
        sums = [(name, x.dtype, x.shape, _checksums(x)) for name, x in weights.values()]
        if sums != self._hashed[0]:
            stored = {n: x.to("cpu", self._dtypes.get(n, x.dtype), copy=True) for n, x in weights.values()}
            data = save({name: x.contiguous() for name, x in stored.items()}, tensor_metadata())
            self._hashed = sums, hashlib.sha256(data).hexdigest()
        layers = self._current_layers()
        return dataclasses.replace(
            self.manifest, layers=layers, fingerprint=fingerprint(self._hashed[1], layers)
        )

    def _current_layers(self) -> tuple[LayerSpec, ...]:
        layers = []
        for layer in self.manifest.layers:
            if layer.shape is None:
                layers.append(layer)
                continue
            mixer: Any = self.module.get_submodule(re.sub(r"#\d+$", "", layer.name))
            if getattr(mixer, "state_spec", None) != layer.state_spec:
                raise ValueError(f"layer {layer.name!r} now has a state of another size: make a new runtime")
            layers.append(dataclasses.replace(layer, shape=mixer.shape))
        return tuple(layers)

    def was_rebuilt(self) -> bool:
        """Whether anything that a CUDA graph would not notice has changed since the last call.

        Raises ValueError if the module no longer fits its streams.
        """
        if not self.watch.has_changed():
            return False
        self._current_layers()
        for name, x in self.module.named_parameters():
            if x.device != self._device:
                raise ValueError(
                    f"{name} is now on {x.device}, and the streams are on {self._device}: "
                    "move it back, or make a new runtime"
                )
        self.watch = Watch(self.module)
        return True


def _checksums(weight: Tensor) -> list[int]:
    """Random linear hashes of a tensor's bits, which its own device computes far faster than SHA-256."""
    word = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
    pieces, keys = weight.contiguous().view(-1).view(word).split(_CHECKSUM_WORDS), _keys(weight.device)
    return torch.stack([(piece * keys[: len(piece)]).sum() for piece in pieces]).tolist()


@functools.cache
def _keys(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_CHECKSUM_WORDS,), generator=generator, device="cpu").to(
        device
    )

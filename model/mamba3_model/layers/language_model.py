"""The Mamba-3 language model, under upstream's parameter names."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mamba3_model.checkpoint.config import Mamba3Config
from mamba3_model.checkpoint.files import read_checkpoint, write_checkpoint
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles
from mamba3_model.checkpoint.weights import HEAD, check_dtype, fill, fit_weights
from mamba3_model.layers.blocks import Block, GatedMLP, Steps, make_norm  # noqa: F401 (old pickles)
from mamba3_model.layers.mixer import zero_padding
from mamba3_model.layers.quantized import (
    QUANTIZED_LAYERS,
    QuantizedLinear,
    QuantizedWeight,
    put_weight,
    quantized_weights,
)
from mamba3_model.ops.checks import check_integers
from mamba3_model.ops.reference import LayerState
from mamba3_plugins.quantized import Packing


class LMOutput(NamedTuple):
    logits: Tensor  # (batch, time or count, padded vocabulary)
    state: list[LayerState]


class Backbone(nn.Module):
    """Token ids to normalised hidden vectors and the next state."""

    checkpointing = False  # set it to run each block again in the backward pass, and keep no activations

    def __init__(self, config: Mamba3Config, **factory: Any) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        table = torch.empty(config.padded_vocab_size, config.d_model, **factory)
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(Block(config, index, **factory) for index in range(config.n_layer))
        self.norm_f = make_norm(config, **factory)
        if not table.is_meta:
            self._finish_initialising()

    def reset_parameters(self) -> None:
        """Give every parameter the initial value that the constructor would."""
        _reset(self.layers)
        _reset(self.norm_f)
        self._finish_initialising()

    @torch.no_grad()
    def _finish_initialising(self) -> None:
        nn.init.normal_(self.embedding.weight, std=0.02)
        for name, parameter in self.layers.named_parameters():
            # Upstream initialises twice, and the pass that stands counts one residual branch a block.
            if name.endswith(("out_proj.weight", "fc2.weight")):
                parameter.div_(math.sqrt(len(self.layers)))

    def forward(
        self,
        input_ids: Tensor,
        state: Sequence[LayerState] | None = None,
        *,
        lengths: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, list[LayerState]]:
        axes = ("batch", "time")
        if lengths is not None:
            check_integers("input_ids", input_ids, axes)
            input_ids = zero_padding(input_ids, lengths)
        check_integers("input_ids", input_ids, axes, self.vocab_size - 1)
        if positions is not None:
            check_integers("positions", positions, (input_ids.shape[0], "count"), input_ids.shape[1] - 1)
        if state is not None and len(state) != len(self.layers):
            raise ValueError(f"the state has {len(state)} layers and the model {len(self.layers)}")
        embedded = self.embedding(input_ids)
        residual, states = Steps(lengths, cu_seqlens, self.checkpointing).run(self.layers, embedded, state)
        hidden = residual.total()
        if positions is not None:
            hidden = hidden.gather(1, positions.long()[..., None].expand(-1, -1, hidden.shape[-1]))
        return self.norm_f(hidden).to(embedded.dtype), states


def _reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    else:
        for child in module.children():
            _reset(child)


class Mamba3LM(nn.Module):
    """A stack of Mamba-3 blocks between an embedding and a linear head, with random initial weights.

    `dtype` is that of the matrices and norms; the scan's small parameters start as float32.
    """

    tokenizer_files = TokenizerFiles({}, None)

    def __init__(
        self, config: Mamba3Config, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.backbone = Backbone(config, device=device, dtype=dtype)
        device = "meta" if config.tie_embeddings else device
        self.lm_head = nn.Linear(config.d_model, config.padded_vocab_size, False, device, dtype)
        self._tie()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tokenizer_files" in state:  # its name in modules that release 0.1.0 pickled
            state["tokenizer_files"] = state.pop("_tokenizer_files")
        super().__setstate__(state)

    def reset_parameters(self) -> None:
        """Give every parameter the initial value that the constructor would, as after `to_empty`."""
        self.backbone.reset_parameters()
        if not self.config.tie_embeddings:
            self.lm_head.reset_parameters()

    def to_empty(self, *, device: Any, recurse: bool = True) -> Mamba3LM:
        """As `nn.Module.to_empty`, which alone would untie the head from the embedding."""
        super().to_empty(device=device, recurse=recurse)._tie()
        return self

    def _tie(self) -> None:
        table: Any = self.backbone.embedding.weight
        if self.config.tie_embeddings and isinstance(table, QuantizedWeight):
            self.set_submodule("lm_head", QuantizedLinear(table))
        elif self.config.tie_embeddings:
            self.lm_head.weight = table

    def forward(
        self,
        input_ids: Tensor,
        state: Sequence[LayerState] | None = None,
        *,
        lengths: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> LMOutput:
        """Logits for (batch, time) ids, continuing from `state`, which is left as it was.

        Rows may be padded (`lengths`), or packed into a batch of 1 (`cu_seqlens`). `positions`,
        (batch, count), picks the tokens whose logits are computed. Logits of padding mean nothing.
        Returns the logits and each layer's next state. Raises ValueError for a wrong shape or value.
        """
        hidden, state = self.backbone(
            input_ids, state, lengths=lengths, cu_seqlens=cu_seqlens, positions=positions
        )
        return LMOutput(self.lm_head(hidden), state)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        dtype: torch.dtype | None = torch.float32,
        a_activation: str | None = None,
        *,
        revision: str | None = None,
    ) -> Mamba3LM:
        """Load a folder or a Hugging Face id onto the CPU. `dtype=None` keeps the checkpoint's."""
        check_dtype(dtype)
        config, tensors, origin, tokenizer_files = read_checkpoint(source, a_activation, revision)
        try:
            # The tensors map the files. Copying them keeps the model safe from later writes to those.
            model = cls._assemble(config, tensors, dtype, copy=True)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
        model.tokenizer_files = tokenizer_files
        return model

    @classmethod
    def from_weights(
        cls,
        config: Mamba3Config,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype | None = None,
        packings: Mapping[str, Packing] | None = None,
    ) -> Mamba3LM:
        """Build a model on these very tensors, where they are. Only a change of dtype copies one.

        `packings` describes the quantised matrices, as a bundle's manifest does. They stay quantised.
        """
        check_dtype(dtype)
        return cls._assemble(config, tensors, dtype, copy=False, packings=packings)

    @classmethod
    def _assemble(
        cls,
        config: Mamba3Config,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype | None,
        copy: bool,
        packings: Mapping[str, Packing] | None = None,
    ) -> Mamba3LM:
        model = cls(config, device="meta")
        for name, packing in (packings or {}).items():
            weight = QuantizedWeight.from_stored(name, packing, tensors)
            dtype = dtype or weight.dtype
            put_weight(model, name, weight.to(dtype))
        model._tie()
        packed = dict(model.named_buffers(remove_duplicate=False))
        fill(model, {name: x for name, x in tensors.items() if name not in packed}, dtype, copy)
        model._tie()
        return model.eval()

    def check_as_configured(self) -> None:
        """Refuse an edit that a model built from the config and the weights would lack."""
        parts = dict(self.named_modules(remove_duplicate=False))
        for name, blank in Mamba3LM(self.config, device="meta").named_modules():
            if not name or (part := parts.get(name)) is None:  # its weights will be missed
                continue
            if type(part).forward is not type(blank).forward and type(part) not in QUANTIZED_LAYERS:
                raise ValueError(
                    f"{name} is a {type(part).__name__}, and the config describes a {type(blank).__name__}: "
                    "undo that or, for an adapter, call merge_lora first"
                )
            if any(getattr(part, key, None) != getattr(blank, key, None) for key in ("shape", "eps")):
                raise ValueError(f"{name} has other settings than the config gives: change the config too")

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors` in place of any earlier checkpoint in `folder`.

        The tokenizer files that the model was loaded with go there too, unless it has a tokenizer already.
        """
        if quantized_weights(self):
            raise ValueError(
                f"nothing was saved to {folder}: a checkpoint can't hold quantised weights, so start from "
                "the checkpoint that the bundle was exported from"
            )
        blanks = dict(Mamba3LM(self.config, device="meta").named_parameters())
        tensors = self.state_dict()
        try:  # what could not be loaded again must not replace what can
            self.check_as_configured()
            fit_weights(blanks, tensors, tensors[HEAD].dtype, copy=False)
        except ValueError as error:
            raise ValueError(f"nothing was saved to {folder}: {error}") from None
        tokenizer = self.tokenizer_files.under(self.config)
        write_checkpoint(folder, self.config, {name: tensors[name] for name in blanks}, tokenizer)

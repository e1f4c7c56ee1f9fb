"""`Mamba3LM` as a transformers model, for Trainer, TRL, PEFT and `generate`."""

from __future__ import annotations

import copy
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}: pip install 'mamba3-runtime[transformers]'", name=error.name
    ) from None
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from mamba3_files import atomic_folder
from mamba3_files import tokenizer_files as layout
from mamba3_model.checkpoint.config import Mamba3Config
from mamba3_model.checkpoint.tokenizer_files import TokenizerFiles
from mamba3_model.checkpoint.weights import EMBEDDING, HEAD
from mamba3_model.layers.language_model import Backbone, Mamba3LM

__all__ = ["Mamba3Cache", "Mamba3ForCausalLM", "Mamba3HFConfig"]

# transformers 5.24 renamed this field of its outputs.
_CACHE = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"
_IGNORED_LABEL = -100
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
# Arguments of transformers' `from_pretrained` that change nothing here.
_HARMLESS = ("attn_implementation", "low_cpu_mem_usage", "trust_remote_code", "use_cache", "name_or_path")


class Mamba3HFConfig(transformers.PreTrainedConfig):
    """The keys of our config.json as attributes, as in `Mamba3HFConfig(**config.to_dict())`."""

    model_type = "mamba3_runtime"  # "mamba3" is taken by two layouts that differ from ours
    attribute_map: ClassVar = {
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layer",
        "tie_word_embeddings": "tie_embeddings",
    }
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def to_native(self) -> Mamba3Config:
        """The same settings as a `Mamba3Config`. Raises ValueError for one that is missing or invalid."""
        names = [field.name for field in fields(Mamba3Config) if hasattr(self, field.name)]
        if missing := {"d_model", "n_layer", "vocab_size"}.difference(names):
            raise ValueError(f"the config lacks {min(missing)}")
        return Mamba3Config(**{name: getattr(self, name) for name in names})


class Mamba3Cache(transformers.Cache):
    """The recurrent state of a batch, which each call that is given it advances. It can't be rewound."""

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def reset(self) -> None:
        self.state: list[Any] | None = None  # as `Mamba3LM` takes it
        self.length = 0  # padding included, as in an attention mask

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.state is not None:
            self.state = [[part[beam_idx.to(part.device)] for part in layer] for layer in self.state]

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state is not None:
            self.reorder_cache(torch.arange(len(self.state[0][0])).repeat_interleave(repeats))

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("Mamba-3's state can't be rewound, so assisted decoding is not supported")


class Mamba3Model(Backbone):
    """The backbone under transformers' calling convention. TRL calls it directly, to fuse the head."""

    @property
    def gradient_checkpointing(self) -> bool:
        return self.checkpointing

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, enabled: bool) -> None:
        self.checkpointing = enabled

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        use_cache: bool | None = None,
        past_key_values: Mamba3Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        for name in ("inputs_embeds", "output_hidden_states", "output_attentions"):
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"Mamba3ForCausalLM does not support {name}")
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, Mamba3Cache):
            raise ValueError(f"the cache must be a Mamba3Cache, not a {type(cache).__name__}")
        real, starts = _sequences(input_ids, attention_mask, cache is not None, kwargs)
        packed = bool((starts.sum(1) > 1).any())
        if packed and (use_cache or cache is not None):
            raise ValueError("rows that hold several sequences can't use a cache; pass use_cache=False")
        if cache is None and (use_cache or (use_cache is None and not self.training and not packed)):
            cache = Mamba3Cache()

        state = None if cache is None else cache.state
        if not packed and real.all():
            hidden, state = super().forward(input_ids, state)
        else:  # Even a zero input would change the state, so padding is taken out and the rest is packed.
            ends = F.pad(starts[real].nonzero()[1:, 0], (0, 1), value=int(real.sum()))
            edges = F.pad(ends if packed else real.sum(1).cumsum(0), (1, 0))
            tokens, state = super().forward(input_ids[real][None], state, cu_seqlens=edges)
            hidden = tokens.new_zeros(*real.shape, tokens.shape[-1]).index_put((real,), tokens[0])
        if cache is not None:
            cache.state, cache.length = state, cache.length + input_ids.shape[1]
        output: dict[str, Any] = {"last_hidden_state": hidden, _CACHE: cache}
        return BaseModelOutputWithPast(**output)


def _sequences(
    input_ids: Tensor, mask: Tensor | None, continued: bool, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Which tokens are not padding, and which of those start a sequence: two (batch, time) masks.

    Collators mark packed sequences by `position_ids` that restart, by `seq_idx` or by `cu_seq_lens_q`.
    """
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        raise ValueError("input_ids must be a tensor of shape (batch, time)")
    batch, time = input_ids.shape
    real = torch.ones_like(input_ids, dtype=torch.bool)
    if mask is not None:
        past = mask.shape[-1] - time  # after a cache, the mask may also cover the earlier tokens
        fits = mask.ndim == 2 and len(mask) == batch and (past == 0 or (continued and past > 0))
        if not fits or ((mask != 0) & (mask != 1)).any():
            raise ValueError(
                f"attention_mask must hold only 0 and 1, in shape {(batch, time)}; it has shape "
                f"{tuple(mask.shape)}. Mark packed sequences with position_ids"
            )
        real = mask[:, past:].bool()
    starts = real & (real.cumsum(1) == 1)
    for name, restarts in (("position_ids", torch.le), ("seq_idx", torch.ne)):
        if kwargs.get(name) is not None:
            values = kwargs[name].expand(batch, time)[real]
            starts[real] |= restarts(values, values.roll(1))
    for name in ("cu_seq_lens_q", "cu_seqlens"):
        if (edges := kwargs.get(name)) is not None:
            starts.view(-1)[edges[edges < starts.numel()].long()] = True
    return real, starts & real


class Mamba3ForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A `Mamba3LM` with transformers' interface, under the same parameter names.

    Args:
        config: A `Mamba3HFConfig`, or a `Mamba3Config`.
        model: A `Mamba3LM` of that config whose modules this one takes over. By default, a new random one.
    """

    config_class = Mamba3HFConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _tied_weights_keys = {HEAD: EMBEDDING}  # noqa: RUF012
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True

    def __init__(self, config: Mamba3HFConfig | Mamba3Config, model: Mamba3LM | None = None) -> None:
        settings = config if isinstance(config, Mamba3Config) else config.to_native()
        config = Mamba3HFConfig() if isinstance(config, Mamba3Config) else config
        config.update(settings.to_dict())
        super().__init__(config)
        model = Mamba3LM(settings) if model is None else model
        self.backbone, self.lm_head = model.backbone, model.lm_head
        self.tokenizer_files = model.tokenizer_files
        self.backbone.__class__ = Mamba3Model  # it adds no state; torch's parametrize does the same
        self.post_init()

    def initialize_weights(self) -> None:
        """`Mamba3LM` has done this, with upstream's initial values."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.embedding

    def set_input_embeddings(self, value: Any) -> None:
        self.backbone.embedding = value

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        past_key_values: Mamba3Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple:
        """Compute logits, and the next-token loss if there are labels.

        Args:
            input_ids: (batch, time) token ids.
            attention_mask: 0 for padding, which may be anywhere and leaves the state alone.
            position_ids: A new sequence starts wherever they do not rise. They have no other effect.
            labels: Unshifted targets, with -100 for those to ignore. Padding and the first token of each
                sequence are never predicted.
            cache: State to continue from, which is advanced. `past_key_values` is another name for it.
            use_cache: Whether to return a new cache. By default, in evaluation mode.
            logits_to_keep: How many of the last positions get logits (0 for all), or their indices.
            return_dict: False gives a tuple.
            **kwargs: `num_items_in_batch` divides the summed loss. `seq_idx` or `cu_seq_lens_q` mark
                packed sequences.

        Returns:
            The loss, logits of shape (batch, time, vocab_size), and the cache.

        Raises:
            ValueError: For an invalid id or mask, packed rows with a cache, or an unsupported argument.
        """
        kwargs["position_ids"] = position_ids
        cache = past_key_values if cache is None else cache
        body = self.backbone(input_ids, attention_mask, cache, use_cache, **kwargs)
        keep = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(body.last_hidden_state[:, keep])[..., : self.config.vocab_size].contiguous()
        loss = None
        if labels is not None:
            real, starts = _sequences(input_ids, attention_mask, cache is not None, kwargs)
            labels = labels.where(real & real.roll(1, 1) & ~starts, _IGNORED_LABEL)
            options = {key: kwargs.get(key) for key in ("num_items_in_batch", "shift_labels")}
            loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        output = CausalLMOutputWithPast(**{"loss": loss, "logits": logits, _CACHE: body.get(_CACHE)})
        return output.to_tuple() if return_dict is False else output

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """As in transformers. A change of size drops the tokenizer that the model was loaded with."""
        before, embedding = self.backbone.vocab_size, super().resize_token_embeddings(*args, **kwargs)
        if len(embedding.weight) == self.config.vocab_size:
            self.config.pad_vocab_size_multiple = 1
        if self.config.vocab_size != before:
            self.backbone.vocab_size, self.config.tokenizer = self.config.vocab_size, None
            self.tokenizer_files = TokenizerFiles({}, None)
        return embedding

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        source: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        a_activation: str | None = None,
        revision: str | None = None,
        config: Mamba3HFConfig | None = None,
        **kwargs: Any,
    ) -> Mamba3ForCausalLM:
        """Load any checkpoint that `Mamba3LM.from_pretrained` does, with the same checks.

        Args:
            source: A folder or a Hugging Face id.
            dtype: A dtype or its name. None and "auto" keep the checkpoint's.
            device_map: One device, or "auto" for the GPU if there is one.
            a_activation: The form of A, if the checkpoint does not record it.
            revision: A branch or commit on the Hub.
            config: Replaces the checkpoint's.

        Raises:
            OSError: If the checkpoint can't be found or downloaded.
            ValueError: If it is invalid, or for another of transformers' options, such as quantisation.
        """
        dtype = kwargs.pop("torch_dtype", None) or dtype
        for name, value in kwargs.items():
            if name == "adapter_kwargs" and any(key.startswith("_adapter") for key in value or ()):
                raise ValueError("load the base model, and then the adapter with PeftModel.from_pretrained")
            if value and name not in (*_HARMLESS, "adapter_kwargs") and not name.startswith("_"):
                raise ValueError(f"Mamba3ForCausalLM.from_pretrained does not support {name}")
        wanted: Any = None if dtype == "auto" else getattr(torch, str(dtype), dtype)
        native = Mamba3LM.from_pretrained(source, wanted, a_activation, revision=revision)
        files = native.tokenizer_files
        if config is not None and a_activation is None and config.to_native() != native.config:
            native = Mamba3LM.from_weights(config.to_native(), native.state_dict())
        model = cls(native.config if config is None or a_activation else config, native)
        model.tokenizer_files = files
        model.name_or_path = model.config.name_or_path = os.fspath(source)
        if layout.GENERATION in files.contents:
            generation = layout.read_object(files.contents, layout.GENERATION)
            model.generation_config = transformers.GenerationConfig.from_dict(generation)
        return model.to(_one_device(device_map)).eval()

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
    ) -> None:
        """As in transformers, but atomic, and with the tokenizer's files if the folder has none.

        The result is a checkpoint for `Mamba3LM.from_pretrained` and for every command.
        """
        follower = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
        if follower or not is_main_process or kwargs.get("distributed_checkpoint"):
            return super().save_pretrained(save_directory, is_main_process, **kwargs)
        folder = Path(save_directory).expanduser()
        files = self._tokenizer_contents() if not (folder / layout.VOCABULARY).exists() else {}
        if layout.SPECIAL_TOKENS in files:  # it would override a tokenizer that is saved here afterwards
            files = layout.with_settings(files, layout.read_settings(files))
            del files[layout.SPECIAL_TOKENS]
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", folder.name)
        beside = self._hf_peft_config_loaded or kwargs.get("variant")  # then the weights have other names
        with atomic_folder(folder, () if beside else _WEIGHT_FILES) as staging:
            for name, data in files.items():
                (staging / name).write_bytes(data)
            super().save_pretrained(staging, **kwargs)

    def to_language_model(self) -> Mamba3LM:
        """A copy as a `Mamba3LM`, with any active PEFT adapter merged in. `export` calls this itself.

        Raises:
            ValueError: If a weight is not finite, or a module is not as the config describes it.
        """
        config = self.config.to_native()
        merged = Mamba3LM(config, device="meta")
        # Copied apart, so that an adapter on one of two tied weights does not reach the other.
        for name in ("backbone", "lm_head"):
            setattr(merged, name, _merged(copy.deepcopy(getattr(self, name))))
        merged.backbone.__class__ = Backbone
        merged.check_as_configured()
        tensors = merged.state_dict()
        tied = config.tie_embeddings and torch.equal(tensors[HEAD], tensors[EMBEDDING])
        model = Mamba3LM.from_weights(replace(config, tie_embeddings=tied), tensors)
        model.tokenizer_files = TokenizerFiles(self._tokenizer_contents(), config.tokenizer)
        return model

    def _tokenizer_contents(self) -> dict[str, bytes]:
        files = dict(self.tokenizer_files.under(self.config.to_native()))
        if self.generation_config.eos_token_id is not None:
            files[layout.GENERATION] = self.generation_config.to_json_string().encode()
        return files


def _merged(module: Any) -> nn.Module:
    """`module` with PEFT's wrappers replaced, in place, by the plain layers that they amount to."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(True, False, None)
    if hasattr(module, "get_base_layer"):
        if not module.disable_adapters:
            module.merge()
        return module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _merged(child))
    return module


def _one_device(device_map: Any) -> torch.device:
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(devices) != 1 or devices & {"balanced", "balanced_low_0", "sequential", "disk"}:
        raise ValueError(f"device_map must name one device, not {device_map!r}")
    if (device := devices.pop()) == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device("cpu" if device is None else device)


transformers.AutoConfig.register(Mamba3HFConfig.model_type, Mamba3HFConfig)
transformers.AutoModelForCausalLM.register(Mamba3HFConfig, Mamba3ForCausalLM)

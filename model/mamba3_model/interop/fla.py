"""flash-linear-attention's checkpoints, put into the official layout's terms."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")

_MODEL_KEYS = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layer",
    "tie_word_embeddings": "tie_embeddings",
    "use_bias": "projection_bias",
}
_LAYER_KEYS = {"state_size": "d_state", "head_dim": "headdim", "n_groups": "ngroups"}
_SAME_IN_LAYER = (
    *("expand", "rope_fraction", "dt_min", "dt_max", "dt_init_floor", "A_floor"),
    *("is_outproj_norm", "is_mimo", "mimo_rank", "chunk_size"),
)
# Its model computes the same logits whatever these say. It never reads hidden_act, and derives num_heads.
_IDLE = (
    *("num_heads", "hidden_act", "initializer_range", "rescale_prenorm_residual", "use_cache", "use_l2warp"),
    *("fuse_norm", "fuse_cross_entropy", "fuse_linear_cross_entropy"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
KEYS = (*_MODEL_KEYS, *_LAYER_KEYS, *_SAME_IN_LAYER, *_IDLE, "vocab_size", "norm_eps", "residual_in_fp32")
_REQUIRED = ("hidden_size", "num_hidden_layers", "vocab_size", "A_floor", "norm_eps")


def describes(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "mamba3" and not {"d_model", "ssm_cfg"} & config.keys()


def official_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that are left out have the same defaults in both layouts, but for those set here."""
    for key in _REQUIRED:
        if key not in config:
            raise ValueError(
                f"the key {key!r} is missing; of configs with model_type mamba3, only those of "
                "flash-linear-attention are supported"
            )
    layer: dict[str, Any] = {"layer": "Mamba3"}
    model: dict[str, Any] = {"tie_embeddings": False, "a_activation": "softplus"}
    for key, value in config.items():
        if key in _LAYER_KEYS or key in _SAME_IN_LAYER:
            layer[_LAYER_KEYS.get(key, key)] = value
        elif key not in _IDLE:
            model[_MODEL_KEYS.get(key, key)] = value
    return model | {"ssm_cfg": layer, "pad_vocab_size_multiple": 1}


def in_own_words(message: str) -> str:
    """An error about the translated config, with the keys named as they are in the file."""
    theirs = {ours: key for key, ours in (_MODEL_KEYS | _LAYER_KEYS).items()}
    return re.sub(r"(?:ssm_cfg\.)?(\w+)", lambda match: theirs.get(match[1], match[1]), message)


def official_names(tensors: dict[str, _T]) -> dict[str, _T]:
    theirs, ours = "backbone.embeddings.weight", "backbone.embedding.weight"
    if ours in tensors:
        return tensors
    return {ours if name == theirs else name: tensor for name, tensor in tensors.items()}

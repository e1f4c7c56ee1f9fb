"""A model's configuration in the official `config.json` layout, checked against stated limits."""

from __future__ import annotations

import difflib
import logging
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from typing import Annotated, Any, get_type_hints

from mamba3_model.interop import fla
from mamba3_model.layers.norms import EPS
from mamba3_plugins.scan.shape import A_ACTIVATIONS, LayerShape

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MLP_MULTIPLE = 128
# Keys that other tools write, and that change no result.
_LABELS = (
    *("_name_or_path", "architectures", "model_type", "dtype", "torch_dtype", "transformers_version"),
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
)


@dataclass(frozen=True)
class _LayerOptions:
    """The keys of `ssm_cfg`, with upstream's defaults. A number is annotated with its inclusive limits."""

    d_state: Annotated[int, 2, 1024] = 128
    expand: Annotated[float, 1 / 64, 64.0] = 2
    headdim: Annotated[int, 1, 1024] = 64
    ngroups: Annotated[int, 1, 65_536] = 1
    rope_fraction: Annotated[float, 0.5, 1.0] = 0.5
    dt_min: Annotated[float, 1e-12, 1e3] = 0.001
    dt_max: Annotated[float, 1e-12, 1e3] = 0.1
    dt_init_floor: Annotated[float, 0.0, 1e3] = 1e-4
    A_floor: Annotated[float, 0.0, 1e3] = 1e-4
    is_outproj_norm: bool = False
    is_mimo: bool = False
    mimo_rank: Annotated[int, 1, 64] = 4
    fuse_pregate_headwise_norm: bool = True
    chunk_size: Annotated[int, 1, 65_536] = 64
    dropout: Annotated[float, 0.0, 1.0] = 0.0


@dataclass(frozen=True)
class Mamba3Config:
    """Upstream's `MambaConfig`, and from `a_activation` on our additions. A bad value raises ValueError."""

    d_model: Annotated[int, 1, 65_536]
    n_layer: Annotated[int, 1, 1024]
    vocab_size: Annotated[int, 1, 4_194_304]
    d_intermediate: Annotated[int, 0, 1_048_576] = 0
    ssm_cfg: dict[str, Any] = field(default_factory=dict)  # arguments of every `Mamba3` layer
    rms_norm: bool = True
    residual_in_fp32: bool = True  # only written back: the residual is always float32
    fused_add_norm: bool = True  # only written back: it changes no result
    pad_vocab_size_multiple: Annotated[int, 1, 65_536] = 8
    tie_embeddings: bool = True
    a_activation: str = "heavy_tail"
    tokenizer: str | None = None
    norm_eps: Annotated[float, 1e-30, 1.0] = EPS  # of every norm, those inside a layer too
    projection_bias: bool = False  # on in_proj and out_proj

    def __post_init__(self) -> None:
        for name in (f.name for f in fields(self) if f.name in LIMITS or _TYPES[f.name] is bool):
            object.__setattr__(self, name, _checked(name, getattr(self, name)))
        if self.tokenizer is not None and not (isinstance(self.tokenizer, str) and self.tokenizer):
            raise ValueError(f"tokenizer must be a name or null, not {reprlib.repr(self.tokenizer)}")
        options = _object("ssm_cfg", self.ssm_cfg)
        if (layer := options.pop("layer", "Mamba3")) != "Mamba3":
            raise ValueError(f"ssm_cfg.layer is {reprlib.repr(layer)}; only 'Mamba3' layers are supported")
        if "a_activation" in options:
            raise ValueError("give a_activation beside ssm_cfg, not inside it")
        options = known_options(options, LAYER_DEFAULTS, "ssm_cfg.")
        options = {key: _checked(key, value, "ssm_cfg.") for key, value in options.items()}
        layer_shape(self.d_model, self.a_activation, **options)
        object.__setattr__(self, "ssm_cfg", options)

    @property
    def layer_shape(self) -> LayerShape:
        return layer_shape(self.d_model, self.a_activation, self.norm_eps, **self.ssm_cfg)

    @property
    def padded_vocab_size(self) -> int:
        """Rows of the embedding, and the width of the logits."""
        return self.vocab_size + -self.vocab_size % self.pad_vocab_size_multiple

    @property
    def mlp_width(self) -> int:
        """Hidden width of the gated MLP; 0 where blocks have none."""
        return self.d_intermediate + -self.d_intermediate % MLP_MULTIPLE

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], a_activation: str | None = None) -> Mamba3Config:
        """Read the official layout or flash-linear-attention's. `a_activation` overrides the form of A.

        Raises ValueError, naming the key, for another layout, a misspelt key or a value outside its limits.
        """
        data = _object("the config", data)
        if fla.describes(data):
            return cls._from_fla(data, a_activation)
        version = data.pop("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"format_version is {reprlib.repr(version)}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade mamba3-runtime"
            )
        if attention := data.pop("attn_layer_idx", None):
            raise ValueError(
                f"attn_layer_idx is {reprlib.repr(attention)}: hybrid models with attention layers "
                "are not supported"
            )
        for key in ("d_model", "n_layer", "vocab_size", "ssm_cfg"):
            if key not in data:
                raise ValueError(f"the key {key!r} is missing; expected the layout of state-spaces/mamba")
        options = data["ssm_cfg"] = _object("ssm_cfg", data["ssm_cfg"])
        if "layer" not in options:
            raise ValueError("ssm_cfg.layer is missing, which means Mamba-1; it must be 'Mamba3'")
        inner, recorded = options.pop("a_activation", None), data.pop("a_activation", None)
        if inner is not None and recorded is not None and inner != recorded:
            raise ValueError("a_activation and ssm_cfg.a_activation disagree; remove one")
        recorded = inner if recorded is None else recorded
        if recorded is not None or a_activation is not None:
            data["a_activation"] = recorded if a_activation is None else a_activation
        data = {key: value for key, value in data.items() if key not in (*_LABELS, "attn_cfg")}
        config = cls(**known_options(data, [f.name for f in fields(cls)]))
        if "a_activation" not in data:
            log.warning(
                "The config does not record a_activation, so heavy_tail is assumed, as in the official "
                "checkpoints. For a model trained with mamba-ssm 2.3.2.post1 or earlier, choose softplus."
            )
        elif recorded not in (None, config.a_activation):
            log.warning("Using a_activation %s, although the config records %s.", a_activation, recorded)
        return config

    @classmethod
    def _from_fla(cls, data: Mapping[str, Any], a_activation: str | None) -> Mamba3Config:
        if "layer_norm_epsilon" in data and "A_floor" not in data:
            raise ValueError(
                "this is the layout of transformers' own Mamba-3 class, which is not supported; load the "
                "state-spaces/ checkpoint that it was converted from, or see docs/checkpoints.md"
            )
        translated = fla.official_config(known_options(data, (*fla.KEYS, *_LABELS, "a_activation")))
        try:
            config = cls.from_dict(translated, a_activation)
        except ValueError as error:
            raise ValueError(fla.in_own_words(str(error))) from None
        if a_activation is None and "a_activation" not in data:
            log.warning(
                "The config is flash-linear-attention's, so a_activation softplus is assumed, as in its "
                "releases from 0.5.2. Weights trained with 0.5.1, whose A was constant, give wrong results."
            )
        return config

    def to_dict(self) -> dict[str, Any]:
        """The contents of config.json."""
        implied = {"norm_eps": EPS, "projection_bias": False}.items()  # upstream has no key for these
        return {
            "format_version": FORMAT_VERSION,
            **dict(item for item in asdict(self).items() if item not in implied),
            "ssm_cfg": {"layer": "Mamba3", **self.ssm_cfg},
            "attn_layer_idx": [],
            "attn_cfg": {},
        }


_TYPES = get_type_hints(Mamba3Config, include_extras=True) | get_type_hints(
    _LayerOptions, include_extras=True
)
LIMITS = {key: kind.__metadata__ for key, kind in _TYPES.items() if hasattr(kind, "__metadata__")}
LAYER_DEFAULTS = asdict(_LayerOptions())


def layer_shape(d_model: int, a_activation: str, norm_eps: float = EPS, **options: Any) -> LayerShape:
    """Check `Mamba3`'s arguments, and work out the sizes that follow from them."""
    o = _LayerOptions(**{key: _checked(key, value) for key, value in options.items()})
    if a_activation not in A_ACTIVATIONS:
        raise ValueError(
            f"a_activation must be {' or '.join(A_ACTIVATIONS)}, not {reprlib.repr(a_activation)}"
        )
    inner = int(o.expand * _checked("d_model", d_model))
    heads, spare = divmod(inner, o.headdim)
    if spare or not heads:
        raise ValueError(f"expand * d_model = {inner} must be a multiple of headdim = {o.headdim}")
    if heads % o.ngroups:
        raise ValueError(f"ngroups = {o.ngroups} must divide the {heads} heads")
    if o.rope_fraction not in (0.5, 1):
        raise ValueError(f"rope_fraction must be 0.5 or 1.0, not {o.rope_fraction}")
    angles = int(o.d_state * o.rope_fraction) // 2
    if not angles or (o.is_mimo and o.d_state % 2):
        raise ValueError(f"d_state = {o.d_state} must hold a pair to rotate, and be even for MIMO")
    if o.dt_min > o.dt_max:
        raise ValueError(f"dt_min = {o.dt_min} must not exceed dt_max = {o.dt_max}")
    return LayerShape(
        heads=heads,
        head_dim=o.headdim,
        state_size=o.d_state,
        angles=angles,
        groups=o.ngroups,
        rank=o.mimo_rank if o.is_mimo else 1,
        is_mimo=o.is_mimo,
        out_norm=o.is_outproj_norm,
        a_activation=a_activation,
        a_floor=float(o.A_floor),
        norm_eps=float(_checked("norm_eps", norm_eps)),
    )


def known_options(options: Mapping[str, Any], known: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Drop unknown keys with a warning. One that looks like a misspelling is an error."""
    by_lower_case = {name.lower(): name for name in known}
    for key in options:
        if key not in known:
            shown = reprlib.repr(f"{prefix}{key}")
            if close := difflib.get_close_matches(str(key).lower(), by_lower_case, n=1, cutoff=0.85):
                raise ValueError(f"unknown key {shown}; did you mean {by_lower_case[close[0]]!r}?")
            log.warning("Ignoring the unknown option %s.", shown)
    return {key: value for key, value in options.items() if key in known}


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a JSON object, not {reprlib.repr(value)}")
    return dict(value)


def _checked(key: str, value: Any, prefix: str = "") -> Any:
    """The value as a plain Python number within its limits or, for a key without limits, as a flag."""
    if key not in LIMITS:
        if isinstance(value, Integral) and value in (0, 1):
            return bool(value)
        raise ValueError(f"{prefix}{key} must be true or false, not {reprlib.repr(value)}")
    low, high = LIMITS[key]
    whole = isinstance(low, int)
    number: Any = value
    if isinstance(value, Real) and not isinstance(value, bool) and low <= number <= high:
        if not whole and not isinstance(value, Integral):
            return float(number)
        if number == int(number):
            return int(number)
    kind = "a whole number" if whole else "a number"
    raise ValueError(f"{prefix}{key} must be {kind} from {low} to {high}, not {reprlib.repr(value)}")

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_model.checkpoint.config import LAYER_DEFAULTS, LIMITS
from mamba3_model.checkpoint.files import read_config
from tests.support import CASES, GOLDEN

BASE = json.loads((GOLDEN / "mimo" / "config.json").read_text())
KEYS = [*Mamba3Config.from_dict(BASE, "softplus").to_dict(), *LAYER_DEFAULTS, "layer"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=3,
)


def changed(key, value):
    if key in LAYER_DEFAULTS or key == "layer":
        return BASE | {"ssm_cfg": BASE["ssm_cfg"] | {key: value}}
    return BASE | {key: value}


@pytest.mark.parametrize("case", CASES)
def test_official_keys_are_written_back_unchanged(case):
    data = json.loads((GOLDEN / case / "config.json").read_text())
    added = {"format_version": 1, "a_activation": "softplus", "tokenizer": None}
    assert Mamba3Config.from_dict(data, "softplus").to_dict() == data | added


@settings(max_examples=300)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_is_refused_by_key_or_survives_a_round_trip(key, value):
    try:
        config = Mamba3Config.from_dict(changed(key, value))
    except ValueError as error:
        assert key in str(error) and "\n" not in str(error)
    else:
        assert Mamba3Config.from_dict(json.loads(json.dumps(config.to_dict(), allow_nan=False))) == config


@settings(max_examples=25)
@given(st.data())
def test_a_valid_config_builds_layers_of_its_shape(data):
    heads, groups, headdim, half, rank = (data.draw(st.integers(1, 5)) for _ in range(5))
    options = {"headdim": headdim, "ngroups": groups, "d_state": 2 + 2 * half, "mimo_rank": rank}
    options |= {flag: data.draw(st.booleans()) for flag in ("is_mimo", "is_outproj_norm")}
    config = Mamba3Config(heads * groups * headdim, 1, 10, ssm_cfg=options)
    mixer = Mamba3LM(config, device="meta").backbone.layers[0].mixer
    assert mixer.shape == config.layer_shape
    assert mixer.shape.rank == (rank if options["is_mimo"] else 1)
    assert {name: p.shape for name, p in mixer.scan_parameters().items()} == mixer.shape.parameters


@pytest.mark.parametrize("key", LIMITS)
def test_limits(key):
    low, high = LIMITS[key]
    for value in (low - 1, high + 1):
        with pytest.raises(ValueError, match=f"{key} must be .* from {low} to {high}"):
            Mamba3Config.from_dict(changed(key, value))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (changed("attn_layer_idx", [0]), "attn_layer_idx .* hybrid"),
        (changed("layer", "Mamba2"), "ssm_cfg.layer is 'Mamba2'"),
        (changed("ssm_cfg", {}), "Mamba-1"),
        (changed("format_version", 2), "upgrade"),
        (changed("headdim", 48), "multiple of headdim"),
        (changed("rope_fraction", 0.75), "0.5 or 1.0"),
        (changed("is_mimo", "false"), "is_mimo must be true or false"),
        (changed("ssm_cfg", {"layer": "Mamba3", "a_floor": 1}), "did you mean 'A_floor'"),
        (changed("a-activation", "softplus"), "did you mean 'a_activation'"),
        ({"hidden_size": 64}, "'d_model' is missing"),
        (
            {"model_type": "mamba3", "hidden_size": 64, "a_floor": 1e-4, "layer_norm_epsilon": 1e-5},
            "transformers' own Mamba-3.*state-spaces/",
        ),
        ([], "must be a JSON object"),
    ],
)
def test_refusals_name_the_file_and_the_key(data, message, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(data))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        read_config(path)


def test_a_activation_among_the_layer_arguments():
    data = changed("ssm_cfg", BASE["ssm_cfg"] | {"a_activation": "softplus"})
    assert Mamba3Config.from_dict(data).layer_shape.a_activation == "softplus"
    with pytest.raises(ValueError, match="disagree"):
        Mamba3Config.from_dict(data | {"a_activation": "heavy_tail"})

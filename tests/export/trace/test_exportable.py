"""A language model is rebuilt from its config, which must not silently undo what was done to it in Python."""

import os

import pytest
from torch import nn

from mamba3_export import export
from mamba3_export.trace.exportable import LanguageModel
from mamba3_finetune import add_lora
from tests.finetune.helpers import small_model

EDITS = {
    r"backbone.norm_f is a LayerNorm": lambda m: setattr(m.backbone, "norm_f", nn.LayerNorm(16, bias=False)),
    r"layers.1.mixer has other settings": lambda m: setattr(m.backbone.layers[1].mixer, "A_floor", 2.0),
    r"backbone.norm_f has other settings": lambda m: setattr(m.backbone.norm_f, "eps", 1.0),
    r"in_proj is a LoraLinear.*merge_lora": lambda m: add_lora(m, 2),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_that_the_config_lacks_is_refused(message, tmp_path):
    EDITS[message](model := small_model())
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path / "checkpoint")
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path / "bundle")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "edit",
    [
        lambda part: part.register_forward_hook(lambda _, __, out: 3 * out),
        lambda part: part.register_forward_pre_hook(lambda _, given: 3 * given[0]),
        lambda part: setattr(part, "forward", lambda x: x),
    ],
)
def test_a_hook_that_is_left_out_gets_a_warning(edit):
    edit((model := small_model()).backbone.layers[0].mlp)
    with pytest.warns(UserWarning, match="backbone.layers.0.mlp has a hook or a patched forward"):
        LanguageModel(model, None)

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mamba3_finetune import add_lora, evaluate, finetune, load_lora, merge_adapter, merge_lora, save_adapter
from mamba3_finetune.lora import TARGETS
from mamba3_model import Mamba3LM
from mamba3_runtime import Runtime, load_tokenizer
from tests.finetune.helpers import digest, letters, lm_trainer, small_model, text_batch
from tests.support import ROOT, error

IDS = text_batch(0, 1).input_ids
KEY = "base_model.model.backbone.layers.1.mlp.fc2.lora_B.weight"


def logits(model):
    return model(IDS).logits[0].detach()


def merged(adapter, model=None):
    merge_adapter(model := model or small_model(), adapter)
    return model


def trained(**options):
    add_lora(model := small_model(), 3, **options)
    assert torch.equal(logits(model), logits(small_model()))
    trainer = lm_trainer(model, lr=3e-2)
    for step in range(2):
        trainer.step(text_batch(step))
    return model


@pytest.fixture(scope="module")
def adapter(base, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    finetune(base, text, folder, steps=8, length=32, lora_rank=4, lr=1e-2, device="cpu")
    return folder


@pytest.mark.parametrize("target", [*TARGETS, "1.mixer.in_proj"])
def test_each_target_alone_changes_the_output_and_merges_to_the_same(tmp_path, target):
    model = trained(targets=[target], alpha=5)
    want = logits(model)
    assert error(want, logits(small_model())) > 1e-2
    save_adapter(model, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"][0].endswith(target)
    assert error(logits(merged(tmp_path)), want) < 1e-5
    merge_lora(model)
    assert digest(model) == digest(merged(tmp_path))  # so the base weights never moved


@pytest.mark.parametrize("target", ["q_proj", "proj", "lm_head"])
def test_an_unknown_target_is_an_error(target):
    with pytest.raises(ValueError, match=f"'{target}'; choose from fc1, fc2, in_proj, out_proj"):
        add_lora(small_model(), 2, targets=["fc1", target])


def test_an_exported_adapter_streams_the_merged_models_logits(base, adapter, tmp_path, mamba3):
    assert mamba3("export", base, "--adapter", adapter, "-o", tmp_path)[0] == 0
    with Runtime.load(tmp_path, "onnxruntime", device="cpu") as runtime:
        got = runtime.open().feed(IDS[0].tolist())
    assert error(got, logits(merged(adapter))) < 1e-4 < 1e-2 < error(got, logits(small_model()))


@pytest.mark.parametrize("command", ["export", "eval", "finetune"])
def test_an_adapter_given_as_the_checkpoint_gets_a_hint(adapter, text, tmp_path, mamba3, command):
    data, output = ["--data", text] * (command != "export"), ["-o", tmp_path / "out"] * (command != "eval")
    code, _, err = mamba3(command, adapter, *data, *output)
    assert code == 1 and "is a LoRA adapter" in err and f"--adapter {adapter}" in err


@pytest.mark.parametrize("kind", ["file", "bytes"])
def test_an_adapter_keeps_the_tokenizer_that_it_was_trained_with(text, tmp_path, mamba3, monkeypatch, kind):
    small_model(tokenizer=None).save_pretrained(base := letters(tmp_path / "base", " abcdefghijklmnop"))
    used, adapter = letters(tmp_path / "own", "etaoinshrd ") if kind == "file" else "bytes", tmp_path / "run"
    finetune(base, text, adapter, steps=1, length=32, lora_rank=2, tokenizer=used, device="cpu")
    plain, named, other = (evaluate(base, text, adapter=adapter, tokenizer=x) for x in (None, used, base))
    assert plain == named != other

    stored = []  # the rest of an export takes long, and is tested above
    monkeypatch.setattr("mamba3_export.exporter._write_bundle", lambda load, *_: stored.append(load()[1]))
    assert mamba3("export", base, "--adapter", adapter, "-o", tmp_path / "bundle")[0] == 0
    assert stored[0].encode("the end") == load_tokenizer(used).encode("the end")


def test_swapping_adapters_leaves_nothing_behind(base, adapter, text, tmp_path):
    save_adapter(trained(), tmp_path)
    order = [None, adapter, tmp_path, adapter, None]
    plain, a, b, *again = (evaluate(base, text, adapter=folder).loss for folder in order)
    assert again == [a, plain] and a < plain != b != a


def test_peft_opens_ours_and_we_open_pefts(adapter, tmp_path):
    peft = pytest.importorskip("peft")
    assert (
        error(logits(peft.PeftModel.from_pretrained(small_model(), adapter)), logits(merged(adapter))) < 1e-5
    )
    special = {"use_rslora": True, "rank_pattern": {"fc1": 5}, "alpha_pattern": {"1.mixer.in_proj": 3}}
    for safe, options in ((True, {}), (False, special)):
        config = peft.LoraConfig(r=2, target_modules=list(TARGETS), init_lora_weights=False, **options)
        theirs = peft.get_peft_model(small_model(), config)
        theirs.save_pretrained(tmp_path / str(safe), safe_serialization=safe)
        assert error(logits(merged(tmp_path / str(safe))), logits(theirs)) < 1e-5


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora is not supported"),
        ({"modules_to_save": ["norm_f"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"r": 8}, {}, r"has shape \(4, 16\)"),
        ({"lora_alpha": "8"}, {}, "lora_alpha .* positive number"),
        ({}, {KEY: None}, "fc2.lora_B is missing"),
        ({}, {KEY: torch.full((16, 4), torch.nan)}, "finite"),
        ({}, {KEY.replace(".1.", ".7."): torch.zeros(1)}, "no linear layer backbone.layers.7"),
        ({}, {"base_model.model.lm_head.lora_A.weight": torch.zeros(1)}, "lm_head shares its weight"),
        ({}, {"base_model.model.backbone.norm_f.weight": torch.zeros(1)}, "norm_f.weight"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(adapter, tmp_path, config, tensors, message):
    config = json.loads((adapter / "adapter_config.json").read_text()) | config
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    tensors = load_file(adapter / "adapter_model.safetensors") | tensors
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=message):
        merge_adapter(model := small_model(), tmp_path)
    assert digest(model) == digest(small_model())


def test_an_adapter_knows_its_form_of_a_its_version_and_its_base(base, adapter, text, tmp_path):
    with pytest.raises(ValueError, match="trained with a_activation heavy_tail"):
        merged(adapter, Mamba3LM.from_pretrained(base, a_activation="softplus"))
    run = shutil.copytree(adapter, tmp_path / "run")
    save_file({}, run / "adapter_model.safetensors", {"mamba3": "2 heavy_tail"})
    with pytest.raises(ValueError, match="upgrade"):
        merged(run)
    merged(adapter).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="had base weights with checksum"):
        finetune(
            tmp_path / "other", text, run, resume=True, steps=8, length=32, lora_rank=4, lr=1e-2, device="cpu"
        )


DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_adapter_knows_its_base_in_any_dtype_and_warns_of_another(base, text, tmp_path, dtype):
    add_lora(model := Mamba3LM.from_pretrained(base, dtype), 2)
    save_adapter(model, tmp_path / "adapter")
    for other in DTYPES:
        merged(tmp_path / "adapter", Mamba3LM.from_pretrained(base, other))
    lm_trainer(tuned := small_model(), 1, 1e-4).step(text_batch(0))
    (scaled := small_model()).backbone.norm_f.weight.data *= 1.02
    for other in (tuned, scaled):
        with pytest.warns(UserWarning, match="trained on other base weights: backbone"):
            merged(tmp_path / "adapter", other)


def test_trained_weights_that_an_adapter_leaves_out_are_warned_of(tmp_path):
    add_lora(model := small_model(), 2)
    model.backbone.norm_f.requires_grad_(True)
    with pytest.warns(UserWarning, match=r"backbone\.norm_f\.weight is trained"):
        save_adapter(model, tmp_path)


def configured(adapter, folder, **changes):
    shutil.copy(adapter / "adapter_model.safetensors", folder)
    config = json.loads((adapter / "adapter_config.json").read_text()) | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("key", ["rank_pattern", "alpha_pattern"])
@pytest.mark.parametrize(
    "pattern",
    [
        "(.*.*)*x",
        r"(.|.)*(.|.)*\d\d",
        "((a{999}){999}){999}",
        "(" * 20 + "a" + ")+" * 20,
        "(){999999999}",
        "(" * 400 + ")" * 400,
        "a" * 10**6,
        "(",
    ],
    ids=lambda pattern: pattern[:20],
)
def test_a_hostile_pattern_is_refused_or_matches_nothing(adapter, tmp_path, monkeypatch, key, pattern):
    monkeypatch.setattr("mamba3_files.adapters.MAX_PATTERN_SECONDS", 0.2)
    try:
        model = merged(configured(adapter, tmp_path, **{key: {pattern: 1}}))
    except ValueError as refusal:
        assert f"{key} in adapter_config.json" in str(refusal)
    else:
        assert digest(model) == digest(merged(adapter))


def test_patterns_keep_pythons_syntax_and_target_modules_is_never_matched(adapter, tmp_path):
    changes = {"alpha_pattern": {r"^(?!x).*\.\d{1,2}\..*": 8}, "lora_alpha": 1, "target_modules": "(.*.*)*x"}
    assert digest(merged(configured(adapter, tmp_path, **changes))) == digest(merged(adapter))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_the_advice_on_an_embedding_adapter_keeps_a_tied_models_logits(tmp_path, monkeypatch, options):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["embedding", "fc1"], init_lora_weights=False, **options)
    (theirs := peft.get_peft_model(small_model(), config)).save_pretrained("adapter")
    with pytest.raises(ValueError, match="untie"):
        merged("adapter")
    with pytest.raises(ValueError, match=r"with PEFT$"):
        merged("adapter", small_model(tie_embeddings=False))
    small_model().save_pretrained("checkpoint")
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs" / "finetune.md").read_text(), re.S)[1], {})
    assert error(logits(Mamba3LM.from_pretrained("merged")), logits(theirs)) < 1e-5


def test_a_loaded_adapter_computes_and_saves_what_peft_trained(tmp_path):
    peft = pytest.importorskip("peft")
    options = {"rank_pattern": {"fc1": 5}, "alpha_pattern": {"1.mixer.in_proj": 7}, "use_rslora": True}
    config = peft.LoraConfig(r=2, target_modules=["in_proj", "fc1"], init_lora_weights=False, **options)
    (theirs := peft.get_peft_model(small_model(), config)).save_pretrained(tmp_path / "theirs")
    load_lora(model := small_model(), tmp_path / "theirs")
    assert all(p.requires_grad == (".lora_" in name) for name, p in model.named_parameters())
    save_adapter(model, tmp_path / "ours")
    for again in (
        model,
        merged(tmp_path / "ours"),
        peft.PeftModel.from_pretrained(small_model(), tmp_path / "ours"),
    ):
        assert error(logits(again), logits(theirs)) < 1e-5

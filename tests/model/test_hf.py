"""`Mamba3ForCausalLM` against the plain model, and under the real Trainer, SFTTrainer and PEFT."""

import copy
import json

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model

from mamba3_export import export, export_checkpoint
from mamba3_model import Mamba3Config, Mamba3LM
from mamba3_model.checkpoint.adapters import merge_adapter
from mamba3_model.hf import Mamba3Cache, Mamba3ForCausalLM
from mamba3_runtime import Runtime
from tests.support import CASES, GOLDEN

TOKENS = ["<pad>", "</s>", *"abcdefghi"]  # 11, so the vocabulary is padded
ROWS = [[2, 3, 4, 5, 6, 7, 1], [5, 4, 1], [8, 9, 10, 2, 1], [3, 3, 6, 1]]
IDS = torch.tensor(ROWS[:1])


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    layer = {"d_state": 8, "headdim": 8, "dt_min": 0.05, "dt_max": 0.3}
    model, folder = Mamba3LM(Mamba3Config(16, 2, len(TOKENS), ssm_cfg=layer)), tmp_path_factory.mktemp("base")
    torch.nn.init.normal_(model.backbone.embedding.weight, std=0.2)
    model.save_pretrained(folder)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(TOKENS)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plain(checkpoint):
    """The logits of one sequence, from the plain model."""
    model = Mamba3LM.from_pretrained(checkpoint).requires_grad_(False)
    return lambda row: model(torch.tensor([row])).logits[0, :, : len(TOKENS)]


@pytest.fixture
def model(checkpoint):
    return Mamba3ForCausalLM.from_pretrained(checkpoint)


def summed_loss(plain, rows=ROWS):
    return sum(F.cross_entropy(plain(row)[:-1], torch.tensor(row[1:]), reduction="sum") for row in rows)


def mean_loss(plain):
    return float(summed_loss(plain)) / sum(len(row) - 1 for row in ROWS)


def padded(rows, side):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, 0, side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("case", CASES)
def test_our_checkpoints_load_and_are_saved_as_ours(case, tmp_path, caplog):
    want = Mamba3LM.from_pretrained(GOLDEN / case, None, "softplus")
    Mamba3ForCausalLM.from_pretrained(GOLDEN / case, a_activation="softplus").save_pretrained(tmp_path)
    ours, auto = (
        Mamba3LM.from_pretrained(tmp_path, None),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
    )
    assert ours.config == want.config == auto.config.to_native() and not caplog.text
    for got in (ours, auto):
        torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_a_new_model_has_the_plain_models_initial_values():
    config = Mamba3Config(16, 1, 11, ssm_cfg={"d_state": 8, "headdim": 8})
    made = [(torch.manual_seed(1), kind(config))[1] for kind in (Mamba3ForCausalLM, Mamba3LM)]
    torch.testing.assert_close(made[0].state_dict(), made[1].state_dict(), rtol=0, atol=0)


@settings(max_examples=15)
@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=3), st.integers(1, 5))
def test_padding_anywhere_changes_nothing_however_the_call_is_cut(checkpoint, plain, mask, cut):
    model, mask = Mamba3ForCausalLM.from_pretrained(checkpoint), torch.tensor(mask)
    ids, cache = torch.arange(mask.numel()).view(mask.shape) % len(TOKENS), Mamba3Cache()
    first = model(ids[:, :cut], mask[:, :cut], cache=cache).logits
    logits = torch.cat([first, model(ids[:, cut:], mask, past_key_values=cache).logits], 1)
    for row, real in enumerate(mask):
        if real.any():
            close(logits[row, real], plain(ids[row, real].tolist()))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_loss_skips_padding(model, plain, side):
    batch = padded(ROWS, side)
    assert model(**batch, labels=batch["input_ids"]).loss.item() == pytest.approx(mean_loss(plain), rel=1e-5)
    close(model(**batch, labels=batch["input_ids"], num_items_in_batch=50).loss, summed_loss(plain) / 50)


@pytest.mark.parametrize("marker", ["position_ids", "seq_idx", "cu_seq_lens_q"])
def test_packed_sequences_do_not_see_each_other(model, plain, marker):
    rows = [ROWS[0], ROWS[1], ROWS[2], [*ROWS[3], 2]]  # two to a row of 10
    marks = {
        "position_ids": torch.cat([torch.arange(len(row)) for row in rows]).view(2, 10),
        "seq_idx": torch.tensor([index % 2 for index, row in enumerate(rows) for _ in row]).view(2, 10),
        "cu_seq_lens_q": torch.tensor([0, 7, 10, 15, 20, 20], dtype=torch.int32),
    }
    ids = torch.tensor([token for row in rows for token in row]).view(2, 10)
    output = model(ids, labels=ids, num_items_in_batch=1, **{marker: marks[marker]})
    close(output.logits.flatten(0, 1), torch.cat([plain(row) for row in rows]))
    close(output.loss, summed_loss(plain, rows))
    with pytest.raises(ValueError, match="several sequences"):
        model(ids, use_cache=True, **{marker: marks[marker]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2, 0]])}, "only 0 and 1"),
        ({"attention_mask": torch.ones(1, 1, 7, 7)}, "attention_mask"),
        ({"attention_mask": torch.ones(1, 9)}, "attention_mask"),
        ({"inputs_embeds": torch.zeros(1, 7, 16)}, "inputs_embeds"),
        ({"past_key_values": transformers.DynamicCache()}, "Mamba3Cache"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model(IDS, **arguments)


@pytest.mark.parametrize("option", [{"quantization_config": {"bits": 4}}, {"device_map": {"a": 0, "b": 1}}])
def test_unsupported_ways_to_load_are_refused(checkpoint, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Mamba3ForCausalLM.from_pretrained(checkpoint, **option)


def test_greedy_generation_of_a_padded_batch_carries_state(model, plain):
    widths = []
    model.backbone.embedding.register_forward_hook(lambda _, ids, out: widths.append(ids[0].shape[1]))
    made = model.generate(**padded(ROWS, "left"), max_new_tokens=4, repetition_penalty=1.0)
    assert widths[1:] == [1, 1, 1]
    for row, got in zip(ROWS, made[:, -4:].tolist(), strict=True):
        assert plain(row + got)[len(row) - 1 : -1].argmax(-1).tolist() == got


@pytest.mark.parametrize("how", [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}])
def test_sampling_and_beams_equal_recomputing_the_prefix(model, how):
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True, **how}
    got, want = (
        (torch.manual_seed(0), model.generate(**padded(ROWS[:2], "left"), use_cache=cached, **options))[1]
        for cached in (True, False)
    )
    assert torch.equal(got.sequences, want.sequences) and got.logits[0].shape[-1] == len(TOKENS)
    close(got.logits, want.logits)


def test_generation_continues_from_a_cache(model):
    first = model.generate(IDS, max_new_tokens=2, past_key_values=(cache := Mamba3Cache()))
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    close(
        model.generate(first, past_key_values=cache, **options).logits,
        model.generate(first, **options).logits,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_changes_no_gradient(model, reentrant):
    other, calls, batch = copy.deepcopy(model).train(), [], padded(ROWS, "left")
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    other.backbone.layers[0].mixer.in_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    for one in (model.train(), other):
        one(**batch, labels=batch["input_ids"]).loss.backward()
    close([p.grad for p in other.parameters()], [p.grad for p in model.parameters()])
    assert len(calls) == 2


@pytest.mark.parametrize("size", [13, 19])
def test_a_resized_model_takes_the_new_ids_and_is_saved(model, plain, tmp_path, size):
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded, ids = Mamba3LM.from_pretrained(tmp_path), torch.tensor([[*ROWS[0], size - 1]])
    close(loaded(ids).logits, model(ids).logits)
    close(loaded(ids).logits[0, :-1, : len(TOKENS)], plain(ROWS[0]))
    assert loaded.config.vocab_size == size and not (tmp_path / "tokenizer.json").exists()


def test_a_tokenizer_saved_afterwards_is_not_overridden(checkpoint, model, tmp_path):
    model.tokenizer_files.contents["special_tokens_map.json"] = json.dumps({"eos_token": "</s>"}).encode()
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(checkpoint, eos_token="<pad>").save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token == "<pad>"


def test_a_save_replaces_only_the_weights_that_it_writes(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path, max_shard_size=5000)
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, variant="copy")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *_: 1)
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", lambda *_: None)  # as on other ranks
    model.save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("model*")) == [
        "model.copy.safetensors",
        "model.safetensors",
    ]


def test_an_edit_that_the_config_lacks_is_not_exported(model, tmp_path):
    model.backbone.layers[1].mixer.A_floor = 0.5
    with pytest.raises(ValueError, match=r"layers\.1\.mixer has other settings"):
        export(model, tmp_path)


def test_the_auto_class_does_not_drop_an_adapter(model, tmp_path):
    model.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    get_peft_model(base, LoraConfig(target_modules=["in_proj"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"PeftModel\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")


def arguments(folder, **more):
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True}
    return {"output_dir": folder, "max_steps": 3, "learning_rate": 1e-2, "bf16": False, **quiet, **more}


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def check_bundle(bundle, model):
    with Runtime.load(bundle, "onnxruntime", device="cpu") as runtime, runtime.open() as stream:
        want = model.eval()(input_ids=IDS).logits[0].detach()
        np.testing.assert_allclose(stream.feed(ROWS[0])[:, : len(TOKENS)], want, atol=1e-4)
        assert runtime.tokenizer.eos_ids == (1,) and "chat_template.jinja" in runtime.tokenizer.files


def test_trainer_accumulates_evaluates_resumes_and_the_result_exports(checkpoint, plain, tmp_path):
    def train(resume=None):
        data = [{"input_ids": row, "labels": row} for row in ROWS]
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 2}
        trainer = transformers.Trainer(
            Mamba3ForCausalLM.from_pretrained(checkpoint),
            transformers.TrainingArguments(**arguments(tmp_path, **sizes)),
            transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(checkpoint)),
            train_dataset=data,
            eval_dataset=data,
        )
        trainer.train(resume)
        return trainer

    trainer = train()
    assert losses(trainer)[0] == pytest.approx(mean_loss(plain), rel=1e-4)
    assert trainer.evaluate()["eval_loss"] < losses(trainer)[0] - 0.05
    close(train(str(tmp_path / "checkpoint-2")).model.state_dict(), trainer.model.state_dict())
    trainer.save_model(tmp_path / "model")
    check_bundle(export_checkpoint(tmp_path / "model", tmp_path / "bundle"), trainer.model)


def sft(model, folder, peft_config=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = ["".join(TOKENS[token] for token in row[:-1]) for row in ROWS]
    config = trl.SFTConfig(**arguments(folder, per_device_train_batch_size=4, save_strategy="no", **options))
    data = datasets.Dataset.from_dict({"text": texts})
    trainer = trl.SFTTrainer(model, config, train_dataset=data, peft_config=peft_config)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "options", [{}, {"packing": True, "max_length": 10}, {"padding_free": True, "max_length": None}]
)
def test_sft_trainer_gives_one_loss_for_every_layout(model, plain, tmp_path, options):
    model.resize_token_embeddings(len(TOKENS))  # TRL's softmax would also cover the head's padding rows
    first, *_, last = losses(sft(model, tmp_path, **options))
    assert first == pytest.approx(mean_loss(plain), rel=1e-4) and last < first - 0.05


def test_sft_trainer_in_bf16(model, plain, tmp_path):
    model.resize_token_embeddings(len(TOKENS))
    assert losses(sft(model, tmp_path, bf16=True))[0] == pytest.approx(mean_loss(plain), rel=3e-2)


def test_a_peft_adapter_from_sft_trainer_merges_and_the_live_model_exports(
    checkpoint, model, plain, tmp_path
):
    trainer = sft(model, tmp_path, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer.save_model(adapter := tmp_path / "adapter")
    want = trainer.model.eval()(input_ids=IDS).logits
    assert (want[0] - plain(ROWS[0])).abs().max() > 1e-2
    merge_adapter(merged := Mamba3LM.from_pretrained(checkpoint), adapter)
    close(merged(IDS).logits[..., : len(TOKENS)], want)
    loaded = PeftModel.from_pretrained(Mamba3ForCausalLM.from_pretrained(checkpoint), adapter)
    assert loaded.generate(input_ids=IDS, max_new_tokens=2)[0, -2] == want[0, -1].argmax()
    check_bundle(export(trainer.model, tmp_path / "bundle"), trainer.model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["in_proj"], "use_dora": True},
        {"target_modules": ["embedding"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["out_proj"], "modules_to_save": ["lm_head", "norm_f"]},
        {"target_modules": ["out_proj"], "trainable_token_indices": {"embedding": [2, 3]}},
    ],
)
def test_any_live_adapter_becomes_a_plain_model_with_the_same_logits(model, options):
    adapted = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    want = adapted(input_ids=IDS).logits
    close(adapted.to_language_model()(IDS).logits[..., : len(TOKENS)], want)
    assert torch.equal(adapted(input_ids=IDS).logits, want)


@pytest.mark.gpu
def test_training_and_generation_on_a_gpu_match_the_cpu(checkpoint, model):
    other, batch = Mamba3ForCausalLM.from_pretrained(checkpoint, device_map="auto"), padded(ROWS, "left")
    other.gradient_checkpointing_enable()
    results = []
    for one in (model, other):
        inputs = {key: value.to(one.device) for key, value in batch.items()}
        one.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        options = {
            "max_new_tokens": 4,
            "num_beams": 2,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        results.append(
            [*(p.grad for p in one.parameters()), *one.eval().generate(**inputs, **options).logits]
        )
    assert other.device.type == "cuda"
    torch.testing.assert_close(results[1], results[0], rtol=5e-3, atol=5e-3, check_device=False)

"""Checkpoints of flash-linear-attention and mamba-rs, and what they bring: biases and another epsilon."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from mamba3_finetune import add_lora
from mamba3_finetune.language.blocks import TrainingSteps
from mamba3_model import Mamba3Config, Mamba3LM, load_mamba_rs
from mamba3_model.inference.fused import FusedLM
from mamba3_model.layers.blocks import Residual
from mamba3_model.ops.reference import scan_sequential
from mamba3_plugins.scan.shape import LayerShape
from tests.kernels import bench, pool_for
from tests.support import error

__all__ = ["bench"]

FLA = {"model_type": "mamba3", "hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 259, "norm_eps": 0.3}
FLA |= {"state_size": 8, "head_dim": 8, "n_groups": 2, "A_floor": 0.1, "is_outproj_norm": True}
FLA |= {"use_bias": True, "num_heads": 4, "hidden_act": "silu", "fuse_norm": True, "pad_token_id": 0}
FLA_SHAPE = LayerShape(4, 8, 8, 2, 2, out_norm=True, a_activation="softplus", a_floor=0.1, norm_eps=0.3)
RS = {"mamba_version": "3", "d_model": "16", "d_state": "8", "expand": "2", "headdim": "8", "ngroups": "2"}
RS |= {"n_layers": "2", "input_dim": "16", "rope_fraction": "1", "a_floor": "0.0625"}
IDS = torch.arange(24).view(2, 12) * 11


def random(sizes):
    generator = torch.Generator().manual_seed(0)
    return {name: 0.5 * torch.randn(size, generator=generator) for name, size in sizes.items()}


def under(prefix, tensors):
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


@pytest.fixture(scope="module")
def fla(tmp_path_factory):
    """A folder, and its logits for IDS worked out without the model's classes."""
    folder, width = tmp_path_factory.mktemp("fla"), FLA_SHAPE.width
    mixer = {"in_proj.weight": (width, 16), "in_proj.bias": (width,), **FLA_SHAPE.parameters}
    mixer |= {"out_proj.weight": (16, 32), "out_proj.bias": (16,)}
    block = {"norm.weight": (16,)} | {f"mixer.{name}": size for name, size in mixer.items()}
    w = random(
        {
            "backbone.embeddings.weight": (259, 16),
            "lm_head.weight": (259, 16),
            "backbone.norm_f.weight": (16,),
        }
        | {f"backbone.layers.{i}.{name}": size for i in range(2) for name, size in block.items()}
    )
    save_file(w, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(FLA))
    x = w["backbone.embeddings.weight"][IDS]
    for i in range(2):
        m = under(f"backbone.layers.{i}.mixer.", w)
        normed = F.rms_norm(x, [16], w[f"backbone.layers.{i}.norm.weight"], 0.3)
        y, _ = scan_sequential(F.linear(normed, m["in_proj.weight"], m["in_proj.bias"]), m, FLA_SHAPE)
        x = x + F.linear(y, m["out_proj.weight"], m["out_proj.bias"])
    return folder, F.rms_norm(x, [16], w["backbone.norm_f.weight"], 0.3) @ w["lm_head.weight"].T


def test_fla_loads_saves_and_reloads(fla, tmp_path, caplog):
    folder, want = fla
    model = Mamba3LM.from_pretrained(folder)
    assert error(model(IDS).logits, want) < 1e-5
    assert len(caplog.records) == 1 and "softplus is assumed" in caplog.text
    model.save_pretrained(tmp_path)
    assert torch.equal(Mamba3LM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
    assert len(caplog.records) == 1
    assert error(Mamba3LM.from_pretrained(folder, torch.bfloat16)(IDS).logits, want) < 3e-2
    with pytest.raises(FileExistsError, match="in our layout"):
        model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FLA | {"head_dim": 5}, r"expand \* hidden_size = 32 must be a multiple of head_dim = 5"),
        (FLA | {"state_size": "8"}, "^state_size must be a whole number"),
        (FLA | {"norm_eps": 0}, "norm_eps must be a number"),
        (FLA | {"use_bias": "no"}, "use_bias must be true or false"),
        (FLA | {"state_sise": 4}, "did you mean 'state_size'"),
        ({"model_type": "mamba3", "hidden_size": 16}, "'num_hidden_layers' is missing.*flash-linear"),
    ],
)
def test_bad_fla_configs(config, message):
    with pytest.raises(ValueError, match=message):
        Mamba3Config.from_dict(config)


def test_fla_exports(fla, tmp_path):
    from mamba3_export import export_checkpoint
    from mamba3_runtime import Runtime

    folder, want = fla
    export_checkpoint(folder, tmp_path)
    for backend in ("onnxruntime", "torch"):
        with Runtime.load(tmp_path, backend=backend, max_streams=1) as runtime:
            stream = runtime.open()
            assert error(stream.feed(IDS[0, :11].tolist()), want[0, :11]) < 1e-4
            assert error(stream.feed(IDS[0, 11:].tolist()), want[0, 11:]) < 1e-4


def test_fla_on_the_fused_model(fla, bench):
    folder, want = fla
    fused, ids = (
        FusedLM(
            loaded := Mamba3LM.from_pretrained(folder).to(bench.torch_device), pool_for(loaded, 1, "f32")
        ),
        IDS.to(bench.torch_device),
    )
    slot = ids.new_zeros(1).int()
    for first, last in ((0, 10), (10, 11), (11, 12)):
        positions = torch.arange(last - first, device=ids.device)[None]
        logits = fused(ids[:1, first:last], slot, slot + last - first, positions)
        assert error(logits, want[:1, first:last]) < 1e-4


@pytest.mark.parametrize("bias", [False, True])
def test_training_blocks_honour_bias_and_epsilon(bench, bias):
    torch.manual_seed(0)
    model = Mamba3LM(Mamba3Config.from_dict(FLA | {"use_bias": bias}), bench.torch_device)
    block, x = model.backbone.layers[0], torch.randn(1, 5, 16, device=bench.torch_device, requires_grad=True)
    residual, _ = TrainingSteps().block(block, Residual(x), None)
    assert (residual.branch.grad_fn.name() == "_LinearBackward") != bias  # a layer with a bias is not fused
    got, want = residual.total(), block(x)[0]
    assert error(got, want) < 1e-5
    grads = (torch.autograd.grad(y.square().sum(), [x, *block.parameters()]) for y in (got, want))
    assert all(error(a, b) < 1e-4 for a, b in zip(*grads, strict=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: add_lora(m, 2), r"layers\.0\.mixer\.in_proj is a .*LoraLinear.*merge it first"),
        (lambda m: m.lm_head.register_forward_hook(print), "lm_head has a hook"),
        (lambda m: setattr(m, "lm_head", torch.nn.Linear(16, 259)), "lm_head has a bias"),
    ],
)
def test_the_fused_model_refuses_code_that_it_would_skip(change, message):
    change(model := Mamba3LM(Mamba3Config.from_dict(FLA)))
    with pytest.raises(ValueError, match=message):
        FusedLM(model, pool_for(model, 1, "f32"))


def test_equal_weights_are_saved_as_equal_bytes(tmp_path):
    model, files = Mamba3LM(Mamba3Config.from_dict(FLA)), set()
    for _ in range(12):
        model.save_pretrained(tmp_path)
        files.add((tmp_path / "model.safetensors").read_bytes())
    assert len(files) == 1


def rs_tensors(out_norm):
    layer = {"norm.weight": (16,), "in_proj.weight": (16, 112), "out_proj.weight": (32, 16), "D": (4,)}
    layer |= {"dt_bias": (4,), "b_bias": (4, 8), "c_bias": (4, 8), "norm_gate.weight": (32,)}
    layer |= {"b_norm.weight": (8,), "c_norm.weight": (8,)}
    w = random(
        {"input_proj.weight": (16, 16), "input_proj.bias": (16,), "norm_f.weight": (16,)}
        | {f"layers.{i}.{name}": size for i in range(2) for name, size in layer.items()}
    )
    return w if out_norm else w | {f"layers.{i}.norm_gate.weight": torch.full((32,), 0.99) for i in range(2)}


@pytest.mark.parametrize(("form", "out_norm"), [("heavy_tail", False), ("softplus", True)])
def test_mamba_rs(tmp_path, caplog, form, out_norm):
    save_file(w := rs_tensors(out_norm), path := tmp_path / "policy.st", RS)
    shape = LayerShape(4, 8, 8, 4, 2, out_norm=out_norm, a_activation=form, a_floor=0.0625)
    features = random({"x": (2, 9, 16)})["x"]
    x = features @ w["input_proj.weight"] + w["input_proj.bias"]
    for i in range(2):
        m = under(f"layers.{i}.", w)
        params = {"dt_bias": m["dt_bias"], "D": m["D"], "norm.weight": m["norm_gate.weight"]}
        for c in "bc":
            params[f"{c.upper()}_bias"] = m[f"{c}_bias"][:, None]
            params[f"{c.upper()}_norm.weight"] = m[f"{c}_norm.weight"]
        proj = F.rms_norm(x, [16], m["norm.weight"], 1e-5) @ m["in_proj.weight"]
        x = x + scan_sequential(proj, params, shape)[0] @ m["out_proj.weight"]
    want = F.rms_norm(x, [16], w["norm_f.weight"], 1e-5)

    assert error(load_mamba_rs(path, a_activation=form, is_outproj_norm=out_norm)(features), want) < 1e-5
    assert not caplog.text
    guessed = load_mamba_rs(path).layers[0].mixer.shape
    assert (guessed.a_activation, guessed.out_norm) == ("heavy_tail", out_norm)
    assert "heavy_tail is assumed" in caplog.text and f"is_outproj_norm. Using {out_norm}" in caplog.text


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"mamba_version": "1"}, {}, "no Mamba-3 file of mamba-rs"),
        ({"d_state": "many"}, {}, "d_state must be a number from 2 to 1024, not 'many'"),
        ({"n_layers": "9" * 12}, {}, "n_layers must be"),
        ({"a_floor": "nan"}, {}, "a_floor must be"),
        ({"n_layers": "3"}, {}, "missing tensor 'layers.2."),
        ({}, {"layers.1.in_proj.weight": torch.zeros(112, 16)}, r"'layers.1.in_proj.weight' has shape \(112"),
        ({}, {"layers.0.b_bias": torch.full((4, 8), torch.nan)}, "'layers.0.b_bias' holds NaN"),
    ],
)
def test_bad_mamba_rs_files(tmp_path, metadata, tensors, message):
    save_file(rs_tensors(False) | tensors, path := tmp_path / "policy.safetensors", RS | metadata)
    with pytest.raises(ValueError, match=f"policy.safetensors: .*{message}"):
        load_mamba_rs(path)

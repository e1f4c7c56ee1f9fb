from statistics import median

import pytest
import torch
import torch.nn.functional as F

from mamba3_finetune import Batch, NextTokenLoss
from mamba3_finetune.device import DTYPES, autocast
from mamba3_finetune.language import blocks, cross_entropy
from mamba3_finetune.language.cross_entropy import head_loss
from mamba3_model.layers import mixer
from mamba3_model.ops.reference import scan_chunked
from mamba3_plugins import training
from mamba3_plugins.cuda import compiler
from tests.finetune.helpers import small_model, text_batch
from tests.model.helpers import golden
from tests.support import CASES, GRADIENT_BOUND, error

BLOCK = ["_NormLinear", "_Linear", "_NormLinear", "_Linear"]


def fused_steps(monkeypatch):
    """A list that the names of the fused steps are added to as they run."""
    steps = []
    for name in set(BLOCK):
        cls = getattr(blocks, name)
        monkeypatch.setattr(cls, "apply", lambda *x, name=name, f=cls.apply: steps.append(name) or f(*x))
    return steps


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_match_the_golden_cases(device, case):
    model, want = golden(case)
    ids = want["input_ids"].to(device)
    (loss := NextTokenLoss()(model.to(device), Batch(ids[:, :-1], ids[:, 1:]))).backward()
    assert loss.item() == pytest.approx(want["loss"].item(), rel=1e-4)
    for name, parameter in model.named_parameters():
        assert error(parameter.grad, want[f"grad.{name}"]) < GRADIENT_BOUND, name


@pytest.mark.parametrize(
    ("precision", "vocabulary", "bound"), [("f32", 1001, 1e-5), ("f16", 8200, 2e-3), ("bf16", 40, 2e-2)]
)
def test_the_head_takes_a_few_rows_at_a_time(anywhere, monkeypatch, precision, vocabulary, bound):
    monkeypatch.setattr(cross_entropy, "MAX_LOGITS", {"cpu": 1, "cuda": 1})
    seen, inner = [], cross_entropy._softmax_loss
    monkeypatch.setattr(cross_entropy, "_softmax_loss", lambda x, *a: seen.append(len(x)) or inner(x, *a))
    torch.manual_seed(0)
    values = [torch.randn(size, 8).to(DTYPES[precision]).float() for size in (37, vocabulary)]
    labels = torch.randint(vocabulary, (37,))
    labels[[0, 1, 5, 36]] = torch.tensor([0, vocabulary - 1, -100, -100])
    ours, theirs = ([x.to(place, copy=True).requires_grad_() for x in values] for place in (anywhere, "cpu"))
    with autocast(torch.device(anywhere), precision):
        got = head_loss(*ours, labels.to(anywhere))
        assert seen == [16, 16, 5]
        with torch.no_grad():
            assert head_loss(*ours, labels.to(anywhere)) == got
    want = F.cross_entropy(theirs[0] @ theirs[1].T, labels, reduction="sum")
    (3 * got).backward()
    (3 * want).backward()
    assert error(got, want) < bound
    assert all(error(a.grad, b.grad) < bound for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("precision", "width"), [("f32", 1032), ("f16", 16), ("bf16", 16)])
def test_fused_blocks_are_as_exact_as_the_modules(kernels, monkeypatch, precision, width):
    def run(device, precision):
        model = small_model(
            d_model=width, ssm_cfg={"layer": "Mamba3", "d_state": 8, "headdim": 8, "expand": 1}
        )
        batch = Batch(*(x.to(device) for x in text_batch(0, 3, 7)[:2]))
        with autocast(torch.device(device), precision):
            loss = NextTokenLoss()(model.to(device), batch)
        (loss * 256).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    want, unfused, device, scans = run("cpu", "f32"), run("cpu", precision), kernels(), []
    monkeypatch.setattr(mixer, "scan", lambda *args: scans.append(1) or scan_chunked(*args[:4]))
    steps = fused_steps(monkeypatch)
    fused = run(device, precision)
    assert len(scans) == 2 and steps == BLOCK * 2
    ours, theirs = ([error(got[name], want[name]) for name in want] for got in (fused, unfused))
    assert max(ours) < max(3 * max(theirs), 1e-4) and median(ours) < max(2 * median(theirs), 1e-4)


def test_a_hook_keeps_its_step_unfused(use_kernels, monkeypatch):
    model, steps = small_model(), fused_steps(monkeypatch)
    use_kernels("twin")
    monkeypatch.setattr(mixer, "scan", lambda *args: scan_chunked(*args[:4]))
    model.backbone.layers[0].mlp.fc1.register_forward_hook(lambda *_: None)
    NextTokenLoss()(model, text_batch(0, 1, 3))
    assert steps == ["_NormLinear", "_Linear", "_Linear", *BLOCK]


PARTS = ["", ".norm", ".mixer", ".mixer.in_proj", ".mixer.out_proj", ".norm2", ".mlp", ".mlp.fc1", ".mlp.fc2"]


@pytest.mark.parametrize("name", ["", "backbone", "lm_head", *(f"backbone.layers.0{part}" for part in PARTS)])
def test_no_hook_is_skipped(kernels, monkeypatch, name):
    def distort(module, args, out):
        if isinstance(out, torch.Tensor):
            return out * out
        return out._replace(logits=2 * out.logits) if not name else (out[0] * out[0], out[1])

    model, batch = small_model(), text_batch(0, 2, 5)
    model.get_submodule(name).register_forward_hook(distort)
    want = F.cross_entropy(model(batch.input_ids).logits.flatten(0, 1), batch.labels.flatten())
    want = want, *torch.autograd.grad(want, list(model.parameters()))
    device = kernels()
    monkeypatch.setattr(mixer, "scan", lambda *args: scan_chunked(*args[:4]))
    got = NextTokenLoss(checkpointing=True)(model.to(device), Batch(*(x.to(device) for x in batch[:2])))
    got = got, *torch.autograd.grad(got, list(model.parameters()))
    assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 1e-4


def test_second_derivatives_are_refused():
    model = small_model()
    loss = NextTokenLoss()(model, text_batch(0, 1, 3))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, list(model.parameters()), create_graph=True)


def test_checkpointing_draws_the_same_dropout_twice():
    model, grads = small_model(), []
    block = model.backbone.layers[0]
    block.mlp = torch.nn.Sequential(torch.nn.Dropout(), block.mlp)
    for checkpointing in (False, True):
        torch.manual_seed(0)
        loss = NextTokenLoss(checkpointing=checkpointing)(model.train(), text_batch(0, 2, 5))
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    assert all(error(a, b) < 1e-5 for a, b in zip(*grads, strict=True))


@pytest.mark.parametrize(
    ("arch", "dtype"), [(75, "f16"), (80, "f32"), (87, "f16"), (89, "bf16"), (90, "bf16"), (120, "bf16")]
)
def test_the_kernels_compile_without_spills(arch, dtype):
    pytest.importorskip("cuda.bindings")
    plans = [training.measure_norm(1), training.apply_factor(1), training.update_scale(), training.adamw(4)]
    plans += [training.cross_entropy(dtype, 1, 128256), training.swiglu_backward(dtype, 1, 4096)]
    plans += [training.add_norm_backward(dtype, 1, 2048, 1e-5)]
    for kernel in (launch.kernel for plan in plans for launch in plan.launches):
        code, report = compiler.compile_kernel(kernel, arch)
        assert code and " 0 bytes spill stores" in report, report
